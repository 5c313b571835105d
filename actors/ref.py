"""An actor's address."""

from __future__ import annotations

import asyncio
import functools
import itertools
import queue
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar, cast, overload

from boxwood.actors import checks, replies
from boxwood.actors.calls.proxy import Proxy
from boxwood.actors.calls.stream import Stream
from boxwood.actors.context import Context
from boxwood.actors.errors import BoxwoodError
from boxwood.actors.hook_loop import hook_awaits, hook_blocks
from boxwood.actors.message import decode, decoder_for, encode
from boxwood.transport.requests import Ask, CountWorkers, SendOnce, Tell

DEFAULT_TIMEOUT = 30.0

M = TypeVar("M")
T = TypeVar("T")


class Ref:
    """An address by name, good across restarts. Any thread may use it."""

    def __init__(self, context: Context, name: str) -> None:
        self._context = context
        self.name = checks.name("an actor's name", name)

    def __repr__(self) -> str:
        return f"<Ref {self.name}>"

    @property
    def aio(self) -> AsyncRef:
        """The blocking methods, as coroutines."""
        return AsyncRef(self)

    def tell(self, message: object, *, key: str | None = None) -> None:
        """Put a message in the actor's mailbox. Waits up to 5 s for room, then raises `MailboxFull`.

        A durable actor handles a message with a `key` once, however often it is sent.
        """
        replies.wait(self._tell(message, key))

    @overload
    def ask(self, message: object, *, timeout: float | None = ..., key: str | None = ..., reply: type[T]) -> T: ...
    @overload
    def ask(self, message: object, *, timeout: float | None = ..., key: str | None = ..., reply: Any = ...) -> Any: ...
    def ask(
        self, message: object, *, timeout: float | None = DEFAULT_TIMEOUT, key: str | None = None, reply: Any = Any
    ) -> Any:
        """Send a message and wait for the handler's return value, decoded as the type `reply`.

        `timeout` includes the time in the queue; None is no limit.
        """
        decoder = decoder_for(reply)
        answer = self._ask(message, timeout, hook_blocks(), key)
        del message  # It and the reply may each be a quarter of a box's memory.
        return decode(decoder, replies.wait(answer), "the reply")

    @overload
    def submit(
        self, message: object, *, timeout: float | None = ..., key: str | None = ..., reply: type[T]
    ) -> Future[T]: ...
    @overload
    def submit(
        self, message: object, *, timeout: float | None = ..., key: str | None = ..., reply: Any = ...
    ) -> Future[Any]: ...
    def submit(
        self, message: object, *, timeout: float | None = DEFAULT_TIMEOUT, key: str | None = None, reply: Any = Any
    ) -> Future[Any]:
        """Like `ask`, but gives a future as soon as the message is in the mailbox.

        The future's callbacks run on Boxwood's threads, so they must not block. Its `cancel()` gives True only
        if the message was still in the mailbox, and so will not be handled.
        """
        return replies.submit(self._context, lambda: self._ask(message, timeout, False, key), _reader_of(reply))

    @overload
    def stream(self, message: object, *, timeout: float | None = ..., reply: type[T]) -> Stream[T]: ...
    @overload
    def stream(self, message: object, *, timeout: float | None = ..., reply: Any = ...) -> Stream[Any]: ...
    def stream(self, message: object, *, timeout: float | None = DEFAULT_TIMEOUT, reply: Any = Any) -> Stream[Any]:
        """Send a message, and give the items that its handler yields, by `for` or `async for`.

        `reply` is the type of each item, and `timeout` is the longest wait for one.
        """
        return Stream(self._context, self.name, None, encode(message), _checked(timeout), decoder_for(reply))

    def proxy(self, cls: type[T], *, timeout: float | None = DEFAULT_TIMEOUT, key: str | None = None) -> T:
        """An object with the `@exposed` methods of `cls`, each of which sends its call to this actor, with `key`."""
        key = None if key is None else checks.name("key", key)
        return cast(T, Proxy(self._context, self.name, cls, _checked(timeout), key))

    @overload
    def map(
        self, messages: Iterable[M], *, timeout: float | None = ..., reply: type[T]
    ) -> Iterator[tuple[M, T | BoxwoodError]]: ...
    @overload
    def map(
        self, messages: Iterable[M], *, timeout: float | None = ..., reply: Any = ...
    ) -> Iterator[tuple[M, Any]]: ...
    def map(
        self, messages: Iterable[Any], *, timeout: float | None = DEFAULT_TIMEOUT, reply: Any = Any
    ) -> Iterator[tuple[Any, Any]]:
        """Ask with each message, and yield `(message, reply or error)` as they finish.

        It draws on `messages` only as fast as the actor, or a pool's members, answer.
        """
        unsent = iter(messages)
        finished: queue.SimpleQueue[Future[Any]] = queue.SimpleQueue()
        asked: dict[Future[Any], Any] = {}

        def send(count: int) -> None:
            for message in itertools.islice(unsent, count):
                future = self.submit(message, timeout=timeout, reply=reply)
                asked[future] = message
                future.add_done_callback(finished.put)

        try:
            send(decode(decoder_for(int), self._count_workers().result()))
            while asked:
                future = finished.get()
                send(1)
                yield asked.pop(future), future.exception() or future.result()
        finally:
            for future in asked:
                future.cancel()

    def kill(self) -> None:
        """End the present incarnation at once, and return when it is dead. Its supervisor sees a crash."""
        self._context.end(self.name, kill=True).result()

    def stop(self) -> None:
        """Let the present incarnation work through its mailbox and run `on_stop`, and wait for that.

        A permanent child is then restarted; its supervisor's `stop_child` keeps it down.
        """
        self._context.end(self.name, kill=False).result()

    def _tell(self, message: object, key: str | None) -> Future[bytes]:
        if key is not None:
            key = checks.name("key", key)
            return self._context.call(SendOnce(self.name, encode(message), None, key, False, None, False))
        return self._context.call(Tell(self.name, encode(message)))

    def _ask(self, message: object, timeout: float | None, blocks_hook: bool, key: str | None) -> Future[bytes]:
        if timeout is not DEFAULT_TIMEOUT:
            timeout = _checked(timeout)
        if key is not None:
            key = checks.name("key", key)
            return self._context.call(SendOnce(self.name, encode(message), None, key, True, timeout, blocks_hook))
        return self._context.call(Ask(self.name, encode(message), timeout, blocks_hook))

    def _count_workers(self) -> Future[bytes]:
        return self._context.call(CountWorkers(self.name))


