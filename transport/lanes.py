"""Pumps bytes between file descriptors and a control link, the same way at both of its ends.

A sender may be at most a window ahead of its reader. So memory is bounded, and a reader that
stalls holds up neither another lane nor the heartbeat.
"""

import math
import os
import select
import socket
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from boxwood.transport.control import Ack, Data
from boxwood.transport.framing import Frame, ProtocolError

WINDOW_BYTES = 512 * 1024
CHUNK_BYTES = 128 * 1024

_ACK_EVERY_BYTES = WINDOW_BYTES // 4
# An `Ack` may cross its lane's end on the link. More of those than this is a flood.
_LATE_ACKS_PER_LANE = 8
_LARGEST_PIPE_BYTES = 1024 * 1024

Key = tuple[int, int]


class Poller(Protocol):
    def watch(self, fd: int, action: Callable[[], object], events: int) -> None: ...

    def unwatch(self, fd: int) -> None:
        """It does no harm if `fd` is not watched."""


class _Source:
    def __init__(self, fd: int, first: bytearray) -> None:
        self.fd = fd
        self.first = first
        self.credit = WINDOW_BYTES
        #: Once its job has ended: the most that can still be that job's own.
        self.owed: int | None = None


class _Sink:
    def __init__(self, fd: int | None, keep_reading: bool) -> None:
        self.fd = fd
        self.keep_reading = keep_reading
        self.unwritten = bytearray()
        self.unacknowledged = 0
        self.ended = False
        #: Its descriptor is still to come.
        self.reserved = False
        #: Two sinks that share a pipe take turns: the one that this waits for, and the one that waits for this.
        self.leader: _Sink | None = None
        self.follower: Key | None = None
        #: Once its job has ended: the most that an honest sender can still have for it.
        self.owed = math.inf


