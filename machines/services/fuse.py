"""Answers the FUSE requests of a guest's kernel from a shared folder.

virtiofs cannot serve a machine restored from a template, and Debian's cloud kernel has no 9p.
The layouts are those of <linux/fuse.h> at protocol 7.31.
"""

import errno
import os
import socket
import stat
import struct
import time
from collections.abc import Callable
from contextlib import closing, suppress

from boxwood.machines.services.shared_folder import SharedFolder, WriteQuota, refusal

_MAX_IO_BYTES = 128 * 1024
_REQUEST = struct.Struct("<IIQQ16x")
_REPLY = struct.Struct("<IiQ")
_UNANSWERED = (2, 36, 42)
_BIG_WRITES, _AUTO_INVAL_DATA = 1 << 5, 1 << 12
_MODE, _SIZE, _ATIME, _MTIME, _ATIME_NOW, _MTIME_NOW = 1, 8, 16, 32, 128, 256
_MAX_LISTINGS = 32


def serve(path: str, quota: WriteQuota | None, connection: socket.socket) -> None:
    with (
        connection,
        connection.makefile("rb") as requests,
        suppress(OSError),
        closing(SharedFolder(path, quota)) as folder,
    ):
        handlers = _Server(folder).handlers
        while len(header := requests.read(_REQUEST.size)) == _REQUEST.size:
            length, opcode, unique, node = _REQUEST.unpack(header)
            if not _REQUEST.size <= length <= 2 * _MAX_IO_BYTES:
                return
            body = requests.read(length - _REQUEST.size)
            try:
                if opcode not in handlers:
                    raise refusal(errno.ENOSYS)
                number, reply = 0, handlers[opcode](node, body) or b""
            except OSError as error:
                number, reply = error.errno or errno.EIO, b""
            except (struct.error, ValueError, OverflowError):
                number, reply = errno.EINVAL, b""
            if opcode not in _UNANSWERED:
                connection.sendall(_REPLY.pack(_REPLY.size + len(reply), -number, unique) + reply)


