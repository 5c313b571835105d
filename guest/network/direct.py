"""Takes the lookups and connections of programs that know nothing of the proxy to the host, which decides on each."""

import socket
from collections.abc import Callable, Iterator
from contextlib import suppress

from boxwood.guest import kernel
from boxwood.guest.network import resolver, routes
from boxwood.guest.network.handshakes import Attempt, Handshakes
from boxwood.guest.poller import Poller
from boxwood.transport.control import INPUT, OUTPUT
from boxwood.transport.framing import Frame
from boxwood.transport.lanes import Lanes
from boxwood.transport.network import Lookup, Reach, Verdict


class Direct:
    """It stays in every copy of its machine, and refuses everything there unless the copy's host connects it."""

    def __init__(self, send: Callable[[Frame], None], poller: Poller, lanes: Lanes, numbers: Iterator[int]) -> None:
        self._send = send
        self._lanes = lanes
        self._numbers = numbers
        self._connected = False
        self._hosts_ports: list[tuple[str, int]] = []
        self._asked: dict[int, Callable[[bool], None]] = {}
        self._names = resolver.Names()
        routes.catch_outside()
        self._handshakes = Handshakes(poller, self._reach)
        self._resolver = resolver.Resolver(poller, self._names, self._look_up)
        kernel.RESOLV_CONF.write_text(f"nameserver {resolver.ADDRESS}\n")

    def connect(self, hosts_ports: list[tuple[str, int]]) -> None:
        self._connected, self._hosts_ports = True, hosts_ports
        for address, port in hosts_ports:
            routes.set_hosts_port(address, port, caught=True)
        self._resolver.repeat_questions()  # The original's host had not answered them.

    def disconnect(self) -> None:
        for address, port in self._hosts_ports:
            with suppress(OSError):  # The box has changed its routes.
                routes.set_hosts_port(address, port, caught=False)
        self._connected, self._hosts_ports = False, []
        self._asked.clear()
        self._handshakes.forget()

    def hear(self, verdict: Verdict) -> None:
        if act := self._asked.pop(verdict.job, None):
            act(verdict.granted)

    def _look_up(self, name: str, answer: Callable[[bool], None]) -> None:
        if not self._connected:
            answer(False)
            return
        job = next(self._numbers)
        self._asked[job] = answer
        self._send(Lookup(job, name))

    def _reach(self, attempt: Attempt) -> None:
        if not self._connected:
            self._handshakes.decide(attempt, granted=False)
            return
        job = next(self._numbers)

        def conclude(connection: socket.socket | None) -> None:
            if connection:
                with suppress(OSError):
                    self._lanes.bridge(job, connection, sends=OUTPUT, receives=INPUT)
                    return
            self._lanes.refuse(job, sends=OUTPUT, receives=INPUT)

        attempt.conclude = conclude
        self._asked[job] = lambda granted: self._handshakes.decide(attempt, granted)
        self._lanes.reserve(job, INPUT)
        self._send(Reach(job, self._names.host_at(attempt.address), attempt.port))
