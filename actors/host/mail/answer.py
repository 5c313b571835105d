"""The future of an ask, which ends it on time and takes its letter back if nobody waits for it."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from boxwood.actors import futures
from boxwood.actors.errors import AskTimeout
from boxwood.actors.host.mail.address import Address
from boxwood.actors.host.mail.mailbox import Letter, Mailbox, Posted
from boxwood.actors.host.mail.router import ACCEPTED, Router
from boxwood.actors.host.mail.timers import Timer
from boxwood.actors.light_future import LightFuture

# How long an overdue ask waits for a busy cell to read the answer that may have come.
_LISTEN_SECONDS = 1.0


class Answer(LightFuture[bytes]):
    accepted: Future[bytes]
    #: Where its letter went, until it has settled.
    posted: tuple[Mailbox, Letter] | None = None
    #: It is behind a future that its asker holds, so settling it may run the asker's callbacks.
    is_submitted = False
    _timer: Timer | None = None

    def withdraw(self) -> bool:
        posted = self.posted
        return posted is not None and posted[0].withdraw(posted[1]) and self.cancel()

    def receipt(self) -> Future[None]:
        """Settles once its sender may be told that the letter is accepted, or it has failed."""
        done: Future[None] = Future()
        self.is_submitted = True

        def sync(_: object) -> None:
            synced = posted[0].synced() if (posted := self.posted) else ACCEPTED
            synced.add_done_callback(conclude)

        def conclude(synced: Future[Any]) -> None:
            if error := synced.exception():
                futures.fail(self, error)
            futures.resolve(done, None)

        self.accepted.add_done_callback(sync)
        return done

    def post(self, router: Router, target: Address, letter: Letter, timeout: float | None) -> None:
        self.posted = (target.mailbox, letter)
        self.accepted = router.send(target, letter)
        if timeout is not None:
            self._timer = router.timers.deadline(timeout, partial(_time_out, self, router, target, letter, timeout))
        self.add_done_callback(Answer._clean_up)

    def _clean_up(self: Any) -> None:
        mailbox, letter = self.posted
        if self._timer:
            self._timer.cancel()
        if letter.holder is None:
            mailbox.withdraw(letter)
        letter.answer, self.posted = ACCEPTED, None  # Ends the cycles that would keep the payload alive.


def _time_out(answer: Answer, router: Router, target: Address, letter: Letter, timeout: float) -> None:
    def expire() -> None:
        # First, so that it cannot run after its asker was told.
        target.mailbox.withdraw(letter, outcome=Posted.FULL)
        futures.fail(answer, AskTimeout(f"{target.name} did not answer within {timeout:g} s"))

    after_listening(router, letter, expire)


def after_listening(router: Router, letter: Letter, expire: Callable[[], None]) -> None:
    """Call `expire`, perhaps twice, once whoever has the letter in hand has been heard."""
    if (holder := letter.holder) is None:
        expire()
    else:
        timer = router.timers.deadline(_LISTEN_SECONDS, expire)
        holder.cell.after_listening(expire)
        holder.cell.after_listening(timer.cancel)
