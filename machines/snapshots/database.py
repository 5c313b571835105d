"""The snapshots in one state folder. Any number of programs may use it at once."""

import hashlib
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from datetime import datetime
from pathlib import Path
from typing import TypeVar

import filelock
import msgspec

from boxwood.actors.errors import SnapshotFailed
from boxwood.actors.host.box.backend import Hardware, Occupant
from boxwood.actors.image import describe
from boxwood.actors.snapshot import Snapshot
from boxwood.machines.cache.free_space import check_room
from boxwood.machines.images.interpreter import Python
from boxwood.machines.qemu import memory
from boxwood.machines.snapshots.pages import LARGE_PAGE_BYTES, Baseline, Damaged, Pages, Tree
from boxwood.transport.levels import FIRST_LEVEL

FORMAT_VERSION = 2
#: Among a snapshot's files, the disk under its overlay.
BASE_DISK = "disk.raw"
#: Among them too, the base of its memory, and its changes. In format 1 the base was all.
BASE_MEMORY, CHANGES = "ram", "changes"

_SCHEMA = f"""
PRAGMA page_size = 16384;
PRAGMA auto_vacuum = FULL;
BEGIN IMMEDIATE;
CREATE TABLE snapshots (id TEXT NOT NULL UNIQUE, record BLOB NOT NULL);
CREATE TABLE pages (name BLOB NOT NULL UNIQUE, content BLOB NOT NULL);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_BUSY_SECONDS = 600
_DELETIONS_PER_COMMIT = 500

T = TypeVar("T")


class Record(msgspec.Struct, frozen=True, kw_only=True):
    """All about a snapshot but its pages. Its id is the digest of this, as JSON."""

    box: str
    created: datetime
    hardware: Hardware
    occupant: Occupant
    disk_id: str
    python: Python
    qemu: str
    cpu: str
    #: Its guest's protocol level.
    level: int = FIRST_LEVEL
    #: The name of its `BASE_MEMORY`.
    base_id: str | None = None
    #: `Pages.losses` when it was stored.
    losses: int = 0
    files: dict[str, Tree] = {}

    def as_snapshot(self, snapshot_id: str) -> Snapshot:
        return Snapshot(snapshot_id, self.box, self.created, describe(self.hardware.image), self.hardware.memory_mib)


class _Files(msgspec.Struct):
    """The part of a record that says which pages are its own. It can be read though the rest is a newer release's."""

    files: dict[str, Tree]


class Database:
    """Every method raises `SnapshotFailed`. Each change is one transaction, or a series that may stop anywhere."""

    def __init__(self, state_dir: Path) -> None:
        self.state_dir = state_dir.absolute()
        self._path = self.state_dir / "snapshots.sqlite3"

    def records(self) -> dict[str, Record | None]:
        """Oldest first. One that cannot be read is None."""
        with self._opened("the snapshots cannot be listed", lock=False) as database:
            return _records(database, Record)

    def record(self, snapshot_id: str) -> Record:
        with self._opened(f"the snapshot {snapshot_id} cannot be read", lock=False) as database:
            return self._record(database, snapshot_id)

    def save(self, record: Record, files: Mapping[str, Path], like: Mapping[str, Baseline]) -> str:
        with self._opened(f"the snapshot of {record.box} cannot be stored", create=True) as database, database:
            pages, trees = self._pages(database), dict[str, Tree]()
            database.execute("BEGIN")
            # The records and pages of format 1 are valid as they are.
            database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            losses = pages.losses
            like = _still_stored(database, like, losses)
            for name, path in files.items():
                if stored := _already_stored(database, record, name, losses):
                    trees[name] = stored
                elif name == CHANGES:
                    size = files[BASE_MEMORY].stat().st_size
                    trees[name] = pages.put_changes(size, memory.read_changes(path), like.get(name))
                else:
                    trees[name] = pages.put(path, like.get(name), _page_bytes(record, name))
            encoded = msgspec.json.encode(msgspec.structs.replace(record, files=trees, losses=losses))
            database.execute("INSERT INTO snapshots VALUES (?, ?)", (_id(encoded), encoded))
        return _id(encoded)

    def extract(self, snapshot_id: str, files: Mapping[str, Path], like: Mapping[str, Baseline]) -> None:
        with self._opened(f"the snapshot {snapshot_id} cannot be read") as database:
            trees, pages = self._record(database, snapshot_id).files, self._pages(database)
            database.executescript(f"PRAGMA mmap_size = {1 << 40}; BEGIN;")  # Both spare system calls.
            like = _still_stored(database, like, pages.losses)
            try:
                for name, path in files.items():
                    if name == CHANGES:
                        memory.write_changes(path, pages.get_changes(trees[name]) if name in trees else {})
                    else:
                        pages.get(trees[name], path, like.get(name))
            except Damaged as damage:
                database.commit()
                raise SnapshotFailed(f"the snapshot {snapshot_id} in {self._path} is damaged: {damage}") from None

    def delete(self, snapshot_ids: Sequence[str]) -> list[str]:
        """Also frees the pages that an earlier deletion has left.

        Gives the ids of the other records that cannot be read. While there is one, any page may be its, so all stay.
        """
        with self._opened("the snapshots cannot be deleted") as database:
            others = _records(database, _Files)
            for snapshot_id in dict.fromkeys(snapshot_ids):
                if snapshot_id not in others:
                    raise self._missing(snapshot_id)
                del others[snapshot_id]
            unreadable = [snapshot_id for snapshot_id, record in others.items() if record is None]
            trees = (tree for record in others.values() if record for tree in record.files.values())
            _delete_in_steps(database, snapshot_ids, [] if unreadable else self._pages(database).rows_outside(trees))
        return unreadable

    def _pages(self, database: sqlite3.Connection) -> Pages:
        return Pages(database, lambda needed_bytes: check_room(self.state_dir, needed_bytes))

    def _record(self, database: sqlite3.Connection, snapshot_id: str) -> Record:
        row = database.execute("SELECT record FROM snapshots WHERE id = ?", (snapshot_id,)).fetchone()
        if row is None:
            raise self._missing(snapshot_id)
        if (record := _decode(snapshot_id, row[0], Record)) and record.files:
            return record
        if _is_intact(snapshot_id, row[0]):
            raise SnapshotFailed(f"the snapshot {snapshot_id} in {self._path} needs a newer Boxwood")
        raise SnapshotFailed(f"the snapshot {snapshot_id} in {self._path} is damaged: its record does not match its id")

    def _missing(self, snapshot_id: str) -> SnapshotFailed:
        return SnapshotFailed(f"there is no snapshot {snapshot_id} in {self.state_dir}")

    @contextmanager
    def _opened(self, failure: str, *, lock: bool = True, create: bool = False) -> Iterator[sqlite3.Connection]:
        try:
            if create:
                self.state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._path.touch(mode=0o600)
            exists = self._path.exists()
            target = self._path if exists else ":memory:"
            with (
                filelock.FileLock(self._path.with_suffix(".lock")) if lock and exists else nullcontext(),
                closing(sqlite3.connect(target, timeout=_BUSY_SECONDS, check_same_thread=False)) as database,
            ):
                version = database.execute("PRAGMA user_version").fetchone()[0]
                if version > FORMAT_VERSION:
                    raise SnapshotFailed(
                        f"{self._path} is in snapshot format {version}, and this Boxwood reads up to format "
                        f"{FORMAT_VERSION}. Upgrade Boxwood. The file is unchanged"
                    )
                with nullcontext(database) if version or create else closing(sqlite3.connect(":memory:")) as used:
                    # A commit then survives a power cut too, and a deletion writes nothing that it need not.
                    used.executescript("PRAGMA synchronous = EXTRA; PRAGMA secure_delete = OFF;")
                    if not version:
                        used.executescript(_SCHEMA)
                    yield used
        except OSError as error:
            raise SnapshotFailed(f"{failure}: {error if error.filename else error.strerror}") from None
        except sqlite3.Error as error:
            raise SnapshotFailed(f"{failure}: {self._path}: {error}") from None


