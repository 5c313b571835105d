"""The pause of a snapshot, forks, checkouts by depth, and what a node costs on the disk.

python benchmarks/snapshots.py
"""

import functools
import logging
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import boxwood
from boxwood import Box, Child, Machine, Supervisor
from boxwood.agents.history import History

FORKS = 8
MIB = 2**20


class Echo(Box):
    def on_receive(self, message: str) -> str:
        return message


def longest_silence(box: boxwood.BoxRef) -> float:
    """Of a box that is asked without a break while a snapshot is taken."""
    from reporting import timed

    taking = threading.Thread(target=box.snapshot)
    taking.start()
    waits = []
    while taking.is_alive():
        waits.append(timed(lambda: box.ask("hello")))
        time.sleep(0.01)
    return max(waits)


def size_mib(folder: str) -> float:
    return sum(file.stat().st_size for file in Path(folder).glob("*.sqlite3")) / MIB


def node_cost_mib(history: History, folder: str, command: str) -> float:
    costs = []
    for _ in range(5):
        before = size_mib(folder)
        history.exec(command)
        costs.append(size_mib(folder) - before)
    return statistics.median(costs)


def main() -> bool:
    import psutil
    from contenders.boxes import cold_boots
    from reporting import describe_host, judge, show, timed

    logging.basicConfig(level=logging.ERROR)
    describe_host()
    cold = show("cold boot to first answer", cold_boots(3))

    tree = Supervisor("bench", [Child("echo", Echo)])
    with tempfile.TemporaryDirectory() as folder, boxwood.start(tree, state_dir=folder) as system:
        box = system.ref("echo")
        show("the first snapshot, which stores the image too", [timed(box.snapshot)])
        show("a later snapshot, until it is on the disk", [timed(box.snapshot) for _ in range(5)])
        pauses = [longest_silence(box) for _ in range(5)]
        show("the box's silence during it", pauses)

        fork_times, added = [], []
        for _ in range(3):
            began = time.perf_counter()
            forks = box.fork(FORKS)
            for fork in forks:
                fork.ask("hello")
            fork_times.append(time.perf_counter() - began)
            time.sleep(5)
            qemus = [psutil.Process(system.status()[fork.name].pid) for fork in forks]
            added.append(sum(qemu.memory_full_info().uss for qemu in qemus) / FORKS / MIB)
            for fork in forks:
                fork.stop()
        forking = show(f"fork({FORKS}), until all have answered", fork_times)

        box.exec("head -c 150000000 /dev/urandom >/root/noise")
        full = [longest_silence(box) for _ in range(3)]
        show("the silence with memory full and 150 MB written", full)

    with tempfile.TemporaryDirectory() as folder, History(folder) as history:
        print(f"{'a new history, MiB':58} {size_mib(folder):9.1f}")
        show("a command that changes nothing", [timed(lambda: history.exec("true")) for _ in range(10)])
        show("one that makes a node", [timed(functools.partial(history.exec, f"date >{n}")) for n in range(100)])
        nodes = [node.id for node in history.log()]
        checkouts: dict[int, list[float]] = {10: [], 100: []}
        for _ in range(7):
            for depth, times in checkouts.items():
                history.checkout(nodes[50])  # Each comes from the same place, and none from itself.
                times.append(timed(functools.partial(history.checkout, nodes[depth])))
        shallow, deep = (show(f"a checkout at depth {depth}", times) for depth, times in checkouts.items())
        small = node_cost_mib(history, folder, "date +%N >small")
        large = node_cost_mib(history, folder, "head -c 10485760 /dev/urandom >large")
    with tempfile.TemporaryDirectory() as folder, History(folder, Machine(memory_mib=1024)) as history:
        roomy = node_cost_mib(history, folder, "date +%N >small")
    print(f"a node's MiB: a small file {small:.2f}; the same with 1024 MiB {roomy:.2f}; 10 MiB {large:.2f}\n")

    return all(
        [
            judge("longest silence for a snapshot, seconds", max(pauses), 1),
            judge("the same with memory full and 150 MB written", max(full), 1),
            judge(f"fork({FORKS}) / cold boot", forking / cold, 2),
            judge("private MiB per fork", statistics.median(added), 40),
            judge("checkout / cold boot", max(shallow, deep) / cold, 0.25),
            judge("checkout at depth 100 / at depth 10", deep / shallow, 2),
            judge("a small node with 1024 MiB / with 256 MiB", roomy / small, 2),
        ]
    )


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