class _Server:
    def __init__(self, folder: SharedFolder) -> None:
        self._folder = folder
        self._listings: dict[int, list[tuple[bytes, int, int]]] = {}
        self.handlers: dict[int, Callable[[int, bytes], bytes | None]] = {
            1: lambda node, body: self._entry(node, _name(body)),  # LOOKUP
            2: lambda node, body: folder.forget(node, _number(body)),  # FORGET
            3: lambda node, _: self._attributes(node),  # GETATTR
            4: self._setattr,
            5: lambda node, _: folder.read_link(node),  # READLINK
            6: self._symlink,
            9: self._mkdir,
            10: lambda node, body: folder.remove(node, _name(body), is_folder=False),  # UNLINK
            11: lambda node, body: folder.remove(node, _name(body), is_folder=True),  # RMDIR
            12: self._rename,
            14: lambda node, body: struct.pack("<Q8x", folder.open(node, _number(body, "<I"))),  # OPEN
            15: self._read,
            16: self._write,
            17: self._statfs,
            18: lambda _, body: folder.release(_number(body)),  # RELEASE
            20: lambda _, body: os.fsync(folder.file(_number(body))),  # FSYNC
            26: self._init,
            27: lambda *_: bytes(16),  # OPENDIR
            28: self._readdir,
            29: lambda *_: None,  # RELEASEDIR
            35: self._create,
            42: self._batch_forget,
        }

    def _init(self, _: int, body: bytes) -> bytes:
        readahead, offered = struct.unpack_from("<8xII", body)
        flags = offered & (_BIG_WRITES | _AUTO_INVAL_DATA)
        return struct.pack("<4I2H2I36x", 7, 31, readahead, flags, 16, 12, _MAX_IO_BYTES, 1)

    def _entry(self, parent: int, name: bytes) -> bytes:
        # The guest may keep a name for a second but never a size, so it sees the host's changes at once.
        node, status = self._folder.look_up(parent, name)
        return struct.pack("<4Q8x", node, 0, 1, 0) + _pack_status(status)

    def _attributes(self, node: int) -> bytes:
        return bytes(16) + _pack_status(self._folder.status(node))

    def _setattr(self, node: int, body: bytes) -> bytes:
        """A change of owner is ignored: every file is root's in the guest, and the user's on the host."""
        valid, size, atime, mtime, atime_ns, mtime_ns, mode = struct.unpack_from("<I12xQ8xqq8xII4xI", body)
        if valid & _SIZE:
            self._folder.truncate(node, size)
        if valid & _MODE:
            self._folder.change_mode(node, mode)
        if valid & (_ATIME | _MTIME):
            status, now = self._folder.status(node), time.time_ns()
            accessed = now if valid & _ATIME_NOW else atime * 10**9 + atime_ns if valid & _ATIME else status.st_atime_ns
            modified = now if valid & _MTIME_NOW else mtime * 10**9 + mtime_ns if valid & _MTIME else status.st_mtime_ns
            self._folder.set_times(node, (accessed, modified))
        return self._attributes(node)

    def _symlink(self, node: int, body: bytes) -> bytes:
        name, target, _ = body.split(b"\0")
        self._folder.create(node, name, stat.S_IFLNK, target=target)
        return self._entry(node, name)

    def _mkdir(self, node: int, body: bytes) -> bytes:
        self._folder.create(node, name := _name(body[8:]), stat.S_IFDIR, _number(body, "<I"))
        return self._entry(node, name)

    def _create(self, node: int, body: bytes) -> bytes:
        flags, mode = struct.unpack_from("<II", body)
        # A file may be created read-only and yet be written through the descriptor that created it.
        self._folder.create(node, name := _name(body[16:]), stat.S_IFREG, mode | 0o600)
        entry = self._entry(node, name)
        fd = self._folder.open(_number(entry), flags)
        if mode & 0o600 != 0o600:
            os.fchmod(fd, mode & 0o777)
        return entry + struct.pack("<Q8x", fd)

    def _rename(self, node: int, body: bytes) -> None:
        old, new, _ = body[8:].split(b"\0")
        self._folder.rename((node, old), (_number(body), new))

    def _read(self, _: int, body: bytes) -> bytes:
        fd, offset, size = struct.unpack_from("<QQI", body)
        return os.pread(self._folder.file(fd), min(size, _MAX_IO_BYTES), offset)

    def _write(self, _: int, body: bytes) -> bytes:
        fd, offset = struct.unpack_from("<QQ", body)
        return struct.pack("<I4x", self._folder.write(fd, offset, body[40:]))

    def _statfs(self, *_: object) -> bytes:
        disk = os.fstatvfs(self._folder.root)
        counts = (disk.f_blocks, disk.f_bfree, disk.f_bavail, disk.f_files, disk.f_ffree)
        return struct.pack("<5Q3I28x", *counts, disk.f_bsize, disk.f_namemax, disk.f_frsize)

    def _readdir(self, node: int, body: bytes) -> bytes:
        offset, size = struct.unpack_from("<8xQI", body)
        # A listing is kept while it is read, so that `rm -r` misses no name as others go.
        if offset == 0 or node not in self._listings:
            self._listings.pop(node, None)
            self._listings[node] = [(b".", 1, stat.S_IFDIR), (b"..", 1, stat.S_IFDIR), *self._folder.entries(node)]
            if len(self._listings) > _MAX_LISTINGS:
                del self._listings[next(iter(self._listings))]
        reply = bytearray()
        for position, (name, inode, kind) in enumerate(self._listings[node][offset : offset + 4096], offset + 1):
            record = struct.pack("<QQII", inode, position, len(name), kind >> 12) + name + bytes(-len(name) % 8)
            if len(reply) + len(record) > min(size, _MAX_IO_BYTES):
                break
            reply += record
        return bytes(reply)

    def _batch_forget(self, _: int, body: bytes) -> None:
        for node, lookups in struct.iter_unpack("<QQ", body[8:]):
            self._folder.forget(node, lookups)


def _name(body: bytes) -> bytes:
    return body.partition(b"\0")[0]


def _number(body: bytes, layout: str = "<Q") -> int:
    number: int = struct.unpack_from(layout, body)[0]
    return number


def _pack_status(status: os.stat_result) -> bytes:
    seconds, nanoseconds = zip(
        *(divmod(each, 10**9) for each in (status.st_atime_ns, status.st_mtime_ns, status.st_ctime_ns)), strict=True
    )
    sizes = (status.st_ino, status.st_size, status.st_blocks)
    return struct.pack("<3Q3q10I", *sizes, *seconds, *nanoseconds, status.st_mode, status.st_nlink, 0, 0, 0, 4096, 0)
