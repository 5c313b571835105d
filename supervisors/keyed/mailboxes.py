"""The mailboxes of keys. Each has its own limits, and all the keys of one `Keyed` share a larger one."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from concurrent.futures import Future

from boxwood.actors.host.mail.mailbox import MAX_QUEUED_BYTES, Letter, Mailbox, Posted, Storing, Wake
from boxwood.actors.host.mail.timers import Timers
from boxwood.supervisors.durable.durable_mailbox import DurableMailbox

#: All the keys together hold as much as this many mailboxes, so no one key can take all the room.
SHARED_MAILBOXES = 4


class SharedRoom:
    """Counts each letter that is put until it has settled. Its lock is taken under a mailbox's."""

    def __init__(self, timers: Timers, mailbox_size: int) -> None:
        self._timers = timers
        self._lock = threading.Lock()
        self._letters: set[Letter] = set()
        self._max_letters = SHARED_MAILBOXES * mailbox_size
        self._free_bytes = SHARED_MAILBOXES * MAX_QUEUED_BYTES
        self._refused: dict[Mailbox, None] = {}

    def fits(self, mailbox: Mailbox, letter: Letter) -> bool:
        with self._lock:
            if len(self._letters) < self._max_letters and letter.size <= self._free_bytes:
                return True
            self._refused[mailbox] = None
            return False

    def add(self, letter: Letter) -> None:
        with self._lock:
            self._letters.add(letter)
            self._free_bytes -= letter.size

    def discard(self, letter: Letter) -> None:
        with self._lock:
            if letter not in self._letters:
                return
            self._letters.remove(letter)
            self._free_bytes += letter.size
            refused, self._refused = self._refused, {}
        if refused:
            self._timers.after(0, lambda: _admit_parked(refused))


class _Sharing(Mailbox):
    room: SharedRoom
    #: Called when letters have joined the queue, whether or not it has a reader.
    on_mail: Wake
    _announced = 0

    def put(self, letter: Letter, *, park: bool = False, force: bool = False) -> Posted | Storing | Future[Posted]:
        if (posted := super().put(letter, park=park, force=force)) is Posted.QUEUED:
            self.on_mail()
        return posted

    def settle(self, letter: Letter) -> None:
        self.room.discard(letter)
        super().settle(letter)

    def withdraw(self, letter: Letter, *, parked_only: bool = False, outcome: Posted = Posted.WITHDRAWN) -> bool:
        if withdrawn := super().withdraw(letter, parked_only=parked_only, outcome=outcome):
            self.room.discard(letter)
        return withdrawn

    def close(self) -> list[Letter]:
        letters = super().close()
        for letter in letters:
            self.room.discard(letter)
        return letters

    def _fits(self, letter: Letter) -> bool:
        return super()._fits(letter) and self.room.fits(self, letter)

    def _append(self, letter: Letter) -> None:
        self.room.add(letter)
        super()._append(letter)

    def _catch_up(self) -> list[Wake]:
        after = super()._catch_up()
        is_news, self._announced = self._serial > self._announced, self._serial
        return [*after, self.on_mail] if is_news else after


class KeyMailbox(_Sharing):
    pass


class DurableKeyMailbox(_Sharing, DurableMailbox):
    pass


def _admit_parked(mailboxes: Iterable[Mailbox]) -> None:
    for mailbox in mailboxes:
        mailbox.admit_parked()