class AsyncRef:
    """A `Ref`'s blocking methods as coroutines. None of them blocks the event loop."""

    def __init__(self, ref: Ref) -> None:
        self._ref = ref

    async def tell(self, message: object, *, key: str | None = None) -> None:
        await asyncio.wrap_future(self._ref._tell(message, key))

    @overload
    async def ask(
        self, message: object, *, timeout: float | None = ..., key: str | None = ..., reply: type[T]
    ) -> T: ...
    @overload
    async def ask(
        self, message: object, *, timeout: float | None = ..., key: str | None = ..., reply: Any = ...
    ) -> Any: ...
    async def ask(
        self, message: object, *, timeout: float | None = DEFAULT_TIMEOUT, key: str | None = None, reply: Any = Any
    ) -> Any:
        decoder = decoder_for(reply)
        answer = self._ref._ask(message, timeout, hook_awaits(), key)
        del message
        return decode(decoder, await asyncio.wrap_future(answer), "the reply")

    @overload
    def map(
        self, messages: Iterable[M] | AsyncIterable[M], *, timeout: float | None = ..., reply: type[T]
    ) -> AsyncIterator[tuple[M, T | BoxwoodError]]: ...
    @overload
    def map(
        self, messages: Iterable[M] | AsyncIterable[M], *, timeout: float | None = ..., reply: Any = ...
    ) -> AsyncIterator[tuple[M, Any]]: ...
    async def map(
        self,
        messages: Iterable[Any] | AsyncIterable[Any],
        *,
        timeout: float | None = DEFAULT_TIMEOUT,
        reply: Any = Any,
    ) -> AsyncIterator[tuple[Any, Any]]:
        width = decode(decoder_for(int), await asyncio.wrap_future(self._ref._count_workers()))
        asked: set[asyncio.Task[tuple[Any, Any]]] = set()

        async def pair(message: object) -> tuple[Any, Any]:
            try:
                return message, await self.ask(message, timeout=timeout, reply=reply)
            except BoxwoodError as error:
                return message, error

        async def next_finished() -> tuple[Any, Any]:
            finished, _ = await asyncio.wait(asked, return_when=asyncio.FIRST_COMPLETED)
            task = finished.pop()
            asked.remove(task)
            return task.result()

        try:
            async for message in _asynchronously(messages):
                asked.add(asyncio.create_task(pair(message)))
                if len(asked) == width:
                    yield await next_finished()
            while asked:
                yield await next_finished()
        finally:
            for task in asked:
                task.cancel()

    async def kill(self) -> None:
        await asyncio.wrap_future(self._ref._context.end(self._ref.name, kill=True))

    async def stop(self) -> None:
        await asyncio.wrap_future(self._ref._context.end(self._ref.name, kill=False))


@functools.lru_cache(maxsize=1024)
def _reader_of(reply: Any) -> Callable[[bytes], Any]:
    decoder = decoder_for(reply)
    return lambda payload: decode(decoder, payload, "the reply")


def _checked(timeout: float | None) -> float | None:
    return None if timeout is None else checks.seconds("timeout", timeout, zero_ok=True)


async def _asynchronously(items: Iterable[Any] | AsyncIterable[Any]) -> AsyncIterator[Any]:
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
    else:
        for item in items:
            yield item
