"""How the benchmarks print their results."""

import math
import os
import platform
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from boxwood.machines.qemu.accelerator import choose


def cpu_name() -> str:
    return re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0].strip()


def accelerator_name() -> str:
    return "KVM" if choose() == "kvm" else "software emulation (TCG)"


def describe_host() -> None:
    cores = len(os.sched_getaffinity(0))
    print(f"{cores} cores of {cpu_name()}, Python {platform.python_version()}, {accelerator_name()}\n")


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def show(what: str, seconds: list[float]) -> float:
    median = statistics.median(seconds)
    print(f"{what:58} median {median * 1000:9.3f} ms   worst {max(seconds) * 1000:9.3f} ms   n={len(seconds)}")
    return median


def judge(what: str, value: float, at_most: float = math.inf, *, at_least: float = -math.inf) -> bool:
    met = at_least <= value <= at_most
    target = f"at most {at_most:g}" if at_most < math.inf else f"at least {at_least:g}"
    print(f"{what:58} {value:9.3f}   target: {target}   {'met' if met else 'MISSED'}")
    return met


class PeakGrowth:
    """The most that this process's resident memory grows within a `with` block, as the kernel recorded it."""

    mib = 0.0

    def __enter__(self) -> "PeakGrowth":
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        self._before = self._peak_mib()
        return self

    def __exit__(self, *_: object) -> None:
        self.mib = self._peak_mib() - self._before

    def _peak_mib(self) -> float:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024
