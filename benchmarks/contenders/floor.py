"""The floor: a box's kernel, disk and devices under libvirt, with an echo loop for a guest."""

import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import zmq
from reporting import timed

from boxwood import Machine
from boxwood.machines.cache.workspace import Workspace
from boxwood.machines.qemu.vm import VmFactory
from boxwood.supervisors.system.plans import _hardware
from boxwood.transport.control import Booted
from boxwood.transport.framing import pack
from contenders import method

_MESSAGE = method.MESSAGE.encode()


class Bare(VmFactory):
    hardware = _hardware(Machine())

    def _boot_files(self, disk):
        kernel, wheel, runtime = super()._boot_files(disk)
        guest = {
            "runtime/boxwood/guest/init.py": Path(__file__).with_name("bare_guest.py").read_bytes(),
            "runtime/booted": bytes(pack(Booted())),
        }
        return kernel, wheel, {name: runtime[name] for name in ("init", "python")} | guest

    def create(self):
        """A domain that waits for its state."""
        return self._create(self._templates[self.hardware], "copy")

    def restore(self, machine):
        machine.thaw(self._templates[self.hardware])
        machine.bulk.setblocking(True)
        _echo(machine)
        return machine


def speed() -> method.Samples:
    with running() as bare, closing(bare.restore(bare.create())) as machine:
        return method.calls(lambda: _echo(machine))


def recovery() -> method.Samples:
    def restore() -> float:
        with closing(bare.create()) as machine:
            time.sleep(method.REST_SECONDS)
            return timed(lambda: bare.restore(machine))

    with running() as bare:
        return {"restart": [restore() for _ in range(method.KILLS)]}


def crowd(size: str) -> method.Samples:
    with running() as bare, ExitStack() as alive, ThreadPoolExecutor(2) as makers:
        machines = list(makers.map(lambda _: bare.restore(bare.create()), range(method.crowd_size(size))))
        for machine in machines:
            alive.callback(machine.close)
        method.let_crowd_settle()
        return {"idle": [method.idle_cores()], "memory": [method.private_mib(method.family())]}


def turnover() -> method.Samples:
    """Machines per second that are restored, answer once and are killed, while the next two are created."""
    with running() as bare, ThreadPoolExecutor(2) as makers:
        coming = deque(makers.submit(bare.create) for _ in range(2))

        def turn_over(count: int) -> None:
            for _ in range(count):
                machine = coming.popleft().result()
                coming.append(makers.submit(bare.create))
                bare.restore(machine).close()

        turn_over(4)
        seconds = timed(lambda: turn_over(method.TURNOVERS))
        for unused in coming:
            unused.result().close()
    return {"turnover": [method.TURNOVERS / seconds]}


@contextmanager
def running() -> Iterator[Bare]:
    with closing(Workspace()) as workspace, zmq.Context() as context, closing(Bare(workspace, context)) as bare:
        bare.prepare(bare.hardware)
        yield bare


def _echo(machine) -> None:
    machine.bulk.send(_MESSAGE)
    assert machine.bulk.recv(4096) == _MESSAGE
