"""A running command, whose output any number of clients may follow."""

import asyncio
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from boxwood import BoxwoodError, ExecResult, Process
from boxwood.e2b.errors import Refusal
from boxwood.e2b.limits import KIB, MAX_BACKLOG_BYTES, MIB

# The command waits while every reader has this much to read.
_AHEAD_BYTES = 256 * KIB
# What each piece costs to keep, besides its bytes.
_PIECE_BYTES = 128


class Reader:
    """One client's place in the output."""

    def __init__(self) -> None:
        self.pieces: deque[tuple[str, bytes]] = deque()
        self.size = 0
        self.overrun = False
        self.stirred = asyncio.Event()


class Command:
    """It runs at the pace of its quickest reader. With no reader it runs freely, and its output is dropped."""

    def __init__(self, process: Process, *, terminal: bool, tag: str | None = None) -> None:
        self.process = process
        self.terminal = terminal
        self.tag = tag
        self._readers: set[Reader] = set()
        self._room = asyncio.Event()
        self._writing = asyncio.Lock()
        self.ended = asyncio.create_task(self._relay())

    @contextmanager
    def reader(self) -> Iterator[Reader]:
        self._readers.add(reader := Reader())
        self._room.set()
        try:
            yield reader
        finally:
            self._readers.discard(reader)
            self._room.set()

    async def read(self, reader: Reader) -> tuple[str, bytes] | ExecResult:
        """The name of a stream and some of its bytes, or at last how the command ended."""
        while not reader.pieces:
            if reader.overrun:
                raise Refusal(429, f"This client fell {MAX_BACKLOG_BYTES // MIB} MiB behind another reader")
            if self.ended.done():
                outcome = self.ended.result()
                if isinstance(outcome, BoxwoodError):
                    raise outcome
                return outcome
            reader.stirred.clear()
            await reader.stirred.wait()
        name, data = reader.pieces.popleft()
        reader.size -= len(data) + _PIECE_BYTES
        self._room.set()
        return name, data

    async def write(self, data: bytes) -> None:
        async with self._writing:
            if self.process.stdin.closed:
                raise Refusal(400, f"The command {self.process.pid} takes no input: its stdin is off, or closed")
            try:
                await self.process.aio.write(data)
            except ConnectionError:
                raise Refusal(404, f"The command {self.process.pid} no longer reads its input") from None

    async def close_input(self) -> None:
        async with self._writing:
            self.process.stdin.close()

    async def _relay(self) -> ExecResult | BoxwoodError:
        try:
            async with self.process:
                async for name, data in self.process:
                    self._share(name, data)
                    while self._readers and all(each.size >= _AHEAD_BYTES for each in self._readers):
                        self._room.clear()
                        await self._room.wait()
                return await self.process.aio.wait(close_stdin=False)
        except BoxwoodError as error:
            return error
        finally:
            for reader in self._readers:
                reader.stirred.set()

    def _share(self, name: str, data: bytes) -> None:
        for reader in list(self._readers):
            reader.pieces.append((name, data))
            reader.size += len(data) + _PIECE_BYTES
            reader.stirred.set()
            if reader.size > MAX_BACKLOG_BYTES:
                reader.overrun = True
                reader.pieces.clear()
                self._readers.remove(reader)
