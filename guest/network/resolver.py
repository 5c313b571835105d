"""The guest's DNS server. It gives each allowed name an address that stands for it, and never learns the real one."""

import itertools
import socket
import struct
from collections.abc import Callable
from contextlib import suppress

from boxwood.guest.poller import Poller

ADDRESS = "127.0.0.53"
#: Beyond these, the name that was used longest ago loses its address.
MAX_NAMES = 16_384

# In 198.18.0.0/15, which is reserved for tests of networks, after the guest's own address.
_STAND_INS = range(0xC6120100, 0xC613FFFF)
_MAX_WAITING_QUERIES = 256
_MAX_NAME_BYTES = 255
_TTL_SECONDS = 60
# An id, flags, and the numbers of questions and answers.
_HEADER = struct.Struct("!4H4x")
_IS_REPLY_OR_NO_QUERY, _REPLY_WITH_RECURSION, _NO_SUCH_NAME = 0xF800, 0x8180, 3
_A_IN = b"\0\1\0\1"
_THE_QUESTIONS_NAME = b"\xc0\x0c"


class Names:
    """They outlive a snapshot, as do the programs that hold their addresses."""

    def __init__(self) -> None:
        self._addresses: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._given = itertools.count()

    def address_of(self, name: str) -> str:
        address = self._addresses.pop(name, None)
        while address is None or self._names.setdefault(address, name) != name:
            address = socket.inet_ntoa(_STAND_INS[next(self._given) % len(_STAND_INS)].to_bytes(4, "big"))
        self._addresses[name] = address
        if len(self._addresses) > MAX_NAMES:
            del self._names[self._addresses.pop(next(iter(self._addresses)))]
        return address

    def host_at(self, address: str) -> str:
        """An address that stands for no name means itself."""
        if name := self._names.get(address):
            self.address_of(name)  # It has been used again.
        return name or address


class Resolver:
    """`ask` gets a name, and what to call with whether it is allowed."""

    def __init__(self, poller: Poller, names: Names, ask: Callable[[str, Callable[[bool], None]], None]) -> None:
        self._names = names
        self._ask = ask
        self._waiting: dict[str, list[tuple[bytes, tuple[str, int]]]] = {}
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # The box may run a DNS server too.
        self._socket.bind((ADDRESS, 53))
        poller.watch(self._socket.fileno(), self._receive)

    def repeat_questions(self) -> None:
        for name in list(self._waiting):
            self._ask_about(name)

    def _receive(self) -> None:
        try:
            packet, client = self._socket.recvfrom(512)
            name, query = parse(packet)
        except (OSError, ValueError):
            return
        top_level = name.rpartition(".")[2]
        if top_level == "localhost" or name == socket.gethostname():  # Some programs ask before they read /etc/hosts.
            self._reply(query, client, "127.0.0.1")
        elif top_level == "arpa":  # The name for an address, which many servers ask for as they start.
            self._reply(query, client, None)
        elif sum(map(len, self._waiting.values())) < _MAX_WAITING_QUERIES:
            self._waiting.setdefault(name, []).append((query, client))
            if len(self._waiting[name]) == 1:
                self._ask_about(name)

    def _ask_about(self, name: str) -> None:
        def answer(allowed: bool) -> None:
            for query, client in self._waiting.pop(name):
                self._reply(query, client, self._names.address_of(name) if allowed else None)

        self._ask(name, answer)

    def _reply(self, query: bytes, client: tuple[str, int], address: str | None) -> None:
        """A name has an A record, and no other."""
        record = b""
        if address and query.endswith(_A_IN):
            record = _THE_QUESTIONS_NAME + _A_IN + struct.pack("!IH", _TTL_SECONDS, 4) + socket.inet_aton(address)
        flags = _REPLY_WITH_RECURSION | (0 if address else _NO_SUCH_NAME)
        header = _HEADER.pack(_HEADER.unpack_from(query)[0], flags, 1, bool(record))
        with suppress(OSError):
            self._socket.sendto(header + query[_HEADER.size :] + record, client)


def parse(packet: bytes) -> tuple[str, bytes]:
    """The name that a query asks for, and the query up to the end of that question. Raises `ValueError`."""
    labels, at = [], _HEADER.size
    while at < len(packet) and 0 < packet[at] < 64:
        labels.append(packet[at + 1 : at + 1 + packet[at]])
        at += 1 + packet[at]
    end = at + 1 + len(_A_IN)
    if end > len(packet) or packet[at] or at - _HEADER.size >= _MAX_NAME_BYTES:
        raise ValueError("the question is malformed")
    _, flags, questions, _ = _HEADER.unpack_from(packet)
    if flags & _IS_REPLY_OR_NO_QUERY or questions != 1:
        raise ValueError("it is not a query with one question")
    return b".".join(labels).lower().decode("latin-1"), packet[:end]
