"""Every sandbox of one server, from its creation to its end."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Coroutine, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from datetime import datetime, timedelta
from typing import Any

from msgspec.structs import replace

from boxwood import BoxRef, Machine, System
from boxwood.e2b.errors import Refusal, log, not_running
from boxwood.e2b.limits import MAX_SANDBOXES
from boxwood.e2b.sandboxes import boxes
from boxwood.e2b.sandboxes.egress import Egress, narrowed
from boxwood.e2b.sandboxes.records import Contents, SandboxRecord, Store, Unwanted, new_id, now
from boxwood.e2b.sandboxes.run import Run
from boxwood.e2b.sandboxes.snapshots import Snapshots
from boxwood.e2b.sandboxes.threads import in_thread

_GONE = "the sandbox was killed or reached its end of life"
_PAUSED = "it is paused"
_RETRY_SECONDS = 60
_REMEMBERED_CRASHES = 1000
_PAUSES_AT_ONCE = 4


class Sandbox:
    def __init__(self, record: SandboxRecord) -> None:
        self.record = record
        #: None while it is paused, and as soon as it begins to pause or to end.
        self.run: Run | None = None
        #: Held for each change of its state.
        self.turn = asyncio.Lock()
        self.timer: asyncio.TimerHandle | None = None

    @property
    def due(self) -> datetime | None:
        """When it times out or, if it is paused, when it is deleted."""
        if self.run:
            return self.record.ends
        return self.record.ends + timedelta(seconds=self.record.retention) if self.record.retention else None


class Fleet:
    """A method that takes a `Sandbox` is called within `holding`."""

    def __init__(self, system: System, store: Store, templates: Mapping[str, Machine], max_running: int) -> None:
        self.store = store
        self.templates = templates
        self.snapshots = Snapshots(store)
        self.by_id = {each.id: Sandbox(each) for each in store.load(SandboxRecord)}
        self._system = system
        self._max_running = max_running
        self._by_box: dict[str, Sandbox] = {}
        self._starting = 0
        self._closing = False
        self._crashes: dict[str, str] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._in_background(self._notice_exits())
        self._in_background(self.snapshots.keep_sweeping())
        for sandbox in self.by_id.values():
            self._set_timer(sandbox)

    def find(self, sandbox_id: str) -> Sandbox:
        if sandbox_id not in self.by_id:
            raise Refusal(404, f"The sandbox {sandbox_id} was not found: {self._crashes.get(sandbox_id, _GONE)}")
        return self.by_id[sandbox_id]

    @asynccontextmanager
    async def holding(self, sandbox_id: str) -> AsyncIterator[Sandbox]:
        async with self.find(sandbox_id).turn:
            yield self.find(sandbox_id)

    async def reach(self, sandbox_id: str) -> tuple[SandboxRecord, Run]:
        """A sandbox that runs, for a request to it. One that resumes by itself does so now."""
        sandbox = self.by_id.get(sandbox_id)
        if sandbox and not sandbox.run and sandbox.record.auto_resume:
            async with sandbox.turn:
                if sandbox_id in self.by_id and not sandbox.run and sandbox.record.contents.memory:
                    await self.resume(sandbox, sandbox.record.timeout)
        if sandbox and sandbox.run:
            return sandbox.record, sandbox.run
        raise not_running(sandbox_id, _PAUSED if sandbox_id in self.by_id else self._crashes.get(sandbox_id, _GONE))

    def machine(self, contents: Contents, egress: Egress) -> Machine:
        if contents.template not in self.templates:
            raise Refusal(404, f"The template '{contents.template}' was not found; try {', '.join(self.templates)}")
        return narrowed(self.templates[contents.template], egress)

    async def create(self, record: SandboxRecord) -> Sandbox:
        sandbox = Sandbox(record)
        with self._room(1, new=True):
            await self._start(sandbox, record.id, record.contents, record.timeout)
        return sandbox

    async def resume(self, sandbox: Sandbox, timeout: float, *, memory: bool = True) -> None:
        contents = sandbox.record.contents
        with self._room(1, new=False):
            # Each box has a name of its own, so that news of the last one's exit is not taken for this one's.
            name = f"{sandbox.record.id}.{secrets.token_hex(2)}"
            await self._start(sandbox, name, replace(contents, memory=memory and contents.memory), timeout)

    async def fork(self, sandbox: Sandbox, count: int, timeout: int) -> list[Sandbox]:
        with self._room(count, new=True):
            copies, forks = await running(sandbox).box.aio.fork(count), []
            self._check_open()  # Nothing would pause them now.
            for box in copies:
                record = replace(sandbox.record, id=new_id(), started=now(), timeout=timeout, own_snapshot=None)
                forks.append(Sandbox(record))
                self._admit(forks[-1], box, timeout)
        return forks

    async def pause(self, sandbox: Sandbox, *, memory: bool = True) -> None:
        """If it fails, the sandbox runs on."""
        run, record = running(sandbox), sandbox.record
        # Requests end first. One that succeeded after the snapshot would be undone by the resume.
        sandbox.run = None
        run.interrupt(not_running(record.id, _PAUSED))
        try:
            snapshot = (await run.box.aio.snapshot()).id
            contents = replace(record.contents, snapshot=snapshot, memory=memory)
            paused = replace(record, contents=contents, own_snapshot=snapshot, ends=now())
            await in_thread(lambda: self.store.change([paused, *_own_snapshot(record)], []))
        except Exception:
            sandbox.run = run
            raise
        sandbox.record = paused
        self._set_timer(sandbox)
        await self._stop(run)

    async def kill(self, sandbox: Sandbox) -> None:
        record, run, sandbox.run = sandbox.record, sandbox.run, None
        del self.by_id[record.id]
        self._set_timer(sandbox)
        if run:
            run.interrupt(not_running(record.id, self._crashes.get(record.id, _GONE)))
            await self._stop(run)
        if record.own_snapshot:
            await in_thread(lambda: self.store.change([*_own_snapshot(record)], [record]))

    async def amend(self, sandbox: Sandbox, **changes: Any) -> None:
        """Change its record, on the disk too if it is paused."""
        if not sandbox.run:
            await in_thread(lambda: self.store.change([replace(sandbox.record, **changes)], []))
        for name, value in changes.items():  # In place, since requests that are under way hold the record.
            setattr(sandbox.record, name, value)
        self._set_timer(sandbox)

    async def close(self) -> None:
        """Pause all that run, and start no more."""
        self._closing = True
        at_once = asyncio.Semaphore(_PAUSES_AT_ONCE)

        async def pause(sandbox: Sandbox) -> None:
            async with at_once, sandbox.turn:
                try:
                    if sandbox.run:
                        await self.pause(sandbox)
                except Exception as error:
                    log.error("the sandbox %s cannot be paused, and is lost: %s", sandbox.record.id, error)

        await asyncio.gather(*map(pause, self.by_id.values()))
        await self.snapshots.sweep(self.store.load(Unwanted))

    @contextmanager
    def _room(self, count: int, *, new: bool) -> Iterator[None]:
        self._check_open()
        if len(self._by_box) + self._starting + count > self._max_running:
            raise Refusal(429, f"This server may run {self._max_running} sandboxes at once (--max-sandboxes)")
        if new and len(self.by_id) + self._starting + count > MAX_SANDBOXES:
            raise Refusal(429, f"This server may keep {MAX_SANDBOXES} sandboxes, running or paused")
        self._starting += count
        try:
            yield
        finally:
            self._starting -= count

    def _check_open(self) -> None:
        if self._closing:
            raise Refusal(503, "The server is stopping")

    async def _start(self, sandbox: Sandbox, name: str, contents: Contents, timeout: float) -> None:
        machine = self.machine(contents, sandbox.record.egress)
        box = await in_thread(lambda: boxes.start_with(self._system, name, machine, contents))
        if sandbox.record.id not in self.by_id:
            self._check_open()  # Nothing would pause it now.
        self._admit(sandbox, box, timeout)

    def _admit(self, sandbox: Sandbox, box: BoxRef, timeout: float) -> None:
        record = sandbox.record
        sandbox.run = Run(box, str(self.templates[record.contents.template].user))
        record.ends = now() + timedelta(seconds=timeout)
        self.by_id[record.id] = self._by_box[box.name] = sandbox
        self._set_timer(sandbox)

    async def _stop(self, run: Run) -> None:
        try:
            await in_thread(lambda: boxes.stop(self._system, run.box.name))
        finally:
            del self._by_box[run.box.name]

    def _set_timer(self, sandbox: Sandbox, at_least: float = 0) -> None:
        if sandbox.timer:
            sandbox.timer.cancel()
        if sandbox.due and sandbox.record.id in self.by_id:
            seconds = max(at_least, (sandbox.due - now()).total_seconds())
            loop = asyncio.get_running_loop()
            sandbox.timer = loop.call_later(seconds, lambda: self._in_background(self._expire(sandbox)))

    async def _expire(self, sandbox: Sandbox) -> None:
        async with sandbox.turn:
            record = sandbox.record
            try:
                if record.id not in self.by_id or not sandbox.due or sandbox.due > now():
                    self._set_timer(sandbox)
                elif sandbox.run and record.auto_pause:
                    await self.pause(sandbox, memory=record.auto_pause_memory)
                else:
                    await self.kill(sandbox)
            except Exception as error:
                log.warning("the sandbox %s has timed out, but cannot be put away yet: %s", record.id, error)
                self._set_timer(sandbox, _RETRY_SECONDS)

    async def _notice_exits(self) -> None:
        async with self._system.subscribe("system.exited") as exits:
            async for event in exits:
                name, cause, error = (event.data[key] for key in ("name", "cause", "error"))
                if sandbox := self._by_box.get(name):
                    why = f"its machine ended with the cause {cause}" + (f" ({error[:500]})" if error else "")
                    self._in_background(self._bury(sandbox, name, why))

    async def _bury(self, sandbox: Sandbox, name: str, why: str) -> None:
        async with sandbox.turn:
            if sandbox.run and sandbox.run.box.name == name:
                self._crashes[sandbox.record.id] = why
                if len(self._crashes) > _REMEMBERED_CRASHES:
                    del self._crashes[next(iter(self._crashes))]
                await self.kill(sandbox)

    def _in_background(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)


def running(sandbox: Sandbox) -> Run:
    if sandbox.run is None:
        raise Refusal(409, f"The sandbox {sandbox.record.id} is paused")
    return sandbox.run


def _own_snapshot(record: SandboxRecord) -> list[Unwanted]:
    return [Unwanted(record.own_snapshot)] if record.own_snapshot else []
