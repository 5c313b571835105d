"""The cell of anything that has children: starts them in order, and stops them in reverse."""

from __future__ import annotations

import abc
import time
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Protocol

import msgspec

from boxwood.actors import futures
from boxwood.actors.errors import AlreadyStarted, BoxwoodError, GaveUp, NoSuchActor, StartFailed
from boxwood.actors.host.cells.cell import Cell, FailedCell
from boxwood.actors.host.cells.worker import Worker
from boxwood.actors.host.mail.address import Address
from boxwood.actors.host.mail.router import Router
from boxwood.actors.host.reporting.journal import with_details
from boxwood.actors.host.reporting.report import Decision, traceback_and_output
from boxwood.supervisors import decisions, policy
from boxwood.supervisors.addresses import subtree
from boxwood.supervisors.declarations import Child, Declaration, Keyed, Pool, Restart, Strategy
from boxwood.supervisors.procedures import Procedure, Procedures
from boxwood.transport.exit import Exit

# Threads that wait for the interpreter's lock each wake every 5 ms, so waking thousands at once
# costs their number squared. Giving up the lock now and then lets the first ones finish.
_STOPS_PER_BREATH = 8


class WorkerFactory(Protocol):
    """Gives a parent the cells of its actors and boxes."""

    router: Router

    def prepare(self, declaration: Declaration) -> None: ...

    def is_prepared(self, declaration: Declaration) -> bool: ...

    def worker(self, declaration: Child | Pool, address: Address) -> Worker: ...

    def keyed(self, declaration: Keyed, address: Address) -> Cell: ...

    def furnish(self, declaration: Declaration, address: Address) -> None:
        """Connect the new addresses of a prepared declaration to what is stored for them."""


@dataclass(eq=False)
class Slot:
    """One child's place under its parent."""

    declaration: Declaration
    address: Address
    added_later: bool = False
    #: The incarnation that the parent answers for. An exit of any other is stale.
    cell: Cell | None = None
    #: While a restart of this child is pending: all who wait to start with it.
    restarting: list[Slot] | None = None
    streak: int = 0

    def report(self, decision: Decision) -> None:
        """If the child's last incarnation crashed, this completes its report."""
        if self.address.cell:
            self.address.cell.file_report(decision)


