"""Which QEMU there is, how it will run guests, and as whom."""

import ctypes
import mmap
import os
import pwd
import re
import shutil
import stat
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from boxwood.machines.tools import search_path

QEMU = "qemu-system-x86_64"
TCG_NOTICE = "no usable KVM, so boxes run under QEMU's software emulation: slower, and not a security boundary"

_KVM = Path("/dev/kvm")
_CPU_KEYS = ("model name", "flags")
# rdtsc; shl rdx, 32; or rax, rdx; ret
_READ_TSC = bytes.fromhex("0f31 48c1e220 4809d0 c3")


class Account(msgspec.Struct, frozen=True):
    uid: int
    gid: int
    groups: tuple[int, ...]


def qemu_path() -> str | None:
    return shutil.which(QEMU, path=search_path())


def qemu_account() -> Account | None:
    """The unprivileged account that QEMU runs as if Boxwood is root; None if it is not."""
    if os.geteuid():
        return None
    groups = (_KVM.stat().st_gid,) if _KVM.exists() and _KVM.stat().st_gid else ()
    for name in ("libvirt-qemu", "qemu", "nobody"):
        with suppress(KeyError):
            return Account(pwd.getpwnam(name).pw_uid, pwd.getpwnam(name).pw_gid, groups)
    return Account(65534, 65534, groups)


def why_not_kvm() -> str | None:
    # /dev/kvm can open on a CPU with neither flag, and a guest then never leaves early boot.
    if not re.search(r"^flags.*\b(vmx|svm)\b", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
        return "the CPU shows neither vmx nor svm"
    if not _KVM.exists():
        return f"there is no {_KVM}"
    if account := qemu_account():
        needed = stat.S_IWGRP if account.groups else stat.S_IWOTH
        return None if _KVM.stat().st_mode & needed else f"only root may open {_KVM}, and QEMU does not run as root"
    return None if os.access(_KVM, os.R_OK | os.W_OK) else f"you may not open {_KVM}; join the group kvm"


def fingerprint() -> tuple[object, ...]:
    """What a frozen machine depends on: its state is sure to load only into the same QEMU on the same kind of CPU."""
    return qemu_identity(), cpu_identity(), qemu_account()


def qemu_identity() -> str:
    binary = os.stat(qemu_path() or QEMU)
    return f"{binary.st_size}-{binary.st_mtime_ns}"


def cpu_identity() -> str:
    """An emulated guest sees only the rate of the host's clock. Under KVM it uses all that the CPU has."""
    model, flags = (re.findall(rf"^{key}.*", Path("/proc/cpuinfo").read_text(), re.M)[:1] for key in _CPU_KEYS)
    return " ".join(model if why_not_kvm() else model + flags)


def tsc_khz() -> int:
    """The rate of the time-stamp counter, which an emulated guest shares, and may hang trying to measure."""
    try:
        with mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC) as page:
            page.write(_READ_TSC)
            read = ctypes.PYFUNCTYPE(ctypes.c_uint64)(ctypes.addressof(ctypes.c_char.from_buffer(page)))

            def sample() -> tuple[int, int]:
                tries = [(time.monotonic_ns(), read(), time.monotonic_ns()) for _ in range(20)]
                return min(tries, key=lambda each: each[2] - each[0])[:2]  # The one least interrupted.

            first = sample()
            time.sleep(0.05)
            second = sample()
            return round((second[1] - first[1]) * 1e6 / (second[0] - first[0]))
    except PermissionError:
        # The CPU's present speed, which is near enough to boot. Each heartbeat corrects a slow clock.
        speed = re.search(r"^cpu MHz\s*: ([\d.]+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        return round(float(speed[1]) * 1000) if speed else 2_000_000
