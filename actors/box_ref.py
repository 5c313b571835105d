"""A box's address on the host, which also reaches into its machine."""

from __future__ import annotations

import errno
import functools
import io
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, BinaryIO, Literal, Protocol, cast

from boxwood.actors import checks, command_line, futures, transfer
from boxwood.actors.errors import AskTimeout, BoxwoodError, guest_too_old
from boxwood.actors.process import DEFAULT_MAX_OUTPUT, ExecResult, Job, Process
from boxwood.actors.ref import DEFAULT_TIMEOUT, AsyncRef, Ref
from boxwood.actors.snapshot import Snapshot, id_of
from boxwood.transport import archive, control
from boxwood.transport.framing import ProtocolError, pack
from boxwood.transport.levels import FIRST_LEVEL
from boxwood.transport.limits import MAX_CONTROL_FRAME_BYTES, MAX_PAYLOAD_BYTES

Path = str | os.PathLike[str]

MAX_FORKS = 256

# Linux's PATH_MAX, less the NUL.
_MAX_PATH_BYTES = 4095
# Room for the job's number, which is given later.
_SPARE_BYTES = 64
_FEED_BYTES = 64 * 1024


class Guest(Protocol):
    """One incarnation's machine."""

    env: Mapping[str, str]
    #: More than its disk and its memory hold together cannot be an honest download.
    capacity_bytes: int
    #: Its protocol level.
    level: int

    def begin(self, job: control.Job, timeout: float | None = None) -> Job:
        """Raises `NotAllowed` for a job that is above its level."""

    def expose(self, port: int) -> int: ...


class Copier(Protocol):
    """Copies one box's machine. Each method blocks, and `timeout` bounds the wait for its turn."""

    def snapshot(self, timeout: float | None) -> Snapshot: ...

    def restore(self, snapshot_id: str, timeout: float | None) -> bool: ...

    def fork(self, count: int, timeout: float | None) -> list[str]: ...

    def reboot(self, timeout: float | None) -> None: ...


class BoxAccess(Protocol):
    def copier(self, name: str) -> Copier: ...

    def guest(self, name: str, timeout: float | None = None) -> Guest:
        """Waits for a box that is restarting, and raises `AskTimeout` if that takes too long."""