def _delete_in_steps(database: sqlite3.Connection, snapshot_ids: Sequence[str], page_rows: list[int]) -> None:
    """A commit needs room for its journal and then frees more, so on a disk that is all but full the steps shrink.

    The records go in the first step. If even that does not fit, nothing has changed.
    """
    size = _DELETIONS_PER_COMMIT
    while snapshot_ids or page_rows:
        try:
            with database:
                database.executemany("DELETE FROM snapshots WHERE id = ?", zip(snapshot_ids))
                database.executemany("DELETE FROM pages WHERE rowid = ?", zip(page_rows[-size:]))
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_FULL or size == 1:
                raise
            size //= 2
        else:
            del page_rows[-size:]
            snapshot_ids, size = (), min(_DELETIONS_PER_COMMIT, size + 1 + size // 4)


def _already_stored(database: sqlite3.Connection, record: Record, name: str, losses: int) -> Tree | None:
    """The base disk or the base memory of the newest snapshot that has the same one."""
    field = {BASE_DISK: "disk_id", BASE_MEMORY: "base_id"}.get(name)
    if not (field and (value := getattr(record, field))):
        return None
    other = _newest_that_mentions(database, value, losses)
    return other.files.get(name) if other and getattr(other, field) == value else None


def _still_stored(database: sqlite3.Connection, like: Mapping[str, Baseline], losses: int) -> dict[str, Baseline]:
    """Their snapshot may have been deleted, or found damaged."""
    holders = {name: _newest_that_mentions(database, tree.root, losses) for name, (tree, _) in like.items()}
    return {name: like[name] for name, holder in holders.items() if holder and like[name][0] in holder.files.values()}


def _newest_that_mentions(database: sqlite3.Connection, value: str | bytes, losses: int) -> Record | None:
    """None too if it may have lost pages since."""
    query = "SELECT id, record FROM snapshots WHERE instr(record, ?) ORDER BY rowid DESC LIMIT 1"
    row = database.execute(query, (msgspec.json.encode(value),)).fetchone()
    record = _decode(row[0], row[1], Record) if row else None
    return record if record and record.losses == losses else None


def _page_bytes(record: Record, name: str) -> int:
    """A base that a box's work has made is much like the one before it. A disk, or a base from a boot, is like none."""
    is_unique = name == BASE_DISK or (name == BASE_MEMORY and (record.base_id or "").startswith(memory.BOOTED))
    return LARGE_PAGE_BYTES if is_unique else memory.PAGE_BYTES


def _records(database: sqlite3.Connection, kind: type[T]) -> dict[str, T | None]:
    rows = database.execute("SELECT id, record FROM snapshots ORDER BY rowid")
    return {snapshot_id: _decode(snapshot_id, encoded, kind) for snapshot_id, encoded in rows}


def _decode(snapshot_id: str, encoded: bytes, kind: type[T]) -> T | None:
    if _is_intact(snapshot_id, encoded):
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(encoded, type=kind)
    return None


def _is_intact(snapshot_id: str, encoded: object) -> bool:
    return isinstance(encoded, bytes) and _id(encoded) == snapshot_id


def _id(encoded: bytes) -> str:
    return hashlib.sha256(encoded).hexdigest()[:16]
