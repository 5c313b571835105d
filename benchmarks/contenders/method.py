"""How every contender is measured."""

import os
import signal
import time
from collections.abc import Callable, Iterable

import psutil
from reporting import timed

Samples = dict[str, list[float]]

MESSAGE = "hello"
CALLS = 2_000
QUEUED = 2_000
KILLS = 11
IDLERS = 10
TURNOVERS = 60
#: Between kills, so that each contender has its spare machine or worker ready.
REST_SECONDS = 1.5
SETTLE_SECONDS = 5
#: Takes in one heartbeat of every idle box.
IDLE_SECONDS = 30
#: For `compare.py --smoke`.
SMOKE = bool(os.environ.get("CONTENDERS_SMOKE"))
if SMOKE:
    CALLS = QUEUED = 40
    KILLS = IDLERS = TURNOVERS = 2
    REST_SECONDS = SETTLE_SECONDS = IDLE_SECONDS = 0.2


def calls(call: Callable[[], object]) -> Samples:
    """The time of each, and the mean CPU time of all of this process's threads."""
    for _ in range(CALLS // 4):
        call()
    before = time.process_time()
    seconds = [timed(call) for _ in range(CALLS)]
    return {"call": seconds, "CPU of a call": [(time.process_time() - before) / CALLS]}


def rates(send_all_then_wait: Callable[[int], object]) -> list[float]:
    return [QUEUED / timed(lambda: send_all_then_wait(QUEUED)) for _ in range(3)]


def restarts(find_pid: Callable[[], int], call: Callable[[], object]) -> list[float]:
    """From SIGKILL on the host's process to the next answer."""
    seconds = []
    for _ in range(KILLS):
        pid = find_pid()
        time.sleep(REST_SECONDS)
        victims, began = family(pid), time.perf_counter()
        for victim in reversed(victims):
            os.kill(victim, signal.SIGKILL)
        call()
        seconds.append(time.perf_counter() - began)
        assert find_pid() != pid
    return seconds


def private_mib(pids: Iterable[int]) -> float:
    return sum(psutil.Process(pid).memory_full_info().uss for pid in pids) / 2**20


def family(pid: int | None = None) -> list[int]:
    """A process, or else this one, and all of its descendants."""
    process = psutil.Process(pid)
    return [process.pid, *(child.pid for child in process.children(recursive=True))]


def cpu_seconds(pids: Iterable[int]) -> float:
    """By each process's CPU clock, since the ticks in /proc miss short wake-ups."""
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)  # The id that clock_getcpuclockid(3) gives.


def crowd_size(size: str) -> int:
    return 5 if SMOKE else int(size)


def let_crowd_settle() -> None:
    time.sleep(4 * SETTLE_SECONDS)  # QEMU's helper threads end after 10 s of idleness.


def idle_cores() -> float:
    """How much of a core this process and its descendants use while nothing is asked of them."""
    pids, began = family(), time.monotonic()
    before = cpu_seconds(pids)
    time.sleep(IDLE_SECONDS)
    return (cpu_seconds(pids) - before) / (time.monotonic() - began)
