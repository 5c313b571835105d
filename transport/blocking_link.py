"""Frames over a blocking file descriptor: a virtio port, or a unix socket."""

import ctypes
import mmap
import os
import select
import threading
from typing import Any, Generic, TypeVar

from boxwood.transport.framing import HEADER, Frame, Unpacker, pack, pack_around
from boxwood.transport.limits import LARGE_BYTES

# A virtio port gives one page to a read, but a page for each buffer to a readv.
_PAGE_BYTES = 4096
_PAGES = 32
# The kernel keeps up to 1,024 writes to a virtio port, of 32 KiB each. Beside a huge payload there is no room for that.
_HUGE_BYTES = 32 * LARGE_BYTES
_SMALL_WRITE_BYTES = 8 * 1024

F = TypeVar("F")


class BlockingLink(Generic[F]):
    """Any thread may send. One thread at a time may receive."""

    def __init__(self, fd: int, types: Any, max_frame_bytes: int) -> None:
        self.fd = fd
        self._unpacker: Unpacker[F] = Unpacker(types, max_frame_bytes)
        self._buffer = memoryview(bytearray(_PAGES * _PAGE_BYTES))
        self._pages = [self._buffer[n * _PAGE_BYTES : (n + 1) * _PAGE_BYTES] for n in range(_PAGES)]
        self._sending = threading.Lock()
        self._sent_large = False

    def send(self, frame: Frame) -> None:
        packed = pack(frame)
        with self._sending:
            sent = os.write(self.fd, packed)
            while sent < len(packed):
                sent += os.write(self.fd, memoryview(packed)[sent:])

    def send_around(self, frame: Frame, payload: bytes) -> None:
        """See `pack_around`."""
        size = _SMALL_WRITE_BYTES if len(payload) > _HUGE_BYTES else LARGE_BYTES
        with self._sending:
            for piece in pack_around(frame, payload):
                unsent = memoryview(piece)
                while unsent:
                    unsent = unsent[os.write(self.fd, unsent[:size]) :]
            self._sent_large = True

    def receive(self) -> F:
        """Wait for the next frame. Raises `EOFError` when the peer has gone."""
        unpacker = self._unpacker
        if not unpacker.buffer:
            try:
                frame = unpacker.whole(os.read(self.fd, _PAGE_BYTES))
            except ConnectionResetError:
                raise EOFError from None
            if self._sent_large:
                self._free_writes()
            if frame is not None:
                return frame
            if not unpacker.buffer:
                raise EOFError
        while (frame := unpacker.pop()) is None:
            if unpacker.missing >= LARGE_BYTES:
                return self._receive_large()
            self._read()
        return frame

    def receive_some(self) -> list[F]:
        """The frames that a single read completes, for a caller that polls."""
        self._read()
        return list(iter(self._unpacker.pop, None))

    def _receive_large(self) -> F:
        """Into a mapping of its own. A buffer that grew on the heap would leave as much again behind it."""
        unpacker = self._unpacker
        self._free_writes()
        _trim_heap()
        with mmap.mmap(-1, len(unpacker.buffer) + unpacker.missing, mmap.MAP_PRIVATE) as whole:
            whole.write(unpacker.buffer)
            unpacker.clear()
            while missing := len(whole) - whole.tell():
                pages = missing // _PAGE_BYTES
                whole.write(self._read_into(self._pages[:pages] or [self._buffer[:missing]]))
            with memoryview(whole) as view, view[HEADER.size :] as body:
                return unpacker.decode(body)

    def _free_writes(self) -> None:
        """A virtio port frees the writes that the host has taken only when it is next written to, or polled."""
        self._sent_large = False
        poller = select.poll()
        poller.register(self.fd, select.POLLOUT)
        poller.poll(0)

    def _read(self) -> None:
        pages = self._unpacker.missing // _PAGE_BYTES  # No more than are sure to come, or it would block.
        self._unpacker.feed(self._read_into(self._pages[:pages] or [self._buffer]))

    def _read_into(self, buffers: list[memoryview]) -> memoryview:
        try:
            size = os.readv(self.fd, buffers)
        except ConnectionResetError:
            size = 0
        if not size:
            raise EOFError
        return self._buffer[:size]


def _trim_heap() -> None:
    """glibc keeps up to 64 MiB that were freed, which is a quarter of a default machine."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
