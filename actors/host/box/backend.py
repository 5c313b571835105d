"""What a box's cell needs from whatever provides its machine."""

from __future__ import annotations

import socket
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import msgspec

from boxwood.actors.image import Step
from boxwood.actors.snapshot import Snapshot
from boxwood.transport.control import FromAgent
from boxwood.transport.frames import FromActor, Load
from boxwood.transport.link import Link


class Hardware(msgspec.Struct, frozen=True):
    """All that a template depends on."""

    image: tuple[Step, ...]
    memory_mib: int
    cpus: int
    disk_mib: int


class Origin(Protocol):
    """A machine at one moment, of which a backend can start copies."""

    @property
    def hardware(self) -> Hardware: ...

    @property
    def level(self) -> int:
        """Its guest's protocol level."""

    def remove(self) -> None:
        """Free its files now, and not when it is forgotten. Copies that have started go on."""


class Spec(msgspec.Struct, frozen=True):
    """A machine with the user's module imported."""

    hardware: Hardware
    #: None if the actor that is in `origin` carries on.
    load: Load | None
    #: Specs with one id can use each other's spare machines. None for one that is launched only once.
    id: str | None
    origin: Origin | None = None
    #: How long its launch may wait for room in a cluster.
    start_timeout: float = 60
    #: How many boxes run on it at once, and so how many spares it could use.
    members: int = 1
    #: Its boxes are replaced as a matter of course, so it will be launched again and again.
    short_lived: bool = False


class Occupant(msgspec.Struct, frozen=True):
    """Which actor is in a machine. `arguments` and `code` are digests."""

    cls: str
    arguments: str
    code: str


class RunningMachine(Protocol):
    """A running machine whose actor process waits for `Start` or `Resume`. Its links close if it dies."""

    mailbox: Link[FromActor]
    control: Link[FromAgent]
    #: What the machine itself prints. It does not block.
    console: socket.socket
    #: A faster way in for uploads, if it has one. The host never reads from it.
    bulk: socket.socket | None
    pid: int
    #: Where in a cluster it is. None on this host.
    node: str | None
    #: Its guest's protocol level.
    level: int

    @property
    def lost(self) -> str | None:
        """Asked once it has died or fallen silent. If its whole node or keeper did: why, in the same words for each."""

    def check_room(self) -> None:
        """Raises `SnapshotFailed` if `capture` would fill the host's disk."""

    def capture(self) -> Origin:
        """Blocks. The links must be silent. Raises `SnapshotFailed`, with the machine running on."""

    def kill(self, *, wait: bool = False) -> None: ...

    def close(self) -> None:
        """Kill it, and free all that it used."""


@dataclass(frozen=True)
class Opened:
    origin: Origin
    #: None if only the files could be restored.
    occupant: Occupant | None


class StoredSnapshots(Protocol):
    """Turns copies of a backend's machines into snapshots, and back. Each method raises `SnapshotFailed`."""

    def save(self, box: str, origin: Origin, occupant: Occupant, /) -> Snapshot: ...

    def open(self, snapshot_id: str) -> Opened: ...

    def boot_from_disk(self, origin: Origin, /) -> Origin: ...

    def close(self) -> None: ...


class Backend(Protocol):
    def prepare(self, spec: Spec) -> None:
        """Do the slow work that is cached, such as building the image. Raises `StartFailed`."""

    def reserve(self, specs: list[Spec]) -> None:
        """Begin the machines that are about to be asked for."""

    def launch(self, spec: Spec) -> Future[RunningMachine]:
        """The caller passes the future to `discard` in the end."""

    def snapshot_store(self, state_dir: Path) -> StoredSnapshots:
        """For snapshots of its machines."""

    def close(self) -> None: ...


def discard(launching: Future[RunningMachine]) -> None:
    """Close a machine now, or when it arrives."""
    if not launching.cancel():
        launching.add_done_callback(lambda done: None if done.exception() else done.result().close())
