"""A tree of files as a stream, for uploads and downloads.

It is not tar, since the host must read it from a hostile guest: each header is a bounded frame,
and a path is a list of names that cannot leave the destination.
"""

import errno
import functools
import os
import re
import secrets
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any, BinaryIO, Literal, Protocol

import msgspec

from boxwood.transport.framing import HEADER, Frame, ProtocolError, Unpacker, pack

MAX_DEPTH = 200
COPY_BYTES = 1024 * 1024

_MAX_HEADER_BYTES = 32 * 1024
_BLOCK_BYTES = 4096
# What a filesystem spends on knowing where an extent is.
_BYTES_PER_EXTENT = 64
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW

#: Moves so many bytes from the source to a file.
Copy = Callable[[BinaryIO, int], None]


class Source(Protocol):
    def read(self, size: int, /) -> bytes: ...


class Entry(Frame):
    """A file's bytes follow its entry. The first entry, with no names, is the tree's root."""

    names: Annotated[list[bytes], msgspec.Meta(max_length=MAX_DEPTH)]
    kind: Literal["file", "folder", "link", "end"]
    mode: Annotated[int, msgspec.Meta(ge=0, le=0o777)] = 0
    size: Annotated[int, msgspec.Meta(ge=0)] = 0
    target: bytes = b""


class SparseFile(Frame):
    """In place of a file's `Entry`. Its extents follow."""

    level = 2

    names: Annotated[list[bytes], msgspec.Meta(max_length=MAX_DEPTH)]
    mode: Annotated[int, msgspec.Meta(ge=0, le=0o777)]


class Extent(Frame):
    """Its bytes follow. One with none ends the file, at `offset`."""

    level = 2

    offset: Annotated[int, msgspec.Meta(ge=0, le=2**62)]
    size: Annotated[int, msgspec.Meta(ge=0, le=COPY_BYTES)]


class NotAFile(OSError):
    """A device, a socket or a pipe, which could keep a transfer waiting for ever."""

    @classmethod
    def at(cls, path: str | bytes) -> "NotAFile":
        return cls(errno.EINVAL, "Not a file or a folder", os.fsdecode(path))


def destination(source: str, given: str) -> str:
    """Where a copy of `source` goes: a path that ends in / is a folder to put it in."""
    name = os.path.basename(os.path.normpath(source))
    return given + name if given.endswith("/") and name not in (".", "..") else given


def require_file_or_folder(status: os.stat_result, path: str | bytes) -> None:
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode) or stat.S_ISLNK(status.st_mode)):
        raise NotAFile.at(path)


