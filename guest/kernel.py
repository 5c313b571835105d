"""What the control agent does to its VM's kernel."""

import ctypes
import fcntl
import math
import os
import socket
import struct
import time
from pathlib import Path

from boxwood.transport.control import Begin

#: What /etc/resolv.conf leads to. It is in memory, so that giving a machine a network changes nothing on its disk.
RESOLV_CONF = Path("/run/resolv.conf")

_RNDADDENTROPY = 0x40085203
_RNDRESEEDCRNG = 0x5207
_SIOCSIFFLAGS = 0x8914
_IFF_UP_LOOPBACK_RUNNING = 0x49
_MCL_CURRENT, _MCL_ONFAULT = 1, 4
_MNT_DETACH = 2
_TOLERATED_LAG_NS = 250_000_000

_libc = ctypes.CDLL(None, use_errno=True)


def mount(kind: str, target: str, flags: int = 0, options: str = "") -> None:
    os.makedirs(target, exist_ok=True)
    if _libc.mount(kind.encode(), target.encode(), kind.encode(), flags, options.encode() or None):
        raise OSError(ctypes.get_errno(), f"cannot mount {target}")


def detach(target: str) -> None:
    """Unmount, though files are open there."""
    _libc.umount2(target.encode(), _MNT_DETACH)


def bring_up_loopback() -> None:
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP_LOOPBACK_RUNNING))


def memory_mib() -> int:
    """All that the machine was given, with what the kernel keeps for itself."""
    ranges = [
        line.split()[0].split("-") for line in Path("/proc/iomem").read_text().splitlines() if "System RAM" in line
    ]
    return math.ceil(sum(int(last, 16) + 1 - int(first, 16) for first, last in ranges) / 2**20)


def stay_responsive() -> None:
    """Keep this process answering while others take all the CPU or all the memory."""
    os.sched_setscheduler(0, os.SCHED_FIFO | os.SCHED_RESET_ON_FORK, os.sched_param(50))
    _libc.mlockall(_MCL_CURRENT | _MCL_ONFAULT)  # Only what it uses: the rest stays shared with the actor.


class Kernel:
    """Opens its files ahead, since the box may delete them."""

    def __init__(self, bulk_fd: int) -> None:
        self.bulk_fd = bulk_fd
        self._random = os.open("/dev/urandom", os.O_RDWR)
        self._root = os.open("/", os.O_RDONLY)
        self._vmstat = os.open("/proc/vmstat", os.O_RDONLY)
        self._hosts = os.open("/run/hosts", os.O_WRONLY | os.O_CREAT, 0o644)
        self._explained_oom_kills = 0
        RESOLV_CONF.touch(0o644)
        for name in ("hosts", "resolv.conf"):
            Path("/etc", name).unlink(missing_ok=True)
            Path("/etc", name).symlink_to(f"/run/{name}")

    def begin(self, begin: Begin) -> None:
        # Added entropy alone changes nothing: copies of a template repeat each other until the reseed.
        size = len(begin.entropy)
        fcntl.ioctl(self._random, _RNDADDENTROPY, struct.pack("ii", 8 * size, size) + begin.entropy)
        fcntl.ioctl(self._random, _RNDRESEEDCRNG)
        time.clock_settime_ns(time.CLOCK_REALTIME, begin.time_ns)
        socket.sethostname(begin.hostname)
        os.pwrite(self._hosts, f"127.0.0.1 localhost {begin.hostname}\n::1 localhost\n".encode(), 0)

    def write_out_disk(self) -> None:
        _libc.syncfs(self._root)  # Not `sync`, which could wait for a mount, and so for this very process.

    def catch_up(self, host_time_ns: int) -> None:
        """Only ever forwards: a ping that was held up carries a time in the past."""
        if host_time_ns - time.time_ns() > _TOLERATED_LAG_NS:
            time.clock_settime_ns(time.CLOCK_REALTIME, host_time_ns)

    def killed_for_memory(self) -> bool:
        """Has the kernel killed for lack of memory since this was last asked?"""
        count = int(os.pread(self._vmstat, 16_384, 0).partition(b"\noom_kill ")[2].partition(b"\n")[0])
        fresh, self._explained_oom_kills = count > self._explained_oom_kills, count
        return fresh
