"""Finds what a paused guest has changed in its memory, by looking into its QEMU.

QEMU maps the base privately, so the pages that have been written to are those that no longer belong to the file.
/proc/PID/pagemap says which they are. Where the kernel keeps *soft-dirty* bits, it also says which of them have been
written to since we last looked. Linux's `admin-guide/mm/pagemap.rst` and `soft-dirty.rst` describe both.
"""

import ctypes
import functools
import mmap
import os
import re
from collections.abc import Iterator
from pathlib import Path

from boxwood.machines.cache import sparse
from boxwood.machines.qemu import memory
from boxwood.machines.qemu.memory import PAGE_BYTES, Changes

_ENTRY_BYTES = 8
# In the last byte of a page's entry, and in the one before it.
_PRESENT, _SWAPPED, _OF_THE_FILE = 0x80, 0x40, 0x20
_SOFT_DIRTY = 0x80
_IS_PRIVATE = bytes(bool(flags & (_PRESENT | _SWAPPED)) and not flags & _OF_THE_FILE for flags in range(256))
_IS_SOFT_DIRTY = bytes(bool(flags & _SOFT_DIRTY) for flags in range(256))
_CLEAR_SOFT_DIRTY = "4"
# Few enough to stay in the CPU's cache while they are compared.
_PAGES_AT_ONCE = 64
_RUN = re.compile(b"\x01\x01{0,%d}" % (_PAGES_AT_ONCE - 1))

_libc = ctypes.CDLL(None, use_errno=True)
_Span = ctypes.c_size_t * 2
_libc.process_vm_readv.argtypes = [ctypes.c_int, _Span, ctypes.c_ulong, _Span, ctypes.c_ulong, ctypes.c_ulong]


class LiveMemory:
    """Raises `OSError` if the host does not let one process read another, or if QEMU has no such mapping."""

    def __init__(self, pid: int, size: int) -> None:
        self._pid, self._pages = pid, size // PAGE_BYTES
        self._address = _address_of_base(pid, size)
        self._buffer = ctypes.create_string_buffer(_PAGES_AT_ONCE * PAGE_BYTES)
        self._read(0, 1)
        _pagemap(pid, self._address, 1)

    def save(self, earlier: Path, folder: Path, *, since_marked: bool) -> bool:
        """Fill `changes` in `folder`, given the memory as it was in the folder `earlier`.

        True if there were so many that it filled `ram` with a new base instead.
        """
        base, new_base = earlier / "ram", folder / "ram"
        changes, limit, outgrown = memory.read_changes(earlier / "changes"), memory.most_changes(base), False
        for found in self._differences(base, dict(changes), since_marked):
            changes |= found
            if len(changes) > limit:
                if not outgrown:
                    sparse.copy(base, new_base)
                memory.apply(changes, new_base)
                changes, outgrown = {}, True
        if outgrown:
            memory.apply(changes, new_base)
        else:
            memory.write_changes(folder / "changes", changes)
        return outgrown

    def mark(self) -> None:
        """From now on the kernel notes what is written, if it can."""
        if has_soft_dirty():
            Path(f"/proc/{self._pid}/clear_refs").write_text(_CLEAR_SOFT_DIRTY)

    def _differences(self, base: Path, changes: Changes, since_marked: bool) -> Iterator[Changes]:
        with base.open("rb", 0) as file:
            for run in _RUN.finditer(self._suspects(since_marked)):
                numbers = range(*run.span())
                now = self._read(numbers.start, len(numbers))
                then = os.pread(file.fileno(), len(now), numbers.start * PAGE_BYTES)
                if now != then or not changes.keys().isdisjoint(numbers):
                    pages = zip(numbers, _in_pages(now), _in_pages(then), strict=True)
                    # To a memoryview, `==` would go a byte at a time.
                    yield {number: new for number, new, old in pages if not new.startswith(changes.get(number, old))}

    def _suspects(self, since_marked: bool) -> bytes:
        """A byte for each page, which is 1 if it may have changed."""
        entries = _pagemap(self._pid, self._address, self._pages)
        private = entries[7::_ENTRY_BYTES].translate(_IS_PRIVATE)
        if not (since_marked and has_soft_dirty()):
            return private
        written = entries[6::_ENTRY_BYTES].translate(_IS_SOFT_DIRTY)
        return (int.from_bytes(private) & int.from_bytes(written)).to_bytes(self._pages)

    def _read(self, first: int, count: int) -> bytes:
        size = count * PAGE_BYTES
        ours, theirs = _Span(ctypes.addressof(self._buffer), size), _Span(self._address + first * PAGE_BYTES, size)
        if _libc.process_vm_readv(self._pid, ours, 1, theirs, 1, 0) != size:
            raise OSError(ctypes.get_errno(), "QEMU's memory cannot be read")
        return ctypes.string_at(self._buffer, size)


def _in_pages(data: bytes) -> list[bytes]:
    return [data[start : start + PAGE_BYTES] for start in range(0, len(data), PAGE_BYTES)]


def _address_of_base(pid: int, size: int) -> int:
    mappings = re.findall(rb"(?m)^(\w+)-(\w+) rw-p 0+ .*ram(?: \(deleted\))?$", Path(f"/proc/{pid}/maps").read_bytes())
    for start, end in mappings:
        if int(end, 16) - int(start, 16) == size:
            return int(start, 16)
    raise OSError("QEMU has not mapped a base")


def _pagemap(pid: int, address: int, pages: int) -> bytes:
    with open(f"/proc/{pid}/pagemap", "rb") as pagemap:
        pagemap.seek(address // PAGE_BYTES * _ENTRY_BYTES)
        if len(entries := pagemap.read(pages * _ENTRY_BYTES)) < pages * _ENTRY_BYTES:
            raise OSError("QEMU has ended")
    return entries


@functools.cache
def has_soft_dirty() -> bool:
    """A kernel that was built without it takes the order to clear the bits, and then never sets one."""
    with mmap.mmap(-1, PAGE_BYTES, mmap.MAP_PRIVATE) as page:
        page[0] = 1
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        return bool(_pagemap(os.getpid(), address, 1)[6] & _SOFT_DIRTY)
