"""Reads an upload straight from the bulk port to the disk.

Under emulation each copy of a byte is dear. By way of the control agent, a pipe and the page
cache, an upload takes several times as long.
"""

import fcntl
import mmap
import os
from contextlib import suppress
from typing import BinaryIO

_PAGE_BYTES = 4096
_BLOCK_BYTES = 2 * 1024 * 1024


def drain(fd: int) -> None:
    """Drop what is left in the port of an upload that will never finish."""
    os.set_blocking(fd, False)
    with suppress(BlockingIOError):
        while os.read(fd, _PAGE_BYTES):
            pass
    os.set_blocking(fd, True)


class BulkPort:
    """Never reads past what it is asked for, since the next upload follows on the same port."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._block = memoryview(mmap.mmap(-1, _BLOCK_BYTES, mmap.MAP_PRIVATE))  # Aligned, as O_DIRECT needs.
        self._pages: dict[int, list[memoryview]] = {}

    def read(self, size: int) -> bytes:
        return bytes(self._fill(size))

    def copy(self, file: BinaryIO, size: int) -> None:
        blocks, rest = divmod(size, _BLOCK_BYTES)
        if blocks:
            with suppress(OSError):  # Not every filesystem can.
                fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
            for _ in range(blocks):
                unwritten = self._fill(_BLOCK_BYTES)
                while unwritten:
                    unwritten = unwritten[os.write(file.fileno(), unwritten) :]
            fcntl.fcntl(file, fcntl.F_SETFL, 0)
        file.write(self._fill(rest))

    def _fill(self, size: int) -> memoryview:
        """The port gives one page to a read, but a page for each buffer to a readv."""
        filled = 0
        while filled < size:
            first, shift = divmod(filled, _PAGE_BYTES)
            count = (size - filled) // _PAGE_BYTES
            buffers = self._shifted(shift)[first : first + count] if count > 2 else [self._block[filled:size]]
            if not (more := os.readv(self._fd, buffers)):
                raise EOFError
            filled += more
        return self._block[:size]

    def _shifted(self, shift: int) -> list[memoryview]:
        if shift not in self._pages:
            starts = range(shift, _BLOCK_BYTES, _PAGE_BYTES)
            self._pages = {shift: [self._block[start : start + _PAGE_BYTES] for start in starts]}
        return self._pages[shift]
