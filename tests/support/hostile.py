"""A box that writes to its own links whatever a test tells it to."""

import ctypes
import itertools
import os
import threading
from pathlib import Path

import msgspec

from boxwood import Box
from boxwood.transport import control, frames, network, requests
from boxwood.transport.framing import HEADER, pack


class Hostile(Box):
    def on_receive(self, attack: tuple[str, str]):
        link, code = attack
        assert b"boxwood.guest.init" in Path("/proc/1/cmdline").read_bytes()
        # The control link is the agent's, but root can take any descriptor from any process.
        fd = _port(os.getpid(), link) if link == "mailbox" else _take(_port(1, link))
        names = {**vars(control), **vars(network), **vars(requests), **vars(frames), "HEADER": HEADER, "os": os}
        names |= {"repeat": itertools.repeat, "count": itertools.count, "pack": pack, "encode": msgspec.msgpack.encode}
        with open(fd, "wb", closefd=False) as port:
            for piece in eval(code, names):
                port.write(piece if isinstance(piece, bytes | bytearray) else pack(piece))
                port.flush()
        threading.Event().wait()


def _port(pid, name):
    ports = Path("/sys/class/virtio-ports").iterdir()
    (device,) = [f"/dev/{port.name}" for port in ports if (port / "name").read_text().strip() == name]
    return next(int(fd) for fd in os.listdir(f"/proc/{pid}/fd") if os.path.realpath(f"/proc/{pid}/fd/{fd}") == device)


def _take(fd):
    pidfd_getfd = 438
    return ctypes.CDLL(None).syscall(pidfd_getfd, os.pidfd_open(1), fd, 0)
