"""Actors with exposed methods, in both an `Actor` and a `Box` version."""

import asyncio
import ctypes
import dataclasses
import itertools
import os
import threading
import time
from collections.abc import AsyncIterator, Iterator

from boxwood import Actor, Box, Message, Rejected, exposed


class Patch(Message):
    text: str


@dataclasses.dataclass
class Verdict:
    approved: bool
    patch: Patch


class Service:
    def on_start(self):
        self.log = []
        self.made = 0
        self.barriers = {}

    def note(self, what):
        self.ref("probe").tell(what)

    def hidden(self):
        self.log.append("hidden")

    def on_receive(self, message: int | str):
        return self.count(message) if isinstance(message, int) else message

    @exposed
    def review(self, patch: Patch, *, strict: bool = False) -> Verdict:
        self.log.append(type(patch).__name__)
        return Verdict(not strict, patch)

    @exposed
    async def add(self, a: int, b: int = 1) -> int:
        await asyncio.sleep(0)
        return a + b

    @exposed
    def spread(self, first: int, /, *rest: Patch, **named: int) -> str:
        return repr((first, rest, named))

    @exposed
    def logged(self) -> list[str]:
        return self.log

    @exposed
    def wrong(self) -> int:
        return "text"

    @exposed(raises=(LookupError,))
    def look_up(self, key: str) -> int:
        return 1 // {"one": 1, "zero": 0}[key]

    @exposed
    def count(self, to: int | None, size: int = 0, then: str = "") -> Iterator[int | bytes]:
        self.made = 0
        try:
            for number in itertools.islice(itertools.count(), to):
                self.made += 1
                yield bytes(size) if size else number
            if then == "hang":
                time.sleep(1000)
            if then == "bad item":
                yield object()
            if then:
                raise Rejected("enough") if then == "reject" else RuntimeError(then)
        finally:
            self.log.append("closed")

    @exposed
    async def count_async(self, to: int | None) -> AsyncIterator[int]:
        self.made = 0
        try:
            for number in itertools.islice(itertools.count(), to):
                self.made += 1
                yield number
        finally:
            await asyncio.sleep(0)
            self.log.append("closed")

    @exposed(cancellable=True)
    async def never_awaits(self) -> AsyncIterator[int]:
        try:
            while True:
                yield 0
                time.sleep(0.01)  # Work, during which the stream is closed.
        finally:
            await asyncio.sleep(0.01)
            self.log.append("closed")

    @exposed
    def how_many_made(self) -> int:
        return self.made

    @exposed(cancellable=True)
    async def wait_for_ever(self) -> None:
        try:
            self.note("waiting")
            await asyncio.sleep(1000)
        except asyncio.CancelledError:
            self.log.append("cancelled")
            raise

    @exposed(cancellable=True)
    async def one_then_wait(self) -> AsyncIterator[int]:
        yield 0
        await self.wait_for_ever()

    @exposed
    async def hold(self, then: str = "") -> str | None:
        """Until the test opens the gate. Gives its sender, as it is afterwards."""
        self.note("holding")
        await self.ref("gate").aio.ask(None, timeout=None)
        self.log.append("held")
        if then == "stop":
            self.stop()
        return self.sender

    @exposed
    def meet(self, parties: int, name: int) -> tuple[int, str | None]:
        self.log.append(str(name))
        self.barriers.setdefault("threads", threading.Barrier(parties)).wait()
        return name, self.sender

    @exposed
    async def meet_async(self, parties: int, name: int) -> tuple[int, str | None]:
        self.log.append(str(name))
        await self.barriers.setdefault("tasks", asyncio.Barrier(parties)).wait()
        return name, self.sender

    @exposed
    def spin(self, name: int, seconds: float) -> None:
        self.log.append(str(name))
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            pass

    @exposed
    def keep_the_interpreter(self) -> None:
        ctypes.PyDLL(None).sleep(1000)

    @exposed
    def end_the_process(self) -> None:
        os._exit(3)

    @exposed
    def crash(self) -> None:
        raise RuntimeError("on purpose")

    @exposed
    def hang(self) -> None:
        self.ref("gate").ask(None, timeout=None)

    @exposed
    async def hang_async(self) -> None:
        await asyncio.sleep(1000)

    @exposed
    def relay(self, to: str, method: str, *args: object) -> object:
        """Calls another service, and gives the result, the items, or the name of the error."""
        try:
            result = getattr(self.ref(to).proxy(type(self)), method)(*args)
            result = asyncio.run(result) if asyncio.iscoroutine(result) else result
            return list(result) if isinstance(result, Iterator) else result
        except Exception as error:
            return type(error).__name__

    @exposed
    def keep_a_stream_of(self, other: str) -> int:
        self.kept = self.ref(other).proxy(type(self)).count(None)
        return next(self.kept)

    @exposed
    async def give_up_on(self, other: str) -> None:
        task = asyncio.create_task(self.ref(other).proxy(type(self)).wait_for_ever())
        await self.ref("gate").aio.ask(None, timeout=None)
        task.cancel()

    @exposed
    async def witness(self, key: tuple[int, int]) -> AsyncIterator[int]:
        self.note(key)
        for number in range(3):
            await asyncio.sleep(0)
            yield number


class HostService(Service, Actor): ...


class BoxService(Service, Box): ...
