"""The HTTP proxy that a box's variables name. It also reads all HTTP to a secret's hosts, however that comes."""

import functools
import socket
import ssl
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import h11

from boxwood.actors.access import HostPattern, Secret
from boxwood.actors.host.reporting.journal import log
from boxwood.machines.services import secrets
from boxwood.machines.services.egress import Dial, Egress, Refused, is_public
from boxwood.machines.services.splicing import IDLE_SECONDS, READ_BYTES, splice, wait

_LOGGED_REFUSALS_PER_MINUTE = 100
_FOR_THIS_HOP = {
    b"connection",
    b"keep-alive",
    b"proxy-connection",
    b"proxy-authorization",
    b"upgrade",
    b"te",
    b"expect",
}
# A response is searched for secrets, so it must come whole and plain.
_NOT_WITH_SECRETS = {b"accept-encoding", b"range", b"if-range"}


@dataclass
class Origin:
    """The server that all the requests on a connection are for."""

    host: str
    port: int
    secure: bool
    #: Made already, for the first request.
    connection: socket.socket | None = None


class _Peer:
    def __init__(self, connection: socket.socket, role: Any, guest: socket.socket | None = None) -> None:
        self.socket = connection
        self.http = h11.Connection(role)
        self._guest = guest

    def receive(self) -> Any:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            if self._guest and not (isinstance(self.socket, ssl.SSLSocket) and self.socket.pending()):
                wait(self._guest, [self.socket])
            self.http.receive_data(self.socket.recv(READ_BYTES))
        return event

    def send(self, event: h11.Event) -> None:
        self.socket.sendall(self.http.send(event) or b"")


class Proxy:
    def __init__(self, name: str, egress: Egress, kept: Sequence[Secret]) -> None:
        self._name = name
        self._egress = egress
        self._secrets = [(secret, [HostPattern.parse("hosts", host) for host in secret.hosts]) for secret in kept]
        self._refusals, self._counted_since = 0, time.monotonic()

    @functools.cached_property
    def _verifying(self) -> ssl.SSLContext:
        return ssl.create_default_context()

    def serve(self, connection: socket.socket, dial: Dial | None) -> None:
        # No error is passed on or logged as it is: h11's would quote a header that holds a secret.
        with connection, suppress(OSError, ValueError, h11.ProtocolError):
            connection.settimeout(IDLE_SECONDS)
            self._serve(_Peer(connection, h11.SERVER), None, dial)

    def serve_origin(self, connection: socket.socket, origin: Origin) -> None:
        """For a client that takes this for the server itself."""
        with ExitStack() as resources, suppress(OSError, ValueError, h11.ProtocolError):
            if origin.secure:
                opened = secrets.posing_as(origin.host).wrap_socket(connection, server_side=True)
                connection = resources.enter_context(opened)
            self._serve(_Peer(connection, h11.SERVER), origin, None)

    def has_secrets_for(self, host: str, port: int) -> bool:
        return bool(self._secrets_for(host, port))

    def log_refusal(self, reason: str) -> None:
        if time.monotonic() - self._counted_since > 60:
            self._refusals, self._counted_since = 0, time.monotonic()
        self._refusals += 1
        if self._refusals <= _LOGGED_REFUSALS_PER_MINUTE:
            log.info("%s was refused a connection: %s", self._name, reason, extra={"actor": self._name})

    def _serve(self, guest: _Peer, origin: Origin | None, dial: Dial | None) -> None:
        try:
            while isinstance(request := guest.receive(), h11.Request):
                if origin:
                    if not request.target.startswith(b"/"):
                        raise Refused(400, "a request to a server must give just a path")
                    self._forward(guest, request, origin, request.target, dial)
                elif request.method == b"CONNECT":
                    self._tunnel(guest, *_split(b"//" + request.target, 443)[:2], dial)
                    return
                elif request.target.lower().startswith(b"http://"):
                    host, port, target = _split(request.target, 80)
                    self._forward(guest, request, Origin(host, port, secure=False), target, dial)
                else:
                    raise Refused(400, "this is a proxy: give a whole http:// URL, or CONNECT")
                if guest.http.our_state is not h11.DONE or guest.http.their_state is not h11.DONE:
                    return
                guest.http.start_next_cycle()
        except Refused as refusal:
            self._refuse(guest, refusal)

    def _tunnel(self, guest: _Peer, host: str, port: int, dial: Dial | None) -> None:
        guest.receive()
        established = h11.Response(status_code=200, headers=[], reason=b"Connection established")
        if self.has_secrets_for(host, port):
            guest.send(established)
            self.serve_origin(guest.socket, Origin(host, port, secure=True))
            return
        with self._egress.connect(host, port, dial) as server:
            guest.send(established)
            server.sendall(guest.http.trailing_data[0])
            splice(guest.socket, server)

    def _forward(self, guest: _Peer, request: h11.Request, origin: Origin, target: bytes, dial: Dial | None) -> None:
        host, port, secure = origin.host, origin.port, origin.secure
        with ExitStack() as resources:
            due = self._secrets_for(host, port)
            made, origin.connection = origin.connection, None
            # A request that gets a secret must never be led back into the guest.
            connection = resources.enter_context(made or self._egress.connect(host, port, None if due else dial))
            # The guest chooses the scheme, and must not be able to send a secret across the internet in the clear.
            if due and not secure and is_public(connection.getpeername()[0]):
                due = []
            if secure:
                try:
                    connection = resources.enter_context(self._verifying.wrap_socket(connection, server_hostname=host))
                except OSError as error:
                    raise Refused(502, f"cannot make a trusted connection to {host}: {error}") from None
            connection.settimeout(IDLE_SECONDS)
            server, exchange = _Peer(connection, h11.CLIENT, guest.socket), secrets.Exchange(due)

            # The Host header is ours, or a request could pass through an allowed host to another behind it.
            authority = (f"[{host}]" if ":" in host else host) + ("" if port == (443 if secure else 80) else f":{port}")
            dropped = _FOR_THIS_HOP | {b"host"} | (_NOT_WITH_SECRETS if due else set())
            headers = [(b"Host", authority.encode()), (b"Connection", b"close")]
            headers += [(b"Accept-Encoding", b"identity")] if due else []
            headers += [
                (k, exchange.fill_header(v)) for k, v in request.headers.raw_items() if k.lower() not in dropped
            ]
            server.send(h11.Request(method=request.method, target=exchange.fill_target(target), headers=headers))
            if guest.http.they_are_waiting_for_100_continue:
                guest.send(h11.InformationalResponse(status_code=100, headers=[]))
            with suppress(BrokenPipeError, ConnectionResetError):  # It may have answered without reading.
                while isinstance(event := guest.receive(), h11.Data):
                    server.send(event)
                server.send(h11.EndOfMessage())
            _pass_response(server, guest, exchange, scrubbed=bool(due), head=request.method == b"HEAD")

    def _secrets_for(self, host: str, port: int) -> list[Secret]:
        return [secret for secret, hosts in self._secrets if any(each.matches(host, port) for each in hosts)]

    def _refuse(self, guest: _Peer, refusal: Refused) -> None:
        self.log_refusal(str(refusal))
        text = f"Boxwood: {refusal}".encode("ascii", "replace")
        headers = [("Content-Length", str(len(text))), ("Content-Type", "text/plain"), ("Connection", "close")]
        guest.send(h11.Response(status_code=refusal.status, headers=headers, reason=text))
        guest.send(h11.Data(text))
        guest.send(h11.EndOfMessage())


