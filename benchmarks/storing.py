"""Whether storing and waking a machine cost what changed, and not the machine's size.

python benchmarks/storing.py [releases] [size] [waking]
"""

import logging
import sys
import tempfile
import time
from unittest import mock

from contenders import storer
from contenders.echo import Echo
from contenders.hoarder import Hoarder
from releases import then_and_now
from reporting import describe_host, judge, show, timed

import boxwood
from boxwood import Child, Keyed, Machine, Supervisor
from boxwood.machines import local_backend
from boxwood.machines.qemu.live_memory import has_soft_dirty

RELEASE = "053e4c4"
ROUNDS = 11
TIMEOUT_SECONDS = 600


def releases() -> list[bool]:
    measures = [
        ("a snapshot after a small change", storer.after_a_small_change, ROUNDS, 0.3),
        ("the first snapshot of an image", storer.first_of_an_image, 3, 0.3),
        (f"fork({storer.FORKS}) until all answer", storer.forking, 5, 0.6),
    ]
    verdicts = []
    with then_and_now(RELEASE, "contenders.storer") as programs:
        for program in programs:
            program.ask(storer.after_a_small_change.__name__)
        for what, measure, count, target in measures:
            rounds = [[float(program.ask(measure.__name__)) for program in programs] for _ in range(count)]
            old = show(f"{what}, on {RELEASE}", [then for then, _ in rounds])
            new = show(f"{what}, today", [now for _, now in rounds])
            verdicts.append(judge(f"today / {RELEASE}", new / old, target))
    return verdicts


def size() -> list[bool]:
    def in_turns(what: str) -> bool:
        rounds = [[storer.after_a_small_change(box) for box in (small, large)] for _ in range(1 + ROUNDS)][1:]
        usual = show("a snapshot after a small change, with 256 MiB", [each for each, _ in rounds])
        return judge("2048 MiB / 256 MiB", show(what, [each for _, each in rounds]) / usual, 1.5)

    print(f"this host's kernel {'has' if has_soft_dirty() else 'lacks'} soft-dirty bits")
    tree = Supervisor("bench", [Child("small", Hoarder), Child("large", Hoarder, machine=Machine(memory_mib=2048))])
    with tempfile.TemporaryDirectory() as folder, boxwood.start(tree, state_dir=folder) as system:
        small, large = system.ref("small"), system.ref("large")
        large.ask(1024, timeout=TIMEOUT_SECONDS)
        show("a snapshot of the 1024 MiB that have just been filled", [timed(large.snapshot)])
        verdicts = [in_turns("the same with 2048 MiB, half filled since it started")]
        assert large.restore(large.snapshot())
        verdicts.append(in_turns("the same with 2048 MiB, half filled before it woke"))
        small.exec("head -c 150000000 /dev/urandom >noise")
        times = [storer.after_a_small_change(small) for _ in range(6)]
        show("with 256 MiB, and 150 MB written to its disk earlier", times[1:])
    return verdicts


def waking() -> list[bool]:
    tree = Supervisor("bench", [Keyed("keys", Echo, keep="machine"), Child("pristine", Echo)], max_restarts=1000)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(local_backend, "MAX_SPARES", 0),
        boxwood.start(tree, state_dir=folder) as system,
    ):
        pristine, starts, wakes, sleeps = system.ref("pristine"), [], [], []
        for turn in range(3 + ROUNDS):  # Three keys take turns, so that none is still unpacked.
            key = str(turn % 3)
            starts.append(timed(lambda: (pristine.kill(), pristine.ask("hello"))))
            time.sleep(0.3)
            wakes.append(timed(lambda key=key: system.ref(f"keys/{key}").ask("hello")))
            sleeps.append(timed(lambda key=key: system.keyed("keys").sleep(key)))
            time.sleep(0.3)
    show("putting a machine to sleep", sleeps[3:])
    woken = show("waking a stored machine, to its first answer", wakes[3:])
    return [judge("waking / starting", woken / show("starting a pristine box with no spare", starts[3:]), 1.5)]


PARTS = {part.__name__: part for part in (releases, size, waking)}


def main(names: list[str]) -> bool:
    if unknown := [name for name in names if name not in PARTS]:
        sys.exit(f"there is no part {unknown[0]!r}: choose from {', '.join(PARTS)}")
    logging.basicConfig(level=logging.ERROR)
    sys.stdout.reconfigure(line_buffering=True)
    describe_host()
    verdicts = [verdict for name in names or PARTS for verdict in PARTS[name]()]
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(0 if main(sys.argv[1:]) else 1)
