"""The Connect protocol for remote calls, with its JSON codec, which is the one that E2B's SDKs use."""

import asyncio
import struct
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeVar

import msgspec

from boxwood.e2b.errors import Refusal
from boxwood.e2b.http.exchange import Exchange, decode
from boxwood.e2b.limits import MAX_MESSAGE_BYTES, MAX_SECONDS

T = TypeVar("T")

_STREAM = "application/connect+json"
# Before each message of a stream: its flags, and its length.
_ENVELOPE = struct.Struct(">BI")
_END_OF_STREAM = 2
_KEEPALIVE_SECONDS = 45

# Connect's name for each of our statuses, and the status that it sends that with.
_CODES = {
    400: ("invalid_argument", 400),
    401: ("unauthenticated", 401),
    403: ("permission_denied", 403),
    404: ("not_found", 404),
    408: ("deadline_exceeded", 504),
    409: ("already_exists", 409),
    413: ("resource_exhausted", 429),
    429: ("resource_exhausted", 429),
    499: ("canceled", 499),
    501: ("unimplemented", 501),
    502: ("unavailable", 503),
    507: ("resource_exhausted", 429),
}


class Call:
    """One call, of any kind. From its making, errors are told in Connect's way."""

    def __init__(self, exchange: Exchange) -> None:
        media_type = exchange.headers.get("content-type", "").partition(";")[0].strip()
        encodings = {exchange.headers.get(name) for name in ("content-encoding", "connect-content-encoding")}
        if media_type not in ("application/json", _STREAM) or encodings - {None, "identity"}:
            raise Refusal(415, "boxwood serve takes Connect's calls in JSON, uncompressed")
        self._exchange = exchange
        self._streams = media_type == _STREAM
        exchange.refuse = self._refuse

    @property
    def timeout(self) -> float | None:
        """The seconds that the client gives the call."""
        milliseconds = int(self._exchange.headers.get("connect-timeout-ms", 0))
        return min(milliseconds, MAX_SECONDS * 1000) / 1000 if milliseconds > 0 else None

    async def request(self, kind: type[T]) -> T:
        body = await self._exchange.body(MAX_MESSAGE_BYTES)
        return decode(body[_ENVELOPE.size :] if self._streams else body, kind)

    async def requests(self, kind: type[T]) -> AsyncIterator[T]:
        """The messages of a client's stream."""
        buffer = bytearray()
        async for chunk in self._exchange.chunks(stall_seconds=None):
            buffer += chunk
            while len(buffer) >= _ENVELOPE.size:
                end = _ENVELOPE.size + _ENVELOPE.unpack_from(buffer)[1]
                if end > MAX_MESSAGE_BYTES:
                    raise Refusal(413, f"A message may be {MAX_MESSAGE_BYTES:,} bytes at most")
                if len(buffer) < end:
                    break
                message = decode(buffer[_ENVELOPE.size : end], kind)
                del buffer[:end]
                yield message
        if buffer:
            raise Refusal(400, "The stream ended in the middle of a message")

    async def send(self, message: Any) -> None:
        """One message of the reply's stream."""
        await self._write(_enveloped(0, message))

    async def finish(self, message: Any) -> None:
        """End the call with its last message, if that is not None."""
        if not self._streams:
            return await self._exchange.reply(message or {})
        last = b"" if message is None else _enveloped(0, message)
        return await self._write(last + _enveloped(_END_OF_STREAM, {}), last=True)

    @asynccontextmanager
    async def keeping_alive(self, ping: Any) -> AsyncIterator[None]:
        """Send `ping` now and then, so that no proxy takes a quiet stream for a dead one."""

        async def keep_pinging() -> None:
            while True:
                await asyncio.sleep(_KEEPALIVE_SECONDS)
                await self.send(ping)

        pinging = asyncio.create_task(keep_pinging())
        try:
            yield
        finally:
            pinging.cancel()

    async def _write(self, data: bytes, *, last: bool = False) -> None:
        if not self._exchange.begun:
            await self._exchange.begin({"content-type": _STREAM})
        await self._exchange.write(data, last=last)

    async def _refuse(self, why: Refusal) -> None:
        code, status = _CODES.get(why.status, ("internal", 500))
        error = {"code": code, "message": str(why)}
        if self._streams:
            await self._write(_enveloped(_END_OF_STREAM, {"error": error}), last=True)
        elif not self._exchange.begun:
            await self._exchange.reply(error, status)


def _enveloped(flags: int, message: Any) -> bytes:
    data = msgspec.json.encode(message)
    return _ENVELOPE.pack(flags, len(data)) + data
