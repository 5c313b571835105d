"""Frames over a blocking file descriptor: a virtio port, or a unix socket."""

import os
import threading
from typing import Any, Generic, TypeVar

from boxwood.transport.framing import Frame, Unpacker, pack

# A virtio port gives one page to a read, but a page for each buffer to a readv.
_PAGE_BYTES = 4096
_PAGES = 32

F = TypeVar("F")


class Stream(Generic[F]):
    """Any thread may send. One thread at a time may receive."""

    def __init__(self, fd: int, types: Any, max_frame_bytes: int) -> None:
        self.fd = fd
        self._unpacker: Unpacker[F] = Unpacker(types, max_frame_bytes)
        self._buffer = memoryview(bytearray(_PAGES * _PAGE_BYTES))
        self._pages = [self._buffer[n * _PAGE_BYTES : (n + 1) * _PAGE_BYTES] for n in range(_PAGES)]
        self._sending = threading.Lock()

    def send(self, frame: Frame) -> None:
        packed = pack(frame)
        with self._sending:
            sent = os.write(self.fd, packed)
            while sent < len(packed):
                sent += os.write(self.fd, memoryview(packed)[sent:])

    def receive(self) -> F:
        """Wait for the next frame. Raises `EOFError` when the peer has gone."""
        unpacker = self._unpacker
        if not unpacker.buffer:
            try:
                frame = unpacker.whole(os.read(self.fd, _PAGE_BYTES))
            except ConnectionResetError:
                raise EOFError from None
            if frame is not None:
                return frame
            if not unpacker.buffer:
                raise EOFError
        while (frame := unpacker.pop()) is None:
            self._read()
        return frame

    def receive_some(self) -> list[F]:
        """The frames that a single read completes, for a caller that polls."""
        self._read()
        return list(iter(self._unpacker.pop, None))

    def _read(self) -> None:
        pages = self._unpacker.missing // _PAGE_BYTES  # No more than are sure to come, or it would block.
        try:
            size = os.readv(self.fd, self._pages[:pages] if pages else [self._buffer])
        except ConnectionResetError:
            size = 0
        if not size:
            raise EOFError
        self._unpacker.feed(self._buffer[:size])
