"""Moves the bytes of many machines' sockets to and from a peer pump, without looking at them."""

import os
import select
import socket
import threading
import time
from typing import Protocol

import msgspec

#: A machine's lanes, in the order that their bytes are passed on: its last reply and the reason for
#: its panic come before the end of its control link.
MAILBOX, CONSOLE, CONTROL, BULK = range(4)

#: A peer is sent something at least this often, if only an empty batch.
BEAT_SECONDS = 0.5

# A lane is not read while this much of it is on its way, so a writer that nobody reads has to wait.
_WINDOW_BYTES = 1024 * 1024
_READ_BYTES = 512 * 1024
_RETRY_SECONDS = 0.003


class End(Protocol):
    """A `Link`, or a `SocketEnd`. Nothing blocks."""

    peer_gone: bool
    unsent_bytes: int

    def fileno(self) -> int: ...

    def read(self) -> bytes: ...

    def write(self, packed: bytes, /) -> None: ...

    def flush(self) -> None: ...


class SocketEnd:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.peer_gone = False
        self.unsent_bytes = 0
        self._socket = connection
        self._unsent = bytearray()
        self._finishing = False

    def fileno(self) -> int:
        return self._socket.fileno()

    def read(self) -> bytes:
        try:
            data = self._socket.recv(_READ_BYTES)
        except BlockingIOError:
            return b""
        except OSError:
            data = b""
        self.peer_gone = not data
        return data

    def write(self, data: bytes) -> None:
        self._unsent += data
        self.flush()

    def finish(self) -> None:
        """The reader sees the end once it has had all the rest."""
        self._finishing = True
        self.flush()

    def flush(self) -> None:
        try:
            while self._unsent:
                del self._unsent[: self._socket.send(self._unsent, socket.MSG_NOSIGNAL)]
            if self._finishing:
                self._socket.shutdown(socket.SHUT_WR)
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()
        self.unsent_bytes = len(self._unsent)


class Piece(msgspec.Struct, array_like=True):
    #: Each incarnation has a number of its own.
    machine: int
    lane: int
    data: bytes = b""
    last: bool = False
    #: How much of what came the other way has been passed on.
    credit: int = 0


class Batch(msgspec.Struct, array_like=True):
    pieces: list[Piece]
    #: In a Ray call: its place in the order, and whether to wait for pieces to bring back.
    turn: int = 0
    poll: bool = False


encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Batch).decode


class _Lane:
    def __init__(self, machine: int, number: int, end: End, *, reading: bool) -> None:
        self.machine = machine
        self.number = number
        self.end = end
        self.fd = end.fileno()
        self.reading = reading
        self.credit = _WINDOW_BYTES
        self.unacknowledged = 0


class Pump:
    """Any thread may use it."""

    def __init__(self) -> None:
        self.deliveries = 0
        self._lock = threading.Lock()
        self._epoll = select.epoll()
        self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._epoll.register(self._bell, select.EPOLLIN | select.EPOLLET)
        self._machines: dict[int, list[_Lane]] = {}
        self._by_fd: dict[int, _Lane] = {}
        self._stirred: set[_Lane] = set()
        self._clogged: set[_Lane] = set()
        self._outbox: list[Piece] = []

    def add(self, machine: int, ends: list[End], *, read_bulk: bool) -> None:
        lanes = [_Lane(machine, number, end, reading=read_bulk or number != BULK) for number, end in enumerate(ends)]
        with self._lock:
            self._machines[machine] = lanes
            for lane in lanes:
                self._by_fd[lane.fd] = lane
                self._epoll.register(lane.fd, select.EPOLLIN | select.EPOLLET)
                self._flush(lane)
            os.eventfd_write(self._bell, 1)

    def remove(self, machine: int) -> None:
        """Its ends may be closed afterwards. Whatever still comes for it is dropped."""
        with self._lock:
            for lane in self._machines.pop(machine, ()):
                self._epoll.unregister(lane.fd)
                del self._by_fd[lane.fd]
                self._stirred.discard(lane)
                self._clogged.discard(lane)

    def deliver(self, pieces: list[Piece]) -> None:
        with self._lock:
            self.deliveries += 1
            for piece in pieces:
                if lanes := self._machines.get(piece.machine):
                    lane = lanes[piece.lane]
                    lane.credit += piece.credit
                    lane.unacknowledged += len(piece.data)
                    if piece.data:
                        lane.end.write(piece.data)
                    if piece.last and isinstance(lane.end, SocketEnd):
                        lane.end.finish()
                    self._note(lane)
            self._collect()
            if self._outbox or self._clogged:
                os.eventfd_write(self._bell, 1)

    def wait(self, seconds: float) -> None:
        """Until there may be something to `take`."""
        events = self._epoll.poll(0 if self._outbox else self.patience(seconds))
        with self._lock:
            self._stirred.update(self._by_fd[fd] for fd, _ in events if fd in self._by_fd)
            for lane in list(self._clogged):
                self._flush(lane)
            self._collect()

    def gather(self, seconds: float) -> list[Piece]:
        """`take` as soon as there is something, or when the time is up."""
        deadline = time.monotonic() + seconds
        while True:
            self.wait(max(0, deadline - time.monotonic()))
            if (pieces := self.take()) or time.monotonic() >= deadline:
                return pieces

    def fileno(self) -> int:
        """Readable when `wait` would not wait."""
        return self._epoll.fileno()

    def patience(self, seconds: float) -> float:
        """Less, if a write has to be tried again."""
        return min(seconds, _RETRY_SECONDS) if self._clogged else seconds

    def take(self) -> list[Piece]:
        with self._lock:
            pieces, self._outbox = self._outbox, []
        return pieces

    def close(self) -> None:
        for machine in list(self._machines):
            self.remove(machine)
        with self._lock:
            self._epoll.close()
            os.close(self._bell)

    def _flush(self, lane: _Lane) -> None:
        lane.end.flush()
        self._note(lane)

    def _note(self, lane: _Lane) -> None:
        """After a write, which on a link may swallow the edge that says there is something to read."""
        self._stirred.add(lane)
        (self._clogged.add if lane.end.unsent_bytes else self._clogged.discard)(lane)
        if (passed_on := lane.unacknowledged - lane.end.unsent_bytes) >= _WINDOW_BYTES // 4:
            lane.unacknowledged -= passed_on
            self._outbox.append(Piece(lane.machine, lane.number, credit=passed_on))

    def _collect(self) -> None:
        while self._stirred:
            lane = self._stirred.pop()
            if piece := self._read(lane):
                earlier = self._machines[lane.machine][:CONTROL] if lane.number == CONTROL else ()
                self._outbox += [*filter(None, map(self._read, earlier)), piece]

    def _read(self, lane: _Lane) -> Piece | None:
        """All that is there, as far as the lane's credit goes."""
        if not lane.reading:
            return None
        parts = []
        while lane.credit > 0 and not lane.end.peer_gone and (data := lane.end.read()):
            lane.credit -= len(data)
            parts.append(data)
        last = lane.end.peer_gone
        lane.reading = not last
        return Piece(lane.machine, lane.number, b"".join(parts), last) if parts or last else None
