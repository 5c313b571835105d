"""Starts the machine of an interpreter, with IPython already imported."""

import dataclasses
import os
from contextlib import ExitStack
from typing import Literal

import boxwood
from boxwood import Allow, BoxRef, Child, Image, Machine, Supervisor
from boxwood.agents import prepared
from boxwood.agents.interpreter.box import InterpreterBox
from boxwood.agents.interpreter.context import START_SECONDS, open_spare

#: Debian with IPython, matplotlib and pandas.
IMAGE = Image.debian().pip("ipython", "matplotlib", "pandas")
DEFAULT_MEMORY_MIB = 512

StateDir = str | os.PathLike[str] | None

_Restart = Literal["permanent", "temporary"]
_ROOT = "interpreters"
# An image without pip is still good for commands and files.
_ADD_IPYTHON = "if python3 -m pip --version; then python3 -m pip install --no-cache-dir ipython; fi"


def prepare(machine: Machine | None = None, *, state_dir: StateDir = None) -> Machine:
    """The same machine, starting from a stored snapshot in which an `InterpreterBox` has imported IPython."""
    with ExitStack() as stack:
        return _supervised(stack, with_ipython(machine), state_dir, "temporary")[1]


def with_ipython(machine: Machine | None) -> Machine:
    if machine is None:
        machine = Machine(memory_mib=DEFAULT_MEMORY_MIB)
    if not isinstance(machine, Machine):
        raise TypeError(f"machine must be a Machine, not {machine!r:.300}")
    if machine.snapshot or "ipython" in repr(machine.image).lower():
        return machine
    image = IMAGE if machine.image == Image.debian() else machine.image.run(_ADD_IPYTHON)
    return dataclasses.replace(machine, image=image)


def start(stack: ExitStack, machine: Machine, name: str | None, state_dir: StateDir) -> BoxRef:
    """The box lasts until `stack` is closed."""
    if name is None:
        return _supervised(stack, machine, state_dir, "permanent")[0]
    machine = prepare(machine, state_dir=state_dir)
    return stack.enter_context(boxwood.sandbox(machine, name=name, cls=InterpreterBox, state_dir=state_dir))


def _supervised(stack: ExitStack, machine: Machine, state_dir: StateDir, restart: _Restart) -> tuple[BoxRef, Machine]:
    # However often cells crash it, it comes back: a restart takes far longer than this window.
    tree = Supervisor(_ROOT, [], max_restarts=10, restart_window=0.1)
    system = stack.enter_context(boxwood.start(tree, state_dir=state_dir))
    child = Child(
        "interpreter",
        InterpreterBox,
        machine=machine,
        restart=restart,
        allow=Allow(),
        start_timeout=START_SECONDS,
        shutdown_timeout=1,
    )
    if machine.snapshot:
        return system.supervisor(_ROOT).start_child(child), machine
    return prepared.start(system, _ROOT, child, state_dir, open_spare)
