"""The context of a durable actor, whose checkpoints, timers and tells to durable actors go into its transaction."""

import secrets
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from boxwood.actors import futures
from boxwood.actors.errors import BadMessage, BoxwoodError, NoSuchActor, NotAllowed
from boxwood.actors.host.cells.actor_context import MAX_HANDLES, MAX_TIMER_BYTES, ActorContext
from boxwood.actors.host.mail.address import Address
from boxwood.actors.host.mail.incarnation import Incarnation
from boxwood.actors.host.mail.mailbox import Letter
from boxwood.actors.host.mail.router import Router
from boxwood.supervisors.durable.durable_mailbox import DurableMailbox
from boxwood.supervisors.durable.effects import Effects, Transaction
from boxwood.supervisors.durable.records import Mail, StoredTimer, TimerId
from boxwood.supervisors.durable.tree_state import TreeState
from boxwood.transport import requests
from boxwood.transport.limits import MIB

_MAX_HANDLE = 2**63 - 1


class DurableContext(ActorContext):
    def __init__(self, router: Router, address: Address, cell: Incarnation) -> None:
        super().__init__(router, address, cell)
        assert isinstance(address.store, TreeState)
        assert isinstance(address.mailbox, DurableMailbox)
        self._state, self._mailbox = address.store, address.mailbox
        self.effects = Effects(self._state, self._mailbox)
        self.life = secrets.randbits(62)
        self.has_stopped_itself = False

    def revoke(self) -> None:
        super().revoke()
        self.effects.end()

    def _call_for_actor(self, request: requests.Request) -> Future[bytes] | None:
        self.has_stopped_itself |= type(request) is requests.StopSelf
        return super()._call_for_actor(request)

    def _save_checkpoint(self, payload: bytes) -> Future[bytes]:
        return self.effects.add(lambda transaction: setattr(transaction, "checkpoint", payload))

    def _load_checkpoint(self) -> Future[bytes]:
        if (transaction := self.effects.open) and transaction.checkpoint is not None:
            return futures.resolved(transaction.checkpoint)
        return super()._load_checkpoint()

    def _set_timer(self, request: requests.SetTimer) -> Future[bytes]:
        name, timer_id = self._me.name, self._timer_id(request.handle)
        timer = StoredTimer(time.time() + request.seconds, request.payload)

        def add(transaction: Transaction) -> None:
            (count, size), pending = totals.result(), [timer, *filter(None, transaction.timers.values())]
            if (
                count + len(pending) > MAX_HANDLES
                or size + sum(len(each.payload) for each in pending) > MAX_TIMER_BYTES
            ):
                raise NotAllowed(
                    f"{name} may have {MAX_HANDLES} timers, holding {MAX_TIMER_BYTES // MIB} MiB of messages"
                )
            transaction.timers[timer_id] = timer

        totals = self._state.committer.call(lambda database: database.timer_totals(name), "try")
        return _after(totals, lambda _: self.effects.add(add))

    def _cancel_on_request(self, handle: int) -> Future[bytes]:
        if handle in self._handles:  # A monitor.
            return super()._cancel_on_request(handle)
        timer_id = self._timer_id(handle)

        def cancel(transaction: Transaction) -> None:
            if len(transaction.timers) >= 2 * MAX_HANDLES:
                raise NotAllowed(f"one message of {self._name} may set and cancel {2 * MAX_HANDLES} timers")
            transaction.timers[timer_id] = None
            self._mailbox.cancelled_timers.add(timer_id)

        return self.effects.add(cancel)

    def _tell(self, target: Address, letter: Letter) -> Future[bytes]:
        mailbox, mail = target.mailbox, Mail.of(target.name, letter.delivery, letter.key)
        if not (self.effects.open and isinstance(mailbox, DurableMailbox) and mail):
            return super()._tell(target, letter)
        is_added = False

        def add(transaction: Transaction) -> None:
            nonlocal is_added
            transaction.tells.append(mail)
            transaction.held.append((mailbox, letter))
            is_added = True

        def check_key(_: object) -> Future[Any]:
            if mail.key is None:
                return room
            return self._state.committer.call(lambda database: _conflict(database.earlier(mail)), "try")

        mailbox.hold(letter)
        room = super()._tell(target, letter)
        told = _after(_after(room, check_key), lambda _: self.effects.add(add))
        told.add_done_callback(lambda _: None if is_added else mailbox.arrive(letter, NoSuchActor()))
        return told

    def _timer_id(self, handle: int) -> TimerId:
        if not 0 <= handle <= _MAX_HANDLE:
            raise NotAllowed(f"{handle} is not the handle of a timer")
        return TimerId(self.life, handle)


def _conflict(earlier: object) -> BadMessage | None:
    return earlier if isinstance(earlier, BadMessage) else None


def _after(first: Future[Any], then: Callable[[Any], Future[Any]]) -> Future[bytes]:
    """Settles as `then` does, which is begun when `first` has succeeded."""
    done = futures.uncancellable()

    def go_on(_: object) -> None:
        try:
            futures.forward(then(first.result()), done, lambda _: b"")
        except BoxwoodError as error:
            futures.fail(done, error)

    first.add_done_callback(go_on)
    return done
