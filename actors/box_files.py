"""The file calls of a box's ref."""

from __future__ import annotations

import errno
import logging
import os
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterator, Mapping
from contextlib import aclosing, contextmanager
from typing import Any, BinaryIO, Literal, Protocol, TypeVar, cast

from boxwood.actors import answers, checks, futures, transfer
from boxwood.actors.answers import FileInfo
from boxwood.actors.errors import AskTimeout, BoxwoodError, guest_too_old
from boxwood.actors.job import Guest
from boxwood.actors.ref import AsyncRef, Ref
from boxwood.actors.sources import PulledSource, as_source
from boxwood.actors.watch import StartingWatch, Watch
from boxwood.transport import archive, control
from boxwood.transport.answers import MAX_ANSWER_BYTES, MAX_ENTRIES, MAX_XATTR_BYTES, MAX_XATTRS
from boxwood.transport.control import User
from boxwood.transport.framing import ProtocolError
from boxwood.transport.limits import MAX_PAYLOAD_BYTES

Path = str | os.PathLike[str]

# Linux's PATH_MAX, less the NUL.
_MAX_PATH_BYTES = 4095

T = TypeVar("T")
_TransferKind = Literal["read", "write", "download", "upload"]


class GuestAccess(Protocol):
    def guest(self, name: str, timeout: float | None = None) -> Guest:
        """Waits for a box that is restarting, and raises `AskTimeout` if that takes too long."""


