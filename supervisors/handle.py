"""A running supervisor, as a program manages it."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol, TypeVar, cast

from boxwood.actors import checks
from boxwood.actors.box_ref import BoxRef
from boxwood.actors.errors import NoSuchActor
from boxwood.actors.host.cells.host_context import HostContext
from boxwood.actors.host.mail.router import Router
from boxwood.supervisors import commands
from boxwood.supervisors.declarations import Declaration
from boxwood.supervisors.parent_cell import WorkerFactory
from boxwood.supervisors.status import Status
from boxwood.supervisors.supervisor_cell import SupervisorCell
from boxwood.supervisors.top_cell import TOP

T = TypeVar("T")


class RunningTree(Protocol):
    router: Router

    @property
    def cell_factory(self) -> WorkerFactory: ...

    @property
    def context(self) -> HostContext:
        """That of the code which is calling."""


class SupervisorHandle:
    """Good across the supervisor's restarts. Each method returns when its work is done."""

    def __init__(self, runtime: RunningTree, name: str) -> None:
        kind = runtime.router.find(checks.name("a supervisor's name", name)).kind
        if kind != "supervisor" or name == TOP:
            raise NoSuchActor(f"{name} is not a supervisor in this tree")
        self._runtime = runtime
        self.name = name

    def __repr__(self) -> str:
        return f"<supervisor {self.name}>"

    def start_child(self, child: Declaration, exist_ok: bool = False) -> BoxRef:
        """Add a child, last in the order, and start it.

        With `exist_ok`, a child that already has the name is kept, and started if it was stopped.
        """
        if not isinstance(child, Declaration):
            raise TypeError(f"child must be a Child, a Pool or a Supervisor, not {child!r}")
        # Preparing builds images and opens snapshots, so it is done only for a child that will be added.
        while not self._command(lambda cell: cell.start_child(child, exist_ok)):
            self._runtime.cell_factory.prepare(child)
        return cast(BoxRef, self._runtime.context.ref(child.name))  # As `System.ref` does.

    def stop_child(self, name: str) -> None:
        """Stop a child in order and keep it down. It stays listed, unless it is temporary."""
        checks.name("name", name)
        self._command(lambda cell: cell.stop_child(name))

    def restart_child(self, name: str) -> None:
        """Start a stopped child again, in its old place."""
        checks.name("name", name)
        self._command(lambda cell: cell.restart_child(name))

    def delete_child(self, name: str) -> None:
        """Remove a stopped child, and all that is stored of it."""
        checks.name("name", name)
        self._command(lambda cell: cell.delete_child(name))

    def children(self) -> list[Status]:
        """In starting order, stopped ones included."""
        return self._command(SupervisorCell.children)

    def _command(self, command: Callable[[SupervisorCell], Future[T]]) -> T:
        router = self._runtime.router
        self._runtime.context.check_alive()
        address = router.find(self.name)
        if address.kind != "supervisor":
            raise NoSuchActor(f"{self.name} is no longer a supervisor")
        answer = commands.give(router, address, command)
        try:
            return answer.result()
        finally:
            answer.cancel()  # After a Ctrl-C, say, a command that has not begun is dropped.
