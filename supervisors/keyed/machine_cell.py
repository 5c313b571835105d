"""The cell of a key with `keep="machine"`. It starts from the key's stored machine, and stores it again to stop."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from concurrent.futures import Future

from boxwood.actors import futures
from boxwood.actors.errors import BoxwoodError, SnapshotFailed
from boxwood.actors.host.box.backend import Opened, RunningMachine
from boxwood.actors.host.box.box_cell import ActorStart
from boxwood.actors.host.box.copyable_cell import CopyableCell
from boxwood.actors.host.box.states import State
from boxwood.actors.host.cells.worker import Turn, WorkerOptions
from boxwood.actors.host.mail.address import Address
from boxwood.actors.host.mail.router import Router
from boxwood.supervisors.durable.records import Changes, StoredMachine
from boxwood.supervisors.durable.tree_state import TreeState
from boxwood.transport.exit import Exit
from boxwood.transport.frames import Call, FromActor, Resume
from boxwood.transport.requests import StopSelf

#: Begins a machine: a copy of the one given, or else a clean one.
Launch = Callable[[Opened | None], tuple[Future[RunningMachine], ActorStart]]

RETRY_SECONDS = 5.0


class MachineCell(CopyableCell):
    def __init__(
        self, router: Router, address: Address, options: WorkerOptions, launch: Launch, clean_start: ActorStart
    ) -> None:
        assert isinstance(address.store, TreeState)
        self._tree_state = address.store
        #: Its stored machine could not be opened.
        self.cannot_wake = False
        #: Those who wait for it to sleep. They fail if it cannot be stored.
        self.sleepers: list[Future[None]] = []
        self._woken: tuple[ActorStart, int | None] | None = None
        self._storing = self._stops_itself = False
        self._failed_at: float | None = None
        # Resolves once the latest snapshot has been recorded, or never will be.
        self._hand_over: Future[None] = Future()
        name = address.name
        super().__init__(
            router, address, options, lambda: futures.in_background(lambda: self._wake(name, launch)), clean_start
        )

    @property
    def has_just_failed_to_store(self) -> bool:
        return self._failed_at is not None and time.monotonic() - self._failed_at < RETRY_SECONDS

    def stop_after(self, flushed: Future[None] | None, seconds: float) -> None:
        """Mail gets half of the time. A kill would lose all that the machine has done since it was last stored."""
        settled = futures.all_of([flushed] if flushed else [])
        super().stop_after(self.router.timers.resolve_within(seconds / 2, settled), seconds)

    def time_stop(self, seconds: float, overdue: Exit) -> None:
        """The `shutdown_timeout` does not cut short the storing."""

        def kill_unless_storing() -> None:
            if not self._storing:
                self._conclude(overdue)

        timer = self.router.timers.deadline(seconds, lambda: self.post(kill_unless_storing))
        self.exited.add_done_callback(lambda _: timer.cancel())

    def take(self) -> Turn | None:
        return None if self._storing else super().take()

    def stop_retired(self) -> None:
        self.store()

    def release(self, exit: Exit) -> None:
        if exit.cause == "normal":  # Its actor's process has ended, so there is nothing to wake.
            self._record(None)
            self._tree_state.machines.release(None)
        super().release(exit)

    def store(self) -> None:
        """It holds still until the machine is on disk. Then it ends if it is to, and otherwise goes on."""
        if self._storing or self.exit or self._state is not State.RUNNING:
            return
        machines, machine, occupant = self._tree_state.machines, self._links.machine, self._actor_start.occupant
        name, handed_over = self.address.name, Future[None]()

        def save() -> str:
            snapshot = machines.save(name, machine.capture(), occupant)
            handed_over.add_done_callback(lambda _: machines.release(snapshot))
            return snapshot

        def conclude(snapshot: str) -> None:
            self._storing, self._failed_at = False, None
            self._record(snapshot)
            futures.resolve(handed_over, None)
            if self.retired or self.stopping:
                self._conclude(Exit("shutdown"))
            else:
                self._go_on()
                self.wake()

        self._storing, self._hand_over = True, handed_over
        self._while_still(save, conclude, self._fail_to_store)

    def on_last(self) -> None:
        futures.resolve(self._hand_over, None)
        super().on_last()

    def _record(self, snapshot: str | None) -> None:
        name, changes = self.address.name, Changes(machine=StoredMachine(snapshot, self._life()))
        self._tree_state.committer.submit(lambda each: each.apply(name, changes), lambda _: None, "wait", sync=True)

    def _life(self) -> int:
        """See `TimerId`. Only a durable key has timers that outlast its sleep."""
        return 0

    def _carry_on(self, life: int) -> None:
        """The actor in the stored machine carries on, with the life that it had."""

    def _fail_to_store(self, error: BaseException) -> None:
        text, is_first = self.one_line(error), self._failed_at is None
        self._storing, self._failed_at = False, time.monotonic()
        sleepers, self.sleepers = self.sleepers, []
        for sleeper in sleepers:
            futures.fail(sleeper, SnapshotFailed(f"{self.address.name} stays awake, since {text}"))
        if self.stopping:
            self._conclude(Exit("machine_failed", 1, f"its machine could not be stored: {text}"))
            return
        if is_first:
            self._log(logging.ERROR, f"stays awake, and will try again to store its machine: {text}")
        self.retired = False
        self.router.tell_awaiters(self.address)
        self.wake()

    def _wake(self, name: str, launch: Launch) -> RunningMachine:
        try:
            opened, life = self._tree_state.machines.open(name) or (None, None)
        except BoxwoodError:
            self.cannot_wake = True
            raise
        launching, actor_start = launch(opened)
        self._woken = (actor_start, life)
        return launching.result()

    def _attach(self) -> None:
        if woken := self._woken:
            (self._actor_start, life), self._woken = woken, None
            if life is not None and isinstance(self._actor_start.frame, Resume):
                self._carry_on(life)
            elif life is not None:
                self._log(logging.INFO, "starts anew among the files of its stored machine")
        super()._attach()

    def _obey(self, frame: FromActor) -> None:
        self._stops_itself |= type(frame) is Call and type(frame.request) is StopSelf
        super()._obey(frame)

    def _stop_actor(self) -> None:
        if self._stops_itself:
            super()._stop_actor()
        else:
            self.store()