def write_tree(path: str, output: BinaryIO, *, holes: bool) -> None:
    """Links below `path` are sent as links. Devices, sockets and pipes are left out.

    Without `holes` they are sent as zeros, which is all that a guest of level 1 can read.
    """
    to_send: list[tuple[bytes, list[bytes]]] = [(os.fsencode(path), [])]
    while to_send:
        place, names = to_send.pop()
        if len(names) > MAX_DEPTH:
            raise OSError(errno.ENAMETOOLONG, f"More than {MAX_DEPTH} folders deep", path)
        status = os.stat(place, follow_symlinks=not names)
        mode = status.st_mode & 0o777
        if stat.S_ISLNK(status.st_mode):
            output.write(pack(Entry(names, "link", target=os.readlink(place))))
        elif stat.S_ISDIR(status.st_mode):
            output.write(pack(Entry(names, "folder", mode)))
            to_send += [(os.path.join(place, name), [*names, name]) for name in sorted(os.listdir(place), reverse=True)]
        elif stat.S_ISREG(status.st_mode):
            with open(os.open(place, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:  # It may be a pipe by now.
                if holes and not _is_solid(file.fileno(), status.st_size):
                    output.write(pack(SparseFile(names, mode)))
                    write_extents(_extents(file.fileno(), status.st_size), output)
                else:
                    output.write(pack(Entry(names, "file", mode, status.st_size)))
                    _copy(file, output, status.st_size)
        elif not names:
            raise NotAFile.at(path)
    output.write(pack(Entry([], "end")))
    output.flush()


def write_extents(extents: Iterable[tuple[int, bytes]], output: BinaryIO) -> None:
    """Send offsets with their bytes. The last has no bytes, and its offset is the file's length."""
    for offset, data in extents:
        output.write(pack(Extent(offset, len(data))))
        output.write(data)


def read_extents(source: Source, file: BinaryIO, charge: Callable[[int], None] = lambda _: None) -> None:
    """Fill an empty file. `charge` hears of the disk space that each step takes, before it is taken."""
    end, keeps_holes = 0, None
    while True:
        extent: Extent = _read_frame(source, Extent)
        if extent.offset < end:
            raise ProtocolError("the parts of a file are out of order")
        if extent.offset > end:
            if keeps_holes is None:
                keeps_holes = _keeps_holes(file, end)
            charge(0 if keeps_holes else extent.offset - end)
            file.truncate(extent.offset)
            file.seek(extent.offset)
        if not extent.size:
            return
        end = extent.offset + extent.size
        charge(_BLOCK_BYTES * ((end - 1) // _BLOCK_BYTES - extent.offset // _BLOCK_BYTES + 1) + _BYTES_PER_EXTENT)
        _copy(source, file, extent.size)


def read_tree(source: Source, path: str, *, max_bytes: float, trusted: bool, copy: Copy | None = None) -> list[str]:
    """Make `path` what the stream holds, merging into a folder that is there. No link below it is followed.

    From a source that is not trusted, a link that could lead out of `path` is left out, and its
    name is in the list returned. `max_bytes` bounds the disk space, of which a hole takes none.
    Raises `EOFError` if the stream is cut short.
    """

    def charge(size: int) -> None:
        nonlocal max_bytes
        max_bytes -= size
        if max_bytes < 0:
            raise OSError(errno.EFBIG, "More data than the box's disk can hold", path)

    parent, base = os.path.split(os.fsencode(os.path.realpath(path)))
    left_out: list[str] = []
    first = True
    while True:
        header: Entry | SparseFile = _read_frame(source, Entry | SparseFile)
        entry = header if isinstance(header, Entry) else Entry(header.names, "file", header.mode)
        if entry.kind == "end":
            return left_out
        if first != (not entry.names) or (first and entry.kind == "link"):
            raise ProtocolError("the tree does not have one root")
        if any(name in (b"", b".", b"..") or b"/" in name or b"\0" in name for name in entry.names):
            raise ProtocolError(f"the name {b'/'.join(entry.names)!r} is not allowed")
        charge(entry.size + _BLOCK_BYTES)
        if first:
            os.makedirs(parent, exist_ok=True)
            first = False
        if entry.kind == "link" and not trusted and not _stays_inside(entry):
            left_out.append(os.fsdecode(b"/".join(entry.names)))
            continue
        *folders, name = [base or b".", *entry.names]
        with _opened(parent, folders) as folder:
            if entry.kind == "folder":
                with suppress(FileExistsError):
                    os.mkdir(name, entry.mode | 0o700, dir_fd=folder)
                os.close(os.open(name, _FOLDER, dir_fd=folder))
                continue
            _check_place(folder, name, entry.size)
            if entry.kind == "link":
                with _draft(folder, name) as draft:
                    os.symlink(entry.target, draft, dir_fd=folder)
                continue
            with replacing(folder, name, entry.mode) as file:
                if isinstance(header, SparseFile):
                    read_extents(source, file, charge)
                else:
                    (copy or functools.partial(_copy, source))(file, entry.size)


@contextmanager
def replacing(folder: int, name: bytes, mode: int) -> Iterator[BinaryIO]:
    """A file that takes the name only once it is whole."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with _draft(folder, name) as draft, open(os.open(draft, flags, mode, dir_fd=folder), "wb") as file:
        yield file


def draft_name() -> str:
    return f".boxwood-{secrets.token_hex(6)}"


def is_draft(name: bytes) -> bool:
    return name.startswith(b".boxwood-") and bool(re.fullmatch(rb"\.boxwood-[0-9a-f]{12}", name))


@contextmanager
def _draft(folder: int, name: bytes) -> Iterator[str]:
    draft = draft_name()
    try:
        yield draft
        os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft, dir_fd=folder)
        raise


def _check_place(folder: int, name: bytes, size: int) -> None:
    """Refuse before any bytes move what would fail after them, or would take the place of a device or a pipe."""
    with suppress(FileNotFoundError):
        status = os.stat(name, dir_fd=folder, follow_symlinks=False)
        require_file_or_folder(status, name)
        if stat.S_ISDIR(status.st_mode):
            raise OSError(errno.EISDIR, os.strerror(errno.EISDIR), os.fsdecode(name))
    if size > COPY_BYTES and (disk := os.statvfs(folder)).f_blocks and size > disk.f_bfree * disk.f_frsize:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), os.fsdecode(name))


def _is_solid(fd: int, size: int) -> bool:
    """It has no holes. A size of 0 says nothing, since that is what the files in /proc report."""
    if not size:
        return False
    try:
        hole = os.lseek(fd, 0, os.SEEK_HOLE)
    except OSError:
        return True
    os.lseek(fd, 0, os.SEEK_SET)
    return hole >= size


def _extents(fd: int, size: int) -> Iterator[tuple[int, bytes]]:
    offset = 0
    while not size and (data := os.read(fd, COPY_BYTES)):
        yield offset, data
        offset += len(data)
    while offset < size:
        try:
            offset = os.lseek(fd, offset, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            break  # The rest is a hole.
        if not (data := os.pread(fd, min(os.lseek(fd, offset, os.SEEK_HOLE) - offset, COPY_BYTES), offset)):
            raise EOFError
        yield offset, data
        offset += len(data)
    yield max(offset, size), b""


def _keeps_holes(file: BinaryIO, length: int) -> bool:
    """Some filesystems, such as FAT, fill a hole with zeros."""
    file.flush()
    before = os.fstat(file.fileno()).st_blocks
    file.truncate(length + COPY_BYTES)
    grown = 512 * (os.fstat(file.fileno()).st_blocks - before)
    file.truncate(length)
    return grown < COPY_BYTES // 2


def _stays_inside(link: Entry) -> bool:
    """`..` may only lead: after another name, which may itself be a link, nobody can tell where it goes."""
    parts = link.target.split(b"/")
    ups = next((index for index, part in enumerate(parts) if part != b".."), len(parts))
    return bool(parts[0]) and ups < len(link.names) and b".." not in parts[ups:] and b"\0" not in link.target


@contextmanager
def _opened(parent: bytes, names: list[bytes]) -> Iterator[int]:
    fd = os.open(parent, os.O_PATH | os.O_DIRECTORY)
    try:
        for name in names:
            inner = os.open(name, _FOLDER, dir_fd=fd)
            os.close(fd)
            fd = inner
        yield fd
    finally:
        os.close(fd)


def _read_frame(source: Source, types: Any) -> Any:
    unpacker: Unpacker[Frame] = Unpacker(types, _MAX_HEADER_BYTES)
    unpacker.feed(header := _read_exactly(source, HEADER.size))
    unpacker.pop()  # Refuses a length that is over the limit.
    unpacker.feed(_read_exactly(source, HEADER.unpack(header)[0]))
    return unpacker.pop()


def _read_exactly(source: Source, size: int) -> bytes:
    data = source.read(size)
    if len(data) < size:
        raise EOFError
    return data


def _copy(source: Source, output: BinaryIO, size: int) -> None:
    while size:
        size -= output.write(_read_exactly(source, min(size, COPY_BYTES)))
