"""The tree's end of a connection."""

from __future__ import annotations

import threading
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Any

from boxwood.actors import futures
from boxwood.actors.errors import ActorCrashed, BoxwoodError, NotAllowed, from_wire
from boxwood.actors.host.cells.host_context import HostContext
from boxwood.actors.host.mail.address import Address
from boxwood.actors.host.mail.mailbox import Letter
from boxwood.actors.host.mail.router import ACCEPTED, Router
from boxwood.supervisors.connect import wire
from boxwood.supervisors.connect.channel import Channel
from boxwood.supervisors.control import protocol
from boxwood.supervisors.control.peer import Peer
from boxwood.supervisors.subscription import listener_for
from boxwood.transport.frames import Failure, Result
from boxwood.transport.framing import ProtocolError
from boxwood.transport.limits import MAX_PAYLOAD_BYTES
from boxwood.transport.requests import Withdraw
from boxwood.transport.text import clip

#: Of replies that the client has yet to read. Beyond it a large one becomes an error, and no more calls are read.
MAX_UNREAD_BYTES = 4 * MAX_PAYLOAD_BYTES
#: With more than this waiting for room in mailboxes, no more calls are read.
MAX_WAITING_BYTES = 2 * MAX_PAYLOAD_BYTES

# About what it costs to hold a call or a result, besides its payload.
_OVERHEAD_BYTES = 1024


def serve(router: Router, request: protocol.Connect, peer: Peer) -> None:
    """Runs on the client's thread, until the client has gone or the tree has ended."""
    if request.version != wire.VERSION:
        raise BoxwoodError("this program and the tree have different versions of Boxwood; install the same for both")
    peer.give(None)
    _Session(router, peer).run()


class _Session:
    def __init__(self, router: Router, peer: Peer) -> None:
        self._router, self._peer = router, peer
        self._context = HostContext(router)
        self._open: dict[int, Future[Any]] = {}
        self._listeners: dict[int, Address] = {}
        self._lock = threading.Lock()
        self._waiting_bytes = 0
        self._over = False
        self._channel: Channel[wire.Call] = Channel(peer.connection, wire.Call)

    def run(self) -> None:
        try:
            with suppress(OSError, ProtocolError):
                while True:
                    while self._waiting_bytes > MAX_WAITING_BYTES or self._channel.unsent_bytes > MAX_UNREAD_BYTES:
                        self._peer.pause()
                    self._take(self._channel.receive())
        finally:
            self._clean_up()

    def _clean_up(self) -> None:
        self._over = True
        answers = list(self._open.copy().values())
        for answer in answers:  # First, or the end of a call in hand would let its actor begin one that is queued.
            self._context.withdraw(answer)
        self._context.streams.close_all()
        for answer in answers:
            answer.cancel()
        for address in self._listeners.values():
            self._router.remove_listener(address)
        self._channel.finish()
        self._channel.hang_up()

    def _take(self, call: wire.Call) -> None:
        call_id = call.id
        try:
            answer = self._begin(call.request)
        except BoxwoodError as error:
            answer = futures.failed(error)
        self._open[call_id] = answer
        answer.add_done_callback(lambda done: self._conclude(call_id, done))

    def _begin(self, request: wire.AnyRequest) -> Future[Any]:
        match request:
            case Withdraw(call, abandon):
                answer = self._open.get(call, ACCEPTED)
                withdrawn = self._context.withdraw(answer)
                if abandon:
                    answer.cancel()
                return futures.resolved(b"yes" if withdrawn else b"")
            case wire.AwaitRoom(call):
                return futures.all_of([self._context.receipt(self._open.get(call, ACCEPTED))])
            case wire.End(name, kill):
                return self._context.end(name, kill=kill)
            case wire.Listen(handle, pattern):
                self._listen(handle, pattern)
            case wire.StopListening(handle):
                if address := self._listeners.pop(handle, None):
                    self._router.remove_listener(address)
            case wire.Lost(handle, event, kind, text):
                if address := self._listeners.get(handle):
                    self._router.refuse(address, Letter(event), from_wire(Failure(kind, text, None)))
            case _:
                answer = self._context.call(request)
                if not (accepted := self._context.acceptance(answer)).done() and hasattr(request, "payload"):
                    size = len(request.payload) + _OVERHEAD_BYTES
                    self._count_waiting(size)
                    accepted.add_done_callback(lambda _: self._count_waiting(-size))
                return answer
        return ACCEPTED

    def _count_waiting(self, size: int) -> None:
        with self._lock:
            self._waiting_bytes += size

    def _conclude(self, call_id: int, answer: Future[Any]) -> None:
        """On whichever thread has settled it."""
        self._open.pop(call_id, None)
        if self._over:
            return
        error = CancelledError() if answer.cancelled() else answer.exception()
        payload = b"" if error else answer.result() or b""
        with self._lock:
            unread = self._channel.unsent_bytes
            if len(payload) > _OVERHEAD_BYTES and unread + len(payload) > MAX_UNREAD_BYTES:
                error = NotAllowed(f"the reply was dropped: this connection has {unread:,} bytes of replies unread")
                payload = b""
            self._channel.send(Result(call_id, _failure(error) if error else payload), len(payload) + _OVERHEAD_BYTES)

    def _listen(self, handle: int, pattern: str) -> None:
        """An event leaves its bounded mailbox only when the socket is ready for it."""
        self._listeners[handle] = address = listener_for(pattern)

        def wake() -> None:
            self._channel.send(next_event)

        def next_event() -> wire.Heard | None:
            if (letter := address.mailbox.take(wake)) is None:
                return None
            address.mailbox.settle(letter)
            wake()
            return wire.Heard(handle, letter.delivery)  # type: ignore[arg-type]

        self._router.add_listener(address, pattern)
        wake()


def _failure(error: BaseException) -> Failure:
    return Failure(type(error).__name__, clip(str(error)), error.exit if isinstance(error, ActorCrashed) else None)
