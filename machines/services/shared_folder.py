"""A folder of the host, as far as a hostile guest may touch it.

Every path is walked from the folder's own descriptor, one name at a time, following no link.
Links are only ever read out: the guest's kernel resolves them, among the guest's own files.
"""

from __future__ import annotations

import errno
import os
import stat
import threading
from collections.abc import Iterator
from contextlib import contextmanager

MAX_OPEN_FILES = 512
MAX_NODES = 100_000
ROOT = 1

_BYTES_PER_ENTRY = 4096
_PASSED_FLAGS = os.O_ACCMODE | os.O_APPEND


def refusal(number: int) -> OSError:
    return OSError(number, os.strerror(number))


class WriteQuota:
    """How much more of the host's disk a box may take. It lasts across the box's restarts."""

    def __init__(self, size: int) -> None:
        self._left = size
        self._lock = threading.Lock()

    def check(self, size: int) -> None:
        if size > self._left:
            raise refusal(errno.ENOSPC)

    def charge(self, size: int) -> None:
        with self._lock:
            self._left -= size


class SharedFolder:
    """Names files by number, as FUSE does. It is read-only unless it has a quota."""

    def __init__(self, path: str, quota: WriteQuota | None) -> None:
        self.root = os.open(path, os.O_PATH | os.O_DIRECTORY)
        self._quota = quota
        self._places: dict[int, tuple[int, bytes]] = {}
        self._numbers: dict[tuple[int, bytes], int] = {}
        self._lookups: dict[int, int] = {}
        self._last_number = ROOT
        #: The node of each open file, by its descriptor.
        self._files: dict[int, int] = {}

    def close(self) -> None:
        for fd in list(self._files):
            self.release(fd)
        os.close(self.root)

    def look_up(self, parent: int, name: bytes) -> tuple[int, os.stat_result]:
        with self._opened(parent) as folder:
            status = os.stat(_checked(name), dir_fd=folder, follow_symlinks=False)
        if (parent, name) not in self._numbers:
            if len(self._lookups) >= MAX_NODES:
                raise refusal(errno.ENFILE)
            self._last_number += 1
            self._name(self._last_number, (parent, name))
        node = self._numbers[parent, name]
        self._lookups[node] = self._lookups.get(node, 0) + 1
        return node, status

    def forget(self, node: int, lookups: int) -> None:
        if self._lookups.get(node, lookups + 1) <= lookups:
            del self._lookups[node]
            self._unname(self._places.get(node))
        elif node in self._lookups:
            self._lookups[node] -= lookups

    def status(self, node: int) -> os.stat_result:
        with self._opened(node) as fd:
            return os.fstat(fd)

    def read_link(self, node: int) -> bytes:
        with self._opened(node) as fd:
            return os.readlink(b"", dir_fd=fd)

    def entries(self, node: int) -> list[tuple[bytes, int, int]]:
        """Each name, with its inode and the type bits of its mode."""
        with self._opened(node) as fd:
            folder = os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=fd)
        try:
            with os.scandir(folder) as found:
                return sorted((os.fsencode(each.name), each.inode(), _kind(each)) for each in found)
        finally:
            os.close(folder)

    def open(self, node: int, flags: int) -> int:
        if flags & os.O_ACCMODE != os.O_RDONLY:
            self._writable()
        if len(self._files) >= MAX_OPEN_FILES:
            raise refusal(errno.EMFILE)
        with self._regular(node) as path:
            fd = os.open(path, flags & _PASSED_FLAGS)
        self._files[fd] = node
        return fd

    def file(self, fd: int) -> int:
        if fd not in self._files:
            raise refusal(errno.EBADF)
        return fd

    def release(self, fd: int) -> None:
        status = os.fstat(self.file(fd))
        del self._files[fd]
        os.close(fd)
        if status.st_nlink == 0:
            self._refund(status)

    def write(self, fd: int, offset: int, data: bytes) -> int:
        quota, before = self._writable(), os.fstat(self.file(fd))
        quota.check(len(data) + max(0, offset - before.st_size))
        written = os.pwrite(fd, data, offset)
        quota.charge(_cost(os.fstat(fd)) - _cost(before))
        return written

    def truncate(self, node: int, size: int) -> None:
        quota = self._writable()
        with self._regular(node) as path:
            growth = size - os.stat(path).st_size
            quota.check(growth)
            os.truncate(path, size)
            quota.charge(growth)

    def change_mode(self, node: int, mode: int) -> None:
        self._writable()
        with self._opened(node) as fd:
            os.chmod(_path_of(fd, stat.S_IFREG, stat.S_IFDIR), mode & 0o777)  # Never setuid.

    def set_times(self, node: int, times_ns: tuple[int, int]) -> None:
        self._writable()
        with self._opened(node) as fd:
            if not stat.S_ISLNK(os.fstat(fd).st_mode):
                os.utime(_path_of(fd, stat.S_IFREG, stat.S_IFDIR), ns=times_ns)

    def create(self, parent: int, name: bytes, kind: int, mode: int = 0, target: bytes = b"") -> None:
        quota = self._writable()
        quota.check(_BYTES_PER_ENTRY)
        with self._opened(parent) as folder:
            if kind == stat.S_IFDIR:
                os.mkdir(_checked(name), mode & 0o777, dir_fd=folder)
            elif kind == stat.S_IFLNK:
                os.symlink(target, _checked(name), dir_fd=folder)
            else:
                os.close(os.open(_checked(name), os.O_CREAT | os.O_EXCL, mode & 0o777, dir_fd=folder))
        quota.charge(_BYTES_PER_ENTRY)

    def remove(self, parent: int, name: bytes, *, is_folder: bool) -> None:
        self._writable()
        with self._opened(parent) as folder:
            status = os.stat(_checked(name), dir_fd=folder, follow_symlinks=False)
            (os.rmdir if is_folder else os.unlink)(name, dir_fd=folder)
        self._unname((parent, name))
        self._refund_unlinked(status)

    def rename(self, old: tuple[int, bytes], new: tuple[int, bytes]) -> None:
        self._writable()
        with self._opened(old[0]) as source, self._opened(new[0]) as target:
            try:
                replaced = os.stat(_checked(new[1]), dir_fd=target, follow_symlinks=False)
            except FileNotFoundError:
                replaced = None
            os.rename(_checked(old[1]), new[1], src_dir_fd=source, dst_dir_fd=target)
        if old != new:
            self._unname(new)
            if node := self._unname(old):
                self._name(node, new)
            if replaced:
                self._refund_unlinked(replaced)

    def _refund_unlinked(self, before: os.stat_result) -> None:
        if before.st_nlink == 1 or stat.S_ISDIR(before.st_mode):
            self._refund(before)

    def _refund(self, status: os.stat_result) -> None:
        """A file that is still open keeps its blocks."""
        if self._quota and not any(os.path.samestat(os.fstat(fd), status) for fd in self._files):
            self._quota.charge(-_cost(status))

    def _writable(self) -> WriteQuota:
        if self._quota is None:
            raise refusal(errno.EROFS)
        return self._quota

    def _name(self, node: int, place: tuple[int, bytes]) -> None:
        self._places[node], self._numbers[place] = place, node

    def _unname(self, place: tuple[int, bytes] | None) -> int | None:
        node = self._numbers.pop(place, None) if place else None
        if node:
            del self._places[node]
        return node

    @contextmanager
    def _regular(self, node: int) -> Iterator[str]:
        with self._opened(node) as fd:
            yield _path_of(fd, stat.S_IFREG)

    @contextmanager
    def _opened(self, node: int) -> Iterator[int]:
        """A descriptor that only points at the node: opening it wakes no device and waits on no pipe."""
        names: list[bytes] = []
        start = next((fd for fd, owner in self._files.items() if owner == node and node not in self._places), self.root)
        while node != ROOT and start == self.root:
            if node not in self._places or len(names) > 256:
                raise refusal(errno.ENOENT)
            node, name = self._places[node]
            names.append(name)
        fd = os.dup(start)
        try:
            for name in reversed(names):
                inner = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=fd)
                os.close(fd)
                fd = inner
            yield fd
        finally:
            os.close(fd)


def _checked(name: bytes) -> bytes:
    if name in (b"", b".", b"..") or b"/" in name:
        raise refusal(errno.EINVAL)
    return name


def _path_of(fd: int, *kinds: int) -> str:
    if stat.S_IFMT(os.fstat(fd).st_mode) not in kinds:
        raise refusal(errno.EACCES)
    return f"/proc/self/fd/{fd}"


def _cost(status: os.stat_result) -> int:
    return _BYTES_PER_ENTRY + (status.st_size if stat.S_ISREG(status.st_mode) else 0)


def _kind(entry: os.DirEntry[str]) -> int:
    if entry.is_symlink():
        return stat.S_IFLNK
    return stat.S_IFDIR if entry.is_dir() else stat.S_IFREG if entry.is_file() else 0
