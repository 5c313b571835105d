"""Tells of the changes in a folder on standard output, in a process forked from the control agent."""

import ctypes
import errno
import os
import select
import struct
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from boxwood.guest import accounts
from boxwood.guest.file_calls import tidy
from boxwood.transport import archive
from boxwood.transport.answers import CaughtUp, Changed, ChangeKind
from boxwood.transport.control import NO_SUCH_USER, WatchFolder
from boxwood.transport.framing import pack

#: For all the watches of one user.
MAX_FOLDERS = 65_536

# From inotify(7).
_MODIFY, _ATTRIB, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x2, 0x4, 0x40, 0x80, 0x100, 0x200
_DELETE_SELF, _MOVE_SELF, _OVERFLOW, _IGNORED, _IS_FOLDER = 0x400, 0x800, 0x4000, 0x8000, 0x4000_0000
_ONLY_FOLDER, _DONT_FOLLOW, _EXCLUDE_UNLINKED = 0x100_0000, 0x200_0000, 0x400_0000
_MASK = _MODIFY | _ATTRIB | _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE | _DELETE_SELF | _MOVE_SELF
_HEADER = struct.Struct("iIII")
_LIMIT = Path("/proc/sys/fs/inotify/max_user_watches")

_READ_BYTES = 64 * 1024
# The kernel queues 16,384 events, so this is all that there can be at one moment.
_MAX_READS = 80
# The two halves of a rename are queued one after the other, and a read may come between them.
_SECOND_HALF_SECONDS = 0.05

_libc = ctypes.CDLL(None, use_errno=True)


class _Event(NamedTuple):
    watch: int
    mask: int
    cookie: int
    name: bytes


class _Gone(Exception):
    """The watched folder is."""


def watch(request: WatchFolder) -> int:
    """Gives 0, an errno or `NO_SUCH_USER`."""
    try:
        with suppress(OSError):
            _LIMIT.write_text(str(max(MAX_FOLDERS, int(_LIMIT.read_text()))))
        accounts.become(account := accounts.chosen(request.user))
        root = tidy(accounts.absolute(request.path, account).encode())
        with open(1, "wb", closefd=False) as output, suppress(_Gone):
            _Watcher(root, request.recursive, output).run()
    except accounts.NoSuchUser:
        return NO_SUCH_USER
    except OSError as error:
        return error.errno or errno.EIO
    return 0


