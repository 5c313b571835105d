"""The guest's half of a mount: the kernel's FUSE requests go to the host as they are."""

import os
import struct
from contextlib import suppress

from boxwood.guest import kernel
from boxwood.transport.control import MountAt

_MS_RDONLY, _MS_NOSUID, _MS_NODEV = 1, 2, 4
_REQUEST_BYTES = 256 * 1024
_LENGTH = struct.Struct("<I")
# FORGET, INTERRUPT and BATCH_FORGET.
_UNANSWERED = (2, 36, 42)


def mount(request: MountAt) -> int:
    """Gives the descriptor for `relay`. Nothing here waits for the host."""
    device = os.open("/dev/fuse", os.O_RDWR)
    flags = _MS_NOSUID | _MS_NODEV | (_MS_RDONLY if request.read_only else 0)
    kernel.mount("fuse", request.path, flags, f"fd={device},rootmode=40000,user_id=0,group_id=0,allow_other")
    return device


def relay(device: int) -> int:
    """Pass each request to standard output, and its reply from standard input back to the kernel."""
    with open(0, "rb") as replies, open(1, "wb") as requests:
        while True:
            request = os.read(device, _REQUEST_BYTES)
            requests.write(request)
            requests.flush()
            if _LENGTH.unpack_from(request, 4)[0] not in _UNANSWERED:
                length = replies.read(_LENGTH.size)
                reply = length + replies.read(_LENGTH.unpack(length)[0] - _LENGTH.size)
                with suppress(FileNotFoundError):  # The process that asked was interrupted.
                    os.write(device, reply)
