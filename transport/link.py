"""The host's end of a link to a guest, on a ZeroMQ socket.

The socket is `ZMQ_STREAM` because libzmq puts no bound on a multipart ZMTP message, so a guest
could fill the host's memory. The host binds because a connecting stream socket loses the peer's
last bytes.
"""

import os
import select
import socket
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any, Generic, TypeVar

import zmq

from boxwood.transport import headroom
from boxwood.transport.framing import Frame, ProtocolError, Unpacker, pack
from boxwood.transport.large_frame import WRAPPING_BYTES, LargeFrame
from boxwood.transport.limits import LARGE_BYTES

# libzmq reads 8 KiB at a time, so a peer that is not read from waits after 512 KiB.
_QUEUED_READS = 64
_QUEUED_WRITES = 16
_PIECE_BYTES = 256 * 1024
# Far more than a peer that keeps to the protocol can be owed.
_MAX_UNSENT_PIECES = 10_000
# For what other threads may open between the check and the accept.
_SPARE_DESCRIPTORS = 8
_POLL_SECONDS = 1.0
_MAX_SOCKETS = 16_384
_FIRST_PART = int(zmq.DONTWAIT | zmq.SNDMORE)
_DONTWAIT, _POLLIN = int(zmq.DONTWAIT), int(zmq.POLLIN)

F = TypeVar("F")


def start_context() -> zmq.Context[Any]:
    """One whose two threads are running. They would otherwise start with its first socket, whatever is left by then."""
    headroom.check(2 * _SPARE_DESCRIPTORS, threads=2)
    with ExitStack() as unless_started:
        context: zmq.Context[Any] = unless_started.enter_context(zmq.Context())
        context.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
        context.socket(zmq.STREAM).close()
        unless_started.pop_all()
    return context


