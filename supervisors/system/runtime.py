"""The life of one system, from its first machine to its last."""

from __future__ import annotations

import atexit
import functools
import os
import sys
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

from boxwood.actors import futures
from boxwood.actors.errors import GaveUp, StartFailed
from boxwood.actors.host.cells import thread_cell
from boxwood.actors.host.cells.host_context import HostContext
from boxwood.actors.host.checkpoints.store import Checkpoints
from boxwood.actors.host.mail.address import Address
from boxwood.actors.host.mail.router import Router
from boxwood.actors.host.mail.timers import Timers
from boxwood.machines.cache import home
from boxwood.supervisors.addresses import subtree
from boxwood.supervisors.connect import session
from boxwood.supervisors.control import protocol, server
from boxwood.supervisors.control.operations import Operations
from boxwood.supervisors.control.peer import Peer
from boxwood.supervisors.declarations import Supervisor
from boxwood.supervisors.observing import metrics
from boxwood.supervisors.parent_cell import ParentCell
from boxwood.supervisors.system.cell_factory import CellFactory
from boxwood.supervisors.system.copier import BoxCopier
from boxwood.supervisors.top_cell import TopCell
from boxwood.transport.exit import Exit, is_clean


class Runtime:
    def __init__(
        self,
        tree: Supervisor,
        isolation: Literal["vm", "process"],
        state_dir: Path | None,
        system: object,
        cluster: str | None,
        metrics_at: str | None,
    ) -> None:
        self._metrics_at = None if metrics_at is None else metrics.endpoint(metrics_at)
        self._servers = ExitStack()
        state_dir = (state_dir or home.state_dir()).absolute()
        with ExitStack() as unless_made:
            timers = Timers()
            try:
                checkpoints = Checkpoints(state_dir, tree.name)
                unless_made.callback(checkpoints.close)
                timers.start()
            except RuntimeError as error:  # The process is out of threads.
                raise StartFailed(f"{tree.name} failed to start: {error}") from None
            unless_made.callback(timers.close)
            self.router = Router(checkpoints, timers)
            if "opentelemetry.trace" in sys.modules:  # A program that has not imported it has no tracer provider.
                from boxwood.supervisors.observing import tracing

                self.router.tracer = tracing.tracer_for(self.router, tree.name)
            self.cell_factory = CellFactory(self.router, tree.name, isolation, state_dir, system, cluster)
            self._top = TopCell(self.cell_factory, tree)
            unless_made.pop_all()
        self.router.copier = functools.partial(BoxCopier, self.cell_factory)
        #: Resolves when the tree has ended and nothing of it is left.
        self.finished: Future[Exit | GaveUp | StartFailed] = Future()
        self._tree = tree
        self._outside = HostContext(self.router)
        self._top.exited.add_done_callback(lambda _: self._clean_up())
        self._pid = os.getpid()
        atexit.register(self._at_exit)

    @property
    def context(self) -> HostContext:
        """An actor that goes through `self.system` is still that actor."""
        own = thread_cell.current.context
        return own if own and own.router is self.router else self._outside

    @property
    def called_from_inside(self) -> bool:
        return self.context is not self._outside

    def start(self) -> None:
        """Returns when every child has started. If it raises, nothing is left running."""
        try:
            if self._metrics_at:
                self._servers.enter_context(metrics.serving(self.router, self._tree.name, *self._metrics_at))
            self.cell_factory.prepare(self._tree)
            self.cell_factory.furnish(self._tree, self.router.find(self._tree.name))
            if stored := self.cell_factory.stored:
                stored.warn_of_unclaimed()
            self.cell_factory.reserve(self._tree)
            serve_connection = functools.partial(session.serve, self.router)
            operations = Operations(self, self._top, serve_connection, self._class_of, self._manage_state)
            self._servers.enter_context(server.serving(self._tree.name, operations.carry_out))
            self._top.launch()
            if self._top.ready.result() is None:
                return
        except BaseException:
            self.stop()
            raise
        outcome = self.finished.result()
        if isinstance(outcome, StartFailed):
            raise outcome
        if isinstance(outcome, Exit) and not is_clean(outcome):
            raise StartFailed(f"{self._tree.name} failed to start: {outcome}", outcome)

    def abandon_start(self) -> None:
        """From another thread, while `start` runs: start no more children, and stop the rest. It does not wait."""
        self._top.stop_tree()

    def stop(self) -> None:
        if self._top.address.cell is None:
            self._top.end(Exit("shutdown"))
        self._top.stop_tree()
        if self.called_from_inside:
            return  # The tree cannot stop until the calling hook returns.
        try:
            self.finished.result()
        except BaseException:  # A second Ctrl-C: the user will not wait for an orderly stop.
            self._top.kill(Exit("killed", 1))
            self.finished.result()
            raise

    def _class_of(self, address: Address) -> type | None:
        """None for a supervisor, or while its own supervisor is down."""
        if address.parent and address.is_key:
            address = address.parent
        parent = address.parent and address.parent.cell
        slot = parent.slots.get(address.name) if isinstance(parent, ParentCell) else None
        if slot is None or isinstance(slot.declaration, Supervisor):
            return None
        return self.cell_factory.latest(slot.declaration).cls

    def _manage_state(self, request: protocol.Keys | protocol.DeadLetters, peer: Peer) -> None:
        from boxwood.supervisors.system import state_operations

        state_operations.carry_out(self, self.cell_factory.stored, request, peer)

    def _clean_up(self) -> None:
        atexit.unregister(self._at_exit)
        with ExitStack() as last_first:
            last_first.callback(futures.resolve, self.finished, self._top.outcome or self._top.exited.result())
            last_first.callback(self._servers.close)
            last_first.callback(self.router.shut)
            last_first.callback(self.cell_factory.close)
            for address in subtree(self._top.address):
                self.router.close(address)

    def _at_exit(self) -> None:
        if os.getpid() == self._pid:
            self.stop()
