"""Turns what a guest says of its files and its commands into values. All of it is checked, and bounded."""

import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import TypeVar

from boxwood.transport.answers import (
    MAX_COMMANDS,
    MAX_ENTRIES,
    MAX_PAGE_BYTES,
    Changed,
    ChangeKind,
    Described,
    FileKind,
    Page,
    Running,
)
from boxwood.transport.framing import ProtocolError, Unpacker
from boxwood.transport.limits import MIB
from boxwood.transport.text import printable

#: The most text that one answer may become. A few bytes from the guest can stand for a long path, or many objects.
MAX_DECODED_CHARS = 64 * MIB

# What a string is reckoned to take, besides its characters.
_STRING_CHARS = 32
_EPOCH = datetime.fromtimestamp(0, UTC)
# A day within what `datetime` can hold, so that a time can still be shown in any zone.
_EARLIEST, _LATEST = (datetime(*day, tzinfo=UTC).timestamp() for day in [(1, 1, 2), (9999, 12, 30)])

F = TypeVar("F")


@dataclass(frozen=True, slots=True)
class FileInfo:
    """`path` is absolute, and `mode` has the permission bits alone. `target` is what a link holds."""

    name: str
    path: str
    kind: FileKind
    size: int
    mode: int
    owner: str
    group: str
    modified: datetime
    target: str | None
    #: The extended attributes whose names begin with `user.`.
    xattrs: Mapping[str, str] = field(default_factory=dict, kw_only=True, hash=False, repr=False)


@dataclass(frozen=True, slots=True)
class Change:
    """`name` starts at the watched folder, and `path` is absolute. Only a rename has an `old_path`."""

    kind: ChangeKind
    name: str
    path: str
    old_path: str | None = None


@dataclass(frozen=True, slots=True)
class ProcessInfo:
    """A running command, with the arguments that `exec` or `spawn` was given."""

    pid: int
    command: str | list[str] = field(hash=False)
    cwd: str | None
    env: Mapping[str, str] = field(hash=False, repr=False)
    user: str | int | None
    terminal: bool
    detached: bool


class Budget:
    """Counts the memory that one answer takes."""

    def __init__(self) -> None:
        self.left = MAX_DECODED_CHARS

    def count(self, *texts: str) -> None:
        self.left -= sum(map(len, texts)) + _STRING_CHARS * len(texts)


class TooLarge(Exception):
    """An honest guest can have such an answer too."""


def files(answer: bytearray) -> list[FileInfo]:
    """Raises `ProtocolError` or `TooLarge`, as `commands` does."""
    found: list[FileInfo] = []
    budget = Budget()
    for page in _frames(answer, Page):
        folder = absolute_path(page.folder).rstrip("/")
        for entry in page.entries:
            found.append(info := _file(folder, entry))
            budget.count(info.name, info.path, info.owner, info.group, info.target or "")
            if info.xattrs:
                budget.count(*info.xattrs, *info.xattrs.values())
        if len(found) > MAX_ENTRIES or budget.left < 0:
            raise TooLarge
    return found


def commands(answer: bytearray) -> list[ProcessInfo]:
    found: list[ProcessInfo] = []
    budget = Budget()
    for each in _frames(answer, Running):
        if each.command == []:
            raise ProtocolError("a command has no words")
        found.append(ProcessInfo(each.pid, each.command, each.cwd, each.env, each.user, each.terminal, each.detached))
        budget.count(*([each.command] if isinstance(each.command, str) else each.command))
        budget.count(*each.env, *each.env.values())
        if len(found) > MAX_COMMANDS or budget.left < 0:
            raise TooLarge
    return found


def change(folder: str, changed: Changed) -> Change:
    name = _relative_path(changed.name)
    old_path = None if changed.old_name is None else posixpath.join(folder, _relative_path(changed.old_name))
    return Change(changed.kind, name, posixpath.join(folder, name) if name else folder, old_path)


def absolute_path(path: bytes) -> str:
    if not path.startswith(b"/"):
        raise ProtocolError(f"{path[:100]!r} is not an absolute path")
    return "/" + _relative_path(path[1:])


def _relative_path(path: bytes) -> str:
    """A caller may join it to a folder of its own, so it cannot lead out of one. It may be empty."""
    if path and (b"\0" in path or any(part in (b"", b".", b"..") for part in path.split(b"/"))):
        raise ProtocolError(f"{path[:100]!r} is not a plain path")
    return _text(path)


def _file(folder: str, entry: Described) -> FileInfo:
    if b"/" in entry.name or (folder and not entry.name):  # Only the root has no name.
        raise ProtocolError(f"{entry.name[:100]!r} is not a file's name")
    name = _relative_path(entry.name)
    return FileInfo(
        name,
        f"{folder}/{name}",
        entry.kind,
        entry.size,
        entry.mode,
        printable(entry.owner),
        printable(entry.group),
        _EPOCH + timedelta(seconds=min(_LATEST, max(_EARLIEST, entry.modified))),  # In this order, NaN is the earliest.
        None if entry.target is None else _text(entry.target),
        xattrs={_text(key): _text(value) for key, value in entry.xattrs.items()},
    )


def _text(raw: bytes) -> str:
    """With surrogates, as `os.fsdecode` gives, it could be neither printed nor put in JSON."""
    return raw.decode(errors="backslashreplace")


def _frames(answer: bytearray, kind: type[F]) -> Iterator[F]:
    """It empties `answer`."""
    unpacker: Unpacker[F] = Unpacker(kind, MAX_PAGE_BYTES)
    unpacker.buffer = answer
    while (frame := unpacker.pop()) is not None:
        yield frame
    if answer:
        raise ProtocolError("the answer is cut short")