class Lanes:
    """It owns the descriptors that it is given, and is used by one thread."""

    def __init__(self, send: Callable[[Frame], None], poller: Poller) -> None:
        self._send = send
        self._poller = poller
        self._sources: dict[Key, _Source] = {}
        self._sinks: dict[Key, _Sink] = {}
        self._late_acks_allowed = 0

    def source(self, job: int, lane: int, fd: int, *, first: bytearray | None = None) -> None:
        """Send `first`, and then all that can be read from `fd`."""
        os.set_blocking(fd, False)
        self._sources[job, lane] = _Source(fd, first or bytearray())
        self._poller.watch(fd, lambda: self._read((job, lane)), select.POLLIN)
        if first:
            self._read((job, lane))

    def sink(self, job: int, lane: int, fd: int, *, keep_reading: bool = False) -> None:
        """Write what arrives to `fd`. If its reader goes, tell the sender to stop, or else drop the rest."""
        os.set_blocking(fd, False)
        self._open_sink((job, lane), _Sink(fd, keep_reading))

    def follow(self, key: Key, leader: Key) -> None:
        """Write nothing to one sink until another has closed."""
        if (first := self._sinks.get(leader)) and first.fd is not None:
            self._sinks[key].leader, first.follower = first, key

    def reserve(self, job: int, lane: int) -> None:
        """Keep what arrives until the job is given to `bridge` or `refuse`."""
        self._sinks[job, lane] = sink = _Sink(None, keep_reading=False)
        sink.reserved = True
        self._late_acks_allowed += 1  # The peer may refuse the job before it has a source here.

    def bridge(self, job: int, connection: socket.socket, *, sends: int, receives: int) -> None:
        """If it raises `OSError`, nothing has changed, and the connection is still the caller's."""
        self.source(job, sends, os.dup(connection.fileno()))
        self.sink(job, receives, connection.detach())

    def refuse(self, job: int, *, sends: int, receives: int) -> None:
        """End two lanes that only the peer has opened. This needs no descriptor."""
        self._open_sink((job, receives), _Sink(None, keep_reading=False))
        self._send(Ack(job, receives, 0))
        self._send(Data(job, sends, b""))

    def is_open(self, job: int, lane: int) -> bool:
        return (job, lane) in self._sinks or (job, lane) in self._sources

    def is_unfinished(self, job: int, lane: int) -> bool:
        """Is this a sink whose end has not yet arrived?"""
        return (job, lane) in self._sinks and not self._sinks[job, lane].ended

    def expect_end(self, job: int, lane: int) -> None:
        """The sender of this sink has called `finish`."""
        if sink := self._sinks.get((job, lane)):
            sink.owed = _LARGEST_PIPE_BYTES + CHUNK_BYTES

    def waits_for_reader(self, job: int, lane: int) -> bool:
        """After `expect_end`: is it the reader at this end that keeps the rest from coming?"""
        sink = self._sinks.get((job, lane))
        return sink is not None and sink.fd is not None and bool(sink.unwritten) and 0 <= sink.owed < math.inf

    def receive(self, frame: Data | Ack) -> None:
        key = (frame.job, frame.lane)
        if isinstance(frame, Data):
            self._take(key, frame.data)
        elif (source := self._sources.get(key)) is None:
            self._late_acks_allowed -= 1
            if self._late_acks_allowed < 0:
                raise ProtocolError("it acknowledged data that was never sent")
        elif frame.size == 0:
            self.end(*key)
        else:
            source.credit += frame.size
            if source.credit > WINDOW_BYTES:
                raise ProtocolError("it acknowledged more data than was sent")
            self._poller.watch(source.fd, lambda: self._read(key), select.POLLIN)
            if source.owed is not None or source.first:
                self._read(key)

    def finish(self, job: int, lane: int) -> None:
        """End a source after what is in it now, though a background process may still hold it open."""
        if source := self._sources.get((job, lane)):
            source.owed = _LARGEST_PIPE_BYTES
            self._read((job, lane))

    def end(self, job: int, lane: int) -> None:
        """End a source now."""
        if source := self._sources.get((job, lane)):
            self._end(job, lane)
            os.close(source.fd)

    def abandon(self, job: int, lane: int) -> None:
        """Close a sink's descriptor now. The lane stays until its sender ends it."""
        if (sink := self._sinks.get((job, lane))) and sink.fd is not None:
            self._close(sink)
            if sink.ended:
                del self._sinks[job, lane]
            elif not sink.keep_reading:
                self._send(Ack(job, lane, 0))
            else:
                self._write((job, lane))

    def take_source(self, job: int, lane: int) -> tuple[int | None, bytearray]:
        """Give back a source's descriptor, if it is open, and what is left of its `first`. The peer is not told."""
        if (source := self._sources.pop((job, lane), None)) is None:
            return None, bytearray()
        self._poller.unwatch(source.fd)
        self._late_acks_allowed += _LATE_ACKS_PER_LANE
        return source.fd, source.first

    def share_sink(self, job: int, lane: int) -> int | None:
        """A copy of a sink's descriptor, unless that is closed."""
        sink = self._sinks.get((job, lane))
        return None if sink is None or sink.fd is None else os.dup(sink.fd)

    def close(self) -> None:
        for source in self._sources.values():
            self._poller.unwatch(source.fd)
            os.close(source.fd)
        for sink in self._sinks.values():
            self._close(sink)
        self._sources.clear()
        self._sinks.clear()

    def disown(self) -> None:
        """The peer is gone for good. Connections close, and pipes are read to their end, so that no writer suffers."""
        for source in self._sources.values():
            self._poller.unwatch(source.fd)
            if stat.S_ISSOCK(os.fstat(source.fd).st_mode):
                os.close(source.fd)
            else:
                self.discard(source.fd)
        for sink in self._sinks.values():
            if sink.fd is not None:
                self._poller.unwatch(sink.fd)
                os.close(sink.fd)
        self._sources.clear()
        self._sinks.clear()

    def _open_sink(self, key: Key, sink: _Sink) -> None:
        earlier, self._sinks[key] = self._sinks.get(key), sink
        if earlier and earlier.reserved:
            sink.unwritten, sink.ended = earlier.unwritten, earlier.ended
            self._write(key)

    def _read(self, key: Key) -> None:
        while (source := self._sources.get(key)) and source.credit:
            if source.first:
                piece = bytes(source.first[: min(source.credit, CHUNK_BYTES)])
                del source.first[: len(piece)]
                source.credit -= len(piece)
                self._send(Data(*key, piece))
                continue
            try:
                data: bytes | None = os.read(source.fd, min(source.credit, CHUNK_BYTES))
            except BlockingIOError:
                data = None
            except OSError:  # A reset connection, or a terminal that nobody has open.
                data = b""
            if data == b"":
                self.end(*key)
                return
            if data:
                source.credit -= len(data)
                self._send(Data(*key, data))
            if source.owed is None:
                break
            source.owed -= len(data or b"")
            if data is None or source.owed <= 0:
                self._end(*key)
                self.discard(source.fd)
                return
        if source and not source.credit:
            self._poller.unwatch(source.fd)

    def _end(self, job: int, lane: int) -> None:
        self.take_source(job, lane)
        self._send(Data(job, lane, b""))

    def discard(self, fd: int) -> None:
        """Keep reading, so that a background process is not killed for writing."""

        def read() -> None:
            try:
                if os.read(fd, CHUNK_BYTES):
                    return
            except BlockingIOError:
                return
            except OSError:
                pass
            self._poller.unwatch(fd)
            os.close(fd)

        self._poller.watch(fd, read, select.POLLIN)

    def _take(self, key: Key, data: bytes) -> None:
        sink = self._sinks.get(key)
        if sink is None or sink.ended:
            raise ProtocolError("it sent data on a lane that is not open")
        if sink.unacknowledged + len(sink.unwritten) + len(data) > WINDOW_BYTES:
            raise ProtocolError("it sent more data than it was asked for")
        sink.unwritten += data
        sink.owed -= len(data)
        sink.ended = not data
        if not sink.reserved:
            self._write(key)

    def _write(self, key: Key) -> None:
        sink = self._sinks[key]
        if sink.leader and sink.fd is not None:
            return
        written = len(sink.unwritten)
        if sink.fd is not None and sink.unwritten:
            try:
                written = os.write(sink.fd, sink.unwritten)
            except BlockingIOError:
                written = 0
            except OSError:
                self.abandon(*key)
                return
        del sink.unwritten[:written]
        sink.unacknowledged += written
        if sink.ended and not sink.unwritten:
            self._close(sink)
            del self._sinks[key]
            return
        if sink.unacknowledged >= _ACK_EVERY_BYTES and not sink.ended and (sink.fd is not None or sink.keep_reading):
            self._send(Ack(*key, sink.unacknowledged))
            sink.unacknowledged = 0
        if sink.fd is not None and sink.unwritten:
            self._poller.watch(sink.fd, lambda: self._write(key), select.POLLOUT)
        elif sink.fd is not None:
            self._poller.unwatch(sink.fd)

    def _close(self, sink: _Sink) -> None:
        if sink.fd is None:
            return
        self._poller.unwatch(sink.fd)
        fd, sink.fd = sink.fd, None
        try:
            connection = socket.socket(fileno=fd)
        except OSError:
            os.close(fd)
        else:
            with connection, suppress(OSError):
                connection.shutdown(socket.SHUT_WR)  # Its twin, the source, may still be open.
        if sink.follower and (follower := self._sinks.get(sink.follower)):
            follower.leader = None
            self._write(sink.follower)
