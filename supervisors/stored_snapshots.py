"""The stored snapshots, for a program that need not be running a tree."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from boxwood.actors.snapshot import Snapshot, id_of
from boxwood.transport.text import printable


class Snapshots:
    """The snapshots in `state_dir`, which by default is the one that `boxwood.start` uses."""

    def __init__(self, state_dir: str | os.PathLike[str] | None = None) -> None:
        from boxwood.machines.cache import home  # A guest imports this module too.
        from boxwood.machines.snapshots.database import Database

        self._store = Database(home.state_dir() if state_dir is None else Path(state_dir).expanduser())

    def __iter__(self) -> Iterator[Snapshot]:
        """Oldest first."""
        return iter([record.as_snapshot(key) for key, record in self._store.records().items() if record])

    def delete(self, *snapshots: Snapshot | str) -> None:
        """Delete all of them or none, and free what only they used. No other snapshot and no running box suffers."""
        from boxwood.machines.snapshots.database_process import DatabaseProcess

        ids = [id_of(each) for each in snapshots]
        with closing(DatabaseProcess()) as database_process:
            unreadable = database_process.run(self._store.delete, ids)
        if unreadable:
            logging.getLogger("boxwood").warning(
                "no space was freed in %s, since any of it may belong to a snapshot whose record cannot be read. "
                "Delete that one too, to free it: %s",
                self._store.state_dir,
                printable(" ".join(map(str, unreadable))),
            )
