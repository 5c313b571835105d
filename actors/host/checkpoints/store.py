"""Checkpoints, in SQLite. docs/supervision.md describes the format."""

import hashlib
import sqlite3
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from boxwood.actors import futures
from boxwood.actors.errors import BoxwoodError, StartFailed
from boxwood.actors.host.checkpoints import writers
from boxwood.actors.host.pykka_runtime import ActionActor
from boxwood.actors.host.reporting.journal import log

FORMAT_VERSION = 1

_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS checkpoints (
    root TEXT NOT NULL,
    name TEXT NOT NULL,
    value BLOB NOT NULL,
    PRIMARY KEY (root, name)
);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_BUSY_SECONDS = 30
_ITS_ROW = "FROM checkpoints WHERE root = ? AND name = ?"


class _Seen(NamedTuple):
    #: The row's `rowid`, which each write changes.
    stamp: int
    #: None for a value that an earlier run left, and that has not been read.
    digest: bytes | None


class Checkpoints(ActionActor):
    """One thread does all the work, in order. So no cell waits for the disk, and a dead
    incarnation's last write cannot land after its successor's first read.

    A write replaces only a value that this system has seen: one that it wrote or read, or that was
    left by a program which had ended before this one began. Forks have a temporary database.
    """

    def __init__(self, state_dir: Path, root: str) -> None:
        super().__init__("checkpoints")
        self._path = state_dir.absolute() / "checkpoints.sqlite3"
        self._root = root
        self._writers_path = self._path.with_suffix(".lock")
        self._connection: sqlite3.Connection | None = None
        self._forks: sqlite3.Connection | None = None
        self._writer: writers.Writer | None = None
        self._seen: dict[str, _Seen] = {}
        try:
            if state_dir.exists() and not state_dir.is_dir():
                raise BoxwoodError(f"state_dir must be a folder, and {state_dir} is a file")
            if self._path.exists():
                with closing(sqlite3.connect(self._path, timeout=_BUSY_SECONDS)) as connection:
                    if self._version(connection):
                        self._inherit(connection)
        except (OSError, sqlite3.Error) as error:
            raise StartFailed(f"{self._path} cannot be read as checkpoints: {error}") from None
        except BoxwoodError as error:
            raise StartFailed(str(error)) from None
        self.begin()

    def save(self, name: str, payload: bytes, *, fork: bool = False) -> Future[bytes]:
        return self._submit(name, lambda: (self._write_for_fork if fork else self._write)(name, payload))

    def load(self, name: str, *, fork: bool = False) -> Future[bytes]:
        return self._submit(name, lambda: (self._read_for_fork if fork else self._read)(name))

    def delete(self, name: str, *, fork: bool = False) -> Future[bytes]:
        return self._submit(name, lambda: (self._write_for_fork if fork else self._write)(name, None))

    def close(self) -> None:
        self.post(self.halt)
        self.thread.join()

    def on_last(self) -> None:
        for each in (self._connection, self._forks, self._writer):
            if each:
                each.close()

    def on_broken(self, error: BaseException) -> None:
        log.error("the checkpoint store failed", exc_info=error)

    def _submit(self, name: str, work: Callable[[], bytes | None]) -> Future[bytes]:
        def execute() -> bytes:
            try:
                return work() or b""
            except (OSError, sqlite3.Error) as error:
                raise BoxwoodError(f"the checkpoint of {name} cannot be read or stored: {error}") from None

        answer: Future[bytes] = futures.uncancellable()
        self.post(lambda: futures.capture(answer, execute))
        return answer

    def _inherit(self, database: sqlite3.Connection) -> None:
        stamps = dict(database.execute("SELECT name, rowid FROM checkpoints WHERE root = ?", [self._root]))
        others = writers.of_running_writers(self._writers_path, stamps.values())
        self._seen = {name: _Seen(stamp, None) for name, stamp in stamps.items() if stamp not in others}

    def _read(self, name: str) -> bytes | None:
        if not (self._connection or self._path.exists()):
            return None
        self._connection = self._connection or self._open()
        for stamp, value in self._connection.execute(f"SELECT rowid, value {_ITS_ROW}", (self._root, name)).fetchall():
            self._seen[name] = _Seen(stamp, _digest(value))
            return bytes(value)
        return None

    def _write(self, name: str, value: bytes | None) -> None:
        """None deletes it."""
        if value is None and not (self._connection or self._path.exists()):
            return
        self._connection = database = self._connection or self._open()
        self._writer = self._writer or writers.Writer(self._writers_path)
        key, stamp = (self._root, name), self._writer.stamp()
        with database:
            database.execute("BEGIN IMMEDIATE")
            self._check_seen(database, name)
            database.execute(f"DELETE {_ITS_ROW}", key)
            if value is not None:
                insert = "INSERT INTO checkpoints (rowid, root, name, value) VALUES (?, ?, ?, ?)"
                database.execute(insert, (stamp, *key, value))
        if value is None:
            self._seen.pop(name, None)
        else:
            self._seen[name] = _Seen(stamp, _digest(value))

    def _check_seen(self, database: sqlite3.Connection, name: str) -> None:
        stamp, digest = self._seen.get(name, (None, None))
        changed = database.execute(f"SELECT value {_ITS_ROW} AND rowid IS NOT ?", (self._root, name, stamp)).fetchall()
        if changed and _digest(changed[0][0]) != digest:
            raise BoxwoodError(
                f"the checkpoint of {name} is left as it is: another program that runs the tree {self._root!r} on "
                f"{self._path.parent} has saved a value which this one has not read. Give each program its own "
                "state_dir, or call last_checkpoint() first"
            )

    def _read_for_fork(self, name: str) -> bytes | None:
        rows = self._forks.execute(f"SELECT value {_ITS_ROW}", (self._root, name)).fetchall() if self._forks else []
        return rows[0][0] if rows else None

    def _write_for_fork(self, name: str, value: bytes | None) -> None:
        if value is not None:
            if self._forks is None:  # SQLite unlinks the file at once, so not even a killed program leaves it.
                self._forks = sqlite3.connect("", isolation_level=None)
                self._forks.executescript(_SCHEMA)
            self._forks.execute("REPLACE INTO checkpoints VALUES (?, ?, ?)", (self._root, name, value))
        elif self._forks:
            self._forks.execute(f"DELETE {_ITS_ROW}", (self._root, name))

    def _open(self) -> sqlite3.Connection:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._path.touch(mode=0o600)
        connection = sqlite3.connect(self._path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        try:
            connection.execute("PRAGMA synchronous = EXTRA")  # A commit then survives a power cut too.
            if self._version(connection) == 0:
                connection.executescript(_SCHEMA)
        except BaseException:
            connection.close()
            raise
        return connection

    def _version(self, connection: sqlite3.Connection) -> int:
        version: int = connection.execute("PRAGMA user_version").fetchone()[0]
        if version > FORMAT_VERSION:
            raise BoxwoodError(
                f"{self._path} is in checkpoint format {version}, and this Boxwood reads up to format "
                f"{FORMAT_VERSION}. Upgrade Boxwood, or choose another state_dir. The file is unchanged"
            )
        return version


def _digest(value: bytes) -> bytes:
    return hashlib.sha256(value).digest()
