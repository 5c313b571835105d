"""Takes QEMU's migration stream apart, and puts it together.

A stream has a header, then sections of memory, and then a section for each device. A template's `state` is such a
stream, less the machine's memory. The format is that of `migration/savevm.c` and `migration/ram.c` in QEMU's source.
"""

import io
import shutil
from typing import BinaryIO

from boxwood.machines.qemu.memory import PAGE_BYTES, Changes

#: The name of the block that is the machine's memory. The others are firmware.
MAIN_BLOCK = b"ram"

# The name, instance and version with which the section for memory starts.
_MEMORY_SECTION = b"\x03ram\0\0\0\0\0\0\0\x04"
# The kinds of section that can come before the first device. Each has four bytes at its start.
_PART, _END, _COMMAND, _FOOTER = b"\x02", b"\x03", b"\x08", b"\x7e"
# In the low bits of a record's offset.
_FILLED, _SIZES, _PAGE, _LAST, _SAME_BLOCK, _FLUSH = 0x02, 0x04, 0x08, 0x10, 0x20, 0x200
# What QEMU puts before the devices when it saves only those.
_DEVICES_HEADER = b"QEVM\0\0\0\x03"
# A stream ends with a description of itself in JSON, which QEMU skips.
_NO_DESCRIPTION = b"\x06\0\0\0\x02{}"


def split(stream: BinaryIO, memory: BinaryIO, state: BinaryIO) -> None:
    """`memory` must be all zeros, the machine paused, and the capability `x-ignore-shared` on."""
    _Splitter(stream, memory, state).run()


def with_devices(state: bytes, devices: bytes) -> bytes:
    """The header and firmware of an earlier `state` of the machine, with what `xen-save-devices-state` has written."""
    if not devices.startswith(_DEVICES_HEADER):
        raise ValueError("QEMU saved its devices in an unknown format")
    return state[: _surveyed(state).first_device] + devices.removeprefix(_DEVICES_HEADER) + _NO_DESCRIPTION


def with_pages(state: bytes, changes: Changes) -> list[bytes | memoryview]:
    """In pieces, a stream that also writes these pages into the machine's memory."""
    if not changes:
        return [state]
    records: list[bytes | memoryview] = []
    flags, block = _PAGE, bytes([len(MAIN_BLOCK)]) + MAIN_BLOCK
    for number, page in changes.items():
        records += ((number * PAGE_BYTES | flags).to_bytes(8), block, page)
        flags, block = _PAGE | _SAME_BLOCK, b""
    end = _surveyed(state).end_of_records
    return [state[:end], *records, state[end:]]


def _surveyed(state: bytes) -> "_Splitter":
    splitter = _Splitter(io.BytesIO(state), io.BytesIO(), io.BytesIO())
    splitter.run()
    return splitter


class _Splitter:
    def __init__(self, stream: BinaryIO, memory: BinaryIO, state: BinaryIO) -> None:
        self._stream = stream
        self._memory = memory
        self._state = state
        self._block = b""
        #: Offsets in `state`.
        self.end_of_records = self.first_device = 0

    def run(self) -> None:
        seen = b""
        while not seen.endswith(_MEMORY_SECTION):
            seen = seen[-len(_MEMORY_SECTION) :] + self._pass(1)
        self._records()
        while (kind := self._pass(1)) in (_PART, _END, _COMMAND, _FOOTER):
            header = self._pass(4)
            if kind == _COMMAND:
                self._pass(int.from_bytes(header[2:]))
            elif kind != _FOOTER:
                self._records()
        self.first_device = self._state.tell() - len(kind)
        shutil.copyfileobj(self._stream, self._state)

    def _records(self) -> None:
        read, position = self._read, -1
        while True:
            header = read(8)
            offset, flags = divmod(int.from_bytes(header), PAGE_BYTES)
            offset *= PAGE_BYTES
            if flags & ~_SAME_BLOCK not in (_FILLED, _PAGE):
                self._state.write(header)
                if flags == _LAST:
                    self.end_of_records = self._state.tell() - len(header)
                    return
                if flags == _SIZES:
                    self._sizes(offset)
                elif flags != _FLUSH:
                    raise ValueError(f"QEMU's migration stream has a record of the unknown kind {flags:#x}")
                continue
            if not flags & _SAME_BLOCK:
                length = read(1)
                self._block = read(length[0])
                header += length + self._block
            content = read(PAGE_BYTES if flags & _PAGE else 1)
            if self._block != MAIN_BLOCK:
                self._state.write(header + content)
            elif content != b"\0":
                if offset != position:
                    self._memory.seek(offset)
                self._memory.write(content if flags & _PAGE else content * PAGE_BYTES)
                position = offset + PAGE_BYTES

    def _sizes(self, total: int) -> None:
        while total > 0:
            self._pass(self._pass(1)[0])
            total -= int.from_bytes(self._pass(8))
            self._pass(8)  # Where the block is in the guest's memory.

    def _pass(self, size: int) -> bytes:
        self._state.write(data := self._read(size))
        return data

    def _read(self, size: int) -> bytes:
        if len(data := self._stream.read(size)) < size:
            raise EOFError("QEMU's migration stream ended early")
        return data
