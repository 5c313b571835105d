"""The machine's users. It reads /etc/passwd and /etc/group itself, since the image may have any libc, or none."""

import functools
import itertools
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from boxwood.guest import image_defaults
from boxwood.transport.control import User

_USERS, _GROUPS, _PASSWORDS, _SKELETON = "/etc/passwd", "/etc/group", "/etc/shadow", "/etc/skel"
_MAX_TABLE_BYTES = 4 * 1024 * 1024
_FIRST_ID = 1000
_MAX_ID = 2**32 - 2


class NoSuchUser(Exception):
    pass


class Account(NamedTuple):
    name: str
    uid: int
    gid: int
    groups: list[int]
    home: str


class _Table:
    """Each row is a list of fields: first a name, and third its number."""

    def __init__(self, text: bytes) -> None:
        lines = (line.split(":") for line in text.decode(errors="replace").splitlines())
        self.rows = [row for row in lines if len(row) >= 4 and _number(row[2]) is not None]
        self.names = {int(row[2]): row[0][:255] for row in reversed(self.rows)}

    def find(self, word: str) -> list[str] | None:
        by_name = (row for row in self.rows if row[0] == word)
        by_number = (row for row in self.rows if int(row[2]) == _number(word))
        return next(itertools.chain(by_name, by_number), None)

    def number(self, word: str) -> int:
        if (number := _number(row[2] if (row := self.find(word)) else word)) is None:
            raise NoSuchUser
        return number


_parse = functools.lru_cache(2)(_Table)


def names() -> tuple[dict[int, str], dict[int, str]]:
    """Those of the users and of the groups, by number."""
    return _read(_USERS).names, _read(_GROUPS).names


def chosen(*users: User) -> Account | None:
    """The first that is given, or else the image's. None means root, as the agent is. Raises `NoSuchUser`."""
    return next((find(user) for user in (*users, image_defaults.user()) if user is not None), None)


def find(user: str | int) -> Account:
    """A number needs no account. A group that is named takes the place of all the user's own."""
    who, _, group = str(user).partition(":")
    users, groups = _read(_USERS), _read(_GROUPS)
    uid = 0 if who == "root" else users.number(who)
    row = users.find(who) or [who, "", "", str(uid), "", "/" if uid else "/root"]
    gid = groups.number(group or row[3])
    others = [] if group else [int(each[2]) for each in groups.rows if row[0] in each[3].split(",")]
    return Account(row[0], uid, gid, sorted({gid, *others}), "".join(row[5:6]) or "/")


def become(account: Account | None) -> None:
    if account:
        os.setgroups(account.groups)
        os.setgid(account.gid)
        os.setuid(account.uid)


def start_folder(account: Account | None) -> str:
    """Where its commands and its relative paths start. For a process that is acting as that user."""
    if folder := image_defaults.folder():
        return folder
    if account is None:
        return "/root"
    return account.home if os.access(account.home, os.X_OK, effective_ids=True) else "/"


def absolute(path: str, account: Account | None) -> str:
    return path if path.startswith("/") else os.path.join(start_folder(account), path)


def make_folders(path: bytes, owner: Account | None) -> None:
    """Make what is missing of an absolute path."""
    missing, parent = [], path
    while owner and not os.path.lexists(parent):
        missing.append(parent)
        parent = os.path.dirname(parent)
    os.makedirs(path, exist_ok=True)
    for each in missing:
        if owner and os.path.basename(each) not in (b".", b".."):
            os.chown(each, owner.uid, owner.gid)


def add(user: str | int) -> None:
    """Make whichever is missing of the user and the group, as `useradd --create-home` would."""
    who, _, group = str(user).partition(":")
    users, groups = _read(_USERS), _read(_GROUPS)
    known = users.find(who)
    if known and not group:
        return
    name = known[0] if known else who if _number(who) is None else f"user{who}"
    uid = int(known[2]) if known else _number_for(who, [*users.names, *groups.names])
    if row := groups.find(group or (who if who == name else str(uid))):
        gid = int(row[2])
    else:
        gid = _number_for(group, groups.names) if group else uid
        label = group if group and _number(group) is None else f"group{gid}" if groups.find(name) else name
        _append(_GROUPS, f"{label}:x:{gid}:")
    if known:
        return
    home = f"/home/{name}" if uid else "/root"
    _furnish(home, uid, gid)
    if os.path.exists(_PASSWORDS):
        _append(_PASSWORDS, f"{name}:!:::::::")
    _append(_USERS, f"{name}:x:{uid}:{gid}::{home}:{'/bin/bash' if os.path.exists('/bin/bash') else '/bin/sh'}")


def _furnish(home: str, uid: int, gid: int) -> None:
    if not os.path.lexists(home) and os.path.isdir(_SKELETON):
        shutil.copytree(_SKELETON, home, symlinks=True)
        for folder, folders, files in os.walk(home):
            for name in (*folders, *files):
                os.lchown(os.path.join(folder, name), uid, gid)
    os.makedirs(home, exist_ok=True)
    with suppress(OSError):  # It may be a mount.
        os.chown(home, uid, gid)


def _number(word: str) -> int | None:
    return int(word) if word.isascii() and word.isdecimal() and len(word) <= 10 and int(word) <= _MAX_ID else None


def _number_for(word: str, taken: Iterable[int]) -> int:
    """The number that `word` is, or for a name, the first that is free."""
    if word == "root":
        return 0
    number, unfree = _number(word), set(taken)
    return next(each for each in itertools.count(_FIRST_ID) if each not in unfree) if number is None else number


def _read(path: str) -> _Table:
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            return _parse(os.pread(fd, min(os.lseek(fd, 0, os.SEEK_END), _MAX_TABLE_BYTES), 0))
        finally:
            os.close(fd)
    except OSError:
        return _parse(b"")


def _append(path: str, row: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(path, "a+b") as file:
        unfinished = file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
        file.write((f"\n{row}\n" if unfinished else f"{row}\n").encode())
