"""Gathers what an incarnation does while it handles a message, and commits it with that message."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from boxwood.actors import futures
from boxwood.actors.errors import BoxwoodError, NoSuchActor
from boxwood.actors.host.mail.mailbox import Letter
from boxwood.actors.host.mail.router import ACCEPTED
from boxwood.supervisors.durable.committer import settle
from boxwood.supervisors.durable.durable_mailbox import DurableMailbox
from boxwood.supervisors.durable.records import Acceptance, Changes, Outcome, StoredMachine
from boxwood.supervisors.durable.tree_state import TreeState


class Handled(NamedTuple):
    mailbox: DurableMailbox
    letter: Letter
    outcome: Outcome


@dataclass
class Transaction(Changes):
    #: The letter of each of `tells`, which holds room in its mailbox.
    held: list[tuple[DurableMailbox, Letter]] = field(default_factory=list)


class Effects:
    """Any thread may use it. Its lock is taken last, under those of a cell and a context."""

    def __init__(self, state: TreeState, mailbox: DurableMailbox) -> None:
        self._state, self._mailbox = state, mailbox
        self._lock = threading.Lock()
        self._ended = False
        #: None between messages.
        self.open: Transaction | None = None

    def begin(self) -> None:
        with self._lock:
            if not (self.open or self._ended):
                self.open = Transaction()

    def add(self, change: Callable[[Transaction], None]) -> Future[bytes]:
        """Between messages, each change is committed by itself."""
        with self._lock:
            if self._ended:
                raise NoSuchActor(f"this incarnation of {self._mailbox.name} has ended, and can send nothing more")
            transaction = self.open or Transaction()
            change(transaction)
            if transaction is self.open:
                return ACCEPTED
            done = futures.uncancellable()
            self._submit(transaction, [], lambda error: settle(done, error or b""))
            return done

    def commit(self, handled: Sequence[Handled], machine: StoredMachine | None, then: Callable[[int], None]) -> int:
        """Settle these letters with all that has been gathered. Gives its size, as `then` gets it after the commit."""
        with self._lock:
            transaction, self.open = self.open or Transaction(), None
            transaction.machine = machine
            transaction.settled = [each.mailbox.settlement(each.letter, each.outcome) for each in handled]
            size = transaction.size
            self._submit(transaction, handled, lambda _: then(size))
        return size

    def end(self) -> None:
        """The incarnation is over, so what it has not committed never happened."""
        with self._lock:
            transaction, self.open, self._ended = self.open, None, True
        if transaction:
            self._release(transaction, NoSuchActor())

    def _submit(
        self, transaction: Transaction, handled: Sequence[Handled], then: Callable[[BoxwoodError | None], None]
    ) -> None:
        def conclude(tells: list[Acceptance] | BoxwoodError) -> None:
            error = tells if isinstance(tells, BoxwoodError) else None
            self._release(transaction, tells)
            for (mailbox, letter, outcome), settlement in zip(handled, transaction.settled, strict=True):
                is_dead_letter = settlement.is_dead_letter and not error
                mailbox.conclude(letter, error or outcome, is_dead_letter=is_dead_letter)
            if dues := [timer.due for timer in transaction.timers.values() if timer]:
                self._state.alarm.ring_by(min(dues))
            then(error)

        name = self._mailbox.name
        self._state.committer.submit(
            lambda database: database.apply(name, transaction), conclude, "wait" if handled else "refuse", sync=True
        )

    def _release(self, transaction: Transaction, tells: list[Acceptance] | BoxwoodError) -> None:
        cancelled = [each for each, timer in transaction.timers.items() if timer is None]
        self._mailbox.cancelled_timers.difference_update(cancelled)
        for number, (mailbox, letter) in enumerate(transaction.held):
            mailbox.arrive(letter, tells if isinstance(tells, BoxwoodError) else tells[number])
