"""What a caller gives to be written, as a binary file."""

import asyncio
import io
from collections.abc import AsyncIterable
from typing import Any, BinaryIO, cast

from boxwood.actors import futures


def as_source(field: str, data: object) -> BinaryIO:
    if isinstance(data, str | bytes | bytearray | memoryview):
        return io.BytesIO(data.encode() if isinstance(data, str) else data)
    if not hasattr(data, "read") or isinstance(data, io.TextIOBase):
        raise TypeError(f"{field} must be bytes, a string or a binary file, not {type(data).__name__}")
    return cast(BinaryIO, data)


class PulledSource:
    """Lets a thread under `off_the_loop` read an async iterable of bytes. It is made and closed on the loop."""

    def __init__(self, chunks: AsyncIterable[bytes]) -> None:
        self._chunks = aiter(chunks)
        self._loop = asyncio.get_running_loop()
        self._unread = io.BytesIO()
        self._pulling: asyncio.Task[Any] | None = None
        self._closed = False

    def read(self, size: int) -> bytes:
        if data := self._unread.read(size):
            return data
        self._unread = io.BytesIO(futures.wait_for(asyncio.run_coroutine_threadsafe(self._pull(), self._loop)))
        return self._unread.read(size)

    async def aclose(self) -> None:
        """After this the iterable is not running, so its owner can close it."""
        self._closed = True
        if self._pulling and self._pulling.cancel():
            await asyncio.wait([self._pulling])

    async def _pull(self) -> bytes:
        if self._closed:
            raise asyncio.CancelledError
        self._pulling = asyncio.current_task()
        while (chunk := await anext(self._chunks, _END)) is not _END:
            if not isinstance(chunk, bytes | bytearray | memoryview):
                raise TypeError(f"data must yield bytes, not {type(chunk).__name__}")
            if chunk:
                return bytes(chunk)
        return b""


_END = object()
