"""The stored machines of a tree's keys: snapshots in a database of the tree's own, apart from the user's."""

import threading
import time
from concurrent.futures import Future
from pathlib import Path

from boxwood.actors import futures
from boxwood.actors.errors import BoxwoodError, SnapshotFailed
from boxwood.actors.host.box.backend import Backend, Occupant, Opened, Origin, StoredSnapshots
from boxwood.actors.host.mail.timers import Timer, Timers
from boxwood.actors.host.reporting.journal import log
from boxwood.supervisors.durable.committer import Committer
from boxwood.supervisors.stored_snapshots import Snapshots

# A sweep reads every stored machine, so the pause between two grows with the time that they take.
_SHORTEST_PAUSE_SECONDS = 5.0
_PAUSE_PER_SWEEP_SECOND = 20


class Machines:
    """A snapshot becomes a key's machine when a transaction names it. A *sweep* deletes those that none names."""

    def __init__(self, folder: Path, committer: Committer, timers: Timers) -> None:
        self._folder, self._committer, self._timers = folder, committer, timers
        self._store: StoredSnapshots | None = None
        self._lock = threading.Lock()
        self._saving, self._sweeping = threading.Lock(), threading.Lock()
        # Saved, and yet to be named or given up.
        self._unclaimed: set[str] = set()
        self._timer: Timer | None = None
        self._pause_seconds = _SHORTEST_PAUSE_SECONDS
        self._closed = False

    def attach(self, backend: Backend) -> None:
        with self._lock:
            if self._store is None:
                self._store = backend.snapshot_store(self._folder)
        self._sweep_soon()  # A program that was killed may have left some.

    def open(self, name: str) -> tuple[Opened, int] | None:
        """Blocks. The key's machine and its life, if it has one. Raises `SnapshotFailed`."""
        assert self._store is not None
        stored = self._committer.call(lambda database: database.machine(name), "wait").result()
        if stored is None or stored.snapshot is None:
            return None
        try:
            return self._store.open(stored.snapshot), stored.life
        except SnapshotFailed as error:
            advice = "It is left as it is; to begin afresh, delete the key"
            raise SnapshotFailed(f"the stored machine of {name} cannot be woken: {error}. {advice}") from None

    def save(self, name: str, origin: Origin, occupant: Occupant) -> str:
        """Blocks. The caller must `release` the snapshot. Raises `SnapshotFailed`."""
        assert self._store is not None
        with self._saving:
            try:
                snapshot = self._store.save(name, origin, occupant).id
            except SnapshotFailed:
                origin.remove()
                raise
            self._unclaimed.add(snapshot)
        return snapshot

    def release(self, snapshot: str | None) -> None:
        """Any transaction that names it has been submitted. None is for a machine that has been dropped."""
        self._committer.submit(lambda _: None, lambda _: self._unclaimed.discard(snapshot or ""), "wait")
        self._sweep_soon()

    def sweep_now(self) -> Future[None]:
        return futures.in_background(self._sweep)

    def close(self) -> None:
        with self._lock:
            self._closed, due = True, self._timer
        if self._store:
            self._store.close()
        if due:
            due.cancel()
            self._sweep()
        with self._sweeping:
            pass

    def _sweep_soon(self) -> None:
        with self._lock:
            if not (self._timer or self._closed):
                self._timer = self._timers.after(self._pause_seconds, self.sweep_now)

    def _sweep(self) -> None:
        from boxwood.machines.snapshots.database import Database  # Few trees keep machines.

        with self._sweeping:
            with self._lock:
                due, self._timer = self._timer, None
            if due:
                due.cancel()
            try:
                with self._saving:
                    unclaimed = set(self._unclaimed)
                    saved = Database(self._folder).records().keys() - unclaimed
                # The sync makes sure that no power cut brings back a row which names one of the others.
                in_use = self._committer.call(lambda each: each.snapshots_in_use(), "try", sync=True).result()
                if unused := sorted(saved - in_use):
                    began = time.monotonic()
                    Snapshots(self._folder).delete(*unused)
                    seconds = _PAUSE_PER_SWEEP_SECOND * (time.monotonic() - began)
                    self._pause_seconds = max(_SHORTEST_PAUSE_SECONDS, seconds)
            except (BoxwoodError, OSError) as error:
                log.warning("the space of old machines in %s is not freed yet: %s", self._folder, error)
                self._pause_seconds *= 2
                self._sweep_soon()