class Link(Generic[F]):
    """An ordered, two-way channel to one peer. One thread at a time may use it."""

    def __init__(self, context: zmq.Context[Any], path: str, types: Any, max_frame_bytes: int) -> None:
        self.path = path
        self.peer_gone = False
        self._peer = b""
        self._unpacker: Unpacker[F] = Unpacker(types, max_frame_bytes)
        self._unsent: deque[bytes | bytearray | memoryview] = deque()
        self._corked: deque[bytes | bytearray | memoryview] | None = None
        #: While there are any, call `flush` on a timer: `POLLOUT` is always true of this kind of socket.
        self.unsent_bytes = 0
        #: The socket has been used since it was last found empty, so its descriptor may not tell of what has arrived.
        self.is_stirred = True
        #: `receive` ends when one begins, so that its caller may put off reading the rest.
        self.arriving: LargeFrame | None = None
        with ExitStack() as unless_made:
            self.socket: zmq.Socket[bytes] = unless_made.enter_context(context.socket(zmq.STREAM))
            self.socket.linger = 0
            self.socket.rcvhwm = _QUEUED_READS
            self.socket.sndhwm = _QUEUED_WRITES
            self._fd: int = self.socket.fileno()
            self._door = unless_made.enter_context(socket.create_server(path, family=socket.AF_UNIX))
            unless_made.pop_all()

    def accept(self, timeout: float) -> bool:
        """Wait for the peer to connect, then close the door behind it.

        libzmq aborts the program if it has no descriptor for a peer. So it is given the door only when the peer
        is waiting there, and there are descriptors to spare.
        """
        if self._door.fileno() >= 0:
            knocking = select.poll()
            knocking.register(self._door, select.POLLIN)
            if not knocking.poll(timeout * 1000):
                return False
            headroom.check(_SPARE_DESCRIPTORS)
            self._door.setblocking(False)
            self.socket.setsockopt(zmq.USE_FD, self._door.fileno())
            self.socket.bind(f"ipc://{self.path}")
            self._door.detach()
        if not self.socket.poll(int(timeout * 1000)):
            return False
        self._peer, _ = self.socket.recv_multipart()
        with suppress(FileNotFoundError):
            os.unlink(self.path)
        return True

    def send(self, frame: Frame) -> None:
        """Queue a frame. Never blocks. Raises `ProtocolError` if the peer keeps asking and never reads."""
        self.write(pack(frame))

    def write(self, packed: bytes | bytearray) -> None:
        """Like `send`, for a relay."""
        if len(packed) <= _PIECE_BYTES and not self._unsent and self._corked is None:
            self.unsent_bytes = len(packed)
            self._unsent.append(packed)
            self.flush()
            return
        data = memoryview(packed)
        self.unsent_bytes += len(data)
        queue = self._unsent if self._corked is None else self._corked
        queue += (data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES))
        self.flush()
        if len(queue) > _MAX_UNSENT_PIECES:
            raise ProtocolError("it does not read what it is sent")

    def cork(self) -> None:
        """Keep back all that is sent from now until `uncork`."""
        self._corked = deque()

    def uncork(self) -> None:
        self._unsent += self._corked or ()
        self._corked = None

    def flush(self) -> None:
        while self._unsent:
            self.is_stirred = True
            try:
                self.socket.send(self._peer, _FIRST_PART)
            except zmq.Again:
                return
            except zmq.ZMQError as error:
                if error.errno != zmq.EHOSTUNREACH:
                    raise
                self._unsent.clear()  # `receive` will find that the peer has gone.
                self.unsent_bytes = 0
                return
            self.unsent_bytes -= len(self._unsent[0])
            piece = self._unsent.popleft()
            self.socket.send(piece, _DONTWAIT, len(piece) < _PIECE_BYTES)

    def has_input(self) -> bool:
        """Once this gives False, the descriptor becomes readable when more arrives, unless the link `is_stirred`."""
        self.is_stirred = bool(self.socket.get(zmq.EVENTS) & _POLLIN)  # type: ignore[operator]
        return self.is_stirred

    def receive(self) -> Iterator[F]:
        """The frames that have arrived, in a bounded amount of work. Raises `ProtocolError`."""
        unpacker, is_first = self._unpacker, True
        if unpacker.buffer:  # What was left when the caller last stopped early.
            yield from iter(unpacker.pop, None)
        for _ in range(_QUEUED_READS):
            if not (is_first or self.has_input()):  # To ask is much cheaper than to try and fail.
                return
            is_first, self.is_stirred = False, True
            try:
                peer, data = self.socket.recv(_DONTWAIT), self.socket.recv()
            except zmq.Again:
                return
            if peer != self._peer:
                continue
            if not data:
                self.peer_gone = True
                return
            if large := self.arriving:
                unpacker.feed(large.feed(data))
                if large.missing:
                    continue
                self.arriving = None
                yield large.finish(unpacker.decode)
            elif (frame := unpacker.whole(data)) is not None:
                yield frame
                continue
            yield from iter(unpacker.pop, None)
            if len(unpacker.buffer) >= WRAPPING_BYTES and unpacker.missing >= LARGE_BYTES:
                self.arriving = LargeFrame(bytes(unpacker.buffer))
                unpacker.clear()
                return

    def read(self) -> bytes:
        """In place of `receive`, for a relay: some of what has arrived, undecoded. Empty if nothing has."""
        pieces: list[bytes] = []
        with suppress(zmq.Again):
            while len(pieces) < _QUEUED_READS and not self.peer_gone:
                peer, data = self.socket.recv(_DONTWAIT), self.socket.recv()
                if peer == self._peer:
                    pieces.append(data)
                    self.peer_gone = not data
        return b"".join(pieces)

    def fileno(self) -> int:
        """Edge-triggered: after it fires, and after `write` or `flush`, `read` until nothing is left."""
        return self._fd

    def wait(self, timeout: float) -> list[F]:
        """The next frames; none if the peer goes or the time passes first."""
        while not self.peer_gone and timeout > 0:
            began = time.monotonic()
            if self.socket.poll(int(min(timeout, _POLL_SECONDS) * 1000) + 1) and (frames := list(self.receive())):
                return frames
            timeout -= min(time.monotonic() - began, _POLL_SECONDS)  # Any more, and the program was paused.
        return []

    def close(self) -> None:
        self.socket.close()
        self._door.close()
        # A dead box's cell is remembered, and must not keep a guest's last 66 MiB with it.
        self._unpacker.clear()
        if self.arriving:
            self.arriving.discard()
        self.uncork()
        self._unsent.clear()
