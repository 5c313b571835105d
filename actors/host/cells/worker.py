"""What the cells of actors and boxes share: the letters in hand, each under its own deadline."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from boxwood.actors import futures
from boxwood.actors.errors import ActorCrashed, BoxwoodError, from_wire
from boxwood.actors.host.cells.actor_context import ActorContext, exit_as_seen
from boxwood.actors.host.cells.cell import Cell
from boxwood.actors.host.mail.address import Address
from boxwood.actors.host.mail.mailbox import Letter
from boxwood.actors.host.mail.router import Router
from boxwood.actors.host.mail.spans import Handling
from boxwood.actors.host.mail.timers import Timer
from boxwood.actors.host.reporting.report import LostMessage
from boxwood.transport.exit import Exit
from boxwood.transport.frames import Abandon, Assign, Credit, Delivery, Done, Down, Invoke, Refusal


@dataclass(frozen=True)
class WorkerOptions:
    start_timeout: float
    shutdown_timeout: float
    handler_timeout: float | None
    redeliver: int
    max_messages: int | None


@dataclass(slots=True, eq=False)
class Turn:
    """A letter in hand, with all that is its alone."""

    number: int
    source: Address
    letter: Letter
    deadline: Timer | None = None
    handling: Handling | None = None


class Worker(Cell):
    def __init__(self, router: Router, address: Address, options: WorkerOptions) -> None:
        super().__init__(router, address)
        self.options = options
        self.context = self.make_context()
        self.handled_count = 0
        self._handled_before = address.handled
        # A pool's member has its own mailbox, for events and timers, ahead of the pool's.
        self._sources = [address, address.pool] if address.pool else [address]
        #: How many letters it may have in hand.
        self.slots = address.concurrency
        self.in_hand: dict[int, Turn] = {}
        #: The number of the turn that caused its crash, if that is known.
        self.culprit: int | None = None
        self._numbers = itertools.count()
        self._taken = 0
        # For what is no delivery: the start, `on_ready`, or holding still to be copied.
        self._step_deadline: Timer | None = None
        self._stop_deadlines: list[Timer] = []
        #: It missed a deadline and is being killed. Until then, nothing that it does counts.
        self.overdue = False
        #: Called whenever it finds that it has nothing to do.
        self.on_idle: Callable[[], object] | None = None

    def make_context(self) -> ActorContext:
        return ActorContext(self.router, self.address, self)

    @abc.abstractmethod
    def work(self) -> None:
        """On the cell's thread: there may be mail, or a stop."""

    @abc.abstractmethod
    def steer(self, frame: Credit | Abandon) -> None:
        """From any thread: pass this on to the handler."""

    @property
    def handling(self) -> Handling | None:
        turns = list(self.in_hand.values())
        return turns[0].handling if len(turns) == 1 else None

    def wake(self) -> None:
        self.post(self.work)

    def shut_down(self, *, drain: bool) -> None:
        self.stop_after(self.router.flushed(self.address) if drain else None, self.options.shutdown_timeout)

    def retire(self) -> None:
        """Take no more letters, and stop when those in hand have settled, however long they take."""
        self.retired = True
        self.wake()

    def stop_after(self, flushed: Future[None] | None, seconds: float) -> None:
        """Stop once `flushed` resolves. If that and `on_stop` take longer than `seconds`, kill."""
        limit = self.options.shutdown_timeout
        overdue = Exit("killed", 1, f"it did not stop within its shutdown_timeout of {limit:g} s")
        if seconds <= 0:
            self.kill(overdue)
            return
        self.time_stop(seconds, overdue)
        # The callback runs as the last letter settles, so before this cell can take another.
        (flushed or futures.resolved(None)).add_done_callback(lambda _: self._stop_now())

    def end_within(self, seconds: float, otherwise: Exit) -> None:
        with self.lock:
            if not self.exit:
                self._stop_deadlines.append(self._deadline(seconds, otherwise))

    def time_stop(self, seconds: float, overdue: Exit) -> None:
        """Start the clock for its `shutdown_timeout`."""
        self.end_within(seconds, overdue)

    def time_start(self) -> None:
        self.time_step(self.options.start_timeout, "it did not start within its start_timeout")

    def time_step(self, seconds: float | None, complaint: str = "") -> None:
        with self.lock:
            if self._step_deadline:
                self._step_deadline.cancel()
            self._step_deadline = None
            if seconds is not None and not self.exit:
                self._step_deadline = self._deadline(seconds, _timeout(complaint, seconds))

    def started(self) -> None:
        self.time_step(self.options.handler_timeout, "on_ready ran past its handler_timeout")
        if not self.overdue:
            self.announce_start()

    def runs_a_hook(self, letter: Letter) -> bool:
        return True

    def take(self) -> Turn | None:
        """The next letter, now in hand. If there is none, `work` is called when one comes."""
        turn = None
        with self.lock:
            closed = self.exit or self.overdue or self.stopping or self.retired or len(self.in_hand) >= self.slots
            for source in self._sources:
                counts = source is self._sources[-1]
                if closed or turn or (counts and self._taken == self.options.max_messages):
                    source.mailbox.leave(self.wake)
                elif letter := source.mailbox.take(self.wake, busy=bool(self.in_hand)):
                    self._taken += counts
                    letter.holder = self.address
                    turn = Turn(next(self._numbers), source, letter)
                    self.in_hand[turn.number] = turn
                    if self.options.handler_timeout and self.runs_a_hook(letter):
                        self._time_turn(turn)
                    if letter.trace:
                        turn.handling = letter.trace.take(self.address, letter.attempts + 1)
        if turn and type(turn.letter.delivery) is Down:
            self.context.release(turn.letter.delivery.handle)
        elif self.on_idle and not (self.in_hand or closed):
            self.on_idle()
        elif self.retired and not (self.in_hand or self.stopping):
            self.stop_retired()
        return turn

    def stop_retired(self) -> None:
        self.shut_down(drain=False)

    def assign(self, turn: Turn, delivery: Delivery) -> Assign | None:
        """If the host may have to name this delivery later, the frame for it. From now on `steer` may be called."""
        watched = type(delivery) is Invoke and delivery.cancellable
        if watched:
            if stream := turn.letter.stream:
                stream.on_credit = lambda items, size: self._steer(turn, Credit(turn.number, items, size))
            assert turn.letter.answer is not None
            turn.letter.answer.add_done_callback(lambda _: self._steer(turn, Abandon(turn.number)))
        return Assign(turn.number, delivery, self.slots > 1) if watched or self.slots > 1 else None

    def item(self, number: int, payload: bytes) -> None:
        with self.lock:  # Or a kill could take the stream for one that has not yielded, and deliver it again.
            if (turn := self.in_hand.get(number)) and (stream := turn.letter.stream) and not self.overdue:
                stream.put(payload)
                if self.options.handler_timeout:
                    self._time_turn(turn)

    def done(self, done: Done) -> None:
        """For `on_ready`, or for the only letter in hand."""
        self.conclude(next(iter(self.in_hand), -1), done.outcome, last=done.last)

    def handled(self, number: int, outcome: bytes | Refusal) -> None:
        self.conclude(number, outcome)
        self.wake()

    def conclude(self, number: int, outcome: bytes | Refusal | BoxwoodError, *, last: bool = False) -> None:
        with self.lock:
            if self.exit or self.overdue:
                return
            turn = self._end_turn(number)
            self.stopping |= last
            if turn is None:
                return
            source, letter = turn.source, turn.letter
            self.stopped_by_message = last or (self.slots > 1 and self.stopping)
            self.address.handled += 1
            self.handled_count += source is self._sources[-1]
            retires = self.handled_count == self.options.max_messages and not self.stopping
            self.retired |= retires
        result = from_wire(outcome) if isinstance(outcome, Refusal) else outcome
        if turn.handling:
            turn.handling.finish(None if isinstance(result, bytes) else result)
        if retires:
            self.shut_down(drain=False)
        self.settle(source, letter, result)

    def settle(self, source: Address, letter: Letter, result: bytes | BoxwoodError) -> None:
        """Give a letter its one outcome."""
        if not isinstance(result, bytes):
            self.router.refuse(source, letter, result)
        elif letter.answer:
            futures.resolve(letter.answer, result)
        source.mailbox.settle(letter)

    def release(self, exit: Exit) -> None:
        self.context.revoke()
        with self.lock:
            turns = [turn for number in list(self.in_hand) if (turn := self._end_turn(number))]
            self._end_turn(-1)
            for deadline in self._stop_deadlines:
                deadline.cancel()
        for source in self._sources:
            source.mailbox.leave(self.wake)
        self.had_message = bool(turns)
        # Newest first, since each that is to be delivered again goes to the head of its mailbox.
        losses = {turn: self._lose(turn.source, turn.letter, exit) for turn in reversed(turns)}
        blamed = min(turns, key=lambda turn: turn.number != self.culprit, default=None)
        trace_id = blamed.handling.trace_id if blamed and blamed.handling else None
        report = self.draft_report(
            exit, self.address.handled - self._handled_before, losses[blamed] if blamed else None, trace_id
        )
        for turn in turns:
            if turn.handling:
                turn.handling.crash(exit.cause, report)

    def _steer(self, turn: Turn, frame: Credit | Abandon) -> None:
        if self.in_hand.get(turn.number) is turn:
            with self.lock:
                if self.options.handler_timeout and turn.deadline is None:
                    self._time_turn(turn)
            self.steer(frame)

    def _time_turn(self, turn: Turn) -> None:
        """A stream's time starts again at each item, and stands still while it waits for its reader."""
        with self.lock:
            if turn.deadline:
                turn.deadline.cancel()
            turn.deadline = None
            if turn.number in self.in_hand and not (turn.letter.stream and turn.letter.stream.is_full):
                seconds = self.options.handler_timeout
                assert seconds is not None
                overdue = _timeout("a handler ran past its handler_timeout", seconds)
                turn.deadline = self._deadline(seconds, overdue, turn.number)

    def _lose(self, source: Address, letter: Letter, exit: Exit) -> LostMessage:
        letter.attempts += 1
        awaited = letter.answer is not None and not letter.answer.done()
        asked, allowed = letter.answer is not None, self.options.redeliver + 1
        lost = LostMessage(letter.delivery, asked, "dropped", letter.attempts, allowed, letter.excerpt)
        if not isinstance(letter.delivery, Down):  # That one was meant for this incarnation alone.
            letter.holder = None
            may_repeat = not (letter.stream and letter.stream.has_yielded)
            if may_repeat and letter.attempts <= self.options.redeliver and source.mailbox.put_back(letter):
                if letter.answer and letter.answer.done():  # Its asker gave up while it was in hand.
                    source.mailbox.withdraw(letter)
                return lost._replace(fate="redelivered") if awaited or not lost.asked else lost
            seen = exit_as_seen(exit, of=self.address, by_box=letter.from_box)
            self.settle(source, letter, ActorCrashed(f"{self.address.name} crashed: {exit}", seen))
            return lost._replace(fate="failed" if awaited else "dropped" if lost.asked else "dead_letter")
        source.mailbox.settle(letter)
        return lost

    def _stop_now(self) -> None:
        with self.lock:
            self.stopping = True
            still_starting = self.started_at is None
        if still_starting:
            self.kill(Exit("shutdown"))
        else:
            self.wake()

    def _end_turn(self, number: int) -> Turn | None:
        turn = self.in_hand.pop(number, None)
        if self.address.blocked_on and not self.in_hand:
            self.address.blocked_on = []
        if turn and turn.letter.stream:
            turn.letter.stream.on_credit = None
        if turn and turn.deadline:
            turn.deadline.cancel()
        if self._step_deadline:
            self.time_step(None)
        return turn

    def _deadline(self, seconds: float, exit: Exit, turn: int | None = None) -> Timer:
        """Make it and cancel it under the lock. Then it either kills before the next turn begins, or never."""

        def judge() -> None:
            with self.lock:
                if timer.cancelled or self.overdue:
                    return
                self.overdue, self.culprit = True, turn
            self.time_out(exit)

        timer = self.router.timers.deadline(seconds, lambda: self.after_listening(judge))
        return timer

    def time_out(self, exit: Exit) -> None:
        self.kill(exit)


def _timeout(complaint: str, seconds: float) -> Exit:
    return Exit("timeout", 1, f"{complaint} of {seconds:g} s")
