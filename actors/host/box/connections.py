"""The host's side of a box's network: connections from the guest, and ports that lead into it."""

from __future__ import annotations

import errno
import os
import socket
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress

from boxwood.actors import futures
from boxwood.actors.errors import ActorCrashed, BoxwoodError
from boxwood.actors.host.box.connection_slots import Slots
from boxwood.actors.host.box.job import Jobs, OpenJob
from boxwood.actors.host.box.polling_inbox import PollingInbox
from boxwood.actors.host.box.services import Outlet, Services, in_thread
from boxwood.actors.host.mail.timers import Timers
from boxwood.transport.control import INPUT, OUTPUT
from boxwood.transport.framing import ProtocolError
from boxwood.transport.lanes import Lanes
from boxwood.transport.network import Connected, Dial, Equip, EquipDirect, FromNetwork, Lookup, Reach, Verdict

_MAX_REFUSALS_OPEN = 4096
_RETRY_ACCEPT_SECONDS = 0.1


class Connections:
    """For the cell's thread, unless a method says otherwise."""

    def __init__(self, jobs: Jobs, services: Services, lanes: Lanes, inbox: PollingInbox, timers: Timers) -> None:
        self._jobs = jobs
        self._services = services
        self._lanes = lanes
        self._inbox = inbox
        self._timers = timers
        self._closed = False
        self._listeners = ExitStack()
        #: The host's port for each of the guest's.
        self._published: dict[int, int] = {}
        self._outbound = Slots(lanes, from_guest=True)
        self._refused: set[int] = set()
        self._inbound = Slots(lanes, from_guest=False)
        self._led_back = Slots(lanes, from_guest=False)
        self._last_connection = 0

    def equip(self) -> Future[int] | None:
        """Publish the ports, and have the guest set up its network. Raises `BoxwoodError`."""
        for guest_port, host_port in self._services.ports.items():
            try:
                self._publish(guest_port, host_port)
            except OSError as error:
                raise BoxwoodError(f"cannot publish port {host_port}: {os.strerror(error.errno or 0)}") from None
        if not (self._services.serve_proxy and (outlet := self._services.outlet)):
            return None
        if self._jobs.level < EquipDirect.level:
            return self._jobs.begin(Equip(0, self._services.certificate)).ended
        return self._jobs.begin(EquipDirect(0, self._services.certificate, list(outlet.hosts_ports))).ended

    def expose(self, guest_port: int) -> int:
        """Publish a port on a free one of the host's, unless it is published already. Blocks, on any other thread."""
        job = self._jobs.enroll(0)  # The guest never hears of it. It fails if the box ends first.

        def publish() -> None:
            try:
                if not (self._closed or guest_port in self._published):
                    self._publish(guest_port, 0)
            except OSError as error:
                futures.fail(job.ended, error)
            self._jobs.withdraw(job, 0)

        self._jobs.post(publish)
        job.ended.result()
        return self._published[guest_port]

    def take_over(self, earlier: Connections) -> None:
        """Publish the ports that were exposed on the machine that this one replaces."""
        for guest_port, host_port in earlier._published.items():
            if guest_port not in self._published:
                with suppress(OSError):  # Another program has just taken it.
                    self._publish(guest_port, host_port)

    def close(self) -> None:
        self._closed = True
        self._listeners.close()

    def _is_open(self, number: int) -> bool:
        return self._lanes.is_open(number, INPUT) or self._lanes.is_open(number, OUTPUT)

    def receive(self, frame: FromNetwork) -> None:
        number, serve_proxy = frame.job, self._services.serve_proxy
        if serve_proxy is None or number >= self._last_connection or frame.level > self._jobs.level:
            raise ProtocolError("it opened a connection that it cannot have")
        self._last_connection = number
        if isinstance(frame, Connected):
            self._connect(number, lambda connection: serve_proxy(connection, self._dial))
            return
        outlet = self._services.outlet
        assert outlet is not None
        if isinstance(frame, Lookup):
            self._jobs.send(Verdict(number, outlet.look_up(frame.host)))
        else:
            self._reach(frame, outlet)

    def _reach(self, frame: Reach, outlet: Outlet) -> None:
        def answer(granted: bool) -> None:
            self._jobs.post(lambda: None if self._closed else self._jobs.send(Verdict(frame.job, granted)))

        if not self._connect(frame.job, lambda each: outlet.serve_direct(each, frame.host, frame.port, answer)):
            outlet.log_refusal(f"there is no room for another connection, to {frame.host!a} port {frame.port}")
            self._jobs.send(Verdict(frame.job, granted=False))

    def _connect(self, number: int, serve: Callable[[socket.socket], None]) -> bool:
        """Have a thread serve a connection from the guest, or else refuse it."""
        if self._outbound.has_room():
            with suppress(OSError, RuntimeError):  # Out of descriptors or of threads.
                inner, outer = socket.socketpair()
                with inner:
                    thread = in_thread(serve, outer)
                    self._lanes.bridge(number, inner, sends=INPUT, receives=OUTPUT)
                self._outbound.take(number, thread)
                return True
        self._lanes.refuse(number, sends=INPUT, receives=OUTPUT)
        self._refused = {number, *filter(self._is_open, self._refused)}
        if len(self._refused) > _MAX_REFUSALS_OPEN:
            raise ProtocolError("it does not close the connections that are refused")
        return False

    def _dial(self, guest_port: int) -> socket.socket:
        """For the proxy's threads. Raises `OSError`."""
        try:
            job = self._jobs.enroll(1)
        except ActorCrashed:
            raise ConnectionAbortedError(errno.ECONNABORTED, "the box has ended") from None
        self._jobs.post(lambda: self._lead_back(job, guest_port))
        if status := errno.ECONNABORTED if job.ended.exception() else job.ended.result():
            job.sockets[0].close()
            raise OSError(status, errno.errorcode.get(status, "EIO"))
        return job.sockets[0]

    def _lead_back(self, job: OpenJob, guest_port: int) -> None:
        if self._closed:
            return
        if self._led_back.has_room():
            self._led_back.take(job.number)
            self._jobs.start(job, Dial(job.number, guest_port), None)
        else:
            self._jobs.withdraw(job, errno.EMFILE)

    def _publish(self, guest_port: int, host_port: int) -> None:
        listener = self._listeners.enter_context(socket.create_server(("127.0.0.1", host_port), backlog=256))
        listener.setblocking(False)
        self._published[guest_port] = listener.getsockname()[1]
        waited = False

        def listen() -> None:
            if not self._closed:
                self._inbox.watch(listener.fileno(), accept)

        def accept() -> None:
            nonlocal waited
            if waited := not waited and not self._inbound.has_room():
                return  # For one turn, since this poll may also have found that clients have closed.
            try:
                with listener.accept()[0] as connection:
                    self._accept_inbound(connection, guest_port)
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):  # The listener would stay ready, and the cell spin.
                    self._inbox.unwatch(listener.fileno())
                    self._timers.after(_RETRY_ACCEPT_SECONDS, lambda: self._jobs.post(listen))

        listen()
        self._listeners.callback(self._inbox.unwatch, listener.fileno())

    def _accept_inbound(self, connection: socket.socket, guest_port: int) -> None:
        if not self._inbound.has_room():
            return
        job = self._jobs.enroll(0)
        number = job.number
        try:
            self._lanes.bridge(number, connection, sends=INPUT, receives=OUTPUT)
        except OSError as error:
            self._jobs.withdraw(job, error.errno or errno.EIO)
            raise
        self._inbound.take(number)
        # Sent at once: the guest must hear of the job before it gets the connection's bytes.
        self._jobs.send(Dial(number, guest_port))
