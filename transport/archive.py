"""A tree of files as a stream, for uploads and downloads.

It is not tar, since the host must read it from a hostile guest: each header is a bounded frame,
and a path is a list of names that cannot leave the destination.
"""

import errno
import functools
import os
import secrets
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, BinaryIO, Literal, Protocol

import msgspec

from boxwood.transport.framing import HEADER, Frame, ProtocolError, Unpacker, pack

_MAX_HEADER_BYTES = 32 * 1024
_COPY_BYTES = 1024 * 1024
_BYTES_PER_ENTRY = 4096
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW

#: Moves so many bytes from the source to a file.
Copy = Callable[[BinaryIO, int], None]


class Source(Protocol):
    def read(self, size: int, /) -> bytes: ...


class Entry(Frame):
    """A file's bytes follow its entry. The first entry, with no names, is the tree's root."""

    names: Annotated[list[bytes], msgspec.Meta(max_length=200)]
    kind: Literal["file", "folder", "link", "end"]
    mode: Annotated[int, msgspec.Meta(ge=0, le=0o777)] = 0
    size: Annotated[int, msgspec.Meta(ge=0)] = 0
    target: bytes = b""


def destination(source: str, given: str) -> str:
    """Where a copy of `source` goes: a path that ends in / is a folder to put it in."""
    name = os.path.basename(os.path.normpath(source))
    return given + name if given.endswith("/") and name not in (".", "..") else given


def write_tree(path: str, output: BinaryIO) -> None:
    """Links below `path` are sent as links. Devices, sockets and pipes are left out."""
    to_send: list[tuple[bytes, list[bytes]]] = [(os.fsencode(path), [])]
    while to_send:
        place, names = to_send.pop()
        status = os.stat(place, follow_symlinks=not names)
        mode = status.st_mode & 0o777
        if stat.S_ISLNK(status.st_mode):
            output.write(pack(Entry(names, "link", target=os.readlink(place))))
        elif stat.S_ISDIR(status.st_mode):
            output.write(pack(Entry(names, "folder", mode)))
            to_send += [(os.path.join(place, name), [*names, name]) for name in sorted(os.listdir(place), reverse=True)]
        elif stat.S_ISREG(status.st_mode):
            with open(place, "rb") as file:
                output.write(pack(Entry(names, "file", mode, status.st_size)))
                _copy(file, output, status.st_size)
        elif not names:
            raise OSError(errno.EINVAL, "Not a file or a folder", path)
    output.write(pack(Entry([], "end")))
    output.flush()


def read_tree(source: Source, path: str, *, max_bytes: float, trusted: bool, copy: Copy | None = None) -> list[str]:
    """Make `path` what the stream holds, merging into a folder that is there. No link below it is followed.

    From a source that is not trusted, a link that could lead out of `path` is left out, and its
    name is in the list returned. Raises `EOFError` if the stream is cut short.
    """
    parent, base = os.path.split(os.fsencode(os.path.realpath(path)))
    left_out = []
    first = True
    while (entry := _read_entry(source)).kind != "end":
        if first != (not entry.names) or (first and entry.kind == "link"):
            raise ProtocolError("the tree does not have one root")
        if any(name in (b"", b".", b"..") or b"/" in name or b"\0" in name for name in entry.names):
            raise ProtocolError(f"the name {b'/'.join(entry.names)!r} is not allowed")
        max_bytes -= entry.size + _BYTES_PER_ENTRY
        if max_bytes < 0:
            raise OSError(errno.EFBIG, "More data than the box's disk can hold", path)
        if first:
            os.makedirs(parent, exist_ok=True)
            first = False
        if entry.kind == "link" and not trusted and not _stays_inside(entry):
            left_out.append(os.fsdecode(b"/".join(entry.names)))
            continue
        *folders, name = [base or b".", *entry.names]
        with _opened(parent, folders) as folder:
            _place(entry, copy or functools.partial(_copy, source), folder, name)
    return left_out


@contextmanager
def replacing(folder: int, name: bytes, mode: int) -> Iterator[BinaryIO]:
    """A file that takes the name only once it is whole."""
    draft = f".boxwood-{secrets.token_hex(6)}"
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode, dir_fd=folder), "wb") as file:
            yield file
        os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft, dir_fd=folder)
        raise


def _place(entry: Entry, copy: Copy, folder: int, name: bytes) -> None:
    if entry.kind == "file":
        with replacing(folder, name, entry.mode) as file:
            copy(file, entry.size)
    elif entry.kind == "link":
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=folder)
        os.symlink(entry.target, name, dir_fd=folder)
    else:
        with suppress(FileExistsError):
            os.mkdir(name, entry.mode | 0o700, dir_fd=folder)
        os.close(os.open(name, _FOLDER, dir_fd=folder))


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


def _read_entry(source: Source) -> Entry:
    unpacker: Unpacker[Entry] = Unpacker(Entry, _MAX_HEADER_BYTES)
    unpacker.feed(header := _read_exactly(source, HEADER.size))
    unpacker.pop()  # Refuses a length that is over the limit.
    unpacker.feed(_read_exactly(source, HEADER.unpack(header)[0]))
    entry = unpacker.pop()
    assert entry is not None
    return entry


def _read_exactly(source: Source, size: int) -> bytes:
    data = source.read(size)
    if len(data) < size:
        raise EOFError
    return data


def _copy(source: Source, output: BinaryIO, size: int) -> None:
    while size:
        size -= output.write(_read_exactly(source, min(size, _COPY_BYTES)))
