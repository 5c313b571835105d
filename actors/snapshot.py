"""A stored moment of a box."""

import re
from dataclasses import dataclass
from datetime import datetime


@dataclass(frozen=True)
class Snapshot:
    """Wherever one is asked for, its `id` will do."""

    id: str
    #: The name of the box that it was taken of.
    box: str
    created: datetime
    image: str
    memory_mib: int

    def __str__(self) -> str:
        return self.id


def id_of(snapshot: object) -> str:
    if isinstance(snapshot, Snapshot):
        return snapshot.id
    if not isinstance(snapshot, str):
        raise TypeError(f"snapshot must be a Snapshot or its id, not {snapshot!r}")
    if not re.fullmatch("[0-9a-f]{16}", snapshot):
        raise ValueError(f"a snapshot's id is 16 hexadecimal digits, not {snapshot[:100]!r}")
    return snapshot
