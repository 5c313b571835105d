"""Starts and stops the box behind a sandbox."""

import dataclasses

from boxwood import Allow, BoxRef, Child, Machine, NoSuchActor, System
from boxwood.agents.interpreter import InterpreterBox
from boxwood.e2b.sandboxes.records import Contents

SUPERVISOR = "sandboxes"


def start(system: System, name: str, machine: Machine) -> BoxRef:
    """It is never restarted, so that lost files are no surprise."""
    child = Child(name, InterpreterBox, machine=machine, restart="temporary", allow=Allow(), shutdown_timeout=1)
    return system.supervisor(SUPERVISOR).start_child(child)


def start_with(system: System, name: str, machine: Machine, contents: Contents) -> BoxRef:
    if contents.snapshot is None:
        return start(system, name, machine)
    # The snapshot has its own image and size, which the template may no longer have.
    sizes = {size: getattr(Machine(), size) for size in ("image", "memory_mib", "cpus", "disk_mib")}
    box = start(system, name, dataclasses.replace(machine, snapshot=contents.snapshot, **sizes))
    if not contents.memory:
        try:
            box.reboot()
        except BaseException:
            stop(system, name)
            raise
    return box


def stop(system: System, name: str) -> None:
    try:
        system.supervisor(SUPERVISOR).stop_child(name)
    except NoSuchActor:
        return  # It has crashed.


def prepare(system: System, template: str, machine: Machine) -> None:
    """Build all that a template's first sandbox would otherwise wait for."""
    stop(system, start(system, f"preparing-{template}", machine).name)