def _pass_response(server: _Peer, guest: _Peer, exchange: secrets.Exchange, *, scrubbed: bool, head: bool) -> None:
    while isinstance(response := server.receive(), h11.InformationalResponse):
        pass
    if not isinstance(response, h11.Response):
        raise Refused(502, "the server closed the connection without answering")
    has_body = not head and response.status_code not in (204, 304)
    if scrubbed and has_body and dict(response.headers).get(b"content-encoding", b"identity").lower() != b"identity":
        raise Refused(502, "the response is compressed, so it cannot be searched for secrets")
    dropped = set(_FOR_THIS_HOP)
    if scrubbed:
        dropped |= {b"accept-ranges", b"content-length"} if has_body else {b"accept-ranges"}
    headers = [
        (exchange.scrub(k), exchange.scrub(v)) for k, v in response.headers.raw_items() if k.lower() not in dropped
    ]
    headers += [(b"Accept-Ranges", b"none")] if scrubbed else []
    guest.send(h11.Response(status_code=response.status_code, headers=headers, reason=exchange.scrub(response.reason)))
    while isinstance(event := server.receive(), h11.Data):
        if data := exchange.scrub_body(bytes(event.data)):
            guest.send(h11.Data(data))
    if rest := exchange.scrub_body(b""):
        guest.send(h11.Data(rest))
    guest.send(h11.EndOfMessage())


def _split(url: bytes, default_port: int) -> tuple[str, int, bytes]:
    try:
        parts = urlsplit(url.decode("ascii"))
        target = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        return (parts.hostname or "").rstrip("."), parts.port or default_port, target.encode()
    except ValueError:
        raise Refused(400, "the URL is malformed") from None
