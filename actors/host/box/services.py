"""What the host offers a machine."""

import socket
import threading
from collections.abc import Callable, Collection, Mapping
from typing import Protocol

#: Gets a connection from the guest, and a way to connect to the guest's own ports.
ServeProxy = Callable[[socket.socket, Callable[[int], socket.socket]], None]


class Outlet(Protocol):
    """Serves the programs in a guest that do not use the proxy."""

    @property
    def hosts_ports(self) -> Collection[tuple[str, int]]:
        """The addresses and ports on the guest's loopback that stand for the host's."""

    def look_up(self, host: str) -> bool:
        """Is the name allowed? It does not block."""

    def serve_direct(self, connection: socket.socket, host: str, port: int, answer: Callable[[bool], None]) -> None:
        """Calls `answer` once, with whether the server was reached."""

    def log_refusal(self, reason: str) -> None: ...


class Services(Protocol):
    """What the host offers a machine. Each `serve` blocks on a thread of its own, and closes its socket."""

    env: Mapping[str, str]
    capacity_bytes: int
    #: Whom commands and file calls run as, unless they say.
    user: str | int | None
    #: The guest's path, whether it is read-only, and its server.
    mounts: list[tuple[str, bool, Callable[[socket.socket], None]]]
    #: The host's port for each of the guest's.
    ports: Mapping[int, int]
    serve_proxy: ServeProxy | None
    #: It has one if it has `serve_proxy`.
    outlet: Outlet | None
    certificate: bytes


def in_thread(serve: Callable[[socket.socket], None], connection: socket.socket) -> threading.Thread:
    """It closes the connection even if the thread cannot start."""
    thread = threading.Thread(target=serve, args=[connection], name="boxwood-service", daemon=True)
    try:
        thread.start()
    except RuntimeError:
        connection.close()
        raise
    return thread