class BoxFiles(Ref):
    """Each call acts as `user`, or else as the machine's user. A relative path starts where its commands would."""

    def stat(self, path: Path, *, follow: bool = False, user: User = None) -> FileInfo:
        """Of a symbolic link itself, unless `follow`."""
        found = self._file_call("follow" if follow else "stat", path, user)
        if len(found) != 1:
            raise transfer.refused(self.name, ProtocolError(f"it described {len(found):,} files in place of one"))
        return found[0]

    def listdir(self, path: Path = ".", *, user: User = None) -> list[FileInfo]:
        """What is in a folder, sorted by name."""
        found = sorted(self._file_call("listdir", path, user), key=lambda each: each.name)
        if found and not found[0].name:
            raise transfer.refused(self.name, ProtocolError("it listed a file with no name"))
        return found

    def mkdir(self, path: Path, *, user: User = None, owner: User = None) -> None:
        """Make a folder and its parents, unless they are there. Those that it makes are given to `owner`."""
        self._file_call("mkdir", path, user, owner=_account("owner", owner))

    def remove(self, path: Path, *, recursive: bool = False, user: User = None) -> None:
        """Remove a file, a link or an empty folder, or with `recursive`, a folder and all that is in it."""
        self._file_call("remove_tree" if recursive else "remove", path, user)

    def rename(self, old: Path, new: Path, *, user: User = None) -> None:
        """Move a file or a folder, to another filesystem too. It replaces a file that is at `new`."""
        self._file_call("rename", old, user, new_path=_place(new))

    def watch(self, path: Path, *, recursive: bool = False, user: User = None) -> Watch:
        """Tells of every change in a folder from the moment that this returns."""
        place, (guest, user) = _place(path), self._guest_and_user(user)
        self._require(guest, control.WatchFolder, "watch a folder")
        request = control.WatchFolder(0, place, user, bool(recursive))
        job = guest.begin(request)
        futures.undo_on_cancel(job.kill)
        return Watch(job, request, self.name)

    def read(self, path: Path, *, user: User = None) -> bytes:
        """A file's content, up to 65 MiB. `read_chunks` and `download` take larger ones."""
        with self._transfer("read", path, user) as (streams, _):
            data = streams.read(MAX_PAYLOAD_BYTES)
            if streams.read(1):
                raise transfer.too_large(os.fspath(path))
        return data

    def read_chunks(self, path: Path, *, user: User = None) -> Generator[bytes, None, None]:
        """A file of any size, a piece at a time. Closing the generator ends the transfer."""
        with self._transfer("read", path, user, unlimited=True) as (streams, _):
            while data := streams.read(archive.COPY_BYTES):
                yield data

    def write(
        self,
        path: Path,
        data: bytes | str | BinaryIO,
        *,
        user: User = None,
        owner: User = None,
        xattrs: Mapping[str, str] | None = None,
    ) -> None:
        """Write a file, making its folders. A string is encoded as UTF-8. If it fails, the old file stays.

        The file and the new folders are given to `owner`. `xattrs` take the place of its `user.` attributes.
        """
        extents = transfer.extents(as_source("data", data))
        owner, attributes = _account("owner", owner), None if xattrs is None else _attributes(xattrs)
        with self._transfer("write", path, user, owner=owner, xattrs=attributes) as (streams, guest):
            if _takes_extents(guest):
                archive.write_extents(extents, streams.target)
            else:
                for _, part in extents:
                    streams.target.write(part)

    def upload(self, host_path: Path, guest_path: Path, *, user: User = None) -> None:
        """Copy a file or a folder so that it is at `guest_path`. A path that ends in / is a folder to put it in."""
        source = checks.path("host_path", host_path)
        archive.require_file_or_folder(os.stat(source), source)
        destination = archive.destination(source, checks.path("guest_path", guest_path))
        with self._transfer("upload", destination, user) as (streams, guest):
            try:
                archive.write_tree(source, streams.target, holes=_takes_extents(guest))
            except EOFError:
                raise OSError(errno.EIO, "A file got shorter while it was being uploaded", source) from None

    def download(self, guest_path: Path, host_path: Path, *, user: User = None) -> None:
        """The reverse of `upload`. Nothing is written outside `host_path`, and links that lead out are left out."""
        source = checks.path("guest_path", guest_path)
        destination = archive.destination(source, checks.path("host_path", host_path))
        with self._transfer("download", source, user) as (streams, guest):
            try:
                left_out = archive.read_tree(streams, destination, max_bytes=guest.capacity_bytes, trusted=False)
            except ProtocolError as error:
                raise BoxwoodError(f"{self.name} sent a download that is refused: {error}") from None
        if left_out:
            logging.getLogger("boxwood").warning(
                "%s: left %d links out of the download, since they lead outside it: %.500r",
                *(self.name, len(left_out), left_out[:5]),
                extra={"actor": self.name},
            )

    def _file_call(self, kind: control.FileCallKind, path: Path, user: User, **more: Any) -> list[FileInfo]:
        place, (guest, user) = _place(path), self._guest_and_user(user)
        self._require(guest, control.FileCall, "list, stat, make, remove or rename files")
        request = control.FileCall(0, kind, place, user, **more)
        try:
            status, found = self._answer(guest, request, answers.files)
        except answers.TooLarge:
            status, found = errno.EFBIG, []
        if status == errno.EFBIG and kind == "listdir":
            raise OSError(status, f"Too much to list in {self.name}; the most is {MAX_ENTRIES:,} entries", place)
        transfer.check_status(status, request, self.name)
        return found

    def _answer(self, guest: Guest, request: control.Job, read: Callable[[bytearray], list[T]]) -> tuple[int, list[T]]:
        """Carry out a job that has no lanes, and give its status and its result. Raises `answers.TooLarge`."""
        job = guest.begin(request)
        answer = job.answer
        assert answer is not None
        try:
            status = futures.wait_for(job.ended)
            if len(answer) > MAX_ANSWER_BYTES:
                raise answers.TooLarge
            return status, [] if status else read(answer)
        except ProtocolError as error:
            raise transfer.refused(self.name, error) from None
        finally:
            job.kill()

    @contextmanager
    def _transfer(
        self, kind: _TransferKind, path: Path, user: User, **more: Any
    ) -> Iterator[tuple[transfer.Streams, Guest]]:
        streams, guest = self._begin_transfer(kind, path, user, **more)
        with streams.carrying_out():
            yield streams, guest

    def _begin_transfer(
        self, kind: _TransferKind, path: Path, user: User, **more: Any
    ) -> tuple[transfer.Streams, Guest]:
        place, (guest, user) = _place(path), self._guest_and_user(user)
        request: control.Transfers
        if guest.level >= control.UserTransfer.level:
            request = control.UserTransfer(0, kind, place, user=user, **more)
        elif user is not None:
            raise guest_too_old(self.name, "reach files as a given user")
        elif any(value is not None for value in more.values()):
            raise guest_too_old(self.name, "read in chunks, or set a file's owner or attributes")
        else:
            request = (control.ExtentTransfer if _takes_extents(guest) else control.Transfer)(0, kind, place)
        return transfer.Streams(guest.begin(request), request, self.name), guest

    def _require(self, guest: Guest, frame: type[control.Job], what: str) -> None:
        if guest.level < frame.level:
            raise guest_too_old(self.name, what)

    def _guest_and_user(self, user: User) -> tuple[Guest, User]:
        user, guest = _account("user", user), self._guest()
        return guest, guest.user if user is None else user

    def _guest(self, timeout: float | None = None) -> Guest:
        try:
            guest = cast(GuestAccess, self._context).guest(self.name, timeout)
        except AskTimeout as error:
            raise AskTimeout(f"{error}, so the command was not run") from None
        futures.check_cancelled()
        return guest


