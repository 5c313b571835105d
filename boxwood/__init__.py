"""Erlang-style supervision for actors that each run in their own virtual machine.

The public API is the names here, in `boxwood.testing` and `boxwood.inspect`, and in the packages of `boxwood.agents`.
Every other module is private.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from boxwood.actors.access import Mount, Network, Secret
    from boxwood.actors.actor import Actor, Box
    from boxwood.actors.allow import Allow
    from boxwood.actors.answers import Change, FileInfo, ProcessInfo
    from boxwood.actors.box_ref import BoxRef
    from boxwood.actors.broker import Broker
    from boxwood.actors.calls.exposed import exposed
    from boxwood.actors.calls.stream import Stream
    from boxwood.actors.errors import (
        ActorCrashed,
        AlreadyStarted,
        AskTimeout,
        BadMessage,
        BoxwoodError,
        Deadlock,
        GaveUp,
        MailboxFull,
        NoSuchActor,
        NotAllowed,
        Rejected,
        SnapshotFailed,
        StartFailed,
    )
    from boxwood.actors.image import Image
    from boxwood.actors.json_log import JsonFormatter
    from boxwood.actors.machine import Machine
    from boxwood.actors.message import Message
    from boxwood.actors.process import ExecResult, Process
    from boxwood.actors.ref import Ref
    from boxwood.actors.snapshot import Snapshot
    from boxwood.actors.watch import Watch
    from boxwood.supervisors.connect.connection import Connection, connect
    from boxwood.supervisors.declarations import Backoff, Child, Keyed, Pool, Supervisor
    from boxwood.supervisors.stored_snapshots import Snapshots
    from boxwood.supervisors.system.sandbox import sandbox
    from boxwood.supervisors.system.system import System, start
    from boxwood.transport.exit import Exit

__all__ = [
    "Actor",
    "ActorCrashed",
    "Allow",
    "AlreadyStarted",
    "AskTimeout",
    "Backoff",
    "BadMessage",
    "Box",
    "BoxRef",
    "BoxwoodError",
    "Broker",
    "Change",
    "Child",
    "Connection",
    "Deadlock",
    "ExecResult",
    "Exit",
    "FileInfo",
    "GaveUp",
    "Image",
    "JsonFormatter",
    "Keyed",
    "Machine",
    "MailboxFull",
    "Message",
    "Mount",
    "Network",
    "NoSuchActor",
    "NotAllowed",
    "Pool",
    "Process",
    "ProcessInfo",
    "Ref",
    "Rejected",
    "Secret",
    "Snapshot",
    "SnapshotFailed",
    "Snapshots",
    "StartFailed",
    "Stream",
    "Supervisor",
    "System",
    "Watch",
    "connect",
    "exposed",
    "sandbox",
    "start",
]

# Each name is imported on first use, so that the command line starts quickly.
_NAMES_BY_MODULE = {
    "actors.access": "Mount Network Secret",
    "actors.actor": "Actor Box",
    "actors.allow": "Allow",
    "actors.answers": "Change FileInfo ProcessInfo",
    "actors.box_ref": "BoxRef",
    "actors.broker": "Broker",
    "actors.calls.exposed": "exposed",
    "actors.calls.stream": "Stream",
    "actors.errors": (
        "ActorCrashed AlreadyStarted AskTimeout BadMessage BoxwoodError Deadlock GaveUp "
        "MailboxFull NoSuchActor NotAllowed Rejected SnapshotFailed StartFailed"
    ),
    "actors.image": "Image",
    "actors.json_log": "JsonFormatter",
    "actors.machine": "Machine",
    "actors.message": "Message",
    "actors.process": "ExecResult Process",
    "actors.ref": "Ref",
    "actors.snapshot": "Snapshot",
    "actors.watch": "Watch",
    "supervisors.connect.connection": "Connection connect",
    "supervisors.declarations": "Backoff Child Keyed Pool Supervisor",
    "supervisors.system.sandbox": "sandbox",
    "supervisors.stored_snapshots": "Snapshots",
    "supervisors.system.system": "System start",
    "transport.exit": "Exit",
}

if not TYPE_CHECKING:  # A type checker would take any misspelt name for an answer of `__getattr__`.

    def __getattr__(name: str) -> object:
        for module, names in _NAMES_BY_MODULE.items():
            if name in names.split():
                value = globals()[name] = getattr(_import_module(f"{__name__}.{module}"), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
