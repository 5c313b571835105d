"""Every read and write of a tree's state. Another kind of database would need only this class's methods.

They are called within a transaction, which may be rolled back and tried again.
"""

import itertools
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from typing import Any

from boxwood.actors.errors import BadMessage, BoxwoodError
from boxwood.supervisors.durable import records
from boxwood.supervisors.durable.records import (
    Acceptance,
    Changes,
    Mail,
    Repeat,
    Settlement,
    StoredMachine,
    StoredMail,
    TimerId,
)
from boxwood.supervisors.durable.sqlite_file import SqliteFile
from boxwood.transport.limits import MIB

REPLY_SECONDS = 24 * 3600
#: How often the program may die with one message in hand before that counts against the message.
MAX_DEATHS = 5
#: The most that one read gives. It gives at least one row, however large.
PAGE_ROWS, PAGE_BYTES = 256, 4 * MIB

_POSTPONE_SECONDS = 1.0
_MAIL = ", ".join(Mail._fields)
_TABLES = ("mail", "dead_letters", "replies", "timers", "checkpoints", "keys", "machines")

#: The first and the last of a range of names.
Names = tuple[str, str]


def keys_under(name: str) -> Names:
    return f"{name}/", f"{name}/\U0010ffff"  # That character is not printable, so no key has it.


