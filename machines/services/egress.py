"""Decides where a box may connect, and connects."""

import ipaddress
import re
import socket
from collections.abc import Callable, Sequence

import psutil

from boxwood.actors.access import HostPattern
from boxwood.transport.network import PROXY_PORT

_CONNECT_SECONDS = 15
_HOST = re.compile(r"[a-z0-9_.-]{1,253}|[0-9a-f:.]{2,45}")
# These carry an IPv4 address, which may be a private one: IPv4-compatible, NAT64, 6to4 and Teredo.
_TRANSLATED = [
    ipaddress.ip_network(each) for each in ("::/96", "64:ff9b::/96", "64:ff9b:1::/48", "2002::/16", "2001::/32")
]
_GUESTS_HOSTNAME = re.compile(r"box-[0-9a-f]{8}")
_LOOPBACK = re.compile(r"(.+\.)?localhost|127(\.\d{1,3}){3}|0\.0\.0\.0|::1?")

#: Connects to a port of the guest's own loopback, or raises `OSError`.
Dial = Callable[[int], socket.socket]


class Refused(Exception):
    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def is_public(text: str) -> bool:
    address = ipaddress.ip_address(text.partition("%")[0])
    address = getattr(address, "ipv4_mapped", None) or address
    own = {each.address.partition("%")[0] for addresses in psutil.net_if_addrs().values() for each in addresses}
    special = address.is_multicast or any(address in network for network in _TRANSLATED)
    return address.is_global and not special and str(address) not in own


def _loopback_addresses(host: str) -> list[str]:
    """Those to which a guest connects when it is given this host."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return ["127.0.0.1", "::1"] if host.rpartition(".")[2] == "localhost" else []
    return [str(address)] if address.is_loopback else []


class Egress:
    def __init__(self, patterns: Sequence[HostPattern]) -> None:
        self._patterns = patterns
        #: The allowed host for each address and port on the guest's loopback that stands for the host's.
        self.hosts_ports = {
            (address, each.port): each.host
            for each in patterns
            if each.exact and each.port and each.port != PROXY_PORT
            for address in _loopback_addresses(each.host)
        }

    def allows(self, host: str) -> bool:
        """On any port. It looks nothing up."""
        return bool(_HOST.fullmatch(host)) and any(each.matches(host, each.port or 0) for each in self._patterns)

    def connect(self, host: str, port: int, dial: Dial | None = None) -> socket.socket:
        """Raises `Refused`. It dials the very address that it checked, so a name cannot change in between."""
        matching = [each for each in self._patterns if _HOST.fullmatch(host) and each.matches(host, port)]
        # Each fork has a new hostname, and a running process keeps its `no_proxy`, so those requests come here.
        is_hostname = _GUESTS_HOSTNAME.fullmatch(host)
        if dial and (is_hostname or _LOOPBACK.fullmatch(host)) and not any(each.exact for each in matching):
            try:
                return dial(port)
            except OSError as error:
                if is_hostname:  # With a name for loopback it may have meant the host, which is refused below.
                    raise Refused(502, f"cannot connect to port {port} of this box: {error.strerror}") from None
        if not matching:  # Before the lookup, which could itself carry data out.
            raise Refused(403, f"{host[:255]!a} port {port} is not in this box's Network(allow=...)")
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:
            raise Refused(502, f"cannot find {host}: {error}") from None
        refusal = Refused(403, f"{host} is a private address, which Network(allow=...) must name without a '*'")
        for family, kind, protocol, _, address in found:
            if any(each.exact for each in matching) or is_public(str(address[0])):
                connection = None
                try:
                    connection = socket.socket(family, kind, protocol)
                    connection.settimeout(_CONNECT_SECONDS)
                    connection.connect(address)
                except OSError as error:
                    if connection:
                        connection.close()
                    refusal = Refused(502, f"cannot connect to {host} port {port}: {error}")
                else:
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    return connection
        raise refusal
