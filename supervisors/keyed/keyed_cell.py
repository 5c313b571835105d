"""The cell of a `Keyed`: wakes the keys that have work, and puts others to sleep."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass

from boxwood.actors import futures
from boxwood.actors.errors import NoSuchActor, StartFailed
from boxwood.actors.host.cells.cell import Cell
from boxwood.actors.host.cells.worker import Worker
from boxwood.actors.host.mail.address import Address
from boxwood.actors.host.mail.timers import Timer
from boxwood.actors.host.reporting.journal import log
from boxwood.supervisors import decisions, policy
from boxwood.supervisors.commands import Commands
from boxwood.supervisors.declarations import Backoff, Keyed
from boxwood.supervisors.keyed.directory import Directory, Key
from boxwood.supervisors.keyed.machine_cell import MachineCell
from boxwood.supervisors.parent_cell import ParentCell, Slot, WorkerFactory
from boxwood.supervisors.procedures import Procedure
from boxwood.transport.exit import Exit, is_clean

#: After so many starts in a row in which a key gets nothing done, all who wait for it get an error.
MAX_FAILURES = 3
#: A key that is never idle gives up its place after this long, if another has waited as long.
TURN_SECONDS = 5.0

# For a key that has stored mail and cannot start.
_BACKOFF = Backoff(1, 60)
# Whoever has waited for a key to run has this long to begin its command.
_SUMMONS_SECONDS = 0.25
_SHORTEST_LOOK_SECONDS, _LONGEST_LOOK_SECONDS = 0.02, 0.25


@dataclass(eq=False)
class _Place(Slot):
    """That of a key which is awake."""

    address: Key
    woken_at: float = 0
    idle_since: float = 0
    #: How many messages it had handled by then. None until it has first been idle.
    handled: int | None = None
    is_deleted: bool = False


class KeyedCell(ParentCell):
    slots: dict[str, _Place]  # type: ignore[assignment]

    def __init__(self, cell_factory: WorkerFactory, keyed: Keyed, address: Address) -> None:
        super().__init__(cell_factory, address, [], keyed.restart)
        assert isinstance(address.mailbox, Directory)
        self._keyed, self._directory = keyed, address.mailbox
        self._commands = Commands(self)
        self._look_is_posted = False
        self._next_look: Timer | None = None
        self._nobody_waits: Future[None] | None = None

    def make_cell(self, slot: Slot) -> Cell:
        assert isinstance(slot, _Place)
        cell = self.cell_factory.worker(self._keyed, slot.address)
        cell.on_idle, slot.handled = functools.partial(self._note_idle, slot), None
        return cell

    def start_groups(self) -> Iterable[list[Slot]]:
        return []

    def stop_groups(self) -> Iterable[list[Slot]]:
        return [list(self.slots.values())]

    def on_start(self) -> None:
        super().on_start()
        self._directory.attach(self._look_soon)
        self._commands.obey()
        self._look()

    def shut_down(self, *, drain: bool, final: bool | None = None) -> None:
        """With `drain`, keys that wait for a place still get their turn, if that does not take too long."""
        stop = functools.partial(super().shut_down, drain=drain, final=final)

        def after_the_queue() -> None:
            served = self._nobody_waits = self._nobody_waits or Future()
            seconds = self._keyed.shutdown_timeout / (2 if self._keyed.durable else 1)
            self.router.timers.resolve_within(seconds, served).add_done_callback(lambda _: stop())
            self._look()

        if drain:
            self.post(after_the_queue)
        else:
            stop()

    def retire(self, slot: Slot, *, forget: bool = False) -> None:
        self.router.close(slot.address)

    def release(self, exit: Exit) -> None:
        self._commands.close()
        self._directory.attach(None)
        if self._next_look:
            self._next_look.cancel()
        super().release(exit)
        for key in list(self._directory.awake):
            self._directory.put_to_sleep(key)

    def sleep(self, key: Key) -> Future[None]:
        place = self.slots.get(key.name)
        if not (place and isinstance(cell := place.cell, Worker)):
            return futures.resolved(None)
        asleep: Future[None] = Future()
        if isinstance(cell, MachineCell):
            cell.sleepers.append(asleep)
        cell.retire()
        # Posted twice, so as to come after the notice of its exit.
        cell.exited.add_done_callback(lambda _: self.post(lambda: self.post(lambda: futures.resolve(asleep, None))))
        self.exited.add_done_callback(lambda _: futures.resolve(asleep, None))
        return asleep

    def delete(self, key: Key) -> Future[None]:
        if place := self.slots.get(key.name):
            place.is_deleted = True
            if place.cell:
                place.cell.kill(Exit("shutdown"))
        return self.procedures.run(key.name, self._delete(key))

    def _delete(self, key: Key) -> Procedure[None]:
        if place := self.slots.get(key.name):
            yield from self.stop_slot(place, drain=False, final=False)
            del self.slots[key.name]
        self._directory.take_out(key)
        key.turn_away(self.router, NoSuchActor(f"{key.name} has been deleted"))
        erased = self._directory.state.delete(key.name)
        yield erased
        key.failures, key.last_exit = 0, None
        self._directory.put_to_sleep(key)
        self._look_soon()
        erased.result()

    def _look_soon(self) -> None:
        if not self._look_is_posted:
            self._look_is_posted = True
            self.post(self._look)

    def _look(self) -> None:
        self._look_is_posted = False
        if self.outcome is not None:
            return
        while len(self.slots) < self._keyed.max_active and (key := self._directory.next_to_wake()):
            self._wake(key)
        if self._directory.waiting:
            self._make_room()
        elif self._nobody_waits:
            futures.resolve(self._nobody_waits, None)
        if self.slots and not self._next_look:
            seconds = min(_LONGEST_LOOK_SECONDS, max(_SHORTEST_LOOK_SECONDS, self._keyed.idle / 4))
            self._next_look = self.router.timers.after(seconds, lambda: self.post(self._retire_the_idle))

    def _wake(self, key: Key) -> None:
        place = self.slots[key.name] = _Place(self._keyed, key, woken_at=time.monotonic())
        self.router.register([key])
        self._directory.state.committer.submit(lambda database: database.add_key(key.name), lambda _: None, "wait")
        self.procedures.run(key.name, self._start(place))

    def _start(self, place: _Place) -> Procedure[None]:
        if not place.is_deleted and (failure := (yield from self.start_slot(place))):
            yield from self._see_to_end(place, failure)

    def _on_exit(self, slot: Slot, cell: Cell) -> Procedure[None]:
        assert isinstance(slot, _Place)
        if slot.cell is cell:
            slot.cell = None
            yield from self._see_to_end(slot, None)

    def _see_to_end(self, place: _Place, failure: StartFailed | None) -> Procedure[None]:
        key, cell = place.address, place.address.cell
        assert isinstance(cell, Cell)
        exit = cell.exited.result()
        has_failed = not _made_headway(cell) and (not is_clean(exit) or key.has_work)
        key.failures = key.failures + 1 if has_failed else 0
        crashed = not is_clean(exit) and policy.restart_due(self._keyed.restart, exit)
        if place.is_deleted:
            place.report(decisions.WAS_STOPPING)
        elif key.failures >= MAX_FAILURES or (isinstance(cell, MachineCell) and cell.cannot_wake):
            place.report(decisions.GIVES_UP_ON_KEY)
            self._give_up(place, failure or StartFailed(self.one_line(f"{key.name} keeps ending: {exit}"), exit))
        elif failure or cell.replaced or (crashed and not self._directory.waiting):
            place.report(decisions.restarts(None, 0, []))
            self.address.restarts += 1
            yield from self._start(place)
        else:
            place.report(decisions.LETS_KEY_SLEEP)
            self._free(place)

    def _give_up(self, place: _Place, error: StartFailed) -> None:
        key = place.address
        headline = str(error).partition("\n")[0]
        key.journal.note(logging.ERROR, headline)
        log.error("%s", headline, extra={"actor": key.name})
        key.turn_away(self.router, error)
        self._free(place, policy.delay(_BACKOFF, max(1, key.failures - MAX_FAILURES + 1)) if key.has_work else 0)

    def _free(self, place: _Place, retry_seconds: float = 0) -> None:
        del self.slots[place.address.name]
        self._directory.put_to_sleep(place.address, retry_seconds=retry_seconds)
        self._look_soon()

    def _note_idle(self, place: _Place) -> None:
        """On the key's own thread."""
        if place.handled != place.address.handled:
            place.idle_since, place.handled = time.monotonic(), place.address.handled
            if self._directory.waiting:
                self._look_soon()

    def _retire_the_idle(self) -> None:
        self._next_look, now = None, time.monotonic()
        for place, cell in self._running() if self.outcome is None else ():
            if (
                _is_idle(place, cell, now)
                and now - max(place.idle_since, place.address.summoned_at) >= self._keyed.idle
            ):
                cell.retire()
        self._look()

    def _make_room(self) -> None:
        """Those that have been idle longest go first."""
        leaving = sum(place.cell.retired for place in self.slots.values() if place.cell)
        if (needed := self._directory.waiting - leaving) <= 0:
            return
        now, running = time.monotonic(), sorted(self._running(), key=lambda each: each[0].idle_since)
        chosen = [cell for place, cell in running if _is_idle(place, cell, now)]
        if not (chosen or leaving) and self._directory.longest_wait() > TURN_SECONDS:
            busy = [(place.woken_at, cell) for place, cell in running if cell.handled_count and not _is_in_use(cell)]
            chosen = [cell for woken_at, cell in busy if now - woken_at > TURN_SECONDS]
        for cell in chosen[:needed]:
            cell.retire()

    def _running(self) -> list[tuple[_Place, Worker]]:
        """Those that could be told to sleep."""
        cells = ((place, place.cell) for place in self.slots.values())
        return [
            (place, cell)
            for place, cell in cells
            if isinstance(cell, Worker) and cell.started_at and not (cell.retired or cell.stopping or cell.exit)
            if not (isinstance(cell, MachineCell) and cell.has_just_failed_to_store)
        ]


def _is_idle(place: _Place, cell: Worker, now: float) -> bool:
    key = place.address
    if _is_in_use(cell):
        place.idle_since = now
        return False
    is_quiet = place.handled == key.handled and not (cell.in_hand or key.has_work)
    return is_quiet and not (key.summoned_at and now - max(key.summoned_at, cell.started_at or 0) < _SUMMONS_SECONDS)


def _is_in_use(cell: Worker) -> bool:
    return cell.guest is not None and cell.guest.in_use


def _made_headway(cell: Cell) -> bool:
    if cell.started_at is None:
        return False
    has_handled = isinstance(cell, Worker) and cell.handled_count > 0
    ran_long = time.monotonic() - cell.started_at > TURN_SECONDS
    return has_handled or ran_long or cell.had_message or cell.retired or cell.replaced
