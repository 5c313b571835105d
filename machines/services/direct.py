"""Serves the connections of programs that know nothing of the proxy, under the proxy's rules."""

import re
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress

from boxwood.actors.access import HostPattern
from boxwood.machines.services.egress import Egress, Refused
from boxwood.machines.services.proxy import Origin, Proxy
from boxwood.machines.services.splicing import IDLE_SECONDS, splice, wait

_SSH = b"SSH-"
_TLS_HANDSHAKE = b"\x16"
_HTTP_REQUEST = re.compile(rb"[A-Z]+ /")
_OPENING_BYTES = 32


class DirectOutlet:
    """An `Outlet`. `allowed` has the patterns of the `Network` alone, without those of the secrets."""

    def __init__(self, egress: Egress, proxy: Proxy, allowed: Sequence[HostPattern]) -> None:
        self._egress = egress
        self._proxy = proxy
        self._allowed = allowed
        self.hosts_ports = egress.hosts_ports
        self.log_refusal = proxy.log_refusal

    def look_up(self, host: str) -> bool:
        if not (allowed := self._egress.allows(host)):
            self.log_refusal(f"{host!a} is not in this box's Network(allow=...)")
        return allowed

    def serve_direct(self, connection: socket.socket, host: str, port: int, answer: Callable[[bool], None]) -> None:
        host = self.hosts_ports.get((host, port), host)
        with connection, suppress(OSError):
            server = None
            try:
                server = self._egress.connect(host, port)
            except Refused as refusal:
                self.log_refusal(str(refusal))
                return
            finally:
                answer(server is not None)
            with server:
                self._carry(connection, server, host, port)

    def _carry(self, guest: socket.socket, server: socket.socket, host: str, port: int) -> None:
        if not self._proxy.has_secrets_for(host, port):
            splice(guest, server)
            return
        guest.settimeout(IDLE_SECONDS)
        opening = guest.recv(_OPENING_BYTES, socket.MSG_PEEK) if guest in wait(guest, [guest, server]) else b""
        secure = opening.startswith(_TLS_HANDSHAKE)
        if secure or _HTTP_REQUEST.match(opening):
            self._proxy.serve_origin(guest, Origin(host, port, secure, server))
        elif self._is_allowed_ssh(server, opening, host, port):
            splice(guest, server)
        elif opening or server.recv(1):
            self.log_refusal(f"{host} port {port} is a secret's host, which only HTTP, HTTPS and an allowed ssh reach")

    def _is_allowed_ssh(self, server: socket.socket, opening: bytes, host: str, port: int) -> bool:
        """The server's greeting decides: a guest can disguise a request whose response would give a secret back."""
        if opening and not opening.startswith(_SSH):
            return False
        with suppress(TimeoutError):
            return any(each.matches(host, port) for each in self._allowed) and server.recv(4, socket.MSG_PEEK) == _SSH
        return False
