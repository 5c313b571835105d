"""Method calls, streams and concurrency, against plain asks. Each is to a box in a VM.

python benchmarks/calls.py [RELEASE]

RELEASE is a commit, by default the last release. Its plain ask is measured in turns with today's.
"""

import asyncio
import statistics
import sys
import time

import psutil
from contenders.service import Service
from releases import then_and_now
from reporting import describe_host, judge, show, timed

import boxwood
from boxwood import Child, Supervisor

ROUNDS, CALLS, ITEMS = 40, 250, 20_000
STALL_SECONDS = 10


def against_release(commit: str) -> float:
    with then_and_now(commit, "contenders.asker", CALLS) as (old, new):
        rounds = [(float(old.ask()), float(new.ask())) for _ in range(ROUNDS + 2)][2:]
    show(f"ask on {commit}", [then for then, _ in rounds])
    show("ask today", [now for _, now in rounds])
    return statistics.median(now / then for then, now in rounds)


def resident_mib(system: boxwood.System) -> tuple[float, float]:
    """Of this program, and of the box's own process."""
    return psutil.Process().memory_info().rss / 2**20, system.ref("many").proxy(Service).resident_kib() / 1024


async def sleep_side_by_side(service: Service) -> None:
    await asyncio.gather(*(service.sleep(1) for _ in range(32)))


def main(release: str = "053e4c4") -> bool:
    describe_host()
    ask_ratio = against_release(release)
    tree = Supervisor("bench", [Child("one", Service), Child("many", Service, concurrency=32)])
    with boxwood.start(tree) as system:
        ref = system.ref("one")
        one, many = ref.proxy(Service), system.ref("many").proxy(Service)
        rounds = [
            (timed(lambda: [ref.ask(n) for n in range(CALLS)]), timed(lambda: [one.echo(n) for n in range(CALLS)]))
            for _ in range(ROUNDS + 2)
        ][2:]
        ask = show("ask", [asks / CALLS for asks, _ in rounds])
        show("method call", [calls / CALLS for _, calls in rounds])
        item = show("an item of a stream", [timed(lambda: sum(one.count(ITEMS))) / ITEMS for _ in range(5)])
        sleeps = [timed(lambda: asyncio.run(sleep_side_by_side(many))) for _ in range(5)]
        show("32 calls that each sleep 1 s", sleeps)
        with many.endless(1024) as stream:
            next(stream)
            time.sleep(1)
            before = resident_mib(system)
            time.sleep(STALL_SECONDS)
            growth = [after - first for first, after in zip(before, resident_mib(system), strict=True)]
    print()
    verdicts = [
        judge("method call / ask", statistics.median(calls / asks for asks, calls in rounds), 1.15),
        judge(f"ask / ask on {release}", ask_ratio, 1.05),
        judge("32 calls that each sleep 1 s, worst, in seconds", max(sleeps), 1.3),
        judge("items per second / asks per second", ask / item, at_least=3),
        judge(f"the program's growth in {STALL_SECONDS} s of a stalled stream, MiB", growth[0], 0.5),
        judge("the box's, MiB", growth[1], 0.5),
    ]
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(0 if main(*sys.argv[1:]) else 1)
