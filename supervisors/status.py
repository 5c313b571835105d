"""A snapshot of one name in a running tree."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from boxwood.transport.exit import Exit

if TYPE_CHECKING:
    from boxwood.actors.host.mail.address import Address

State = Literal["starting", "running", "restarting", "stopping", "stopped"]


@dataclass(frozen=True)
class Status:
    name: str
    #: "actor", "box", "pool", "keyed" or "supervisor".
    kind: str
    state: State
    #: The supervisor, pool or `Keyed` above it. None for the root and the broker.
    parent: str | None
    restarts: int
    #: Messages waiting in its mailbox.
    queued: int
    dead_letters: int
    #: The host process of a running box: its QEMU, or under process isolation its control agent.
    pid: int | None
    #: How its last incarnation ended.
    exit: Exit | None
    #: The node of the cluster that a running box is on. None without a cluster.
    node: str | None = None


def status_of(address: Address) -> Status:
    cell = address.cell if address.cell and not address.cell.exit else None
    state: State
    if address.mailbox.closed:
        state = "stopped"
    elif cell and cell.started_at:
        state = "stopping" if cell.stopping else "running"
    else:
        state = "restarting" if address.last_exit or (address.cell and not cell) else "starting"
    return Status(
        address.name,
        address.kind,
        state,
        address.parent.name if address.parent and address.parent.parent else None,
        address.restarts,
        len(address.mailbox),
        address.dead_letters,
        cell.pid if cell else None,
        address.last_exit,
        cell.node if cell else None,
    )
