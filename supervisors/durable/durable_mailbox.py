"""A mailbox whose letters are on disk before anyone can take them."""

from __future__ import annotations

import functools
from collections import OrderedDict
from concurrent.futures import Future
from typing import Any

import msgspec

from boxwood.actors import futures
from boxwood.actors.errors import BoxwoodError, MailboxFull, NoSuchActor
from boxwood.actors.host.mail.address import Address
from boxwood.actors.host.mail.answer import Answer
from boxwood.actors.host.mail.mailbox import MAX_QUEUED_BYTES, Letter, Mailbox, Posted, Storing, Wake, run_all
from boxwood.actors.host.mail.router import Router
from boxwood.supervisors.durable.committer import Committer, settle
from boxwood.supervisors.durable.database import Database
from boxwood.supervisors.durable.records import Acceptance, Mail, Outcome, Repeat, Settlement, StoredMail, TimerId
from boxwood.transport.frames import Deliver, Invoke


class DurableMailbox(Mailbox):
    """A letter that has room is *arriving* until the committer has stored it, and then joins the queue.

    One that cannot be stored takes the same way, to keep its place in the order. The *backlog* is the mail that was
    on disk before this mailbox was made. It is read a page at a time, and new letters wait behind it.
    """

    is_durable = True

    def __init__(
        self, router: Router, committer: Committer, address: Address, max_letters: int, drain_seconds: float
    ) -> None:
        super().__init__(max_letters)
        self._router, self._committer = router, committer
        self.redeclare(address, max_letters, drain_seconds)
        #: Timers that a handler has cancelled, until that is committed.
        self.cancelled_timers: set[TimerId] = set()
        self._arriving: set[Letter] = set()
        self._behind_backlog: OrderedDict[Letter, None] = OrderedDict()
        self._unqueued_bytes = 0
        # Each sender's wait for its letter to be stored.
        self._senders: dict[Letter, Storing] = {}
        # Tells that have room, and are stored with their sender's transaction.
        self._held: set[Letter] = set()
        self._ids: dict[Letter, int] = {}
        # Asks that have outlived their askers' wait, because the actor stopped.
        self._orphans: set[Letter] = set()
        # Asks that wait for the reply to an earlier letter with their key.
        self._repeats: dict[str, dict[Letter, None]] = {}
        self._backlog_last: int | None = None
        self._backlog_read = self._unread = 0
        self._reading = True
        self._backlog_queued: Future[None] = Future()

    def read_backlog(self) -> None:
        """Must be called once, before any letter is put."""
        self._committer.submit(self._read_first_page, self._add_first_page, "wait")

    def redeclare(self, address: Address, max_letters: int, drain_seconds: float) -> None:
        self._address, self._max_letters, self._drain_seconds = address, max_letters, drain_seconds

    def __len__(self) -> int:
        return len(self._queued) + len(self._behind_backlog) + self._unread

    @property
    def name(self) -> str:
        return self._address.name

    @property
    def is_full(self) -> bool:
        return len(self) >= self._places or self._bytes + self._unqueued_bytes >= MAX_QUEUED_BYTES

    @property
    def is_half_full(self) -> bool:
        count, size = len(self) + len(self._arriving), self._bytes + self._unqueued_bytes
        return 2 * count >= self._places or 2 * size >= MAX_QUEUED_BYTES

    def id_of(self, letter: Letter) -> int | None:
        return self._ids.get(letter)

    def next_is_stored(self) -> bool:
        with self._lock:
            return next(iter(self._queued), None) in self._ids

    def put(self, letter: Letter, *, park: bool = False, force: bool = False) -> Posted | Storing | Future[Posted]:
        """Closed, it still stores tells and events, for the actor's next start."""
        with self._lock:
            if self.closed and (letter.answer or not self._mail(letter)):
                return Posted.CLOSED
            if not force and (self._parked or not self._fits(letter)):
                return self._park(letter) if park else Posted.FULL
            self._append(letter)
            if letter in self._held:
                return Posted.QUEUED
            self._senders[letter] = storing = Storing()
            storing.set_running_or_notify_cancel()
        if not park:
            storing.add_done_callback(functools.partial(self._lose_if_refused, letter))
        return storing

    def hold(self, letter: Letter) -> None:
        """When this tell is put, it only gets room. Its sender stores it, and must call `arrive` in any case."""
        self._held.add(letter)

    def arrive(self, letter: Letter, outcome: Acceptance | None) -> None:
        """The store has answered. None is for a letter that it was not given."""
        with self._lock:
            sender, wanted = self._senders.pop(letter, None), self._unqueue(letter)
            self._held.discard(letter)
            if queued := wanted and (outcome is None or isinstance(outcome, int)):
                self._enqueue(letter, outcome if isinstance(outcome, int) else None)
            elif outcome == Repeat(None) and letter.answer:
                self._add_repeat(letter)
            after = self._catch_up()
        if not queued:
            self.settle(letter)
        if isinstance(outcome, int) and not wanted:
            self._delete(outcome)
        if isinstance(outcome, Repeat) and (earlier := outcome.outcome) is not None and (answer := letter.answer):
            self._router.timers.after(0, lambda: settle(answer, earlier))
        if sender and isinstance(outcome, BoxwoodError):
            error = MailboxFull(str(outcome)) if type(outcome) is BoxwoodError else outcome
            for future in filter(None, [letter.answer, sender]):
                futures.fail(future, error)
        elif sender:
            futures.resolve(sender, b"")
        if self.closed:
            self._dismiss(letter)
        run_all(after)

    def adopt(self, stored: StoredMail) -> None:
        """On the committer's thread: take mail that was stored without being put, such as a timer's."""
        with self._lock:
            if self._backlog_last is None:  # It will be in the backlog.
                return
            self._enqueue(_letter(stored), stored.id)
            after = self._catch_up()
        run_all(after)

    def take(self, wake: Wake, *, busy: bool = False) -> Letter | None:
        letter = super().take(wake, busy=busy)
        if self._unread:
            self._read_on()
        return letter

    def letters(self) -> list[Letter]:
        with self._lock:
            repeats = [letter for each in self._repeats.values() for letter in each]
            return [*self._queued, *self._behind_backlog, *repeats]

    def settlement(self, letter: Letter, outcome: Outcome) -> Settlement:
        if (mail_id := self._ids.get(letter)) is None:
            return Settlement(None, None, outcome, is_dead_letter=False)
        is_awaited = (letter.answer and not letter.answer.done()) or letter.key in self._repeats
        return Settlement(mail_id, letter.key, outcome, not (isinstance(outcome, bytes) or is_awaited))

    def conclude(self, letter: Letter, outcome: Outcome, *, is_dead_letter: bool) -> None:
        """Its transaction is over, so its askers may hear."""
        with self._lock:
            self._ids.pop(letter, None)
            self._orphans.discard(letter)
            repeats = self._repeats.pop(letter.key, ()) if letter.key else ()
        answers = [each.answer for each in (letter, *repeats) if each.answer]

        def release() -> None:
            for answer in answers:
                settle(answer, outcome)
            if is_dead_letter and isinstance(outcome, BoxwoodError):
                self._router.refuse(self._address, Letter(letter.delivery, trace=letter.trace), outcome)
            self.settle(letter)

        # A future's callback may tell a durable actor, and so wait for the committer's thread.
        if any(isinstance(answer, Answer) and answer.is_submitted for answer in answers):
            self._router.timers.after(0, release)
        else:
            release()

    def put_back(self, letter: Letter) -> bool:
        if (mail_id := self._ids.get(letter)) is None:
            return super().put_back(letter)
        attempts = letter.attempts
        self._committer.submit(lambda database: database.note_attempts(mail_id, attempts), _ignore, "wait")
        with self._lock:
            self._return(letter)
            after = self._catch_up()
        if self.closed:
            self._dismiss(letter)
        run_all(after)
        return True

    def withdraw(self, letter: Letter, *, parked_only: bool = False, outcome: Posted = Posted.WITHDRAWN) -> bool:
        """Once it has room, mail stays if it is a tell, or if it has a key and so its sender may come back."""
        if letter.key in self._repeats and letter.answer and letter.answer.done():
            self._drop_repeat(letter)
        stays = letter.key or letter in self._orphans or (letter.answer is None and self._mail(letter))
        if parked_only or stays:
            return super().withdraw(letter, parked_only=True, outcome=outcome)
        with self._lock:
            found = self._unqueue(letter)
        if found := super().withdraw(letter, outcome=outcome) or found:
            self._delete(self._ids.pop(letter, None))
        return found

    def synced(self) -> Future[Any]:
        return self._committer.call(_ignore, "try", sync=True)

    def flushed(self) -> Future[None]:
        done: Future[None] = Future()

        def follow(_: object) -> None:
            futures.forward(Mailbox.flushed(self), done, lambda _: None)

        self._committer.submit(_ignore, lambda _: self._backlog_queued.add_done_callback(follow), "try")
        return done

    def drained(self) -> Future[None]:
        """What it has no time for stays stored."""
        if self.closed:
            return futures.resolved(None)
        return self._router.timers.resolve_within(self._drain_seconds, self.flushed())

    def close(self) -> list[Letter]:
        """Its mail stays, so it gives up none."""
        with self._lock:
            self.closed = True
            idle, self._idle = list(self._idle), OrderedDict()
            parked = list(self._parked)
        for letter in parked:
            if letter.answer:
                super().withdraw(letter, parked_only=True, outcome=Posted.CLOSED)
        for letter in self.letters():
            self._dismiss(letter)
        run_all(idle)
        return []

    def erase(self) -> None:
        """On the committer's thread: all its stored mail has just been deleted."""
        error = NoSuchActor(f"{self.name} has been deleted")
        with self._lock:
            self._unread = 0
            self._end_backlog()
        for letter in self.letters():
            super().withdraw(letter)
            self.conclude(letter, error, is_dead_letter=False)
        futures.resolve(self._backlog_queued, None)

    def _fits(self, letter: Letter) -> bool:
        size = self._bytes + self._unqueued_bytes + letter.size
        return len(self) + len(self._arriving) < self._places and size <= MAX_QUEUED_BYTES

    def _append(self, letter: Letter) -> None:
        self._arriving.add(letter)
        self._unqueued_bytes += letter.size
        if letter in self._held:
            return
        then = functools.partial(self.arrive, letter)
        if mail := self._mail(letter):
            # An asker hears nothing before its reply, which is synced. `submit` calls `synced`.
            self._committer.submit(lambda database: database.accept(mail), then, "refuse", sync=not letter.answer)
        else:
            self._committer.submit(_ignore, then, "try")

    def _mail(self, letter: Letter) -> Mail | None:
        return Mail.of(self.name, letter.delivery, letter.key)

    def _enqueue(self, letter: Letter, mail_id: int | None) -> None:
        if mail_id is not None:
            self._ids[letter] = mail_id
        if self._unread or self._backlog_last is None:
            self._behind_backlog[letter] = None
            self._unqueued_bytes += letter.size
        else:
            Mailbox._append(self, letter)

    def _unqueue(self, letter: Letter) -> bool:
        """Take out a letter that is arriving or behind the backlog."""
        if letter not in self._arriving and letter not in self._behind_backlog:
            return False
        self._arriving.discard(letter)
        self._behind_backlog.pop(letter, None)
        self._unqueued_bytes -= letter.size
        return True

    def _delete(self, mail_id: int | None) -> None:
        if mail_id is not None:
            self._committer.submit(lambda database: database.withdraw(mail_id), _ignore, "wait", sync=True)

    def _park(self, letter: Letter) -> Future[Posted]:
        """Its sender waits for room, and then for it to be stored."""
        self._parked[letter] = room = Future[Posted]()
        if letter in self._held:
            return room
        self._senders[letter] = storing = Storing()
        posted = futures.forward(storing, Future[Posted](), lambda _: Posted.QUEUED)

        def unless_admitted(_: object) -> None:
            if room.result() is not Posted.QUEUED:
                del self._senders[letter]
                futures.resolve(posted, room.result())

        room.add_done_callback(unless_admitted)
        return posted

    def _lose_if_refused(self, letter: Letter, storing: Future[bytes]) -> None:
        if isinstance(error := storing.exception(), BoxwoodError):
            self._router.refuse(self._address, letter, error)

    def _dismiss(self, letter: Letter) -> None:
        """It is closed, so nobody should wait for this letter."""
        name, delivery = self.name, letter.delivery
        if letter not in self._ids:
            self.withdraw(letter)
            error = NoSuchActor(f"{name} has finished")
        else:
            self._orphans.add(letter)
            if isinstance(delivery, Invoke):
                letter.delivery = msgspec.structs.replace(delivery, cancellable=False)
            error = NoSuchActor(f"{name} has stopped. The message is stored, and is handled when it next starts")
        if answer := letter.answer:
            self._router.timers.after(0, lambda: futures.fail(answer, error))

    def _add_repeat(self, letter: Letter) -> None:
        assert letter.key is not None
        if letter.answer and not letter.answer.done():
            letter.delivery = Deliver(None, b"", True)  # No limit counts it, so it must not keep its payload.
            self._repeats.setdefault(letter.key, {})[letter] = None

    def _drop_repeat(self, letter: Letter) -> None:
        with self._lock:
            repeats = self._repeats.get(letter.key or "", {})
            repeats.pop(letter, None)
            if not repeats:
                self._repeats.pop(letter.key or "", None)

    def _read_first_page(self, database: Database) -> tuple[int, int, list[StoredMail]]:
        count, last = database.backlog(self.name)
        return count, last, database.mail(self.name, 0, last) if count else []

    def _add_first_page(self, read: tuple[int, int, list[StoredMail]] | BoxwoodError) -> None:
        count, last, page = (0, 0, []) if isinstance(read, BoxwoodError) else read
        with self._lock:
            self._unread, self._backlog_last = count, last
        self._add_page(page)

    def _read_on(self) -> None:
        with self._lock:
            if self._reading or self._queued or not self._unread:
                return
            self._reading = True
        name, after, last = self.name, self._backlog_read, self._backlog_last or 0
        self._committer.submit(lambda database: database.mail(name, after, last), self._add_page, "wait")

    def _add_page(self, page: list[StoredMail] | BoxwoodError) -> None:
        if isinstance(page, BoxwoodError):  # The system has stopped.
            return
        with self._lock:
            for stored in page:
                letter = _letter(stored)
                self._ids[letter] = self._backlog_read = stored.id
                Mailbox._append(self, letter)
            self._reading, self._unread = False, self._unread - len(page) if page else 0
            if finished := not self._unread:
                self._end_backlog()
            after = self._catch_up()
        if finished:
            futures.resolve(self._backlog_queued, None)
        run_all(after)

    def _end_backlog(self) -> None:
        for letter in list(self._behind_backlog):
            self._unqueue(letter)
            Mailbox._append(self, letter)


def _letter(stored: StoredMail) -> Letter:
    letter = Letter(stored.mail.delivery(), len(stored.mail.payload), key=stored.mail.key)
    letter.attempts = stored.attempts
    return letter


def _ignore(_: object) -> None:
    pass
