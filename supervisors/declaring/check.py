"""Finds what would keep a tree from starting, as far as that can be known without a machine."""

import ast
import dataclasses
import os
import sys
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NoReturn

from boxwood.actors.actor import Actor, Box
from boxwood.actors.calls.methods import methods_of
from boxwood.actors.errors import BoxwoodError
from boxwood.actors.image import Image, steps_of
from boxwood.actors.machine import Machine
from boxwood.actors.signatures import decode_arguments, parameter_decoder
from boxwood.machines.cache import home
from boxwood.machines.snapshots.database import Database
from boxwood.supervisors.declarations import Child, Pool, Supervisor, workers
from boxwood.supervisors.declaring import container_images
from boxwood.supervisors.system.plans import Planner, check_fits_snapshot, machine_of
from boxwood.supervisors.system.system import Isolation
from boxwood.transport.frames import Load

_IN_EVERY_IMAGE = sys.stdlib_module_names | {"boxwood", "msgspec", "pip", "pkg_resources", "setuptools", "wheel"}


class Checker:
    def __init__(self, isolation: Isolation, state_dir: str | None) -> None:
        self._isolation = isolation
        self._store = Database(home.state_dir() if state_dir is None else Path(state_dir).expanduser())
        self._planner = Planner(isolation, _no_snapshots)

    def problems(self, tree: Supervisor) -> list[str]:
        found = [problem for worker in workers(tree) for problem in self.problems_of(worker)]
        return found + list(_shared_ports(tree) if self._isolation == "vm" else ())

    def problems_of(self, worker: Child | Pool) -> list[str]:
        found: list[str] = []
        for examine in (_hooks, self._plan, self._image) if issubclass(worker.cls, Box) else (_hooks,):
            try:
                for problem in examine(worker):
                    found.append(problem)
            except (BoxwoodError, TypeError) as error:
                found.append(str(error))
        return [text if text.startswith(f"{worker.name} ") else f"{worker.name}: {text}" for text in found]

    def _plan(self, box: Child | Pool) -> Iterator[str]:
        machine = machine_of(box)
        if machine.snapshot and self._isolation == "vm":  # Its record is read here, and its files stay packed.
            check_fits_snapshot(box.name, machine, self._store.record(str(machine.snapshot)).hardware)
            box = dataclasses.replace(box, machine=dataclasses.replace(machine, snapshot=None))
        plan = self._planner.declared(box)
        if self._isolation == "vm" and _is_bare(machine):
            for name in _missing_imports(plan.load):
                yield (
                    f"{plan.load.module} imports {name}, which its box does not have. Add the package to the image, "
                    "or import it inside the function that uses it"
                )
        decode_arguments(box.cls, plan.arguments)

    def _image(self, box: Child | Pool) -> Iterator[str]:
        for step in steps_of(machine_of(box).image) if self._isolation == "vm" else ():
            for path in container_images.paths(step):
                if not os.path.exists(os.path.expanduser(path)):
                    yield f"its image's step .{step.kind} needs {path}, which does not exist"


def _no_snapshots() -> NoReturn:
    raise AssertionError("a check opens no snapshot")


def _hooks(worker: Child | Pool) -> Iterator[str]:
    """Their annotations must be types that messages can be decoded as."""
    for hook, position in (("on_receive", 1), ("on_event", 2)):
        try:
            if hook == "on_receive" or issubclass(worker.cls, Actor):
                parameter_decoder(getattr(worker.cls, hook), position)
        except TypeError as error:
            yield str(error)
    methods_of(worker.cls)


def _is_bare(machine: Machine) -> bool:
    """Only then is it known which modules it has."""
    return machine.image == Image.debian() and not (machine.snapshot or "PYTHONPATH" in (machine.env or ()))


def _missing_imports(load: Load) -> list[str]:
    """What the class's module imports at its top level, under no condition, and was not sent."""
    stem = load.module.replace(".", "/")
    text = load.files.get(load.script or f"{stem}.py") or load.files.get(f"{stem}/__init__.py", b"")
    names = []
    for node in ast.parse(text).body:
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    sent = {PurePosixPath(path).parts[0].partition(".")[0] for path in load.files}
    return sorted({name.partition(".")[0] for name in names} - sent - _IN_EVERY_IMAGE)


def _shared_ports(tree: Supervisor) -> Iterator[str]:
    owners: dict[int, str] = {}
    for box in workers(tree):
        network = machine_of(box).network if issubclass(box.cls, Box) else None
        for port in network.ports.values() if network and isinstance(network.ports, dict) else ():
            if port in owners:
                yield f"{box.name}: the host's port {port} is already published by {owners[port]}"
            owners.setdefault(port, box.name)
