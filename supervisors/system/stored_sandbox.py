"""What is stored of a named sandbox: a snapshot like any other, and a file that holds its id."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from boxwood.actors.box_ref import BoxRef
from boxwood.actors.errors import ActorCrashed, NoSuchActor, SnapshotFailed, StartFailed
from boxwood.actors.host.reporting.journal import log
from boxwood.machines.cache.ownership import own_folder, write_durably
from boxwood.machines.snapshots.database import Database
from boxwood.supervisors.declarations import Child
from boxwood.supervisors.stored_snapshots import Snapshots
from boxwood.supervisors.system.plans import machine_of


class StoredSandbox:
    def __init__(self, name: str, state_dir: Path, folder: Path) -> None:
        self._name = name
        self._state_dir = state_dir
        self._file = folder / "snapshot"
        self._id: str | None = None

    def resuming(self, child: Child) -> Child:
        """Declared to start from what is stored, if anything is. Deleting its snapshot deletes the sandbox."""
        try:
            stored = self._file.read_text() if self._file.exists() else None
            self._id = stored if stored and stored in Database(self._state_dir).records() else None
        except (OSError, ValueError, SnapshotFailed) as error:
            raise StartFailed(f"the sandbox {self._name!r} cannot be resumed: {error}") from None
        if self._id is None:
            if stored is not None:
                log.warning("the sandbox %r starts afresh, since its snapshot has been deleted", self._name)
            return child
        return dataclasses.replace(child, machine=dataclasses.replace(machine_of(child), snapshot=self._id))

    def store(self, box: BoxRef) -> None:
        try:
            write_durably(self._file, box.snapshot().id)
        except (NoSuchActor, ActorCrashed) as error:
            log.warning("the sandbox %r has ended, so this block's changes are not stored: %s", self._name, error)
            return
        except OSError as error:
            raise SnapshotFailed(f"the sandbox {self._name!r} cannot be stored: {error}") from None
        if self._id in Database(self._state_dir).records():
            Snapshots(self._state_dir).delete(str(self._id))


@contextmanager
def stored_sandbox(name: str, state_dir: Path) -> Iterator[StoredSandbox]:
    with own_folder(state_dir / "sandboxes", "sandbox", name) as folder:
        yield StoredSandbox(name, state_dir, folder)