class Database:
    def __init__(self, file: SqliteFile) -> None:
        self.file, self._execute = file, file.execute
        self._ids = itertools.count(1)

    def recover(self, in_hand: Iterable[int]) -> list[str]:
        """Begin a run. `in_hand` is what the last one held as it died. Gives the names that lose a message for it."""
        self._ids = itertools.count(1 + self._one("SELECT coalesce(max(id), 0) FROM mail"))
        query, names = "UPDATE mail SET deaths = deaths + 1 WHERE id = ? RETURNING name, key, deaths", []
        for mail_id in in_hand:
            for name, key, deaths in self._execute(query, [mail_id]).fetchall():
                if deaths > MAX_DEATHS:
                    error = BoxwoodError(f"the program died {deaths} times while {name} was handling this message")
                    self._settle(name, Settlement(mail_id, key, error, is_dead_letter=True))
                    names.append(name)
        return names

    def accept(self, mail: Mail) -> Acceptance:
        """For a message from outside a transaction, which a full disk may refuse."""
        return self.earlier(mail) or self.file.claim_room(mail.name, len(mail.payload)) or self._insert(mail)

    def earlier(self, mail: Mail) -> Repeat | BadMessage | None:
        """What is known under its key."""
        if mail.key is None:
            return None
        query = "SELECT digest, error, reply FROM replies WHERE name = ? AND key = ? AND coalesce(expires > ?, 1)"
        for digest, error, reply in self._execute(query, (mail.name, mail.key, time.time())).fetchall():
            if digest != mail.digest():
                return BadMessage(f"{mail.name} has already had another message with the key {mail.key!r}")
            return Repeat(reply if error is None else records.decode_error(error))
        return None

    def apply(self, name: str, changes: Changes) -> list[Acceptance]:
        """Gives what became of each tell."""
        for settlement in changes.settled:
            self._settle(name, settlement)
        if changes.checkpoint is not None:
            self._execute("REPLACE INTO checkpoints VALUES (?, ?)", (name, changes.checkpoint))
        for timer_id, timer in changes.timers.items():
            self._execute("DELETE FROM timers WHERE name = ? AND life = ? AND handle = ?", (name, *timer_id))
            if timer:
                self._execute("INSERT INTO timers VALUES (NULL, ?, ?, ?, ?, ?)", (name, *timer_id, *timer))
        if changes.machine and changes.machine.snapshot:
            self._execute("REPLACE INTO machines VALUES (?, ?, ?)", (name, *changes.machine))
        elif changes.machine:
            self._execute("DELETE FROM machines WHERE name = ?", [name])
        return [self._tell(mail) for mail in changes.tells]

    def backlog(self, name: str) -> tuple[int, int]:
        """How many messages are stored for it, and the id of the last."""
        last = self._one("SELECT max(id) FROM mail WHERE name = ?", name)
        return (self._one("SELECT count(*) FROM mail WHERE name = ?", name), last) if last else (0, 0)

    def mail(self, name: str, after: int, last: int) -> list[StoredMail]:
        query = f"SELECT id, attempts, {_MAIL} FROM mail WHERE name = ? AND id > ? AND id <= ? ORDER BY id"
        return [StoredMail(row[0], row[1], Mail(*row[2:])) for row in self._page(query, name, after, last)]

    def names_with_mail(self, names: Names, after: int) -> list[tuple[int, str]]:
        """The id and the recipient of the next messages."""
        query = "SELECT id, name FROM mail NOT INDEXED WHERE id > ? AND name BETWEEN ? AND ? ORDER BY id LIMIT ?"
        return self._execute(query, (after, *names, PAGE_ROWS)).fetchall()

    def next_name_with_work(self, after: str) -> str | None:
        """In sorted order, the next that has mail or a timer."""
        names = (self._one(f"SELECT min(name) FROM {table} WHERE name > ?", after) for table in ("mail", "timers"))
        return min(filter(None, names), default=None)

    def note_attempts(self, mail_id: int, attempts: int) -> None:
        self._execute("UPDATE mail SET attempts = ? WHERE id = ?", (attempts, mail_id))

    def withdraw(self, mail_id: int) -> None:
        self.file.execute_later("DELETE FROM mail WHERE id IN ({})", "?", [mail_id])

    def checkpoint(self, name: str) -> bytes | None:
        value: bytes | None = self._one("SELECT value FROM checkpoints WHERE name = ?", name)
        return value

    def timer_totals(self, name: str) -> tuple[int, int]:
        """How many timers it has, and the bytes of their messages."""
        count, size = self._execute(
            "SELECT count(*), total(length(payload)) FROM timers WHERE name = ?", [name]
        ).fetchone()
        return count, int(size)

    def fire_timers(self, must_wait: Callable[[str, TimerId], bool]) -> list[StoredMail]:
        """Turn timers that are due into mail."""
        now, fired = time.time(), []
        query = "SELECT id, name, life, handle, payload FROM timers WHERE due <= ? ORDER BY due, id"
        for row, name, life, handle, payload in self._page(query, now):
            if must_wait(name, TimerId(life, handle)):
                self._execute("UPDATE timers SET due = ? WHERE id = ?", (now + _POSTPONE_SECONDS, row))
            else:
                self._execute("DELETE FROM timers WHERE id = ?", [row])
                mail = Mail(name, name, "message", None, False, None, payload)
                fired.append(StoredMail(self._insert(mail), 0, mail))
        return fired

    def drop_old_replies(self) -> None:
        query = "DELETE FROM replies WHERE rowid IN (SELECT rowid FROM replies WHERE expires <= ? LIMIT ?)"
        self._execute(query, (time.time(), PAGE_ROWS))

    def next_due(self) -> tuple[float | None, float | None]:
        """When the next timer is due, and when the next reply expires."""
        expiry = self._one("SELECT min(expires) FROM replies WHERE expires IS NOT NULL")
        return self._one("SELECT min(due) FROM timers"), expiry

    def dead_letters(self, after: int) -> list[tuple[int, float, str, str, Mail]]:
        query = f"SELECT id, time, error, reason, {_MAIL} FROM dead_letters WHERE id > ? ORDER BY id"
        return [(row[0], row[1], row[2], row[3], Mail(*row[4:])) for row in self._page(query, after)]

    def dead_letter(self, letter_id: int) -> Mail | None:
        row = self._execute(f"SELECT {_MAIL} FROM dead_letters WHERE id = ?", [letter_id]).fetchone()
        return Mail(*row) if row else None

    def delete_dead_letter(self, letter_id: int) -> None:
        self._execute("DELETE FROM dead_letters WHERE id = ?", [letter_id])

    def resend(self, letter_id: int, mail: Mail) -> Acceptance:
        """The failure that is stored under its key is forgotten. A success since then makes this a repeat."""
        if full := self.file.claim_room(mail.name, len(mail.payload)):
            return full
        query = "DELETE FROM replies WHERE name = ? AND key = ? AND digest = ? AND error IS NOT NULL"
        self._execute(query, (mail.name, mail.key, mail.digest()))
        if not isinstance(earlier := self.earlier(mail), BadMessage):
            self.delete_dead_letter(letter_id)
        return earlier or self._insert(mail)

    def add_key(self, name: str) -> None:
        self._execute("INSERT OR IGNORE INTO keys VALUES (?)", [name])

    def keys(self, names: Names) -> list[str]:
        query = "SELECT name FROM keys WHERE {0} UNION SELECT name FROM mail WHERE {0}".format("name BETWEEN ? AND ?")
        return [name for (name,) in self._execute(query, names * 2)]

    def machine(self, name: str) -> StoredMachine | None:
        row = self._execute("SELECT snapshot, life FROM machines WHERE name = ?", [name]).fetchone()
        return StoredMachine(*row) if row else None

    def snapshots_in_use(self) -> set[str]:
        return {snapshot for (snapshot,) in self._execute("SELECT snapshot FROM machines")}

    def erase(self, names: Names) -> int:
        """Gives how many machines went with it."""
        machines = self.count("machines", names)
        for table in _TABLES:
            self._execute(f"DELETE FROM {table} WHERE name BETWEEN ? AND ?", names)
        return machines

    def count(self, table: str, names: Names) -> int:
        assert table in _TABLES
        return int(self._one(f"SELECT count(*) FROM {table} WHERE name BETWEEN ? AND ?", *names))

    def oldest_mail(self, names: Names) -> float | None:
        """When it was accepted."""
        query = "SELECT accepted FROM mail WHERE id = (SELECT min(id) FROM mail WHERE name BETWEEN ? AND ?)"
        accepted: float | None = self._one(query, *names)
        return accepted

    def _insert(self, mail: Mail) -> int:
        mail_id = next(self._ids)  # SQLite would use the id of a settled message again.
        row = "(?, ?, 0, 0, ?, ?, ?, ?, ?, ?, ?)"
        self.file.execute_later("INSERT INTO mail VALUES {}", row, (mail_id, time.time(), *mail))
        if mail.key is not None:
            self._execute(
                "REPLACE INTO replies VALUES (?, ?, ?, NULL, NULL, NULL)", (mail.name, mail.key, mail.digest())
            )
        return mail_id

    def _tell(self, mail: Mail) -> Acceptance:
        earlier = self.earlier(mail)
        if isinstance(earlier, BadMessage):  # Its key was free when it was told, and its sender has moved on.
            query = "INSERT INTO dead_letters VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"
            self._execute(query, (*_about(earlier), *mail))
        return earlier or self._insert(mail)

    def _settle(self, name: str, settlement: Settlement) -> None:
        mail_id, key, outcome, is_dead_letter = settlement
        if mail_id is None:
            return
        if is_dead_letter and isinstance(outcome, BoxwoodError):
            query = f"INSERT INTO dead_letters SELECT NULL, ?, ?, ?, {_MAIL} FROM mail WHERE id = ?"
            self._execute(query, (*_about(outcome), mail_id))
        self.withdraw(mail_id)
        if key is not None:
            error, reply = (None, outcome) if isinstance(outcome, bytes) else (records.encode_error(outcome), None)
            query = "UPDATE replies SET expires = ?, error = ?, reply = ? WHERE name = ? AND key = ?"
            self._execute(query, (time.time() + REPLY_SECONDS, error, reply, name, key))

    def _one(self, query: str, *values: object) -> Any:
        row = self._execute(query, values).fetchone()
        return row[0] if row else None

    def _page(self, query: str, *values: object) -> list[Any]:
        """The first rows of a query whose last column is a payload."""
        rows, size = [], 0
        with closing(self._execute(f"{query} LIMIT {PAGE_ROWS}", values)) as cursor:
            for row in cursor:
                rows.append(row)
                if (size := size + len(row[-1])) >= PAGE_BYTES:
                    break
        return rows


def _about(error: BoxwoodError) -> tuple[float, str, str]:
    return time.time(), type(error).__name__, records.as_utf8(str(error))
