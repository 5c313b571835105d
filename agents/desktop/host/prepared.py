"""Starts a screen from a stored snapshot in which its X server is already running.

A snapshot is found by the name of the box that it was taken of, so there is no index to keep in step.
"""

import ast
import dataclasses
import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

import boxwood
from boxwood import (
    Allow,
    BoxRef,
    Child,
    Image,
    Machine,
    NoSuchActor,
    Snapshot,
    SnapshotFailed,
    Snapshots,
    StartFailed,
    System,
)
from boxwood.agents.desktop.screen import Screen, WasRestored

ROOT = "desktops"
#: Snapshots of this many kinds of desktop are kept in a state folder.
MAX_KEPT = 4

_BOX = "desktop"
_PREFIX = "prepared-desktop-"
_START_SECONDS = 120


def start_screen(
    system: System, machine: Machine, size: tuple[int, int], state_dir: str | os.PathLike[str] | None
) -> BoxRef:
    name, snapshots = name_for(machine, size), Snapshots(state_dir)

    def start(child_name: str, child_machine: Machine) -> BoxRef:
        child = Child(
            child_name,
            Screen,
            args=size,
            machine=child_machine,
            restart="temporary",
            allow=Allow(),
            start_timeout=_START_SECONDS,
            shutdown_timeout=1,
        )
        system.supervisor(ROOT).start_child(child)
        return system.ref(child_name)

    if stored := [each for each in snapshots if each.box == name]:
        try:
            box = start(_BOX, dataclasses.replace(machine, snapshot=stored[-1]))
            if box.ask(WasRestored(), reply=bool):
                return box
            stop_screen(system)  # QEMU or the CPU has changed, so every start from it would be a boot.
        except StartFailed as error:
            # With an exit, the snapshot was read but its screen did not carry on.
            if not (isinstance(error.__cause__, SnapshotFailed) or error.exit):
                raise
    snapshot = start(name, _bare(machine)).snapshot()
    system.supervisor(ROOT).stop_child(name)
    others = [each for each in snapshots if each.id != snapshot.id]
    if unwanted := [each for each in others if each in stored or each in displaced(others, name)]:
        with suppress(SnapshotFailed):  # Another program got there first.
            snapshots.delete(*unwanted)
    return start(_BOX, dataclasses.replace(machine, snapshot=snapshot))


def stop_screen(system: System) -> None:
    with suppress(NoSuchActor):
        system.supervisor(ROOT).stop_child(_BOX)


def name_for(machine: Machine, size: tuple[int, int]) -> str:
    """It has one digest for the kind of desktop, and one for the version of what goes into it."""
    return f"{_PREFIX}{_digest(repr(_bare(machine)), size)}-{_digest(_code(), list(_local_sources(machine.image)))}"


def displaced(others: list[Snapshot], name: str) -> list[Snapshot]:
    """By a new snapshot with that name: its kind's earlier versions, and the oldest that are too many.

    One with the same name may stay, since the program that made it beside us is about to use it.
    """
    ours = [each for each in others if each.box.startswith(_PREFIX)]
    current = [each for each in ours if each.box == name or not each.box.startswith(name.rpartition("-")[0])]
    return [each for each in ours if each not in current[1 - MAX_KEPT :]]


def _bare(machine: Machine) -> Machine:
    """Without the variables, mounts and network, which each desktop brings for itself."""
    return Machine(image=machine.image, memory_mib=machine.memory_mib, cpus=machine.cpus, disk_mib=machine.disk_mib)


def _digest(*ingredients: object) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(ingredients)).hexdigest()[:10]


def _code() -> list[object]:
    """A snapshot keeps the Boxwood that it was taken with."""
    package = Path(boxwood.__file__).parent
    # The first `*` follows a link to a folder, which `**` does not.
    files = sorted([*package.glob("*.py"), *package.glob("*/**/*.py")])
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
