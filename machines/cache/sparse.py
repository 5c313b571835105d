"""Copies files that have holes. `shutil` would fill those, and some builds of Python lack `os.copy_file_range`."""

import errno
import os
from collections.abc import Iterator
from pathlib import Path


def copy(path: Path, target: Path) -> None:
    """The holes stay holes."""
    with path.open("rb", 0) as source, target.open("wb", 0) as result:
        size = result.truncate(path.stat().st_size)
        for start, end in _extents(source.fileno(), size):
            result.seek(start)
            while start < end:
                if not (copied := os.sendfile(result.fileno(), source.fileno(), start, end - start)):
                    raise OSError(errno.EIO, f"{path} shrank while it was copied")
                start += copied


def used_bytes(path: Path) -> int:
    return path.stat().st_blocks * 512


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