class ParentCell(Cell):
    def __init__(
        self,
        cell_factory: WorkerFactory,
        address: Address,
        slots: Iterable[Slot],
        restart: Restart,
        strategy: Strategy = "one_for_one",
    ) -> None:
        super().__init__(cell_factory.router, address)
        self.cell_factory = cell_factory
        self.slots = {slot.address.name: slot for slot in slots}
        self.strategy = strategy
        self.procedures = Procedures(self.post)
        #: Why it is ending, once it is: for `System.wait`, or for whoever started it.
        self.outcome: Exit | GaveUp | StartFailed | None = None
        self._returns = restart == "permanent" and not (address.parent and address.parent.parent is None)
        self._killed: Exit | None = None

    @abc.abstractmethod
    def make_cell(self, slot: Slot) -> Cell: ...

    @abc.abstractmethod
    def start_groups(self) -> Iterable[list[Slot]]:
        """The children in starting order. Those in one list start together."""

    @abc.abstractmethod
    def stop_groups(self) -> Iterable[list[Slot]]: ...

    @abc.abstractmethod
    def _on_exit(self, slot: Slot, cell: Cell) -> Procedure[None]:
        """See to a child that had started, and has ended."""

    def restart_due(self, slot: Slot, cell: Cell) -> bool:
        return cell.retired or policy.restart_due(slot.declaration.restart, cell.exited.result())

    def kill(self, exit: Exit) -> None:
        self.post(lambda: self._kill(exit))

    def shut_down(self, *, drain: bool, final: bool | None = None) -> None:
        """`final` says that no restart will follow, so each child's mailbox closes as the child stops."""
        last = not (self._returns or self.replaced) if final is None else final
        self.post(lambda: self.wind_down(Exit("shutdown"), drain=drain, final=last))

    def lane(self, name: str) -> str:
        """Under one_for_one nothing ties two children, so a slow start holds up no other's restart."""
        return name if self.strategy == "one_for_one" else ""

    def on_start(self) -> None:
        try:
            self.router.register(subtree(self.address))  # Children that were deleted come back.
        except AlreadyStarted as error:
            self.wind_down(StartFailed(str(error)), drain=False, final=False)
            return
        before: Future[None] = futures.resolved(None)
        for group in self.start_groups():
            if self.outcome is None:
                started = [self.procedures.run(self.lane(s.address.name), self._first_start(s, before)) for s in group]
                before = futures.all_of(started)
        before.add_done_callback(lambda _: self.post(lambda: None if self.outcome else self.announce_start()))

    def release(self, exit: Exit) -> None:
        self.procedures.abandon(NoSuchActor(f"{self.address.name} has stopped"))
        for slot in list(self.slots.values()):
            if slot.cell:
                slot.cell.kill(exit)
            slot.report(decisions.IS_STOPPING)
            if slot.added_later:
                self.retire(slot, forget=True)
        self.slots.clear()
        super().release(exit)

    def start_slot(self, slot: Slot) -> Procedure[StartFailed | None]:
        slot.address.mailbox.reopen()
        cell = self._launch(slot)
        yield cell.ready
        if exit := cell.ready.result():
            slot.cell = None
            if isinstance(cell, ParentCell) and isinstance(cell.outcome, StartFailed):
                return cell.outcome
            return _start_failure(cell, exit)
        slot.restarting = None
        cell.exited.add_done_callback(lambda _: self.post(lambda: self._queue(slot, self._on_exit(slot, cell))))
        return None

    def stop_slot(
        self, slot: Slot, *, drain: bool, final: bool, decision: Decision = decisions.WAS_STOPPING
    ) -> Procedure[None]:
        slot.restarting = None
        if slot.address.kind in ("actor", "box") and drain and not slot.address.mailbox.closed:
            yield from self._drain(slot)
        elif cell := slot.cell:
            if isinstance(cell, ParentCell):
                cell.shut_down(drain=drain, final=final)
            else:
                cell.shut_down(drain=False)
            yield cell.exited
        slot.report(decision)
        slot.cell = None

    def retire(self, slot: Slot, *, forget: bool = False) -> None:
        """No restart is due. A temporary child also leaves the list, and frees its name."""
        forget = forget or slot.declaration.restart == "temporary"
        for address in subtree(slot.address):
            address.down_since = None
            self.router.close(address, forget=forget)
        if forget:
            self.slots.pop(slot.address.name, None)

    def wind_down(self, outcome: Exit | GaveUp | StartFailed, *, drain: bool, final: bool) -> None:
        """Abandon all other work, stop the children, and end."""
        if self.outcome is None:
            self.outcome, self.stopping = outcome, True
            self.procedures.abandon(NoSuchActor(f"{self.address.name} is stopping"))
            for slot in self.slots.values():
                slot.report(decisions.IS_STOPPING)
            self.procedures.run(None, self._stop_all(drain, final))

    def _launch(self, slot: Slot) -> Cell:
        try:
            cell = self.make_cell(slot)
        except (OSError, RuntimeError, MemoryError, BoxwoodError) as error:  # Out of descriptors, say.
            cell = FailedCell(self.router, slot.address, error)
        slot.cell = cell
        cell.launch()
        return cell

    def _queue(self, slot: Slot, procedure: Procedure[None]) -> None:
        if self.outcome is None:
            self.procedures.run(self.lane(slot.address.name), procedure)
        elif slot.cell and not slot.address.mailbox:  # With mail left, `_drain` may yet restart it.
            slot.report(decisions.IS_STOPPING)

    def _first_start(self, slot: Slot, before: Future[None]) -> Procedure[None]:
        yield before
        if failure := (yield from self.start_slot(slot)):
            slot.report(decisions.CANNOT_START)
            final = self.address.last_exit is None  # A first start is never tried again.
            if final:
                self.retire(slot)
            self.wind_down(failure, drain=final, final=final)

    def _drain(self, slot: Slot) -> Procedure[None]:
        """Stop a worker after its mail. If it is down, or goes down, with mail left, it gets restarts for that."""
        clock = self.router.timers.running_time
        flushed, began, cell = self.router.flushed(slot.address), clock(), slot.address.cell
        making_headway = True
        while isinstance(cell, Worker):
            left = cell.options.shutdown_timeout - (clock() - began)
            cell.stop_after(flushed, left)
            yield cell.exited
            overdue = clock() - began >= cell.options.shutdown_timeout
            if flushed.done() or overdue or self._killed or not self.restart_due(slot, cell):
                return
            if not (making_headway or cell.had_message or cell.handled_count):
                return
            making_headway = False
            slot.report(decisions.RESTARTS_FOR_MAIL)
            cell = self._launch(slot)

    def _stop_all(self, drain: bool, final: bool) -> Procedure[None]:
        def stop(slot: Slot) -> Procedure[None]:
            yield from self.stop_slot(slot, drain=drain, final=final)
            if final:
                self.retire(slot)

        for slot in list(self.slots.values()):
            if final and slot.address.cell is None:  # It never started, so nobody should wait for it.
                self.retire(slot)
        for group in self.stop_groups():
            stopping = []
            for slot in group:
                stopping.append(self.procedures.run(slot, stop(slot)))
                if len(stopping) % _STOPS_PER_BREATH == 0:
                    time.sleep(0)
            yield futures.all_of(stopping)
        if self._killed:
            self.end(self._killed)
        elif isinstance(self.outcome, Exit):
            self.end(Exit("shutdown"))
        else:
            self.end(Exit("shutdown", 1, str(self.outcome).partition("\n")[0]))

    def _kill(self, exit: Exit) -> None:
        self._killed = exit
        for slot in self.slots.values():
            if slot.cell:
                slot.cell.kill(exit)
        self.wind_down(exit, drain=False, final=False)


def _start_failure(cell: Cell, exit: Exit) -> StartFailed:
    secrecy = cell.router.secrecy.with_environment()
    traceback, _ = traceback_and_output(exit, cell.address.profile.sources, secrecy, cell.stuck_at)
    headline = secrecy.line(f"{cell.address.name} failed to start: {exit}")
    return StartFailed(with_details(headline, msgspec.structs.replace(exit, traceback=traceback)), exit)
