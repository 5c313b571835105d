"""The main measures, with few samples and no peers, so that they fit a host that is itself emulated.

scripts/kvm python benchmarks/brief.py [PART...]

The parts are calls, restarts, pristine and snapshots; by default, all. Where scripts/kvm has to emulate its host, the
clock counts instructions, so the samples barely differ, and the cache starts without templates.
"""

import logging
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial

from contenders.patient import Patient
from reporting import describe_host, show, timed

import boxwood
from boxwood import ActorCrashed, Child, Pool, Supervisor, System

ASKS, QUEUED, PRISTINE_BOXES = 200, 1_000, 6
#: For a spare machine to get ready, so that it is not made during a measure.
REST_SECONDS = 2
TIMEOUT_SECONDS = 300


def calls(system: System) -> None:
    def ask_all(count: int) -> None:
        answers = [many.submit(number) for number in range(count)]
        assert [each.result() for each in answers] == list(range(count))

    box, many = system.ref("box"), system.supervisor("bench").start_child(Child("many", Patient, concurrency=32))
    ask_all(ASKS)
    time.sleep(REST_SECONDS)
    show("an ask", [timed(lambda: box.ask("hello")) for _ in range(2 * ASKS)][ASKS:])
    show(f"one of {QUEUED} queued asks, with concurrency=32", [timed(lambda: ask_all(QUEUED)) / QUEUED])
    show('exec("true")', [timed(lambda: box.exec("true")) for _ in range(6)][1:])
    system.supervisor("bench").stop_child("many")


def restarts(system: System) -> None:
    def crash_and_ask(cause: str) -> float:
        time.sleep(REST_SECONDS)
        before, began = system.status()["box"].restarts, time.perf_counter()
        with suppress(ActorCrashed):
            box.ask(cause)
        box.ask("hello")
        seconds = time.perf_counter() - began
        assert system.status()["box"].restarts == before + 1
        return seconds

    box = system.ref("box")
    for cause in ("an exception", "a kernel panic"):
        show(f"{cause}, to the next answer", [crash_and_ask(cause) for _ in range(2)])


def pristine(system: System) -> None:
    def turn_over(count: int) -> None:
        assert sorted(reply for _, reply in pool.map(range(count))) == list(range(count))

    pool = system.supervisor("bench").start_child(Pool("pool", Patient, 2, max_messages=1))
    turn_over(4)  # Uses up the machines that were made ahead.
    seconds = timed(lambda: turn_over(PRISTINE_BOXES))
    show(f"one of {PRISTINE_BOXES} pristine boxes, in a pool of two", [seconds / PRISTINE_BOXES])
    system.supervisor("bench").stop_child("pool")


def snapshots(system: System) -> None:
    def change_and_store(text: str) -> float:
        box.write("note", text)
        return timed(lambda: stored.append(box.snapshot(timeout=TIMEOUT_SECONDS)))

    def restore(number: int) -> None:
        assert box.restore(stored[number], timeout=TIMEOUT_SECONDS)
        box.ask("hello")

    box, stored = system.ref("box"), []
    time.sleep(REST_SECONDS)
    show("the first snapshot of an image", [change_and_store("first")])
    show("a snapshot after a small change", [change_and_store(text) for text in ("second", "third")])
    show("a restore, to its first answer", [timed(partial(restore, number)) for number in (0, 1, 0)])
    assert box.read("note") == b"first"
    time.sleep(REST_SECONDS)
    forking = timed(lambda: [fork.ask("hello") for fork in box.fork(2, timeout=TIMEOUT_SECONDS)])
    show("fork(2), until both answer", [forking])


PARTS = {part.__name__: part for part in (calls, restarts, pristine, snapshots)}


def main(names: list[str]) -> None:
    if unknown := [name for name in names if name not in PARTS]:
        sys.exit(f"there is no part {unknown[0]!r}: choose from {', '.join(PARTS)}")
    logging.basicConfig(level=logging.CRITICAL)
    sys.stdout.reconfigure(line_buffering=True)
    describe_host()
    tree = Supervisor("bench", [Child("box", Patient)], max_restarts=100)
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as state, boxwood.start(tree, state_dir=state) as system:
        system.ref("box").ask("hello")
        show("the first start, with making a template if there is none", [time.perf_counter() - began])
        for name in names or PARTS:
            PARTS[name](system)


if __name__ == "__main__":
    main(sys.argv[1:])
