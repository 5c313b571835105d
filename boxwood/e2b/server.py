"""The server's tree: an actor that answers HTTP, beside the supervisor of the sandboxes."""

import asyncio
import socket
from collections.abc import Mapping
from dataclasses import dataclass

import uvicorn
from starlette.routing import Router

from boxwood import Actor, Child, Machine, Supervisor
from boxwood.e2b.limits import MAX_CONNECTIONS
from boxwood.e2b.routes import code, control, filesystem, listing, metrics, processes, transfers
from boxwood.e2b.routes.gate import Gate, Visit
from boxwood.e2b.sandboxes import boxes
from boxwood.e2b.sandboxes.fleet import Fleet
from boxwood.e2b.sandboxes.records import Store
from boxwood.web.connections import Connection

# Longer than the SDKs keep an idle connection, so that none is closed just as it is reused.
_IDLE_SECONDS = 620
_STOP_SECONDS = 3600


@dataclass(frozen=True, repr=False)
class Settings:
    listener: socket.socket
    key: str
    store: Store
    templates: Mapping[str, Machine]
    max_running: int


class Server(Actor):
    """It stops before the sandboxes do, and so can pause them."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    async def on_start(self) -> None:
        settings = self._settings
        self._fleet = Fleet(self.system, settings.store, settings.templates, settings.max_running)
        config = uvicorn.Config(
            _application(Gate(self._fleet, settings.key)),
            lifespan="off",
            http=Connection,
            ws="none",
            limit_concurrency=MAX_CONNECTIONS,
            log_config=None,
            log_level="critical",  # It takes each reply that is broken off on purpose for a fault.
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_IDLE_SECONDS,
            timeout_graceful_shutdown=1,
        )
        self._http = uvicorn.Server(config)
        self._serving = asyncio.create_task(self._serve())

    async def on_stop(self) -> None:
        await self._fleet.close()
        self._http.should_exit = True
        await self._serving

    async def _serve(self) -> None:
        with self._settings.listener.dup() as listener:
            try:
                await self._http.serve([listener])
            finally:  # After a crash, too, clients must find their connections closed.
                for connection in list(self._http.server_state.connections):
                    connection.transport.abort()


def tree(name: str, settings: Settings) -> Supervisor:
    children: list[Child | Supervisor] = [
        Supervisor(boxes.SUPERVISOR, []),
        Child("server", Server, args=[settings], shutdown_timeout=_STOP_SECONDS),
    ]
    return Supervisor(name, children, strategy="one_for_all")


def _application(gate: Gate) -> Router:
    parts = (processes, filesystem, transfers, code, control, listing, metrics)
    routes = [route for part in parts for route in part.routes(gate)]
    return Router([*routes, gate.to_sandbox("GET", "/health", _health), gate.to_nothing()], redirect_slashes=False)


async def _health(visit: Visit) -> None:
    await visit.exchange.reply()
