"""A frozen machine's memory: a file that many share, its *base*, and the pages that differ from that, its *changes*."""

import errno
import os
from collections.abc import Iterator
from pathlib import Path

import msgspec

from boxwood.transport.limits import MIB

PAGE_BYTES = 4096

#: Pages, by their numbers.
Changes = dict[int, bytes]


def most_changes(base: Path) -> int:
    """Every copy and every snapshot handles all of the changes. Beyond this many pages, a new base costs less."""
    return max(48 * MIB, base.stat().st_blocks * 512 // 16) // PAGE_BYTES


def read_changes(path: Path) -> Changes:
    return msgspec.msgpack.decode(packed, type=Changes) if (packed := path.read_bytes()) else {}


def write_changes(path: Path, changes: Changes) -> None:
    path.write_bytes(msgspec.msgpack.encode(changes))


def copy_base(base: Path, target: Path) -> None:
    """The holes stay holes, and a filesystem that can share the blocks does."""
    with base.open("rb", 0) as source, target.open("wb", 0) as copy:
        size = copy.truncate(base.stat().st_size)
        for start, end in _extents(source.fileno(), size):
            while start < end:
                start += os.copy_file_range(source.fileno(), copy.fileno(), end - start, start, start)


def apply(changes: Changes, base: Path) -> None:
    with base.open("r+b", MIB) as file:
        following = 0
        for number in sorted(changes):
            if number != following:
                file.seek(number * PAGE_BYTES)
            file.write(changes[number])
            following = number + 1


def _extents(fd: int, size: int) -> Iterator[tuple[int, int]]:
    end = 0
    while end < size:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            return
        end = os.lseek(fd, start, os.SEEK_HOLE)
        yield start, end
