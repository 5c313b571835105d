"""A job's lanes as files, which a thread may block on and an event loop may wait for."""

import asyncio
import io
import os
import select
import socket
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import BinaryIO, Literal

_READ_BYTES = 256 * 1024


def as_file(connection: socket.socket, mode: Literal["r", "w"]) -> BinaryIO:
    """A file that takes the descriptor over, and that may be dropped without a warning."""
    raw = _Unwatched(connection.detach(), mode)
    return io.BufferedReader(raw) if mode == "r" else _Unbuffered(raw)


class _Unwatched(io.FileIO):
    def __del__(self) -> None:
        self.close()

    def _dealloc_warn(self, _: object) -> None:
        pass


class _Unbuffered(io.BufferedWriter):
    def write(self, data: bytes) -> int:  # type: ignore[override]
        size = super().write(data)
        self.flush()
        return size


def close_input(file: BinaryIO) -> None:
    """Its reader may have gone."""
    with suppress(ConnectionError):
        file.close()


def already_read(file: BinaryIO) -> bytes:
    """What an earlier `readline` left in the file's buffer."""
    assert isinstance(file, io.BufferedReader)
    with _not_blocking(file):
        return file.read1()


def read_now(file: BinaryIO) -> bytes | None:
    """Past the file's buffer. Gives None if nothing has come, and no bytes at the end or once it is closed."""
    if file.closed:
        return b""
    return os.read(file.fileno(), _READ_BYTES) if wait_to_read([file.fileno()], 0) else None


def wait_to_read(fds: Iterable[int], timeout: float | None) -> bool:
    """False at `timeout`."""
    poll = select.poll()
    for fd in fds:
        poll.register(fd, select.POLLIN)
    return bool(poll.poll(None if timeout is None else 1000 * timeout))


async def readable(files: Iterable[BinaryIO], timeout: float | None) -> None:
    """Wait until one has something to read, or for `timeout`. With no file that is open, it returns at once."""
    await _ready(files, timeout, to_write=False)


async def write_all(file: BinaryIO, data: bytes) -> None:
    left = memoryview(data).cast("B")
    while left:
        await _ready([file], None, to_write=True)
        with _not_blocking(file), suppress(BlockingIOError):
            left = left[os.write(file.fileno(), left) :]


async def _ready(files: Iterable[BinaryIO], timeout: float | None, *, to_write: bool) -> None:
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    with copies(files) as fds, ExitStack() as undo:
        for fd in fds:
            (loop.add_writer if to_write else loop.add_reader)(fd, ready.set)
            undo.callback(loop.remove_writer if to_write else loop.remove_reader, fd)
        if timeout is not None:
            undo.callback(loop.call_later(timeout, ready.set).cancel)
        if fds:
            await ready.wait()


@contextmanager
def copies(files: Iterable[BinaryIO]) -> Iterator[list[int]]:
    """Another thread or task may close a file during a wait, and its number may then become another file's."""
    fds: list[int] = []
    try:
        for file in files:
            with suppress(ValueError):  # It is closed.
                fds.append(os.dup(file.fileno()))
        yield fds
    finally:
        for fd in fds:
            os.close(fd)


@contextmanager
def _not_blocking(file: BinaryIO) -> Iterator[None]:
    os.set_blocking(file.fileno(), False)
    try:
        yield
    finally:
        os.set_blocking(file.fileno(), True)
