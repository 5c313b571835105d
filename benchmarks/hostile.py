"""What each attack of a hostile guest costs the host in memory, and a neighbouring box in time.

python benchmarks/hostile.py
"""

import logging
import subprocess
import sys
import threading
from pathlib import Path

from reporting import PeakGrowth, describe_host, judge, timed

import boxwood
from boxwood import Child, Supervisor

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.attacks import ATTACKS
from support.hostile import Hostile
from support.puppets import BoxEcho, Gate

SECONDS = 10


def suffer(link: str, code: str) -> tuple[float, float]:
    logging.basicConfig(level=logging.ERROR)
    gate = threading.Event()
    children = [
        Child("neighbour", BoxEcho),
        Child("stuck", Gate, args=[gate]),
        Child("hostile", Hostile, handler_timeout=SECONDS, restart="temporary"),
    ]
    with boxwood.start(Supervisor("bench", children)) as system:
        neighbour = system.ref("neighbour")
        neighbour.ask(0)
        slowest = 0.0
        with PeakGrowth() as peak:
            attack = system.ref("hostile").submit([link, code], timeout=None)
            while not attack.done():
                slowest = max(slowest, timed(lambda: neighbour.ask(0)))
        gate.set()
    return peak.mib, slowest


def main() -> bool:
    describe_host()
    results = {}
    for name in ATTACKS:  # A process each, so that none hides in memory that another has freed.
        child = subprocess.run([sys.executable, __file__, name], capture_output=True, text=True, check=True)
        results[name] = mib = float(child.stdout.split()[0])
        print(f"{name:24} host grew {mib:6.1f} MiB   slowest answer of a neighbour {child.stdout.split()[1]:>5} ms")
    print()
    # Its victim has one message in hand and one in its mailbox, which are alone 128 MiB.
    largest = judge("MiB that the host grows by under a flood of 64 MiB messages", results.pop("flood-of-largest"), 160)
    return judge("under any other attack, at worst", max(results.values()), 100) and largest


if __name__ == "__main__":
    if sys.argv[1:]:
        grown, seconds = suffer(*ATTACKS[sys.argv[1]][:2])
        print(grown, round(seconds * 1000))
    else:
        sys.exit(0 if main() else 1)