class _Watcher:
    def __init__(self, root: bytes, recursive: bool, output: BinaryIO) -> None:
        self._root, self._recursive, self._output = root, recursive, output
        self._fd = _checked(_libc.inotify_init1(os.O_NONBLOCK))
        #: For each of inotify's watches: its folder's path from the root, and the names that are known to be there.
        self._folders: dict[int, bytes] = {}
        self._names: dict[int, set[bytes]] = {}
        self._drafts_with_attributes: set[bytes] = set()
        self._add(b"", announce=False)

    def run(self) -> None:
        asked = 1
        while True:
            self._tell_all(self._read())
            self._output.write(pack(CaughtUp(self._root)) * asked)
            self._output.flush()
            asked = 0
            if 0 in select.select([0, self._fd], [], [])[0] and not (asked := len(os.read(0, 4096))):
                return

    def _read(self) -> list[_Event]:
        events: list[_Event] = []
        for _ in range(_MAX_READS):
            patience = _SECOND_HALF_SECONDS if events and events[-1].mask & _MOVED_FROM else 0
            if not select.select([self._fd], [], [], patience)[0]:
                break
            data, at = os.read(self._fd, _READ_BYTES), 0
            while at < len(data):
                number, mask, cookie, size = _HEADER.unpack_from(data, at)
                at += _HEADER.size + size
                events.append(_Event(number, mask, cookie, data[at - size : at].rstrip(b"\0")))
        return events

    def _tell_all(self, events: list[_Event]) -> None:
        arrivals = {event.cookie for event in events if event.mask & _MOVED_TO and event.watch in self._folders}
        departures: dict[int, bytes] = {}
        for event in events:
            if event.mask & _OVERFLOW:
                self._tell("overflow", b"")
                self._add(b"", announce=False)
            elif event.watch not in self._folders:
                pass
            elif not event.name:
                self._hear_of_folder(event)
            elif event.mask & _MOVED_FROM and event.cookie in arrivals:
                self._names[event.watch].discard(event.name)
                departures[event.cookie] = os.path.join(self._folders[event.watch], event.name)
            else:
                self._hear_of_entry(event, departures.pop(event.cookie, None))

    def _hear_of_folder(self, event: _Event) -> None:
        """What happens to any but the root is also told to its parent."""
        if not self._folders[event.watch]:
            self._tell("attributes" if event.mask & _ATTRIB else "removed", b"")
            if not event.mask & _ATTRIB:
                raise _Gone
        elif event.mask & _IGNORED:
            del self._folders[event.watch], self._names[event.watch]

    def _hear_of_entry(self, event: _Event, old: bytes | None) -> None:
        names, path = self._names[event.watch], os.path.join(self._folders[event.watch], event.name)
        if archive.is_draft(event.name):
            if event.mask & _ATTRIB:
                self._drafts_with_attributes.add(path)
            elif event.mask & _DELETE:
                self._drafts_with_attributes.discard(path)
        elif event.mask & (_CREATE | _MOVED_TO):
            known = event.name in names
            names.add(event.name)
            self._arrive(path, event.mask, known, old)
        elif event.mask & (_DELETE | _MOVED_FROM):
            names.discard(event.name)
            self._tell("removed", path)
            if event.mask & _MOVED_FROM:
                for number in self._below(path):
                    _libc.inotify_rm_watch(self._fd, number)
                    del self._folders[number], self._names[number]
        else:
            self._tell("modified" if event.mask & _MODIFY else "attributes", path)

    def _arrive(self, path: bytes, mask: int, known: bool, old: bytes | None) -> None:
        """A draft that takes its name is told of as if the file had been written in place."""
        moved = []
        if old is not None and not archive.is_draft(os.path.basename(old)):
            self._tell("renamed", path, old)
            for number in (moved := self._below(old)):
                self._folders[number] = path + self._folders[number][len(old) :]
        else:
            if not known:
                self._tell("created", path)
                if old in self._drafts_with_attributes:
                    self._tell("attributes", path)
            self._drafts_with_attributes.discard(old or b"")
            if mask & _MOVED_TO and not mask & _IS_FOLDER and (known or old is not None):
                self._tell("modified", path)
        if mask & _IS_FOLDER and self._recursive and not moved:
            self._add(path, announce=True)

    def _below(self, path: bytes) -> list[int]:
        return [number for number, folder in self._folders.items() if (folder + b"/").startswith(path + b"/")]

    def _add(self, top: bytes, *, announce: bool) -> None:
        """With `announce`, tell of what was put in these folders before they were watched."""
        folders = [top]
        while folders:
            folder = folders.pop()
            place = os.path.join(self._root, folder) if folder else self._root
            flags = _MASK | _ONLY_FOLDER | _EXCLUDE_UNLINKED | (_DONT_FOLLOW if folder else 0)
            try:
                number = _checked(_libc.inotify_add_watch(self._fd, place, flags))
                entries = [each for each in os.scandir(place) if not archive.is_draft(each.name)]
            except OSError as error:
                if not folder or error.errno in (errno.ENOSPC, errno.ENOMEM):
                    raise
                continue  # It has gone, or this user may not read it.
            if announce and number in self._folders:
                continue
            self._folders[number], self._names[number] = folder, {each.name for each in entries}
            for entry in entries:
                path = os.path.join(folder, entry.name)
                if announce:
                    self._tell("created", path)
                    if entry.is_file(follow_symlinks=False):
                        self._tell("modified", path)
                if self._recursive and entry.is_dir(follow_symlinks=False):
                    folders.append(path)

    def _tell(self, kind: ChangeKind, name: bytes, old_name: bytes | None = None) -> None:
        self._output.write(pack(Changed(kind, name, old_name)))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
