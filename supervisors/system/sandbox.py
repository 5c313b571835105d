"""A box outside any tree, for commands and files."""

import asyncio
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from boxwood.actors import checks, futures
from boxwood.actors.actor import Box
from boxwood.actors.allow import ONLY_REPLY
from boxwood.actors.box_ref import BoxRef
from boxwood.actors.machine import Machine
from boxwood.supervisors.declarations import Child, Supervisor
from boxwood.supervisors.system.system import System, start

MAX_SANDBOX_NAME_CHARS = 200


class _Sandbox:
    _system: System

    def __init__(self, child: Child, state_dir: str | os.PathLike[str] | None) -> None:
        self._tree = Supervisor("sandboxes", [child])
        self._name = child.name
        self._state_dir = state_dir

    def __enter__(self) -> BoxRef:
        self._system = start(self._tree, state_dir=self._state_dir).__enter__()
        return self._system.ref(self._name)

    def __exit__(self, *_: object) -> None:
        self._system.stop()

    async def __aenter__(self) -> BoxRef:
        self._system = await start(self._tree, state_dir=self._state_dir).__aenter__()
        return self._system.ref(self._name)

    async def __aexit__(self, *_: object) -> None:
        await self._system.__aexit__()


class _NamedSandbox(_Sandbox):
    def __init__(self, name: str, child: Child, state_dir: str | os.PathLike[str] | None) -> None:
        super().__init__(child, state_dir)
        self._given_name, self._child = name, child
        self._stack = ExitStack()

    def __enter__(self) -> BoxRef:
        return self._stack.enter_context(self._running())

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    async def __aenter__(self) -> BoxRef:
        entering = futures.in_background(self.__enter__)
        try:
            return await asyncio.wrap_future(entering)
        except asyncio.CancelledError:
            entering.add_done_callback(lambda _: futures.in_background(self._stack.close))
            raise

    async def __aexit__(self, *_: object) -> None:
        await asyncio.wrap_future(futures.in_background(self._stack.close))

    @contextmanager
    def _running(self) -> Iterator[BoxRef]:
        from boxwood.machines.cache import home  # A guest imports this module too.
        from boxwood.supervisors.system.stored_sandbox import stored_sandbox

        state_dir = home.state_dir() if self._state_dir is None else Path(self._state_dir).expanduser()
        with (
            stored_sandbox(self._given_name, state_dir.absolute()) as stored,
            _Sandbox(stored.resuming(self._child), state_dir) as box,
        ):
            yield box
            stored.store(box)


def sandbox(
    machine: Machine | None = None,
    *,
    name: str | None = None,
    cls: type[Box] = Box,
    state_dir: str | os.PathLike[str] | None = None,
) -> _Sandbox:
    """`with boxwood.sandbox() as box:` gives a `BoxRef` to a fresh VM, and destroys it afterwards.

    It is not restarted: after a crash its calls raise, so that lost files are never a surprise.
    One with a `name` is stored when its block ends, and resumed by the next block with that name.
    That and its snapshots are kept in `state_dir`. `cls` is the actor that runs in it.
    """
    if name is not None and len(checks.name("name", name)) > MAX_SANDBOX_NAME_CHARS:
        raise ValueError(f"name may have {MAX_SANDBOX_NAME_CHARS} characters, not {len(name)}")
    box = "sandbox" if name is None else f"sandbox.{name}"
    child = Child(box, cls, machine=machine, restart="temporary", allow=ONLY_REPLY, shutdown_timeout=1)
    return _Sandbox(child, state_dir) if name is None else _NamedSandbox(name, child, state_dir)
