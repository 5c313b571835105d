"""Where the CPU time of a new machine goes: a box's, step by step, and a bare VM's."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing

import zmq

from boxwood import Child
from boxwood.actors.message import encode
from boxwood.machines.cache.workspace import Workspace
from boxwood.machines.qemu.vm import VmFactory
from boxwood.supervisors.system.plans import Planner
from boxwood.transport.frames import Deliver, Done
from contenders import floor, method
from contenders.echo import Echo

_MACHINES = 1 if method.SMOKE else 7
# A step that gives no answer has finished when QEMU uses under a twentieth of a core for this long.
_QUIET_SECONDS = 0.1


def box() -> method.Samples:
    plan = Planner("vm", None).declared(Child("echo", Echo))

    def answer(machine) -> None:
        machine.mailbox.send(plan.actor_start("echo").frame)
        machine.mailbox.send(Deliver(None, encode(method.MESSAGE), True))
        while Done(encode(method.MESSAGE)) not in machine.mailbox.wait(60):
            pass

    with closing(Workspace()) as workspace, zmq.Context() as context, closing(VmFactory(workspace, context)) as factory:
        factory.prepare(plan.spec.hardware)
        template = factory._templates[plan.spec.hardware]
        steps = {
            "restore": lambda machine: machine.thaw(template),
            "fresh entropy, time and hostname": lambda machine: machine.begin(None),
            "import the module": lambda machine: machine.mailbox.send(plan.spec.load),
            "start and answer": answer,
        }
        return _cpu_of(lambda: factory._create(template, "copy"), steps)


def bare() -> method.Samples:
    with floor.running() as factory:
        return _cpu_of(factory.create, {"restore and echo": factory.restore})


def _cpu_of(create: Callable, steps: dict[str, Callable]) -> method.Samples:
    samples = defaultdict(list)
    for _ in range(_MACHINES):
        with closing(create()) as machine:
            samples["start QEMU"].append(before := method.cpu_seconds([machine.pid]))
            for name, step in steps.items():
                step(machine)
                samples[name].append((after := _cpu_once_quiet(machine.pid)) - before)
                before = after
    return samples


def _cpu_once_quiet(pid: int) -> float:
    while True:
        before = method.cpu_seconds([pid])
        time.sleep(_QUIET_SECONDS)
        if (after := method.cpu_seconds([pid])) - before < _QUIET_SECONDS / 20:
            return after
