"""The cell of a supervisor, and the commands that manage its children at run time."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import Future

from boxwood.actors import futures
from boxwood.actors.errors import AlreadyStarted, NoSuchActor
from boxwood.actors.host.cells.cell import Cell
from boxwood.actors.host.mail.address import Address
from boxwood.supervisors import decisions, policy
from boxwood.supervisors.addresses import address_for, subtree
from boxwood.supervisors.commands import Commands
from boxwood.supervisors.declarations import Child, Declaration, Keyed, Pool, Supervisor, check_fits, is_significant
from boxwood.supervisors.parent_cell import Slot, WorkerFactory
from boxwood.supervisors.pool_cell import PoolCell
from boxwood.supervisors.procedures import Procedure
from boxwood.supervisors.restarting_cell import RestartingCell
from boxwood.supervisors.status import Status, status_of
from boxwood.transport.exit import Exit


class SupervisorCell(RestartingCell):
    def __init__(self, cell_factory: WorkerFactory, declaration: Supervisor, address: Address) -> None:
        super().__init__(
            cell_factory,
            address,
            map(Slot, declaration.children, address.members),
            declaration.restart,
            policy.Budget(declaration.max_restarts, declaration.restart_window),
            declaration.strategy,
            declaration.backoff,
        )
        self._declaration = declaration
        self._commands = Commands(self)

    def make_cell(self, slot: Slot) -> Cell:
        match slot.declaration:
            case Supervisor():
                return SupervisorCell(self.cell_factory, slot.declaration, slot.address)
            case Pool():
                return PoolCell(self.cell_factory, slot.declaration, slot.address)
            case Keyed():
                return self.cell_factory.keyed(slot.declaration, slot.address)
            case Child():
                return self.cell_factory.worker(slot.declaration, slot.address)

    def start_groups(self) -> Iterable[list[Slot]]:
        return [[slot] for slot in self.slots.values()]

    def stop_groups(self) -> Iterable[list[Slot]]:
        together = {slot for slot in self.slots.values() if slot.added_later and self.strategy == "one_for_one"}
        return [list(together), *([slot] for slot in reversed(self.slots.values()) if slot not in together)]

    def ends_with(self, slot: Slot) -> bool:
        if not is_significant(slot.declaration):
            return False
        others = (each for each in self.slots.values() if is_significant(each.declaration))
        others_remain = any(not each.address.mailbox.closed for each in others)
        return policy.shuts_down(self._declaration.auto_shutdown, others_remain=others_remain)

    def on_start(self) -> None:
        super().on_start()
        self._commands.obey()

    def release(self, exit: Exit) -> None:
        self._commands.close()
        super().release(exit)

    def children(self) -> Future[list[Status]]:
        return futures.resolved([status_of(slot.address) for slot in self.slots.values()])

    def start_child(self, child: Declaration, exist_ok: bool) -> Future[bool]:
        """False, with nothing done, if a child is to be added and the cell factory has yet to prepare it."""
        check_fits(child, self._declaration)
        return self.procedures.run(self.lane(child.name), self._start_child(child, exist_ok))

    def start_fork(self, fork: Child) -> Future[None]:
        address = address_for(fork, self.address)
        address.is_fork = True
        return self.procedures.run(self.lane(fork.name), self._add(fork, address))

    def drop_forks(self, names: Iterable[str]) -> Future[None]:
        """End them now, even those that are starting."""
        for name in names:
            if (slot := self.slots.get(name)) and slot.cell:
                slot.cell.kill(Exit("shutdown"))
        return futures.resolved(None)

    def stop_child(self, name: str) -> Future[None]:
        slot = self.slots.get(name)
        if slot and slot.restarting and slot.cell and not slot.cell.ready.done():
            slot.cell.shut_down(drain=False)  # Or this command would wait for a start that may hang.
        return self.procedures.run(self.lane(name), self._stop_child(name))

    def restart_child(self, name: str) -> Future[None]:
        return self.procedures.run(self.lane(name), self._restart_child(name))

    def delete_child(self, name: str) -> Future[None]:
        return self.procedures.run(self.lane(name), self._delete_child(name))

    def _start_child(self, child: Declaration, exist_ok: bool) -> Procedure[bool]:
        if existing := self.slots.get(child.name):
            stopped = existing.address.mailbox.closed
            if not exist_ok:
                state = "is stopped: restart or delete it" if stopped else "is running"
                raise AlreadyStarted(f"{self.address.name} already has a child {child.name!r}, which {state}")
            if stopped:
                yield from self._restart_child(child.name)
            return True
        address = address_for(child, self.address)
        self.router.check_free(subtree(address))
        if not self.cell_factory.is_prepared(child):
            return False
        self.cell_factory.furnish(child, address)
        yield from self._add(child, address)
        return True

    def _add(self, child: Declaration, address: Address) -> Procedure[None]:
        slot = Slot(child, address, added_later=True)
        self.router.register(subtree(slot.address))
        self.slots[child.name] = slot
        if failure := (yield from self.start_slot(slot)):
            self.retire(slot, forget=True)
            raise failure

    def _stop_child(self, name: str) -> Procedure[None]:
        slot = self._slot(name)
        waiting = slot.restarting or []
        yield from self.stop_slot(slot, drain=not waiting, final=True)
        for each in [slot, *waiting]:
            if each.cell is None:
                self.retire(each)

    def _restart_child(self, name: str) -> Procedure[None]:
        slot = self._stopped_slot(name)
        if failure := (yield from self.start_slot(slot)):
            slot.report(decisions.START_FAILED)
            self.retire(slot)
            raise failure

    def _delete_child(self, name: str) -> Procedure[None]:
        slot = self._stopped_slot(name)
        deleted = [
            (address.store or self.router.checkpoints).delete(address.name, fork=address.is_fork)
            for address in subtree(slot.address)
        ]
        yield futures.all_of(deleted)
        for each in deleted:
            each.result()
        self.retire(slot, forget=True)

    def _slot(self, name: str) -> Slot:
        if name not in self.slots:
            raise NoSuchActor(f"{self.address.name} has no child named {name!r}")
        return self.slots[name]

    def _stopped_slot(self, name: str) -> Slot:
        slot = self._slot(name)
        if not slot.address.mailbox.closed:
            raise AlreadyStarted(f"{name} is {status_of(slot.address).state}: call stop_child first")
        return slot
