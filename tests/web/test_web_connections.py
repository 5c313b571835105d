"""Connections on which no request comes."""

import asyncio
import contextlib

import pytest
import uvicorn

from boxwood.web import connections
from boxwood.web.listening import listen

HEADER_SECONDS = 0.3
REQUEST = b"GET / HTTP/1.1\r\nHost: x\r\n\r\n"


async def answer_slowly(scope, receive, send):
    await asyncio.sleep(2 * HEADER_SECONDS)
    await send({"type": "http.response.start", "status": 204})
    await send({"type": "http.response.body"})


@pytest.mark.parametrize(
    ("requests", "then"), [(0, b""), (0, REQUEST[:-2]), (1, REQUEST[:-2])], ids=["silent", "unfinished", "the second"]
)
def test_a_client_that_never_finishes_its_headers_is_dropped_but_a_slow_reply_is_not(monkeypatch, requests, then):
    monkeypatch.setattr(connections, "MAX_HEADER_SECONDS", HEADER_SECONDS)
    options = {"lifespan": "off", "ws": "none", "log_config": None, "timeout_keep_alive": 1}
    server = uvicorn.Server(uvicorn.Config(answer_slowly, http=connections.Connection, **options))

    async def visit(listener):
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writer.write(REQUEST * requests + then * (not requests))  # Before the server's clock starts.
        serving = asyncio.create_task(server.serve([listener]))
        try:
            if requests:
                assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 204")
                writer.write(then)
            with contextlib.suppress(ConnectionResetError):
                assert await asyncio.wait_for(reader.read(), 30) == b""
        finally:
            writer.close()
            server.should_exit = True
            await serving

    with listen("127.0.0.1", 0) as listener:
        asyncio.run(visit(listener))
