"""A resolver for the host that leads every name to loopback, so that no test can reach another machine."""

import socket
from contextlib import contextmanager
from unittest import mock

from boxwood.machines.services import egress, proxy

#: It stands in for an address on the internet.
PUBLIC = "127.0.0.2"
PRIVATE = "127.0.0.1"


@contextmanager
def resolving(table):
    """`table` gives an address, or an iterator of them, for each host. Yields the list of the hosts asked for."""
    asked = []

    def getaddrinfo(host, port, *_, **__):
        asked.append(host)
        answer = (table | {"localhost": PRIVATE, PRIVATE: PRIVATE}).get(host)
        if answer is None:
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        address = answer if isinstance(answer, str) else next(answer)
        assert address.startswith("127.")
        return [(socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, "", (address, port))]

    def is_public(address, really=egress.is_public):
        return address == PUBLIC or really(address)

    with (
        mock.patch.object(socket, "getaddrinfo", getaddrinfo),
        mock.patch.object(egress, "is_public", is_public),
        mock.patch.object(proxy, "is_public", is_public),
    ):
        yield asked
