"""Lets in only those requests that have the key, or the token of the sandbox that they are for."""

import asyncio
import base64
import hashlib
import hmac
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from starlette.routing import Route

from boxwood import ActorCrashed, NoSuchActor
from boxwood.e2b.errors import Refusal, not_running, not_served
from boxwood.e2b.http.connect import Call
from boxwood.e2b.http.exchange import Endpoint, Exchange
from boxwood.e2b.limits import MAX_REQUESTS, MAX_REQUESTS_PER_SANDBOX
from boxwood.e2b.sandboxes.fleet import Fleet
from boxwood.e2b.sandboxes.records import SandboxRecord
from boxwood.e2b.sandboxes.run import Run

# In E2B's cloud these are ports in the sandbox: its daemon's, and its code interpreter's.
DAEMON_PORT, INTERPRETER_PORT = "49983", "49999"

_NEWS_SECONDS = 5


@dataclass(frozen=True)
class Visit:
    """A request to a running sandbox."""

    exchange: Exchange
    fleet: Fleet
    record: SandboxRecord
    run: Run

    @property
    def user(self) -> str:
        """Calls name it as HTTP's Basic scheme does, and transfers in the query."""
        scheme, _, credentials = self.exchange.headers.get("authorization", "").partition(" ")
        named = base64.b64decode(credentials).decode().partition(":")[0] if scheme == "Basic" else ""
        # A signature covers the query, and no header.
        if "signature" in self.exchange.query or not named:
            named = self.exchange.query.get("username", "")
        return named or self.run.user


class Gate:
    """Makes the routes."""

    def __init__(self, fleet: Fleet, key: str) -> None:
        self._fleet = fleet
        self._key = key
        self._requests = 0

    def to_api(self, methods: str, path: str, handle: Callable[[Fleet, Exchange], Awaitable[None]]) -> Route:
        """A request about sandboxes. It runs to its end even if the client leaves."""

        async def enter(exchange: Exchange) -> None:
            if not self._has_key(exchange):
                raise Refusal(401, "The API key is missing or wrong: set E2B_API_KEY to the server's key")
            await handle(self._fleet, exchange)

        return Route(path, Endpoint(enter), methods=methods.split())

    def to_sandbox(
        self, methods: str, path: str, handle: Callable[[Visit], Awaitable[None]], port: str = DAEMON_PORT
    ) -> Route:
        """A request to a sandbox. It is cancelled when the client leaves, or the sandbox stops."""

        async def enter(exchange: Exchange) -> None:
            await self._attend(exchange, self._admit(exchange, port), handle)

        return Route(path, Endpoint(enter), methods=methods.split())

    def to_service(self, path: str, handle: Callable[[Visit, Call], Awaitable[Any]]) -> Route:
        """A call to a sandbox, by Connect. What `handle` gives is its last message."""

        async def enter(exchange: Exchange) -> None:
            sandbox_id = self._admit(exchange, DAEMON_PORT)
            call = Call(exchange)

            async def answer(visit: Visit) -> None:
                try:
                    async with asyncio.timeout(call.timeout):
                        last = await handle(visit, call)
                except TimeoutError:
                    raise Refusal(408, "The call ran out of time") from None
                await call.finish(last)

            await self._attend(exchange, sandbox_id, answer)

        return Route(path, Endpoint(enter), methods=["POST"])

    def to_nothing(self) -> Route:
        """Every other request."""

        async def refuse(exchange: Exchange) -> None:
            if not self._has_key(exchange):
                self._admit(exchange, exchange.headers.get("e2b-sandbox-port", DAEMON_PORT))
            raise not_served(_describe(exchange))

        return Route("/{path:path}", Endpoint(refuse))

    def _has_key(self, exchange: Exchange) -> bool:
        bearer = exchange.headers.get("authorization", "").removeprefix("Bearer ")
        return _same(exchange.headers.get("x-api-key", bearer), self._key)

    def _admit(self, exchange: Exchange, port: str) -> str:
        """The id of the sandbox that the request may reach."""
        headers, token = exchange.headers, self._fleet.store.token
        if "signature" in exchange.query and exchange.request.scope["path"] == "/files":
            return self._signer(exchange)
        sandbox_id = headers.get("e2b-sandbox-id", "")
        # For its contexts, the code interpreter's SDK sends only the second of a sandbox's tokens.
        traffic = headers.get("e2b-traffic-access-token", "") if port != DAEMON_PORT else ""
        if not (
            _same(headers.get("x-access-token", ""), token("access", sandbox_id))
            or _same(traffic, token("traffic", sandbox_id))
            or self._has_key(exchange)
        ):
            raise Refusal(401, "The sandbox's access token is missing or wrong")
        if headers.get("e2b-sandbox-port", port) != port:
            raise not_served(_describe(exchange))
        return sandbox_id

    def _signer(self, exchange: Exchange) -> str:
        """A signed URL does not name its sandbox, so each one's token is tried."""
        query = exchange.query
        operation = "write" if exchange.request.method == "POST" else "read"
        expires = query.get("signature_expiration")
        for sandbox_id in self._fleet.by_id:
            token = self._fleet.store.token("access", sandbox_id)
            words = [query.get("path", ""), operation, query.get("username", ""), token, *filter(None, [expires])]
            digest = base64.b64encode(hashlib.sha256(":".join(words).encode()).digest())
            if _same(query["signature"], "v1_" + digest.decode().rstrip("=")):
                if expires and int(expires) < time.time():
                    raise Refusal(401, "signature is already expired")
                return sandbox_id
        raise Refusal(401, "invalid signature")

    async def _attend(self, exchange: Exchange, sandbox_id: str, handle: Callable[[Visit], Awaitable[None]]) -> None:
        record, run = await self._fleet.reach(sandbox_id)
        if len(run.requests) >= MAX_REQUESTS_PER_SANDBOX:
            raise Refusal(429, f"A sandbox may have {MAX_REQUESTS_PER_SANDBOX} requests and streams open")
        if self._requests >= MAX_REQUESTS:
            raise Refusal(429, f"This server may have {MAX_REQUESTS} requests and streams open")
        async with exchange.interruptible() as interrupt:
            run.requests.add(interrupt)
            self._requests += 1
            try:
                await handle(Visit(exchange, self._fleet, record, run))
            except (ActorCrashed, NoSuchActor) as error:
                # The fleet is about to hear of it, and to interrupt. Until then it would say that the sandbox runs.
                await asyncio.sleep(_NEWS_SECONDS)
                raise not_running(sandbox_id, str(error)) from None
            finally:
                run.requests.remove(interrupt)
                self._requests -= 1


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(), secret.encode())


def _describe(exchange: Exchange) -> str:
    port, path = exchange.headers.get("e2b-sandbox-port", DAEMON_PORT), exchange.request.scope["path"]
    if port not in (DAEMON_PORT, INTERPRETER_PORT):
        return "a sandbox's own ports"
    if "templates" in path.split("/")[:3]:
        return "template builds or tags. A template is a machine in the server's TOML file"
    return f"{exchange.request.method} {path}"
