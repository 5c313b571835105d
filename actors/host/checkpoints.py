"""Checkpoints, in SQLite. docs/supervision.md describes the format."""

import sqlite3
from concurrent.futures import Future
from contextlib import closing
from pathlib import Path

from boxwood.actors import futures
from boxwood.actors.errors import BoxwoodError, StartFailed
from boxwood.actors.host.journal import log
from boxwood.actors.host.pykka_runtime import ActionActor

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


class Checkpoints(ActionActor):
    """One thread does all the work, in order. So no cell waits for the disk, and a dead
    incarnation's last write cannot land after its successor's first read."""

    def __init__(self, state_dir: Path, root: str) -> None:
        super().__init__("checkpoints")
        self._path = state_dir.absolute() / "checkpoints.sqlite3"
        self._root = root
        self._connection: sqlite3.Connection | None = None
        try:
            if state_dir.exists() and not state_dir.is_dir():
                raise BoxwoodError(f"state_dir must be a folder, and {state_dir} is a file")
            if self._path.exists():
                with closing(sqlite3.connect(self._path, timeout=_BUSY_SECONDS)) as connection:
                    self._version(connection)
        except (OSError, sqlite3.Error) as error:
            raise StartFailed(f"{self._path} cannot be read as checkpoints: {error}") from None
        except BoxwoodError as error:
            raise StartFailed(str(error)) from None
        self.begin()

    def save(self, name: str, payload: bytes) -> Future[bytes]:
        return self._submit("REPLACE INTO checkpoints VALUES (?, ?, ?)", name, payload)

    def load(self, name: str) -> Future[bytes]:
        return self._submit("SELECT value FROM checkpoints WHERE root = ? AND name = ?", name)

    def delete(self, name: str) -> Future[bytes]:
        return self._submit("DELETE FROM checkpoints WHERE root = ? AND name = ?", name)

    def close(self) -> None:
        self.post(self.halt)
        self.thread.join()

    def on_last(self) -> None:
        if self._connection:
            self._connection.close()

    def on_broken(self, error: BaseException) -> None:
        log.error("the checkpoint store failed", exc_info=error)

    def _submit(self, statement: str, name: str, *value: bytes) -> Future[bytes]:
        answer: Future[bytes] = Future()
        self.post(lambda: futures.capture(answer, lambda: self._execute(statement, name, *value)))
        return answer

    def _execute(self, statement: str, name: str, *value: bytes) -> bytes:
        try:
            if self._connection is None:
                if not value and not self._path.exists():
                    return b""
                self._connection = self._open()
            rows = self._connection.execute(statement, (self._root, name, *value)).fetchall()
        except (OSError, sqlite3.Error) as error:
            raise BoxwoodError(f"the checkpoint of {name} cannot be read or stored: {error}") from None
        return rows[0][0] if rows else b""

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
