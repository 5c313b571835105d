"""What the server remembers of sandboxes and snapshots, and the file that it keeps that in."""

import hmac
import secrets
import sqlite3
import threading
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

import msgspec

from boxwood import BoxwoodError
from boxwood.e2b.sandboxes.egress import Egress

FORMAT_VERSION = 1


def now() -> datetime:
    return datetime.now(UTC)


def new_id() -> str:
    return secrets.token_hex(10)


class Contents(msgspec.Struct, frozen=True):
    """What is in a sandbox, and so in each copy of it."""

    template: str
    env: dict[str, str] = {}
    #: The working folder of each context for `run_code`, by its id.
    contexts: dict[str, str] = {}
    #: The Boxwood snapshot to start from, in place of the template's image.
    snapshot: str | None = None
    #: False if that snapshot is wanted only for its files.
    memory: bool = True


class SandboxRecord(msgspec.Struct, kw_only=True):
    id: str = msgspec.field(default_factory=new_id)
    #: The template or the snapshot that the client named.
    origin: str
    contents: Contents
    metadata: dict[str, str] = {}
    egress: Egress = Egress()
    started: datetime = msgspec.field(default_factory=now)
    #: When it times out, or when it was paused.
    ends: datetime = msgspec.field(default_factory=now)
    timeout: int
    auto_pause: bool = False
    auto_pause_memory: bool = True
    auto_resume: bool = False
    #: Seconds that it may stay paused.
    retention: int | None = None
    #: The snapshot of its last pause, which nothing else uses.
    own_snapshot: str | None = None

    @property
    def env(self) -> dict[str, str]:
        """For each command and cell. Programs tell by the first three where they run."""
        return {"E2B_SANDBOX": "true", "E2B_SANDBOX_ID": self.id, "E2B_TEMPLATE_ID": self.origin} | self.contents.env


class SnapshotRecord(msgspec.Struct, kw_only=True):
    id: str
    named: bool
    sandbox_id: str
    contents: Contents
    created: datetime = msgspec.field(default_factory=now)


class Unwanted(msgspec.Struct):
    """A Boxwood snapshot that has yet to be deleted."""

    id: str


Record = SandboxRecord | SnapshotRecord | Unwanted
R = TypeVar("R", bound=Record)

_TABLES: dict[type, str] = {SandboxRecord: "sandboxes", SnapshotRecord: "snapshots", Unwanted: "unwanted"}


class Store:
    """One server's SQLite file, which it alone may open. Any thread may use it."""

    def __init__(self, state_dir: Path, name: str) -> None:
        self.state_dir = state_dir
        self._lock = threading.Lock()
        path = state_dir / "serve" / f"{name}.sqlite3"
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._database = sqlite3.connect(path, timeout=0, check_same_thread=False)
            with ExitStack() as on_failure:
                on_failure.callback(self._database.close)
                self._secret = self._open(path)
                on_failure.pop_all()
        except (OSError, sqlite3.Error) as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise BoxwoodError(f"a server named {name} already uses {state_dir}; give this one a --name") from None
            raise BoxwoodError(f"cannot use {path}: {error}") from None

    def token(self, purpose: str, sandbox_id: str) -> str:
        """Derived, and not stored, so that it can be checked for a sandbox that has gone."""
        return hmac.new(self._secret, f"{purpose} {sandbox_id}".encode(), "sha256").hexdigest()

    def load(self, kind: type[R]) -> list[R]:
        with self._lock:
            rows = self._database.execute(f"SELECT record FROM {_TABLES[kind]}").fetchall()
        return [msgspec.json.decode(record, type=kind) for (record,) in rows]

    def change(self, put: list[Record], drop: list[Record]) -> None:
        """All of it or none, and on the disk when it returns."""
        with self._lock, self._database as database:
            for each in drop:
                database.execute(f"DELETE FROM {_TABLES[type(each)]} WHERE id = ?", [each.id])
            for each in put:
                row = [each.id, msgspec.json.encode(each).decode()]
                database.execute(f"REPLACE INTO {_TABLES[type(each)]} VALUES (?, ?)", row)

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def _open(self, path: Path) -> bytes:
        with self._database as database:
            database.execute("PRAGMA locking_mode = EXCLUSIVE")
            database.execute("BEGIN EXCLUSIVE")
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise BoxwoodError(f"{path} is in format {version}, and this Boxwood reads format {FORMAT_VERSION}")
            if version == 0:
                for table in _TABLES.values():
                    database.execute(f"CREATE TABLE {table} (id TEXT PRIMARY KEY, record TEXT NOT NULL)")
                database.execute("CREATE TABLE secret (value BLOB NOT NULL)")
                database.execute("INSERT INTO secret VALUES (?)", [secrets.token_bytes(32)])
                database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            return bytes(database.execute("SELECT value FROM secret").fetchone()[0])
