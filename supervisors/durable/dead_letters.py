"""The stored dead letters of a running tree."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from boxwood.actors import checks, futures
from boxwood.actors.errors import BadMessage, BoxwoodError, MailboxFull, NoSuchActor
from boxwood.actors.host.mail.router import Router
from boxwood.actors.message import decode, decoder_for
from boxwood.supervisors.durable.committer import settle
from boxwood.supervisors.durable.database import Database
from boxwood.supervisors.durable.records import Mail, StoredMail
from boxwood.supervisors.durable.tree_state import TreeState

_MAX_ID = 2**63 - 1


@dataclass(frozen=True)
class DeadLetter:
    id: int
    #: Whom it was for.
    name: str
    time: datetime
    #: The name of the error's class, and its text.
    error: str
    reason: str
    sender: str | None
    method: str | None
    topic: str | None
    key: str | None
    _payload: bytes = field(repr=False)

    @property
    def message(self) -> Any:
        """Decoded as plain data. If it is not even that, its bytes."""
        try:
            return decode(decoder_for(Any), self._payload)
        except BadMessage:
            return self._payload


class DeadLetters:
    def __init__(self, router: Router, state: TreeState | None) -> None:
        self._router, self._state = router, state

    def __iter__(self) -> Iterator[DeadLetter]:
        """Oldest first."""
        after = 0
        while page := self._page(after):
            for after, time, error, reason, mail in page:
                method, topic = (mail.subject if mail.kind == kind else None for kind in ("call", "event"))
                when = datetime.fromtimestamp(time, UTC)
                yield DeadLetter(
                    after, mail.name, when, error, reason, mail.sender, method, topic, mail.key, mail.payload
                )

    def resend(self, letter: DeadLetter | int) -> None:
        """Move it to the end of its actor's mailbox, with its sender and its key."""
        state, letter_id, mail = self._find(letter)
        target, done = self._router.find(mail.name), futures.uncancellable()
        if (mailbox := state.mailboxes.get(mail.name)) is not target.mailbox or mailbox is None:
            raise NoSuchActor(f"{mail.name} is no longer durable, so the dead letter {letter_id} stays as it is")
        if mailbox.is_full:
            raise MailboxFull(f"the mailbox of {mail.name} is full, so the dead letter {letter_id} stays as it is")

        def move(database: Database) -> int | BoxwoodError | None:
            if database.dead_letter(letter_id) is None:
                return _missing(letter_id)
            accepted = database.resend(letter_id, mail)
            return accepted if isinstance(accepted, int | BoxwoodError) else None

        def conclude(moved: int | BoxwoodError | None) -> None:
            if isinstance(moved, int):
                mailbox.adopt(StoredMail(moved, 0, mail))
            settle(done, moved if isinstance(moved, BoxwoodError) else b"")

        state.committer.submit(move, conclude, "refuse", sync=True)
        done.result()

    def delete(self, letter: DeadLetter | int) -> None:
        state, letter_id, _ = self._find(letter)
        state.committer.call(lambda each: each.delete_dead_letter(letter_id), "try", sync=True, shrink=True).result()

    def _page(self, after: int) -> list[tuple[int, float, str, str, Mail]]:
        return self._state.committer.call(lambda each: each.dead_letters(after), "try").result() if self._state else []

    def _find(self, letter: DeadLetter | int) -> tuple[TreeState, int, Mail]:
        given = letter.id if isinstance(letter, DeadLetter) else letter
        letter_id, state = checks.count("a dead letter's id", given, minimum=1, maximum=_MAX_ID), self._state
        if state and (mail := state.committer.call(lambda each: each.dead_letter(letter_id), "try").result()):
            return state, letter_id, mail
        raise _missing(letter_id)


def _missing(letter_id: int) -> BoxwoodError:
    return BoxwoodError(f"there is no dead letter {letter_id}")
