"""Joins the guest's sockets to lanes on the control link."""

import errno
import itertools
import os
import socket
from collections.abc import Callable
from contextlib import suppress

from boxwood.guest.network.direct import Direct
from boxwood.guest.poller import Poller
from boxwood.transport.control import INPUT, OUTPUT, Ended
from boxwood.transport.framing import Frame
from boxwood.transport.lanes import Lanes
from boxwood.transport.network import (
    CERTIFICATES_PATH,
    PROXY_PORT,
    Connected,
    Dial,
    Equip,
    EquipDirect,
    NetworkJob,
    Verdict,
)

# `update-ca-certificates` makes the bundle anew, from the system's certificates and those in this folder.
_LOCAL_CERTIFICATE_PATH = "/usr/local/share/ca-certificates/boxwood-proxy.crt"
_IP_BIND_ADDRESS_NO_PORT = 24


class Network:
    def __init__(self, send: Callable[[Frame], None], poller: Poller, lanes: Lanes) -> None:
        self._send = send
        self._poller = poller
        self._lanes = lanes
        self._numbers = itertools.count(-1, -1)
        self._proxy: socket.socket | None = None
        self._direct: Direct | None = None

    def start(self, frame: NetworkJob) -> None:
        if isinstance(frame, Verdict):
            assert self._direct is not None
            self._direct.hear(frame)
            return
        status = 0
        try:
            if isinstance(frame, Dial):
                self._lanes.bridge(frame.job, _dial(frame.port), sends=OUTPUT, receives=INPUT)
            else:
                self._equip(frame)
        except OSError as error:
            status = error.errno or errno.EIO
            if isinstance(frame, Dial):  # The host has opened its lanes, and must see each of them end.
                self._lanes.refuse(frame.job, sends=OUTPUT, receives=INPUT)
        self._send(Ended(frame.job, status))

    def disown(self) -> None:
        """This is a copy, whose host will set the network up anew."""
        if self._proxy:
            self._poller.unwatch(self._proxy.fileno())
            self._proxy.close()
            self._proxy = None
        if self._direct:
            self._direct.disconnect()

    def _equip(self, frame: Equip) -> None:
        if frame.certificate:
            _trust(frame.certificate)
        if isinstance(frame, EquipDirect):
            self._direct = self._direct or Direct(self._send, self._poller, self._lanes, self._numbers)
            self._direct.connect(frame.hosts_ports)
        self._proxy = listener = socket.create_server(("127.0.0.1", PROXY_PORT), backlog=256)
        listener.setblocking(False)

        def accept() -> None:
            with suppress(OSError):
                connection, job = listener.accept()[0], next(self._numbers)
                self._lanes.bridge(job, connection, sends=OUTPUT, receives=INPUT)
                self._send(Connected(job))

        self._poller.watch(listener.fileno(), accept)


def _trust(certificate: bytes) -> None:
    for path in (CERTIFICATES_PATH, _LOCAL_CERTIFICATE_PATH):
        os.makedirs(os.path.dirname(path), exist_ok=True)
    with open(CERTIFICATES_PATH, "a+b") as trusted:
        trusted.seek(0)
        if certificate not in trusted.read():
            trusted.write(b"\n" + certificate)
    with open(_LOCAL_CERTIFICATE_PATH, "wb") as local:
        local.write(certificate)


def _dial(port: int) -> socket.socket:
    """On loopback a connection is made or refused at once, unless the server's backlog is full.

    Then the server gets a moment to catch up, and the kernel goes on trying.
    """
    for family, address in ((socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")):
        connection = socket.socket(family)
        connection.settimeout(0.2)
        with suppress(OSError):
            # With a source of its own it stays in the guest, even on a port that stands for the host's.
            connection.setsockopt(socket.IPPROTO_IP, _IP_BIND_ADDRESS_NO_PORT, 1)
            connection.bind((address, 0))
            if connection.connect_ex((address, port)) in (0, errno.EAGAIN):
                return connection
        connection.close()
    raise OSError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
