"""A client's connection to a server that runs on uvicorn."""

import asyncio

from uvicorn.protocols.http.h11_impl import H11Protocol

#: How long a request's headers may take to arrive. Between requests, the time for which it may be idle is added.
MAX_HEADER_SECONDS = 60


class Connection(H11Protocol):
    """It is closed if no request comes. uvicorn itself waits for ever for the first, and for one that has begun.

    This is the protocol that uvicorn calls "h11", which also bounds the size of a request's headers.
    """

    _closing: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._closing = self.loop.call_later(MAX_HEADER_SECONDS, self._close_unless_answering)

    def on_response_complete(self) -> None:
        self._closing.cancel()
        if not self.transport.is_closing():
            seconds = self.config.timeout_keep_alive + MAX_HEADER_SECONDS
            self._closing = self.loop.call_later(seconds, self._close_unless_answering)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._closing.cancel()
        super().connection_lost(exc)

    def _close_unless_answering(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.close()
