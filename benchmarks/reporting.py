"""How the benchmarks print their results."""

import os
import platform
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from boxwood.machines import hypervisor


def describe_host() -> None:
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    accelerator = "software emulation (TCG)" if hypervisor.why_not_kvm() else "KVM"
    print(f"{len(os.sched_getaffinity(0))} cores of {cpu}, Python {platform.python_version()}, {accelerator}\n")


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def show(what: str, seconds: list[float]) -> float:
    median = statistics.median(seconds)
    print(f"{what:58} median {median * 1000:9.3f} ms   worst {max(seconds) * 1000:9.3f} ms   n={len(seconds)}")
    return median


def judge(what: str, value: float, at_most: float) -> bool:
    print(f"{what:58} {value:9.3f}   target: at most {at_most:g}   {'met' if value <= at_most else 'MISSED'}")
    return value <= at_most
