"""Holds up the TCP handshake of each connection to the outside until the host has reached the server.

So `connect` succeeds or is refused, as on any machine. The listener that gets those connections ignores a client's
first packet, its SYN, and a raw socket gets a copy. That is later sent again with a mark, or answered with a reset.
"""

import functools
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from boxwood.guest.network import bpf
from boxwood.guest.network.routes import SOURCES
from boxwood.guest.poller import Poller

#: Connections that wait for the host's verdict. One more is refused.
MAX_WAITING = 256

# Two ports, the sequence and acknowledgement numbers, the header's length, flags, window and checksum.
_TCP_HEADER = struct.Struct("!HHIIBBHH2x")
_SYN, _RESET, _ACK = 0x02, 0x04, 0x10
_IP_PKTINFO = 8
_TRANSPARENT = {socket.AF_INET: (socket.IPPROTO_IP, 19), socket.AF_INET6: (socket.IPPROTO_IPV6, 75)}
_IPV4_HEADER_BYTES = 20
_LISTENERS_PORT = 1

# The address and port that a client connects to, and its own port.
_Key = tuple[str, int, int]


@dataclass
class Attempt:
    """A program's call of `connect`."""

    address: str
    port: int
    client_port: int
    syn: bytes
    #: Called once: with the connection, or with None if there will be none.
    conclude: Callable[[socket.socket | None], None] = lambda _: None
    admitted: bool = False

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.address else socket.AF_INET


class Handshakes:
    """It calls `on_attempt` for each attempt, which must then be given to `decide`."""

    def __init__(self, poller: Poller, on_attempt: Callable[[Attempt], None]) -> None:
        self._on_attempt = on_attempt
        self._waiting: dict[_Key, Attempt] = {}
        self._listener = listener = _transparent(socket.AF_INET6, socket.SOCK_STREAM)
        listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Each connection takes its server's port here too, which a server in the guest must still be able to bind.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((f"::ffff:{SOURCES[socket.AF_INET]}", _LISTENERS_PORT))
        bpf.drop_unmarked_syns(listener)
        listener.listen(2 * MAX_WAITING)
        bpf.steer_to(listener)
        poller.watch(listener.fileno(), self._accept)
        self._raw = {family: _transparent(family, socket.SOCK_RAW) for family in SOURCES}
        self._raw[socket.AF_INET6].setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)
        for raw in self._raw.values():
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, bpf.MARK)
            bpf.keep_syns_and_resets(raw)
            poller.watch(raw.fileno(), functools.partial(self._overhear, raw))

    def decide(self, attempt: Attempt, granted: bool) -> None:
        attempt.admitted = granted
        if granted:
            self._send(attempt.family, SOURCES[attempt.family], attempt.address, attempt.syn)
            return
        following = (_TCP_HEADER.unpack_from(attempt.syn)[2] + 1) % 2**32
        reset = _TCP_HEADER.pack(attempt.port, attempt.client_port, 0, following, 5 << 4, _RESET | _ACK, 0, 0)
        self._send(attempt.family, attempt.address, SOURCES[attempt.family], reset)
        self._conclude((attempt.address, attempt.port, attempt.client_port), None)

    def forget(self) -> None:
        """A client that is still waiting will repeat its SYN, and so make a new attempt."""
        self._waiting.clear()

    def _overhear(self, raw: socket.socket) -> None:
        with suppress(OSError, struct.error):
            packet, notes, _, _ = raw.recvmsg(2048, 64)
            if raw.family == socket.AF_INET:
                target, segment = packet[16:_IPV4_HEADER_BYTES], packet[_IPV4_HEADER_BYTES:]
            else:
                target, segment = notes[0][2][:16], packet
            client_port, port, _, _, _, flags, _, _ = _TCP_HEADER.unpack_from(segment)
            self._hear((socket.inet_ntop(raw.family, target), port, client_port), flags, segment)

    def _hear(self, key: _Key, flags: int, segment: bytes) -> None:
        attempt = self._waiting.get(key)
        if flags & _RESET:
            if attempt and attempt.admitted:
                self._accept()  # It may have connected first.
                self._conclude(key, None)
        elif flags & _ACK:  # A server in the guest is answering from the guest's own address.
            pass
        elif attempt:
            attempt.syn = segment
            if attempt.admitted:
                self.decide(attempt, granted=True)
        else:
            self._waiting[key] = attempt = Attempt(*key, segment)
            if attempt.port and len(self._waiting) <= MAX_WAITING:
                self._on_attempt(attempt)
            else:
                self.decide(attempt, granted=False)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                connection, (_, client_port, *_) = self._listener.accept()
                with connection:
                    address, port, *_ = connection.getsockname()
                    key = (address.removeprefix("::ffff:"), port, client_port)
                    if key in self._waiting and self._waiting[key].admitted:
                        self._conclude(key, connection)

    def _conclude(self, key: _Key, connection: socket.socket | None) -> None:
        if attempt := self._waiting.pop(key, None):
            attempt.conclude(connection)

    def _send(self, family: socket.AddressFamily, source: str, target: str, segment: bytes) -> None:
        origin = socket.inet_pton(family, source)
        if family == socket.AF_INET:
            note = (socket.IPPROTO_IP, _IP_PKTINFO, struct.pack("I4s4x", 0, origin))
        else:
            note = (socket.IPPROTO_IPV6, socket.IPV6_PKTINFO, struct.pack("16sI", origin, 0))
        with suppress(OSError):  # The box has changed its routes.
            checked = _with_checksum(origin + socket.inet_pton(family, target), segment)
            self._raw[family].sendmsg([checked], [note], 0, (target, 0))


def _transparent(family: socket.AddressFamily, kind: int) -> socket.socket:
    """A TCP socket that may send from any address."""
    made = socket.socket(family, kind | socket.SOCK_NONBLOCK, socket.IPPROTO_TCP)
    made.setsockopt(*_TRANSPARENT[family], 1)
    return made


def _with_checksum(addresses: bytes, segment: bytes) -> bytes:
    """The loopback device leaves it out. A number and the sum of its 16-bit words are equal modulo 0xFFFF."""
    before, after = segment[:16], segment[18:]
    words = int.from_bytes(addresses + before + after + bytes(len(segment) % 2), "big")
    return before + (-(words + socket.IPPROTO_TCP + len(segment)) % 0xFFFF).to_bytes(2, "big") + after