def _takes_extents(guest: Guest) -> bool:
    return guest.level >= control.ExtentTransfer.level


def _place(path: Path) -> str:
    place = checks.path("the path in the guest", path)
    if len(place.encode()) > _MAX_PATH_BYTES:
        raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG), place[:300])
    return place


def _account(field: str, user: User) -> User:
    return None if user is None else checks.user(field, user)


def _attributes(xattrs: Mapping[str, str]) -> dict[bytes, bytes]:
    checks.instance("xattrs", xattrs, Mapping)
    encoded = {}
    for name, value in xattrs.items():
        if not checks.name("a key of xattrs", name).startswith("user."):
            raise ValueError(f"a key of xattrs must begin with 'user.', and {name!r} does not")
        checks.instance(f"xattrs[{name!r}]", value, str)
        encoded[name.encode()] = value.encode()
    if len(encoded) > MAX_XATTRS or sum(map(len, [*encoded, *encoded.values()])) > MAX_XATTR_BYTES:
        raise ValueError(f"a file may have {MAX_XATTRS} xattrs, of {MAX_XATTR_BYTES:,} bytes in all")
    return encoded


class AsyncBoxFiles(AsyncRef):
    def __init__(self, ref: BoxFiles) -> None:
        super().__init__(ref)
        self._files = ref

    async def stat(self, path: Path, **options: Any) -> FileInfo:
        return await futures.off_the_loop(lambda: self._files.stat(path, **options))

    async def listdir(self, path: Path = ".", **options: Any) -> list[FileInfo]:
        return await futures.off_the_loop(lambda: self._files.listdir(path, **options))

    async def mkdir(self, path: Path, **options: Any) -> None:
        await futures.off_the_loop(lambda: self._files.mkdir(path, **options))

    async def remove(self, path: Path, **options: Any) -> None:
        await futures.off_the_loop(lambda: self._files.remove(path, **options))

    async def rename(self, old: Path, new: Path, **options: Any) -> None:
        await futures.off_the_loop(lambda: self._files.rename(old, new, **options))

    def watch(self, path: Path, **options: Any) -> StartingWatch:
        return StartingWatch(lambda: futures.off_the_loop(lambda: self._files.watch(path, **options)))

    async def read(self, path: Path, **options: Any) -> bytes:
        return await futures.off_the_loop(lambda: self._files.read(path, **options))

    async def read_chunks(self, path: Path, *, user: User = None) -> AsyncGenerator[bytes, None]:
        def begin() -> transfer.Streams:
            streams, _ = self._files._begin_transfer("read", path, user, unlimited=True)
            futures.undo_on_cancel(streams.cancel)
            return streams

        async with aclosing((await futures.off_the_loop(begin)).chunks()) as chunks:
            async for data in chunks:
                yield data

    async def write(self, path: Path, data: bytes | str | BinaryIO | AsyncIterable[bytes], **options: Any) -> None:
        """It also takes an async iterable of bytes, which it reads no faster than the guest writes."""
        if not isinstance(data, AsyncIterable):
            await futures.off_the_loop(lambda: self._files.write(path, data, **options))
            return
        async with aclosing(PulledSource(data)) as source:
            await futures.off_the_loop(lambda: self._files.write(path, cast(BinaryIO, source), **options))

    async def upload(self, host_path: Path, guest_path: Path, **options: Any) -> None:
        await futures.off_the_loop(lambda: self._files.upload(host_path, guest_path, **options))

    async def download(self, guest_path: Path, host_path: Path, **options: Any) -> None:
        await futures.off_the_loop(lambda: self._files.download(guest_path, host_path, **options))
