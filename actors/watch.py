"""The changes in a folder of a box, as they happen."""

from __future__ import annotations

import threading
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, BinaryIO, Self, TypeVar

from boxwood.actors import answers, futures, lane_files, transfer
from boxwood.actors.answers import Change
from boxwood.actors.job import Deadline, Job
from boxwood.transport.answers import CaughtUp, Changed
from boxwood.transport.control import INPUT, OUTPUT, WatchFolder
from boxwood.transport.framing import ProtocolError, Unpacker

_MAX_FRAME_BYTES = 32 * 1024

T = TypeVar("T")
#: Work that yields whatever it must wait for, so that a thread and an event loop can both run it.
_Steps = Generator[BinaryIO | Future[int], None, T]


class Watch:
    """Iterating ends when it is closed, or when the folder has gone. Changes that are not read wait in the guest."""

    def __init__(self, job: Job, request: WatchFolder, box: str) -> None:
        """Returns once the guest is watching."""
        self._job, self._request, self._box = job, request, box
        self._input = lane_files.as_file(job.sockets[INPUT], "w")
        self._output = lane_files.as_file(job.sockets[OUTPUT], "r")
        self._unpacker: Unpacker[Changed | CaughtUp] = Unpacker(Changed | CaughtUp, _MAX_FRAME_BYTES)
        self._lock = threading.Lock()
        self._folder = ""
        #: The guest owes a `CaughtUp`.
        self._asked = True
        self._times_caught_up = 0
        try:
            _run(self._begin(), None)
        except BaseException:
            self.close()
            raise

    @property
    def aio(self) -> AsyncWatch:
        return AsyncWatch(self)

    def get(self, timeout: float | None = None) -> Change:
        """The next change. Raises `TimeoutError`, or `EOFError` if there can be no more."""
        return _run(self._get(), timeout)

    def drain(self) -> list[Change]:
        """The unread changes up to this moment. It does not wait for more."""
        return _run(self._drain(), None)

    def close(self) -> None:
        self._job.kill()
        with self._lock:
            lane_files.close_input(self._input)
            self._output.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Change:
        try:
            return self.get()
        except EOFError:
            raise StopIteration from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Change:
        try:
            return await self.aio.get()
        except EOFError:
            raise StopAsyncIteration from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def _begin(self) -> _Steps[None]:
        with suppress(EOFError):
            yield from self._next()
        if not self._folder:
            raise transfer.refused(self._box, ProtocolError("a watch did not begin"))

    def _get(self) -> _Steps[Change]:
        while (change := (yield from self._next())) is None:
            pass
        return change

    def _drain(self) -> _Steps[list[Change]]:
        changes: list[Change] = []
        budget = answers.Budget()
        with suppress(EOFError):
            for _ in range(1 + self._asked):  # The answer to an earlier drain, which was cut short, is out of date.
                self._ask()
                while budget.left > 0 and (change := (yield from self._next())):
                    changes.append(change)
                    budget.count(change.name, change.path, change.old_path or "")
        return changes

    def _ask(self) -> None:
        with self._lock, suppress(ConnectionError):
            if not (self._asked or self._input.closed):
                self._asked = True
                self._input.write(b"?")

    def _next(self) -> _Steps[Change | None]:
        """None stands for a `CaughtUp`, whichever task has read it."""
        before = self._times_caught_up
        while not self._output.closed:
            if self._times_caught_up != before:
                return None
            try:
                with self._lock:
                    if frame := self._unpacker.pop():
                        return self._accept(frame)
            except ProtocolError as error:
                self.close()
                raise transfer.refused(self._box, error) from None
            yield self._output
            with self._lock:
                self._unpacker.feed((data := lane_files.read_now(self._output)) or b"")
            if data == b"":
                yield self._job.ended
                if self._output.closed:
                    break
                if self._job.ended.done():
                    transfer.check_status(self._job.ended.result(), self._request, self._box)
                    break
        raise EOFError("the watch has ended")

    def _accept(self, frame: Changed | CaughtUp) -> Change | None:
        if isinstance(frame, Changed) and self._folder:
            return answers.change(self._folder, frame)
        if isinstance(frame, Changed) or not self._asked:
            raise ProtocolError(f"it sent {type(frame).__name__} out of turn")
        self._folder, self._asked = self._folder or answers.absolute_path(frame.folder), False
        self._times_caught_up += 1
        return None


def _run(steps: _Steps[T], timeout: float | None) -> T:
    deadline = Deadline(timeout)
    try:
        awaited = next(steps)
        while True:
            if isinstance(awaited, Future):
                with suppress(TimeoutError):
                    awaited.exception(deadline.left())
            else:
                with lane_files.copies([awaited]) as fds:
                    lane_files.wait_to_read(fds, deadline.left() if fds else 0)
            awaited = next(steps)
            _check(deadline, awaited, timeout)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]


async def _run_async(steps: _Steps[T], timeout: float | None) -> T:
    deadline = Deadline(timeout)
    try:
        awaited = next(steps)
        while True:
            if isinstance(awaited, Future):
                await futures.settled(awaited, deadline.left())
            else:
                await lane_files.readable([awaited], deadline.left())
            awaited = next(steps)
            _check(deadline, awaited, timeout)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]


def _check(deadline: Deadline, awaited: BinaryIO | Future[int], timeout: float | None) -> None:
    try:
        deadline.check(busy=isinstance(awaited, Future))
    except TimeoutError:
        raise TimeoutError(f"nothing changed in {timeout:g} s") from None


class AsyncWatch:
    def __init__(self, watch: Watch) -> None:
        self._watch = watch

    async def get(self, timeout: float | None = None) -> Change:
        return await _run_async(self._watch._get(), timeout)

    async def drain(self) -> list[Change]:
        return await _run_async(self._watch._drain(), None)


class StartingWatch:
    """What `aio.watch` gives: await it for the `Watch`, or use it in `async with`."""

    def __init__(self, start: Callable[[], Coroutine[Any, Any, Watch]]) -> None:
        self._start = start

    def __await__(self) -> Generator[Any, None, Watch]:
        return self._start().__await__()

    async def __aenter__(self) -> Watch:
        self._watch = await self._start()
        return self._watch

    async def __aexit__(self, *_: object) -> None:
        self._watch.close()
