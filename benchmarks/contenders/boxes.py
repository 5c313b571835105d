"""Boxwood's boxes, with every setting at its default but those that allow the restarts."""

import functools
import os
import queue
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from reporting import timed

import boxwood
from boxwood import Actor, Child, Machine, Pool, Ref, Supervisor
from boxwood.machines import local_backend
from boxwood.machines.qemu import vm
from contenders import method
from contenders.async_echo import AsyncEcho
from contenders.echo import Echo, Listener

_EVENTS = 50
# An ask that is sent just after the kill may go to the dead machine. Like Ray's, it is then tried again.
_ONE_BOX = Supervisor("bench", [Child("echo", Echo, redeliver=1)], max_restarts=1000)


class Counter(Actor):
    def __init__(self, heard: queue.SimpleQueue) -> None:
        self._heard = heard

    def on_receive(self, message: str) -> None:
        self._heard.put(message)


def prepare() -> method.Samples:
    """Fills the cache."""
    with boxwood.start(_ONE_BOX) as system:
        system.ref("echo").ask(method.MESSAGE)
    return {}


def speed(isolation: str) -> method.Samples:
    def rates(box: Ref) -> list[float]:
        return method.rates(
            lambda count: [each.result() for each in [box.submit(method.MESSAGE) for _ in range(count)]]
        )

    with _rested(Child("echo", Echo, redeliver=1), isolation) as box:
        samples = {**method.calls(lambda: box.ask(method.MESSAGE)), "rate": rates(box)}
    for measure, kind in {"rate, concurrency=32": Echo, "rate, concurrency=32, async handler": AsyncEcho}.items():
        with _rested(Child("echo", kind, concurrency=32), isolation) as box:
            for _ in range(method.CALLS // 4):
                box.ask(method.MESSAGE)
            samples[measure] = rates(box)
    return samples


def turnover(kind: type[Echo] = Echo, machine: Machine | None = None) -> method.Samples:
    """Messages per second, when each gets a machine that has seen no other."""
    with boxwood.start(Supervisor("bench", [Pool("echo", kind, 2, max_messages=1, machine=machine)])) as system:

        def turn_over(count: int) -> None:
            assert all(reply == method.MESSAGE for _, reply in system.ref("echo").map([method.MESSAGE] * count))

        turn_over(min(8, method.TURNOVERS))
        return {"turnover": [method.TURNOVERS / timed(lambda: turn_over(method.TURNOVERS))]}


def recovery(isolation: str) -> method.Samples:
    memory = _idle_mib(isolation)
    with boxwood.start(_ONE_BOX, isolation=isolation) as system:
        seconds = method.restarts(lambda: system.status()["echo"].pid, lambda: system.ref("echo").ask(method.MESSAGE))
    return {"restart": seconds, "memory": [memory]}


def first_answer() -> method.Samples:
    def run() -> float:
        began = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as program:
            assert any("answer: hello" in line for line in program.stdout)
            seconds = time.perf_counter() - began
            program.communicate()
        return seconds

    command = [sys.executable, "-m", "boxwood", "run", Path(__file__).with_name("first_answer.py")]
    runs, boots = (1, 1) if method.SMOKE else (5, 3)
    return {"run": [run() for _ in range(1 + runs)][1:], "cold boot": cold_boots(boots)}


def cold_boots(count: int) -> list[float]:
    """A restart with each machine booted in place of restored, and no spare to compete with it."""
    with (
        mock.patch.object(vm.VmFactory, "make", functools.partialmethod(vm.VmFactory.make, cold=True)),
        mock.patch.object(local_backend, "MAX_SPARES", 0),
        boxwood.start(_ONE_BOX) as system,
    ):
        box = system.ref("echo")
        return [timed(lambda: (box.kill(), box.ask(method.MESSAGE, timeout=120))) for _ in range(count)]


def crowd(size: str) -> method.Samples:
    names, heard = [f"echo{n}" for n in range(method.crowd_size(size))], queue.SimpleQueue()
    audiences = [count for count in (5, 50) if count <= len(names)]
    topics = [[f"to.{count}" for count in audiences if number < count] for number in range(len(names))]
    boxes = [Child(name, Listener, args=[each]) for name, each in zip(names, topics, strict=True)]
    began = time.perf_counter()
    with boxwood.start(Supervisor("bench", [Child("counter", Counter, args=[heard]), *boxes])) as system:
        answered = [system.ref(name).ask(name) for name in names] == names
        samples = {"start": [time.perf_counter() - began], "answered": [len(names) * answered]}
        method.let_crowd_settle()
        if size == "100":  # Only these have bare VMs to be compared with.
            samples["idle"] = [method.idle_cores()]
        samples["memory"] = [method.private_mib(method.family())]

        def publish(count: int) -> None:
            system.publish(f"to.{count}", method.MESSAGE)
            for _ in range(count):
                heard.get(timeout=60)

        for count in audiences:
            samples[f"event to {count}"] = [timed(functools.partial(publish, count)) for _ in range(_EVENTS)]
        assert not any(status.restarts for status in system.status().values())
    return samples


def _idle_mib(isolation: str) -> float:
    """A box's processes, and its share of the program's growth."""
    before = method.private_mib([os.getpid()])
    tree = Supervisor("bench", [Child(f"echo{n}", Echo) for n in range(method.IDLERS)])
    with boxwood.start(tree, isolation=isolation) as system:
        boxes = [status for status in system.status().values() if status.pid]
        for box in boxes:
            system.ref(box.name).ask(method.MESSAGE)
        time.sleep(method.SETTLE_SECONDS)
        pids = [pid for box in boxes for pid in method.family(box.pid)]
        return (method.private_mib([os.getpid(), *pids]) - before) / method.IDLERS


@contextmanager
def _rested(child: Child, isolation: str) -> Iterator[Ref]:
    with boxwood.start(Supervisor("bench", [child]), isolation=isolation) as system:
        time.sleep(method.REST_SECONDS)
        yield system.ref("echo")