class BoxRef(Ref):
    """Commands and transfers run beside the box's hooks, in whichever incarnation is up.

    A relative path in the guest starts at /root. Errors of the guest's filesystem are raised as
    the usual `OSError`s, and the box's end during a call as `ActorCrashed`.
    """

    @property
    def aio(self) -> AsyncBoxRef:
        return AsyncBoxRef(self)

    def exec(
        self,
        command: str | Sequence[Path],
        *,
        stdin: bytes | str | BinaryIO | None = None,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        user: str | int | None = None,
        timeout: float | None = None,
        max_output: int = DEFAULT_MAX_OUTPUT,
    ) -> ExecResult:
        """Run a string in `sh`, or a list as it is, and wait for it.

        At `timeout` it is killed with all of its descendants. Output beyond `max_output` bytes is dropped.
        If the box is down for all of `timeout`, this raises `AskTimeout`, and the command never runs.
        """
        with self.spawn(
            command, stdin=stdin, env=env, cwd=cwd, user=user, timeout=timeout, max_output=max_output
        ) as it:
            return it.wait()

    def spawn(
        self,
        command: str | Sequence[Path],
        *,
        stdin: bytes | str | BinaryIO | None = None,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        user: str | int | None = None,
        timeout: float | None = None,
        max_output: int = DEFAULT_MAX_OUTPUT,
    ) -> Process:
        """Like `exec`, but returns at once. Without `stdin`, the process's own `stdin` stays open for writing."""
        checks.count("max_output", max_output, minimum=0)
        source = None if stdin is None else _as_source("stdin", stdin)
        job = start_command(self, command, env=env, cwd=cwd, user=user, timeout=timeout)
        return Process(job, max_output, functools.partial(_feed, source) if source else None)

    def read(self, path: Path) -> bytes:
        """A file's content, up to 65 MiB. `download` takes larger ones."""
        with self._transfer("read", path) as (streams, _):
            data = streams.read(MAX_PAYLOAD_BYTES)
            if streams.read(1):
                raise transfer.too_large(os.fspath(path))
        return data

    def write(self, path: Path, data: bytes | str | BinaryIO) -> None:
        """Write a file, making its folders. A string is encoded as UTF-8. If it fails, the old file stays."""
        extents = transfer.extents(_as_source("data", data))
        with self._transfer("write", path) as (streams, guest):
            if _takes_extents(guest):
                archive.write_extents(extents, streams.target)
            else:
                for _, part in extents:
                    streams.target.write(part)

    def upload(self, host_path: Path, guest_path: Path) -> None:
        """Copy a file or a folder so that it is at `guest_path`. A path that ends in / is a folder to put it in."""
        source = checks.path("host_path", host_path)
        archive.require_file_or_folder(os.stat(source), source)
        destination = archive.destination(source, checks.path("guest_path", guest_path))
        with self._transfer("upload", destination) as (streams, guest):
            try:
                archive.write_tree(source, streams.target, holes=_takes_extents(guest))
            except EOFError:
                raise OSError(errno.EIO, "A file got shorter while it was being uploaded", source) from None

    def download(self, guest_path: Path, host_path: Path) -> None:
        """The reverse of `upload`. Nothing is written outside `host_path`, and links that lead out are left out."""
        source = checks.path("guest_path", guest_path)
        destination = archive.destination(source, checks.path("host_path", host_path))
        with self._transfer("download", source) as (streams, guest):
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

    def expose(self, port: int) -> int:
        """Publish a port of the guest on a free one of the host's loopback, and give that one's number."""
        checks.count("port", port, minimum=1, maximum=65_535)
        return self._guest().expose(port)

    def snapshot(self, *, timeout: float | None = DEFAULT_TIMEOUT) -> Snapshot:
        """Store the box's memory, processes and disk. They are on the host's disk when this returns.

        Like `restore` and `fork`, it takes its turn in the mailbox, and waits up to `timeout` for that.
        """
        limit = _limit(timeout)
        return self._copier().snapshot(limit)

    def restore(self, snapshot: Snapshot | str, *, timeout: float | None = DEFAULT_TIMEOUT) -> bool:
        """Put the box back as it was in a snapshot. False if only its files could be, since QEMU has changed."""
        snapshot_id, limit = id_of(snapshot), _limit(timeout)
        return self._copier().restore(snapshot_id, limit)

    def fork(self, n: int = 1, *, timeout: float | None = DEFAULT_TIMEOUT) -> list[BoxRef]:
        """Start `n` copies of the box as it is now. Each is a temporary child of its supervisor: `stop` ends it."""
        count, limit = checks.count("n", n, minimum=1, maximum=MAX_FORKS), _limit(timeout)
        return [BoxRef(self._context, name) for name in self._copier().fork(count, limit)]

    def reboot(self, *, timeout: float | None = DEFAULT_TIMEOUT) -> None:
        """Boot the box anew from its disk, with today's guest code. Its files stay, and its actor starts afresh."""
        limit = _limit(timeout)
        self._copier().reboot(limit)

    def _copier(self) -> Copier:
        return cast(BoxAccess, self._context).copier(self.name)

    @contextmanager
    def _transfer(
        self, kind: Literal["read", "write", "download", "upload"], path: Path
    ) -> Iterator[tuple[transfer.Streams, Guest]]:
        place = checks.path("the path in the guest", path)
        if len(place.encode()) > _MAX_PATH_BYTES:
            raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG), place[:300])
        guest = self._guest()
        request = (control.ExtentTransfer if _takes_extents(guest) else control.Transfer)(0, kind, place)
        with transfer.carrying_out(guest.begin(request), request, self.name) as streams:
            yield streams, guest

    def _guest(self, timeout: float | None = None) -> Guest:
        try:
            guest = cast(BoxAccess, self._context).guest(self.name, timeout)
        except AskTimeout as error:
            raise AskTimeout(f"{error}, so the command was not run") from None
        futures.check_cancelled()
        return guest


