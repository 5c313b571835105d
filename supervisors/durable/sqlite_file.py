"""The SQLite file of a tree's state: its format, its transactions and its share of the disk."""

import itertools
import math
import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from boxwood.actors.errors import BoxwoodError, MailboxFull, StartFailed
from boxwood.machines.cache.ownership import sync as sync_folders
from boxwood.transport.limits import MIB

FORMAT_VERSION = 1
#: New mail is refused when less of the disk is free, so that what was accepted can still be settled.
#: On a very small disk it is an eighth of the whole.
RESERVE_BYTES = 16 * MIB

_PAGE_BYTES = 4096
_ROWS_PER_STATEMENT = 32
# For so long, the free space is reckoned and not measured again.
_MEASURE_SECONDS = 0.05
_MAIL = "name TEXT NOT NULL, sender TEXT, kind TEXT NOT NULL, subject TEXT, wants_reply INT NOT NULL, key TEXT"
_SCHEMA = f"""
PRAGMA page_size = {_PAGE_BYTES};
PRAGMA auto_vacuum = FULL;
BEGIN IMMEDIATE;
CREATE TABLE mail (
    id INTEGER PRIMARY KEY, accepted REAL NOT NULL, attempts INT NOT NULL DEFAULT 0, deaths INT NOT NULL DEFAULT 0,
    {_MAIL}, payload BLOB NOT NULL
);
CREATE INDEX mail_by_name ON mail (name);
CREATE TABLE dead_letters (
    id INTEGER PRIMARY KEY AUTOINCREMENT, time REAL NOT NULL, error TEXT NOT NULL, reason TEXT NOT NULL,
    {_MAIL}, payload BLOB NOT NULL
);
CREATE INDEX dead_letters_by_name ON dead_letters (name);
CREATE TABLE replies (
    name TEXT NOT NULL, key TEXT NOT NULL, digest BLOB NOT NULL, expires REAL, error BLOB, reply BLOB,
    PRIMARY KEY (name, key)
);
CREATE INDEX replies_by_expiry ON replies (expires) WHERE expires IS NOT NULL;
CREATE TABLE timers (
    id INTEGER PRIMARY KEY, name TEXT NOT NULL, life INT NOT NULL, handle INT NOT NULL, due REAL NOT NULL,
    payload BLOB NOT NULL, UNIQUE (name, life, handle)
);
CREATE INDEX timers_by_due ON timers (due);
CREATE TABLE checkpoints (name TEXT PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE keys (name TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE machines (name TEXT PRIMARY KEY, snapshot TEXT NOT NULL, life INT NOT NULL) WITHOUT ROWID;
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class SqliteFile:
    """One thread at a time may use it."""

    def __init__(self, path: Path) -> None:
        """Raises `StartFailed`."""
        self.path = path
        self._syncs: bool | None = None
        self._is_synced = False  # An earlier program may have died between a write and its sync.
        self._free_bytes, self._measured_at = 0, -math.inf
        self._claimed_bytes = 0  # By the open transaction.
        self._later: dict[tuple[str, str], list[Sequence[object]]] = {}
        try:
            path.touch(mode=0o600)
            self._connection = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            try:
                self._prepare()
            except BaseException:
                self._connection.close()
                raise
        except (OSError, sqlite3.Error) as error:
            raise StartFailed(f"{path} cannot be opened as a tree's state: {error}") from None

    def execute(self, statement: str, values: Sequence[object] = ()) -> sqlite3.Cursor:
        self._catch_up()
        return self._connection.execute(statement, values)

    def execute_later(self, statement: str, row: str, values: Sequence[object]) -> None:
        """For a write whose order among other such writes does not matter. Many of a kind become one statement.

        Each statement gives up the interpreter's lock, which in a busy program costs more than the write.
        """
        self._later.setdefault((statement, row), []).append(values)

    @contextmanager
    def transaction(self, *, sync: bool) -> Iterator[None]:
        """Any commit survives the program's death. With `sync`, it and all before it survive a power cut too."""
        connection, self._claimed_bytes = self._connection, 0
        try:
            if sync != self._syncs:
                connection.execute(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
                self._syncs = sync
            changes = connection.total_changes
            connection.execute("BEGIN")
            try:
                yield
                self._catch_up()
                wrote = connection.total_changes != changes
                if sync and not (wrote or self._is_synced):  # SQLite syncs only a commit that has written something.
                    connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
                self.commit()
            except BaseException:
                self._later.clear()
                self._measured_at = -math.inf
                connection.rollback()
                raise
        except (OSError, sqlite3.Error) as error:
            raise BoxwoodError(f"{self.path} cannot be read or written: {error}") from None
        self._is_synced = sync or (self._is_synced and not wrote)

    def commit(self) -> None:
        self._connection.execute("COMMIT")

    def claim_room(self, name: str, size: int) -> MailboxFull | None:
        """The refusal, if a message of this size does not fit. It is written twice: to the log, then to the file."""
        needed, now = 2 * (size + _PAGE_BYTES), time.monotonic()
        if needed > self._free_bytes or now - self._measured_at > _MEASURE_SECONDS:
            disk = os.statvfs(self.path)
            self._measured_at = now
            self._free_bytes = disk.f_bavail * disk.f_frsize - self._reserve_bytes - self._claimed_bytes
        if needed > self._free_bytes:
            return MailboxFull(f"the message for {name} cannot be stored: the disk of {self.path} is full")
        self._free_bytes -= needed
        self._claimed_bytes += needed
        return None

    def shrink(self) -> None:
        """Between transactions: empty the log, which gives back to the disk all that has been deleted."""
        with suppress(sqlite3.Error):
            self._connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def close(self) -> None:
        self._connection.close()

    def _catch_up(self) -> None:
        while self._later:
            (statement, row), rows = self._later.popitem()
            for start in range(0, len(rows), _ROWS_PER_STATEMENT):
                some = rows[start : start + _ROWS_PER_STATEMENT]
                self._connection.execute(statement.format(", ".join([row] * len(some))), [*itertools.chain(*some)])

    def _prepare(self) -> None:
        connection, disk = self._connection, os.statvfs(self.path)
        version = connection.execute("PRAGMA user_version").fetchone()[0]
        if version > FORMAT_VERSION:
            raise StartFailed(
                f"{self.path} is in state format {version}, and this Boxwood reads up to format {FORMAT_VERSION}. "
                "Upgrade Boxwood, or choose another state_dir. The file is unchanged"
            )
        if not version:
            connection.executescript(_SCHEMA)
            sync_folders(*self.path.parents[:3])
        self._reserve_bytes = min(RESERVE_BYTES, disk.f_blocks * disk.f_frsize // 8)
        log_bytes = self._reserve_bytes // 4
        connection.executescript(f"""
            PRAGMA journal_mode = WAL;
            PRAGMA secure_delete = OFF;
            PRAGMA journal_size_limit = {log_bytes};
            PRAGMA wal_autocheckpoint = {max(1, log_bytes // _PAGE_BYTES)};
        """)
