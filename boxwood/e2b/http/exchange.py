"""One request and its reply."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from boxwood.e2b.errors import Refusal, as_refusal
from boxwood.e2b.limits import MAX_STALL_SECONDS

T = TypeVar("T")

# A client that does not read is not waited for longer than this, to be told of an error.
_FAREWELL_SECONDS = 5


def decode(data: bytes | bytearray, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data or b"{}", type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise Refusal(400, f"The request is not valid: {error}") from None


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.request = Request(scope, self._next)
        self.headers = self.request.headers
        self.query = self.request.query_params
        self.begun = False
        #: Tells the client of an error. A protocol with its own way to do that replaces it.
        self.refuse: Callable[[Refusal], Awaitable[None]] = self._refuse
        self._scope, self._receive, self._send = scope, receive, send
        self._inbox: asyncio.Queue[Message] | None = None

    async def chunks(self, stall_seconds: float | None = MAX_STALL_SECONDS) -> AsyncIterator[bytes]:
        """The body, as it comes."""
        stream = self.request.stream()
        try:
            while chunk := await asyncio.wait_for(anext(stream, b""), stall_seconds):
                yield chunk
        except TimeoutError:
            raise Refusal(408, f"The request's body stalled for {stall_seconds} seconds") from None
        except ClientDisconnect:
            raise _client_left() from None

    async def body(self, limit: int) -> bytes:
        body, declared = bytearray(), int(self.headers.get("content-length", 0))
        if declared <= limit:
            async for chunk in self.chunks():
                body += chunk
                if len(body) > limit:
                    break
        if max(declared, len(body)) > limit:
            raise Refusal(413, f"This request's body may be {limit:,} bytes at most")
        return bytes(body)

    async def reply(self, value: Any = None, status: int = 200, headers: Mapping[str, str] | None = None) -> None:
        """With JSON, or with 204 if there is no value."""
        if value is None:
            response = Response(status_code=204)
        else:
            response = Response(msgspec.json.encode(value), status, headers, "application/json")
        self.begun = True
        await response(self._scope, self._receive, self._send)

    async def begin(self, headers: Mapping[str, str]) -> None:
        """Begin a reply that `write` streams."""
        self.begun = True
        pairs = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": pairs})

    async def write(self, data: bytes, *, last: bool = False) -> None:
        """Waits while the client is behind."""
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})

    @asynccontextmanager
    async def interruptible(self) -> AsyncIterator[Callable[[Refusal], None]]:
        """Gives a function that makes the block raise, wherever it is waiting. So does the client's leaving."""
        reasons: list[Refusal] = []
        inbox = self._inbox = asyncio.Queue(1)

        def interrupt(why: Refusal) -> None:
            if not reasons:
                reasons.append(why)
                scope.reschedule(0)

        async def listen() -> None:
            while (message := await self._receive())["type"] != "http.disconnect":
                await inbox.put(message)
            interrupt(_client_left())

        try:
            async with asyncio.timeout(None) as scope:
                listening = asyncio.create_task(listen())
                try:
                    yield interrupt
                finally:
                    listening.cancel()
        except TimeoutError:
            if reasons:
                raise reasons[0] from None
            raise

    async def _next(self) -> Message:
        return await (self._inbox.get() if self._inbox else self._receive())

    async def _refuse(self, why: Refusal) -> None:
        """A reply that has begun is left unfinished, which breaks the connection, so that it cannot pass for whole."""
        if not self.begun:
            await self.reply({"code": why.status, "message": str(why)}, why.status)


class Endpoint:
    """An ASGI application that tells its client of whatever `handle` raises."""

    def __init__(self, handle: Callable[[Exchange], Awaitable[None]]) -> None:
        self._handle = handle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        try:
            await self._handle(exchange)
        except Exception as error:
            with suppress(TimeoutError):
                await asyncio.wait_for(exchange.refuse(as_refusal(error)), _FAREWELL_SECONDS)


def _client_left() -> Refusal:
    return Refusal(499, "The client has left")
