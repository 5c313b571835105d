"""A box's cell whose machine can be copied or replaced.

The caller puts an errand in the mailbox: a function that is called with the cell, between two messages.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from boxwood.actors import futures
from boxwood.actors.errors import BoxwoodError, SnapshotFailed
from boxwood.actors.host.box.backend import Occupant, Origin, RunningMachine, discard
from boxwood.actors.host.box.box_cell import ActorStart, BoxCell
from boxwood.actors.host.box.capture import Capture
from boxwood.actors.host.box.states import State
from boxwood.actors.host.cells.worker import Turn
from boxwood.actors.host.mail.mailbox import Letter
from boxwood.transport.control import (
    Suspended,
)
from boxwood.transport.exit import Exit
from boxwood.transport.frames import Held

T = TypeVar("T")


class CopyableCell(BoxCell):
    _capture: Capture | None = None
    _restoring: Future[None] | None = None
    #: Nothing more is taken until it is over, and it begins when nothing else is in hand.
    _errand: Turn | None = None

    def take(self) -> Turn | None:
        if self._errand is None:
            return super().take()
        for source in self._sources:  # Another member of its pool may take what has woken this one.
            source.mailbox.leave(self.wake)
        return None

    def work(self) -> None:
        if self._errand and self._state is State.RUNNING:
            self._try_errand(self._errand)
        super().work()

    def runs_a_hook(self, letter: Letter) -> bool:
        return not callable(letter.delivery)

    def started(self) -> None:
        if self._restoring:
            self.time_step(self.options.handler_timeout, "on_ready ran past its handler_timeout")
            futures.resolve(self._restoring, None)
        else:
            super().started()

    def capture(self, answer: Future[tuple[Origin, Occupant]]) -> None:
        """Copy the machine."""

        def conclude(origin: Origin) -> None:
            self._go_on()
            futures.resolve(answer, (origin, self._actor_start.occupant))
            self._end_errand()

        self._while_still(self._links.machine.capture, conclude, self._fail_errand)

    def reboot(self, boot: Callable[[Origin], tuple[Future[RunningMachine], ActorStart]], answer: Future[None]) -> None:
        """Go on with the machine that `boot` makes from a copy. The old one writes nothing meanwhile."""
        machine = self._links.machine

        def copy_and_boot() -> tuple[Future[RunningMachine], ActorStart]:
            launched, actor_start = boot(machine.capture())
            self.exited.add_done_callback(lambda _: discard(launched))  # In case it ends before it takes this one.
            return launched, actor_start

        self._while_still(copy_and_boot, lambda booted: self.restore(*booted, answer), self._fail_errand)

    def restore(self, launched: Future[RunningMachine], actor_start: ActorStart, answer: Future[None]) -> None:
        """Go on with another machine. Nobody sees an exit, but the old machine's timers and jobs end."""
        self._links.close()
        self._heartbeat.stop()
        self._output.finish()
        self.context.revoke()
        self.context = self.make_context()
        # The errand stays in hand until the new machine's first `Done`.
        replaced, self._restoring, self._capture, self._errand = self._launching, answer, None, None
        assert self._jobs is not None
        connections = self._jobs.connections
        with self.lock:  # So that a command which comes now waits for the new machine.
            self._jobs.close(Exit("shutdown", 0, "it was restored to a snapshot"))
            self._expect(launched, actor_start)
            try:
                self._attach()
                if self._jobs and not self.exit:
                    self._jobs.connections.take_over(connections)
            finally:
                discard(replaced)

    def _deliver(self, turn: Turn) -> None:
        if self.runs_a_hook(turn.letter):
            super()._deliver(turn)
        else:
            assert turn.letter.answer is not None
            self._errand = turn
            turn.letter.answer.add_done_callback(lambda _: self.wake())  # Its caller may give up while it waits.
            self._try_errand(turn)

    def _try_errand(self, turn: Turn) -> None:
        letter, answer = turn.letter, turn.letter.answer
        assert answer is not None
        assert callable(letter.delivery)
        if answer.done() or (len(self.in_hand) == 1 and not answer.set_running_or_notify_cancel()):
            self._end_errand()
        elif answer.running():
            letter.attempts = self.options.redeliver  # It was meant for this machine, and not for a clean one.
            letter.delivery(self)

    def _hear_standstill(self, frame: Held | Suspended) -> None:
        if self._capture:
            self._capture.hear(frame)
        else:
            super()._hear_standstill(frame)

    def _while_still(
        self, work: Callable[[], T], conclude: Callable[[T], None], fail: Callable[[BaseException], None]
    ) -> None:
        """Suspend the guest, and do `work` on another thread. If that raises, the box goes on and `fail` is called."""

        def end(worked: Future[T]) -> None:
            if error := worked.exception():
                self._go_on()
                fail(error)
            else:
                conclude(worked.result())

        def begin() -> None:
            self.time_step(None)
            try:
                working = futures.in_background(work)
            except RuntimeError as error:  # The process is out of threads.
                working = futures.failed(SnapshotFailed(f"the machine cannot be copied: {error}"))
            working.add_done_callback(lambda worked: self.post(lambda: end(worked)))

        try:
            self._links.machine.check_room()
        except BoxwoodError as error:
            fail(error)
            return
        self.time_step(self.options.start_timeout, "it did not hold still to be copied within its start_timeout")
        assert self._jobs is not None
        self._state, self._capture = State.COPYING, Capture(self._links, self._jobs, self._heartbeat, begin)

    def _go_on(self) -> None:
        assert self._capture is not None
        self._capture.end()
        self._capture = None
        if self._state is State.COPYING:
            self._state = State.RUNNING

    def _fail_errand(self, error: BaseException) -> None:
        assert self._errand is not None
        assert self._errand.letter.answer is not None
        futures.fail(self._errand.letter.answer, error)
        self._end_errand()

    def _end_errand(self) -> None:
        assert self._errand is not None
        errand, self._errand = self._errand, None
        self.conclude(errand.number, b"")
        self.wake()
