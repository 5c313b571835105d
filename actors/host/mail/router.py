"""Finds the address behind a name, and sees that every message sent to it settles."""

from __future__ import annotations

import functools
import itertools
import logging
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Protocol

import msgspec

from boxwood.actors import futures
from boxwood.actors.box_ref import Copier
from boxwood.actors.broker import BROKER
from boxwood.actors.errors import AlreadyStarted, BoxwoodError, MailboxFull, NoSuchActor
from boxwood.actors.host.checkpoints.store import Checkpoints
from boxwood.actors.host.mail.address import Address
from boxwood.actors.host.mail.incarnation import Incarnation
from boxwood.actors.host.mail.mailbox import Letter, Posted, StandIn, Storing
from boxwood.actors.host.mail.spans import MessageTrace, Tracer
from boxwood.actors.host.mail.timers import Timers
from boxwood.actors.host.mail.topics import Topics
from boxwood.actors.host.reporting.journal import log
from boxwood.actors.host.reporting.secrecy import Secrecy
from boxwood.actors.job import Guest
from boxwood.actors.message import encode
from boxwood.transport.exit import Exit
from boxwood.transport.frames import Deliver, Invoke, Published

WAIT_FOR_ROOM_SECONDS = 5.0
DEAD_LETTER = "system.dead_letter"

# A tell to a name that has left the tree is a dead letter, for as long as the name is remembered.
_REMEMBERED_NAMES = 10_000
# Only the latest of them keep their log, their crash report, and the traceback and output of their exit.
_REMEMBERED_LOGS = 100
_QUOTED_PAYLOAD_BYTES = 64 * 1024

ACCEPTED = futures.resolved(b"")


class Caller(Protocol):
    """Whoever asks for a box to be copied. `HostContext` explains each method."""

    def guest(self, name: str, timeout: float | None = None) -> Guest: ...

    def errand(
        self, box: Address, work: Callable[[Any, Future[Any]], None], timeout: float | None, waited: float = 0
    ) -> Any: ...


