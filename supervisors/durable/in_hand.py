"""A file that says which messages are being handled, so that the next run knows what the program died of.

It has a slot for each running actor. A commit for each message would cost far more than this one unsynced write.
"""

import heapq
import os
import struct
import threading
from contextlib import suppress
from pathlib import Path

_SLOT = struct.Struct("<q")


class InHand:
    def __init__(self, path: Path) -> None:
        self._fd: int | None = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._lock = threading.Lock()
        self._slots: dict[object, int] = {}
        self._free: list[int] = []
        content = path.read_bytes()
        whole = content[: len(content) - len(content) % _SLOT.size]
        #: The ids of the messages that the last run left in hand.
        self.left = {mail_id for (mail_id,) in _SLOT.iter_unpack(whole) if mail_id}
        self._size = len(whole)

    def clear(self) -> None:
        with self._lock:
            self._write(bytes(self._size), 0)

    def mark(self, holder: object, mail_id: int) -> None:
        with self._lock:
            if holder not in self._slots:
                self._slots[holder] = heapq.heappop(self._free) if self._free else len(self._slots)
            self._write(_SLOT.pack(mail_id), self._slots[holder])

    def unmark(self, holder: object) -> None:
        with self._lock:
            if (slot := self._slots.pop(holder, None)) is not None:
                self._write(bytes(_SLOT.size), slot)
                heapq.heappush(self._free, slot)

    def close(self) -> None:
        with self._lock:
            fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)

    def _write(self, data: bytes, slot: int) -> None:
        if self._fd is not None:
            with suppress(OSError):  # On a full disk a death may go uncounted, which loses nothing.
                os.pwrite(self._fd, data, slot * _SLOT.size)
