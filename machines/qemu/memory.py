"""A frozen machine's memory: a file that many share, its *base*, and the pages that differ from that, its *changes*."""

import mmap
from array import array
from pathlib import Path

from boxwood.machines.cache import sparse
from boxwood.transport.limits import MIB

PAGE_BYTES = 4096
#: Starts the name of a base that is the memory of a machine which had just booted.
BOOTED = "booted-"

#: Pages, by their numbers.
Changes = dict[int, bytes | memoryview]

_NUMBER_BYTES = 8
_BUFFER_BYTES = 256 * 1024


def most_changes(base: Path) -> int:
    """Every copy and every snapshot handles all of the changes. Beyond this many pages, a new base costs less."""
    return max(48 * MIB, sparse.used_bytes(base) // 16) // PAGE_BYTES


def read_changes(path: Path) -> Changes:
    """The file has the pages, and then their numbers. It is mapped, since a copy would cost more than all else."""
    if not (count := path.stat().st_size // (PAGE_BYTES + _NUMBER_BYTES)):
        return {}
    with path.open("rb") as file:
        view = memoryview(mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ))
    numbers = view[count * PAGE_BYTES :].cast("Q")
    return {number: view[place * PAGE_BYTES : (place + 1) * PAGE_BYTES] for place, number in enumerate(numbers)}


def write_changes(path: Path, changes: Changes) -> None:
    with path.open("wb", _BUFFER_BYTES) as file:
        file.writelines([*changes.values(), array("Q", changes)])


def apply(changes: Changes, base: Path) -> None:
    with base.open("r+b", _BUFFER_BYTES) as file:
        following = 0
        for number in sorted(changes):
            if number != following:
                file.seek(number * PAGE_BYTES)
            file.write(changes[number])
            following = number + 1