def _takes_extents(guest: Guest) -> bool:
    return guest.level >= control.ExtentTransfer.level


def start_command(
    box: BoxRef,
    command: str | Sequence[Path],
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    user: str | int | None = None,
    timeout: float | None = None,
    terminal: tuple[int, int] | None = None,
) -> Job:
    given = [command] if isinstance(command, str) else checks.sequence("command", command)
    if not given:
        raise ValueError("command cannot be an empty list")
    words = [checks.path("a word of the command", word, empty_ok=True) for word in given]
    variables = checks.environment(env or {})
    command_line.check_total(words, variables)
    if isinstance(command, str):
        words = command_line.shell_words(command)
    command_line.check_words(words, variables)
    if isinstance(user, int):
        checks.count("user", user, minimum=0, maximum=2**31)
    elif user is not None:
        checks.name("user", user)
    folder = None if cwd is None else checks.path("cwd", cwd)
    seconds = _limit(timeout)
    guest = box._guest(seconds)
    request = control.Run(0, words, {**guest.env, **variables}, folder, user, terminal)
    command_line.check_words((), request.env)
    size = len(pack(request)) + _SPARE_BYTES
    if size > control.MAX_TO_AGENT_BYTES:
        raise ValueError(f"with its folder and its machine's env, the command is too long: {size:,} bytes")
    if size > MAX_CONTROL_FRAME_BYTES and guest.level == FIRST_LEVEL:
        raise guest_too_old(box.name, "run so long a command")
    job = guest.begin(request, seconds)
    futures.undo_on_cancel(job.kill)
    return job


def _limit(timeout: float | None) -> float | None:
    return None if timeout is None else checks.seconds("timeout", timeout)


def _feed(source: BinaryIO, stdin: BinaryIO) -> None:
    for _, data in transfer.extents(source, _FEED_BYTES):
        stdin.write(data)


def _as_source(field: str, data: object) -> BinaryIO:
    if isinstance(data, str | bytes | bytearray | memoryview):
        return io.BytesIO(data.encode() if isinstance(data, str) else data)
    if not hasattr(data, "read") or isinstance(data, io.TextIOBase):
        raise TypeError(f"{field} must be bytes, a string or a binary file, not {type(data).__name__}")
    return cast(BinaryIO, data)


class AsyncBoxRef(AsyncRef):
    """Takes the same arguments as `BoxRef`. Cancelling a call kills its command or its transfer."""

    def __init__(self, ref: BoxRef) -> None:
        super().__init__(ref)
        self._box = ref

    async def exec(self, command: str | Sequence[Path], **options: Any) -> ExecResult:
        return await futures.off_the_loop(lambda: self._box.exec(command, **options))

    async def spawn(self, command: str | Sequence[Path], **options: Any) -> Process:
        return await futures.off_the_loop(lambda: self._box.spawn(command, **options))

    async def read(self, path: Path) -> bytes:
        return await futures.off_the_loop(lambda: self._box.read(path))

    async def write(self, path: Path, data: bytes | str | BinaryIO) -> None:
        await futures.off_the_loop(lambda: self._box.write(path, data))

    async def upload(self, host_path: Path, guest_path: Path) -> None:
        await futures.off_the_loop(lambda: self._box.upload(host_path, guest_path))

    async def download(self, guest_path: Path, host_path: Path) -> None:
        await futures.off_the_loop(lambda: self._box.download(guest_path, host_path))

    async def expose(self, port: int) -> int:
        return await futures.off_the_loop(lambda: self._box.expose(port))

    async def snapshot(self, **options: Any) -> Snapshot:
        return await futures.off_the_loop(lambda: self._box.snapshot(**options))

    async def restore(self, snapshot: Snapshot | str, **options: Any) -> bool:
        return await futures.off_the_loop(lambda: self._box.restore(snapshot, **options))

    async def fork(self, n: int = 1, **options: Any) -> list[BoxRef]:
        return await futures.off_the_loop(lambda: self._box.fork(n, **options))

    async def reboot(self, **options: Any) -> None:
        await futures.off_the_loop(lambda: self._box.reboot(**options))
