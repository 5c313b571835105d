"""For each line that names a measure, it prints the seconds that this took. It runs on earlier releases too."""

import logging
import sys
import tempfile
import time

import boxwood
from contenders.echo import Echo

FORKS = 8
#: For a spare machine to get ready, so that it is not made during a measure.
REST_SECONDS = 1.5

_TREE = boxwood.Supervisor("bench", [boxwood.Child("echo", Echo)])


def after_a_small_change(box: boxwood.BoxRef) -> float:
    box.exec("date +%N >small")
    began = time.perf_counter()
    box.snapshot()
    return time.perf_counter() - began


def first_of_an_image(_: boxwood.BoxRef) -> float:
    with tempfile.TemporaryDirectory() as folder, boxwood.start(_TREE, state_dir=folder) as system:
        time.sleep(REST_SECONDS)
        return after_a_small_change(system.ref("echo"))


def forking(box: boxwood.BoxRef) -> float:
    began = time.perf_counter()
    forks = box.fork(FORKS)
    for fork in forks:
        fork.ask("hello")
    seconds = time.perf_counter() - began
    for fork in forks:
        fork.stop()
    time.sleep(REST_SECONDS)
    return seconds


if __name__ == "__main__":
    logging.basicConfig(level=logging.ERROR)
    with tempfile.TemporaryDirectory() as state, boxwood.start(_TREE, state_dir=state) as running:
        for line in sys.stdin:
            print(globals()[line.strip()](running.ref("echo")), flush=True)
