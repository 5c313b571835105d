"""A cell runs one incarnation of an actor, a box, a pool or a supervisor."""

from __future__ import annotations

import abc
import logging
import threading
import time
from concurrent.futures import Future

from boxwood.actors import futures
from boxwood.actors.allow import RESERVED_PREFIX
from boxwood.actors.box_ref import Guest
from boxwood.actors.host.address import Address
from boxwood.actors.host.journal import log, with_details
from boxwood.actors.host.office import Office
from boxwood.actors.host.pykka_runtime import ActionActor
from boxwood.transport.exit import Exit, is_clean


class Cell(ActionActor):
    """However it ends, and on whichever thread, it ends once, with one `Exit`."""

    def __init__(self, office: Office, address: Address) -> None:
        super().__init__(address.name)
        self.office = office
        self.address = address
        #: None once it has started, or the exit that came first.
        self.ready: Future[Exit | None] = Future()
        self.exited: Future[Exit] = Future()
        self.exit: Exit | None = None
        self.started_at: float | None = None
        self.stopping = False
        #: It ended with a message in hand.
        self.had_message = False
        #: It was replaced on schedule, after `max_messages`.
        self.retired = False
        #: It called `stop()` while handling a message.
        self.stopped_by_message = False
        #: It was told to `replace` itself.
        self.replaced = False
        #: What ended it together with others, such as the loss of a node. All of them cost a supervisor one restart.
        self.incident: str | None = None
        self.pid: int | None = None
        #: Where in a cluster its machine is.
        self.node: str | None = None
        #: For commands and files. Only a box in a VM has one.
        self.guest: Guest | None = None
        self.lock = threading.RLock()

    @abc.abstractmethod
    def kill(self, exit: Exit) -> None:
        """End without running any more of the user's code. Any thread may call it, and none waits."""

    @abc.abstractmethod
    def shut_down(self, *, drain: bool) -> None:
        """Stop in order: after the mail that is waiting now, or after just the message in hand."""

    def replace(self) -> None:
        """Stop after the message in hand, and be started again: alone, at once, and at no cost to the supervisor."""
        self.replaced = True
        self.shut_down(drain=False)

    def release(self, exit: Exit) -> None:
        """Settle all that the incarnation held, before its supervisor hears that it ended."""

    def launch(self) -> None:
        self._routine = bool(self.address.cell and self.address.cell.retired)
        self.address.cell = self
        try:
            self.begin()
        except RuntimeError as error:  # The process is out of threads.
            self.end(Exit("exception", 1, f"RuntimeError: {error}"))

    def announce_start(self) -> None:
        address = self.address
        with self.lock:  # A kill from another thread must not be announced first.
            if self.exit:
                return
            self.started_at = time.monotonic()
            self.office.announce("system.started", name=address.name)
            if address.down_since is None:
                self._log(logging.DEBUG if self._routine else logging.INFO, "started")
            else:
                seconds = self.started_at - address.down_since
                address.restarts += 1
                address.down_since = None
                self.office.announce("system.restarted", name=address.name, seconds=seconds)
                where = " on a clean machine" if address.kind == "box" else ""
                self._log(logging.INFO, f"restarted{where} in {seconds * 1000:.0f} ms")
            futures.resolve(self.ready, None)
        self.office.tell_awaiters(address)

    def end(self, exit: Exit) -> None:
        with self.lock:
            if self.exit:
                return
            self.exit = exit
        address = self.address
        try:
            self._log_exit(exit)
            address.last_exit = exit
            if not is_clean(exit):
                address.crashes[exit.cause] = address.crashes.get(exit.cause, 0) + 1
            if self.started_at and not self.retired:
                address.down_since = time.monotonic()
            self.office.announce("system.exited", name=address.name, cause=exit.cause, code=exit.code, error=exit.error)
            self.release(exit)
            self.office.tell_watchers(address, exit)
        finally:
            futures.resolve(self.ready, exit)
            futures.resolve(self.exited, exit)
            self.halt()

    def on_broken(self, error: BaseException) -> None:
        log.error("Boxwood failed while running %s", self.address.name, exc_info=error)
        self.end(Exit("exception", 1, f"{type(error).__name__}: {error}"))

    def _log_exit(self, exit: Exit) -> None:
        if self.retired and is_clean(exit):
            self._log(logging.DEBUG, "retired")
        elif self.started_at is None and self.address.last_exit is None:
            self._log(logging.DEBUG, f"did not start: {exit}")  # `StartFailed` will say it all.
        elif is_clean(exit):
            self._log(logging.INFO, "stopped" if exit == Exit("shutdown") else f"stopped: {exit}")
        else:
            verb = "crashed" if self.started_at else "failed to start"
            details = with_details(f"{verb}: {exit}", exit)
            self.address.crash_report = f"{self.address.name} {details}"
            self._log(logging.WARNING, details)

    def _log(self, level: int, text: str) -> None:
        name = self.address.name
        if level == logging.INFO and name.startswith(RESERVED_PREFIX):
            level = logging.DEBUG
        self.address.journal.note(level, text)
        log.log(level, "%s %s", name, text, extra={"actor": name})
