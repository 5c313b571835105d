"""Frames over a blocking file descriptor: a virtio port, or a unix socket."""

import os
import threading
from typing import Any, Generic, TypeVar

from boxwood.transport.framing import Frame, Unpacker, pack

_READ_BYTES = 64 * 1024

F = TypeVar("F")


class Stream(Generic[F]):
    """Any thread may send. One thread at a time may receive."""

    def __init__(self, fd: int, types: Any, max_frame_bytes: int) -> None:
        self.fd = fd
        self._unpacker: Unpacker[F] = Unpacker(types, max_frame_bytes)
        self._sending = threading.Lock()

    def send(self, frame: Frame) -> None:
        unsent = memoryview(pack(frame))
        with self._sending:
            while unsent:
                unsent = unsent[os.write(self.fd, unsent) :]

    def receive(self) -> F:
        """Wait for the next frame. Raises `EOFError` when the peer has gone."""
        while (frame := self._unpacker.pop()) is None:
            self._read()
        return frame

    def receive_some(self) -> list[F]:
        """The frames that a single read completes, for a caller that polls."""
        self._read()
        return list(iter(self._unpacker.pop, None))

    def _read(self) -> None:
        try:
            data = os.read(self.fd, _READ_BYTES)
        except ConnectionResetError:
            data = b""
        if not data:
            raise EOFError
        self._unpacker.feed(data)