class Router:
    #: Set by whoever knows the tree's declarations.
    copier: Callable[[Caller, Address], Copier]

    def __init__(self, checkpoints: Checkpoints, timers: Timers) -> None:
        self.checkpoints = checkpoints
        self.timers = timers
        self.topics = Topics()
        self.addresses: dict[str, Address] = {}
        self.stopping = False
        self.tracer: Tracer | None = None
        #: Knows the value of every `Secret` that the tree has declared.
        self.secrecy = Secrecy()
        #: Held to check for a deadlock and join the waiters in one step.
        self.waiting = threading.Lock()
        self._lock = threading.Lock()
        self._forgotten: OrderedDict[str, Address] = OrderedDict()
        self._with_logs: deque[Address] = deque()
        self._listeners: set[Address] | None = set()
        self._tickets = itertools.count()
        self._events: dict[int, tuple[Published, MessageTrace | None]] = {}
        self._fanning_out = threading.Lock()

    def register(self, addresses: Iterable[Address]) -> None:
        """Claim all of the names, or none. An address that already holds its name is opened again."""
        addresses = list(addresses)
        with self._lock:
            self.check_free(addresses)
            for address in addresses:
                self.addresses[address.name] = address
                self._forgotten.pop(address.name, None)
                address.mailbox.reopen()

    def check_free(self, addresses: Iterable[Address]) -> None:
        for address in addresses:
            holder = self.addresses.get(address.name, address)
            if holder is not address:
                under = f" under {holder.parent.name}" if holder.parent else ""
                raise AlreadyStarted(f"the name {address.name!r} is in use{under}")
            if (keyed := self._keyed_above(address.name)) and keyed is not address.parent:
                raise AlreadyStarted(f"the name {address.name!r} is that of a key of {keyed.name}")

    def unregister(self, address: Address) -> None:
        """For a key that goes to sleep. Its mailbox stays open."""
        self.topics.unsubscribe_all(address)
        with self._lock:
            if self.addresses.get(address.name) is address:
                del self.addresses[address.name]

    def keep_secret(self, values: Iterable[str]) -> None:
        with self._lock:
            self.secrecy = self.secrecy.including(values)

    def find(self, name: str) -> Address:
        if address := self.addresses.get(name):
            return address
        if (keyed := self._keyed_above(name)) and keyed.find_key:
            return keyed.find_key(name)
        with self._lock:
            if address := self.addresses.get(name) or self._forgotten.get(name):
                return address
        raise NoSuchActor(f"no actor is named {name!r}")

    def _keyed_above(self, name: str) -> Address | None:
        head, _, key = name.partition("/")
        address = self.addresses.get(head)
        return address if key and address and address.kind == "keyed" else None

    def close(self, address: Address, *, forget: bool = False) -> None:
        """No restart is due: settle what is queued, and all that comes later."""
        self.topics.unsubscribe_all(address)
        for letter in address.mailbox.close():
            self.refuse(address, letter, _finished(address))
        self.tell_awaiters(address)
        self.tell_watchers(address, address.last_exit or Exit("shutdown"))
        if forget:
            self._forget(address)

    def _forget(self, address: Address) -> None:
        with self._lock:
            if self.addresses.get(address.name) is not address:
                return
            parent = address.parent
            if parent and self.addresses.get(parent.name) is not parent:
                parent = self._forgotten.get(parent.name, parent)
            self._forgotten[address.name] = remains = address.remains(parent)
            del self.addresses[address.name]
            if address.is_fork:
                self.checkpoints.delete(address.name, fork=True)
            if len(self._forgotten) > _REMEMBERED_NAMES:
                self._forgotten.popitem(last=False)
            self._with_logs.append(remains)
            if len(self._with_logs) > _REMEMBERED_LOGS:
                self._with_logs.popleft().drop_logs()

    def add_listener(self, address: Address, pattern: str) -> None:
        """Subscribe an address that is outside the tree."""
        with self._lock:
            if self._listeners is not None:
                self._listeners.add(address)
                self.topics.subscribe(address, pattern)
                return
        address.mailbox.seal()

    def remove_listener(self, address: Address) -> None:
        with self._fanning_out:
            self.topics.unsubscribe_all(address)
        address.mailbox.seal()
        with self._lock:
            if self._listeners:
                self._listeners.discard(address)

    def shut(self) -> None:
        """The tree has ended."""
        with self._lock:
            listeners, self._listeners = self._listeners or (), None
        for address in listeners:
            self.remove_listener(address)
        self.checkpoints.close()
        self.timers.close()

    def running(self, address: Address) -> Future[Incarnation]:
        """The incarnation that is up, or else the next. Whoever stops waiting cancels the future."""
        future: Future[Incarnation] = Future()
        with self._lock:
            address.awaited = [*(each for each in address.awaited if not each.done()), future]
        address.summon()
        self.tell_awaiters(address)
        return future

    def tell_awaiters(self, address: Address) -> None:
        with self._lock:
            latest = address.cell
            cell = latest if latest and latest.started_at and not (latest.exit or latest.retired) else None
            if not (cell or address.mailbox.closed):
                return
            awaited, address.awaited = address.awaited, []
        for future in awaited:
            if cell:
                futures.resolve(future, cell)
            else:
                futures.fail(future, _finished(address))

    def watch(self, address: Address, watcher: Callable[[Exit], None]) -> None:
        with self._lock:
            if not address.mailbox.closed:
                address.watchers[watcher] = None
                return
        watcher(address.last_exit or Exit("shutdown"))

    def unwatch(self, address: Address, watcher: Callable[[Exit], None]) -> None:
        with self._lock:
            address.watchers.pop(watcher, None)

    def tell_watchers(self, address: Address, exit: Exit) -> None:
        with self._lock:
            watchers, address.watchers = address.watchers, {}
        for watcher in watchers:
            watcher(exit)

    def send(self, address: Address, letter: Letter) -> Future[bytes]:
        """Post for user code, which waits a while for room.

        The future says whether it was accepted. Cancelling that takes back a letter that still waits.
        """
        mailbox = address.mailbox
        posted: Posted | Storing | Future[Posted]
        if type(letter) is StandIn:
            posted = mailbox.park(letter)
        elif mailbox.stand_ins and (own := [each for each in mailbox.stand_ins if each.is_for(letter)]):
            posted = mailbox.put(letter, park=True, force=True)
            mailbox.release(own[0])
        else:
            posted = mailbox.put(letter, park=True)
        if isinstance(posted, Posted):
            if posted is Posted.CLOSED:
                self.refuse(address, letter, _finished(address))
            return ACCEPTED
        if isinstance(posted, Storing):
            return posted
        accepted: Future[bytes] = Future()
        withdraw = functools.partial(mailbox.withdraw, letter, parked_only=True)
        timer = self.timers.deadline(WAIT_FOR_ROOM_SECONDS, lambda: withdraw(outcome=Posted.FULL))
        accepted.add_done_callback(lambda done: done.cancelled() and withdraw())

        def conclude(room: Future[Posted]) -> None:
            timer.cancel()
            error = room.exception()
            if error or room.result() is Posted.FULL:
                error = error or MailboxFull(f"the mailbox of {address.name} stayed full")
                futures.fail(accepted, error)
                if letter.answer:
                    futures.fail(letter.answer, error)
                return
            if type(letter) is StandIn:  # Its sender may die or stall before the letter has been read.
                self.timers.deadline(WAIT_FOR_ROOM_SECONDS, functools.partial(mailbox.release, letter))
            elif room.result() is Posted.CLOSED:
                self.refuse(address, letter, _finished(address))
            futures.resolve(accepted, b"")

        posted.add_done_callback(conclude)
        return accepted

    def offer(self, address: Address, letter: Letter, *, force: bool = False) -> None:
        """Post for the system itself, which never waits."""
        posted = address.mailbox.put(letter, force=force)
        if posted is Posted.CLOSED:
            self.refuse(address, letter, _finished(address))
        elif posted is Posted.FULL:
            self.refuse(address, letter, MailboxFull(f"the mailbox of {address.name} is full"))

    def refuse(self, address: Address, letter: Letter, error: BoxwoodError) -> None:
        """Settle a letter that was not handled: as an error to its asker, or as a dead letter."""
        if letter.answer:
            futures.fail(letter.answer, error)
            return
        with self._lock:
            address.dead_letters += 1
            if address.kind == "subscription":  # It is in no tree, so its losses show in the broker's status.
                self.addresses[BROKER].dead_letters += 1
        delivery = letter.delivery
        topic = delivery.topic if isinstance(delivery, Published) else None
        if log.isEnabledFor(logging.DEBUG):
            reason = self.secrecy.with_environment().line(str(error))
            log.debug("dead letter for %s: %s", address.name, reason, extra={"actor": address.name})
        if letter.trace:
            letter.trace.lose(address, error)
        # Announcing the loss of an announcement would never end.
        if topic != DEAD_LETTER and address.name != BROKER and self.topics.subscribers(DEAD_LETTER):
            sender, message = None, None
            if isinstance(delivery, Deliver | Published | Invoke):
                sender, message = delivery.sender, _quote(delivery.payload)
            self.announce(
                DEAD_LETTER,
                name=address.name,
                sender=sender,
                topic=topic,
                message=message,
                error=type(error).__name__,
                reason=str(error),
                **({"method": delivery.method} if isinstance(delivery, Invoke) else {}),
            )

    def announce(self, topic: str, /, **data: Any) -> None:
        if self.topics.subscribers(topic):
            self.publish(Published(None, encode(data), topic), wait=False)

    def publish(self, event: Published, *, wait: bool, trace: MessageTrace | None = None) -> Future[bytes]:
        broker, ticket = self.find(BROKER), next(self._tickets)
        self._events[ticket] = (event, trace)
        letter = Letter(Deliver(None, encode(ticket), False), len(event.payload))
        if wait and not broker.mailbox.closed:

            def drop_if_refused(done: Future[bytes]) -> None:
                if done.cancelled() or done.exception():
                    self._events.pop(ticket, None)

            accepted = self.send(broker, letter)
            accepted.add_done_callback(drop_if_refused)
            return accepted
        if broker.mailbox.put(letter) is not Posted.QUEUED:
            del self._events[ticket]
            self.refuse(broker, letter, MailboxFull("the broker takes no more"))
        return ACCEPTED

    def fan_out(self, ticket: int) -> None:
        with self._fanning_out:  # A killed broker's thread may still be here when its successor comes.
            if held := self._events.pop(ticket, None):
                event, trace = held
                for address in self.topics.subscribers(event.topic):
                    self.offer(address, Letter(event, len(event.payload), trace=trace))

    def flushed(self, address: Address) -> Future[None]:
        """Resolves when `address` has dealt with all that has been sent or published to it so far, and may stop."""
        done: Future[None] = Future()
        mailboxes = [address.mailbox, *([address.pool.mailbox] if address.pool else [])]

        def after_broker(_: Future[None]) -> None:
            futures.forward(futures.all_of(each.drained() for each in mailboxes), done, lambda _: None)

        self.find(BROKER).mailbox.flushed().add_done_callback(after_broker)
        return done


def _finished(address: Address) -> NoSuchActor:
    how = f": {address.last_exit}" if address.last_exit else ""
    return NoSuchActor(f"{address.name} has finished{how}")


def _quote(payload: bytes) -> msgspec.Raw | None:
    """The payload, to be embedded undecoded, if it is small and well formed."""
    if len(payload) <= _QUOTED_PAYLOAD_BYTES:
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.msgpack.decode(payload, type=msgspec.Raw)
    return None
