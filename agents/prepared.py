"""Starts a box from a stored snapshot in which its slow set-up has already been done.

A snapshot is found by the name of the box that it was taken of, so there is no index to keep in step.
"""

import ast
import dataclasses
import hashlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

import boxwood
from boxwood import BoxRef, Child, Image, Machine, Snapshot, SnapshotFailed, Snapshots, StartFailed, System
from boxwood.agents.restored import WasRestored

#: So many prepared snapshots of each product are kept in a state folder.
MAX_KEPT = 4

_FOLDERS = ("transport", "actors", "guest", "machines", "supervisors", "agents")


def start(
    system: System,
    supervisor: str,
    child: Child,
    state_dir: str | os.PathLike[str] | None,
    set_up: Callable[[BoxRef], object] | None = None,
) -> tuple[BoxRef, Machine]:
    """Add the child to the supervisor, and give its ref and the machine that it now has.

    Its name says which product it is of, and its class answers `WasRestored`. `set_up` is called with its ref
    before the snapshot is taken.
    """
    assert child.machine
    machine, parent, snapshots = child.machine, system.supervisor(supervisor), Snapshots(state_dir)
    name = name_for(child.name, machine, child.args)

    def start_from(snapshot: Snapshot) -> tuple[BoxRef, Machine]:
        prepared = dataclasses.replace(machine, snapshot=snapshot)
        return parent.start_child(dataclasses.replace(child, machine=prepared)), prepared

    if stored := [each for each in snapshots if each.box == name]:
        try:
            box, prepared = start_from(stored[-1])
            if box.ask(WasRestored(), reply=bool):
                return box, prepared
            parent.stop_child(child.name)  # QEMU or the CPU has changed, so every start from it would be a boot.
            if child.restart != "temporary":
                parent.delete_child(child.name)
        except StartFailed as error:
            # With an exit, the snapshot was read but its actor did not carry on.
            if not (isinstance(error.__cause__, SnapshotFailed) or error.exit):
                raise
    model = parent.start_child(dataclasses.replace(child, name=name, machine=_bare(machine), restart="temporary"))
    if set_up is not None:
        set_up(model)
    snapshot = model.snapshot()
    parent.stop_child(name)
    others = [each for each in snapshots if each.id != snapshot.id]
    if unwanted := [each for each in others if each in stored or each in displaced(others, name)]:
        with suppress(SnapshotFailed):  # Another program got there first.
            snapshots.delete(*unwanted)
    return start_from(snapshot)


def name_for(product: str, machine: Machine, args: object) -> str:
    """It has one digest for the kind of box, and one for the version of what goes into it."""
    kind, version = _digest(repr(_bare(machine)), args), _digest(_code(), list(_local_sources(machine.image)))
    return f"prepared-{product}-{kind}-{version}"


def displaced(others: list[Snapshot], name: str) -> list[Snapshot]:
    """By a new snapshot with that name: its kind's earlier versions, and its product's oldest that are too many.

    One with the same name may stay, since the program that made it beside us is about to use it.
    """
    product, kind, _ = name.rsplit("-", 2)
    ours = [each for each in others if each.box.startswith(f"{product}-")]
    current = [each for each in ours if each.box == name or not each.box.startswith(f"{product}-{kind}-")]
    return [each for each in ours if each not in current[1 - MAX_KEPT :]]


def _bare(machine: Machine) -> Machine:
    """Without the variables, mounts and network, which each box brings for itself."""
    return Machine(image=machine.image, memory_mib=machine.memory_mib, cpus=machine.cpus, disk_mib=machine.disk_mib)


def _digest(*ingredients: object) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(ingredients)).hexdigest()[:10]


def _code() -> list[object]:
    """A snapshot keeps the Boxwood that it was taken with."""
    package = Path(boxwood.__file__).parent
    files = sorted([*package.glob("*.py"), *(file for name in _FOLDERS for file in (package / name).rglob("*.py"))])
    return [sys.version_info[:2], msgspec.__version__, *(file.read_bytes() for file in files)]


def _local_sources(image: Image) -> Iterator[object]:
    """Marks of the host's files that go into the image. Its repr is the expression that makes it."""
    for node in ast.walk(ast.parse(repr(image))):
        for root in (Path(source).expanduser().resolve() for source in _paths_in(node)):
            for path in [root, *sorted(root.rglob("*"))]:
                with suppress(OSError):  # It is a registry's name, or else the build will say what is wrong.
                    status = path.lstat()
                    yield os.fsencode(path), status.st_size, status.st_ctime_ns


def _paths_in(node: ast.AST) -> list[str]:
    match node:
        case ast.Call(ast.Attribute(attr="copy" | "oci" as step), [ast.Constant(str(source)), *_]):
            return [source.split(":")[1] if step == "oci" and source.startswith("oci:") else source]
        case ast.Call(ast.Attribute(attr="dockerfile"), [ast.Constant(str(source))], [context]):
            return [source, ast.literal_eval(context.value)]
        case ast.Call(ast.Attribute(attr="dockerfile"), [ast.Constant(str(source))]):
            return [source if Path(source).expanduser().is_dir() else os.path.dirname(source)]
    return []
