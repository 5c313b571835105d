"""Crash to next answer against a cold boot, and the private host memory of an idle box.

python benchmarks/boxes.py
"""

import contextlib
import functools
import logging
import os
import sys
import time

import boxwood
from boxwood import ActorCrashed, Box, Child, Ref, Supervisor

BOXES = 20


class Echo(Box):
    def on_receive(self, message: str) -> str:
        if message == "exception":
            raise RuntimeError
        if message == "os._exit":
            os._exit(1)
        if message == "kernel panic":
            with open("/proc/sysrq-trigger", "wb", 0) as trigger:
                trigger.write(b"c")
        return message


def tree(boxes: int) -> Supervisor:
    return Supervisor("bench", [Child(f"echo{n}", Echo) for n in range(boxes)], max_restarts=10_000)


def crash_and_ask(echo: Ref, how: str) -> None:
    with contextlib.suppress(ActorCrashed):
        echo.ask(how)
    echo.ask("hello", timeout=120)


def cold_boots(count: int) -> list[float]:
    """A restart with each machine booted in place of restored, and no spare to compete with it."""
    from unittest import mock

    from reporting import timed

    from boxwood.machines import backend, vm

    with (
        mock.patch.object(vm.VmFactory, "make", functools.partialmethod(vm.VmFactory.make, cold=True)),
        mock.patch.object(backend, "MAX_SPARES", 0),
        boxwood.start(tree(1)) as system,
    ):
        return [timed(lambda: crash_and_ask(system.ref("echo0"), "exception")) for _ in range(count)]


def main() -> bool:
    import psutil
    from reporting import describe_host, judge, show, timed

    logging.basicConfig(level=logging.ERROR)
    describe_host()
    with boxwood.start(tree(1)) as system:
        echo, medians = system.ref("echo0"), {}
        for how in ("exception", "os._exit", "kernel panic"):
            times = []
            for _ in range(15):
                time.sleep(1)  # Crashes a second apart find the spare machine ready.
                times.append(timed(functools.partial(crash_and_ask, echo, how)))
            medians[how] = show(f"{how} to next answer", times)
        storm = [timed(lambda: crash_and_ask(echo, "exception")) for _ in range(40)]
        medians["storm"] = show("exception to next answer, crashes back to back", storm)
        show("ask", [timed(lambda: echo.ask("hello")) for _ in range(3000)])

    cold = show("cold boot to first answer", cold_boots(5))

    me = psutil.Process()
    before = me.memory_full_info().uss
    with boxwood.start(tree(BOXES)) as system:
        for n in range(BOXES):
            system.ref(f"echo{n}").ask("hello")
        time.sleep(10)
        qemus = [psutil.Process(each.pid) for each in system.status().values() if each.pid]
        private = sum(qemu.memory_full_info().uss for qemu in qemus) + max(0, me.memory_full_info().uss - before)

    print()
    verdicts = [judge(f"{how} to next answer / cold boot", median / cold, 0.1) for how, median in medians.items()]
    return all([*verdicts, judge(f"private MiB per idle box, of {BOXES}", private / BOXES / 2**20, 40)])


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
