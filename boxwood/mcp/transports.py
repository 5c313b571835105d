"""The two ways in which a client reaches the server."""

import hmac
import os
import socket
import sys
from collections.abc import Callable, Coroutine
from typing import Any

import anyio
import uvicorn
from mcp.server import Server
from mcp.server.stdio import stdio_server
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import Receive, Scope, Send

from boxwood.web.connections import Connection

MAX_REQUEST_BYTES = 4 * 1024 * 1024

#: Serves until there is no client to wait for.
Transport = Callable[[Server[Any]], Coroutine[Any, Any, None]]


def stdio() -> Transport:
    """From now until the program ends, anything else that is printed goes to standard error.

    The SDK does that only while it serves, but a tree also prints when it is imported and when it stops.
    """
    requests = open(os.dup(0), encoding="utf-8", errors="replace", closefd=False)  # noqa: SIM115
    replies = open(os.dup(1), "w", encoding="utf-8", closefd=False)  # noqa: SIM115
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr

    async def serve(server: Server[Any]) -> None:
        async with stdio_server(anyio.wrap_file(requests), anyio.wrap_file(replies)) as (incoming, outgoing):
            await server.run(incoming, outgoing, server.create_initialization_options())

    return serve


def http(listener: socket.socket, token: str) -> Transport:
    async def serve(server: Server[Any]) -> None:
        # Given a loopback address, the SDK refuses requests that name another host, as a web page's might.
        app = server.streamable_http_app(host=listener.getsockname()[0], max_request_body_size=MAX_REQUEST_BYTES)

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] == "lifespan" or _has_token(Headers(scope=scope), token):
                await app(scope, receive, send)
            else:
                text = "Send the server's token in the header `Authorization: Bearer TOKEN`"
                await PlainTextResponse(text, 401, {"WWW-Authenticate": 'Bearer realm="boxwood"'})(scope, receive, send)

        config = uvicorn.Config(
            guarded, http=Connection, ws="none", log_config=None, proxy_headers=False, server_header=False
        )
        await uvicorn.Server(config).serve([listener])

    return serve


def _has_token(headers: Headers, token: str) -> bool:
    scheme, _, given = headers.get("authorization", "").partition(" ")
    return scheme.lower() == "bearer" and hmac.compare_digest(given.strip().encode("latin-1"), os.fsencode(token))
