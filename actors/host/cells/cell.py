"""A cell runs one incarnation of an actor, a box, a pool or a supervisor."""

from __future__ import annotations

import abc
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from boxwood.actors import futures
from boxwood.actors.allow import RESERVED_PREFIX
from boxwood.actors.host.mail.address import Address
from boxwood.actors.host.mail.router import Router
from boxwood.actors.host.mail.spans import Handling
from boxwood.actors.host.mail.timers import Timer
from boxwood.actors.host.pykka_runtime import ActionActor
from boxwood.actors.host.reporting.journal import log
from boxwood.actors.host.reporting.report import CrashFacts, Decision, LostMessage, Report
from boxwood.actors.job import Guest
from boxwood.transport.exit import Exit, is_clean

# Unless its strategy is one_for_one, a supervisor sees to one child at a time, and another's start may be slow.
_WAIT_FOR_DECISION_SECONDS = 2.0
_UNDECIDED = Decision("pending", "is busy with another child, and has yet to decide")


class Cell(ActionActor):
    """However it ends, and on whichever thread, it ends once, with one `Exit`."""

    def __init__(self, router: Router, address: Address) -> None:
        super().__init__(address.name)
        self.router = router
        self.address = address
        #: None once it has started, or the exit that came first.
        self.ready: Future[Exit | None] = Future()
        self.exited: Future[Exit] = Future()
        self.exit: Exit | None = None
        self.started_at: float | None = None
        self.stopping = False
        #: It ended with a message in hand.
        self.had_message = False
        #: It ends on schedule: after `max_messages`, or as a key that goes to sleep.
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
        #: Where its hook was when it was killed, if that is known.
        self.stuck_at: str | None = None
        self._first_start_failed = False
        self._unfiled: tuple[Report, Timer] | None = None

    @property
    def handling(self) -> Handling | None:
        """The span of the letter in hand, if there is just one and it is traced."""
        return None

    @abc.abstractmethod
    def kill(self, exit: Exit) -> None:
        """End without running any more of the user's code. Any thread may call it, and none waits."""

    @abc.abstractmethod
    def shut_down(self, *, drain: bool) -> None:
        """Stop in order: after the mail that is waiting now, or after just the message in hand."""

    def after_listening(self, judge: Callable[[], object]) -> None:
        """Call `judge` once all that the actor has said so far has been heard. If the cell ends first, it may not."""
        judge()

    def replace(self) -> None:
        """Stop after the message in hand, and be started again: alone, at once, and at no cost to the supervisor."""
        self.replaced = True
        self.shut_down(drain=False)

    def release(self, exit: Exit) -> None:
        """Settle all that the incarnation held, before its supervisor hears that it ended."""
        self.draft_report(exit)

    def launch(self) -> None:
        self._routine = self.address.is_key or bool(self.address.cell and self.address.cell.retired)
        self.address.cell = self
        try:
            self.begin()
        except (RuntimeError, MemoryError) as error:  # The process is out of threads.
            self.end(failure_to_start(self.address, error))
            self.on_last()

    def announce_start(self) -> None:
        address = self.address
        with self.lock:  # A kill from another thread must not be announced first.
            if self.exit:
                return
            self.started_at = time.monotonic()
            self.router.announce("system.started", name=address.name)
            if address.down_since is None:
                self._log(logging.DEBUG if self._routine else logging.INFO, "started")
            else:
                seconds = self.started_at - address.down_since
                address.restarts += 1
                address.down_since = None
                self.router.announce("system.restarted", name=address.name, seconds=seconds)
                where = " on a clean machine" if address.kind == "box" else ""
                self._log(logging.INFO, f"restarted{where} in {seconds * 1000:.0f} ms")
            futures.resolve(self.ready, None)
        self.router.tell_awaiters(address)

    def end(self, exit: Exit) -> None:
        with self.lock:
            if self.exit:
                return
            self.exit = exit
        address, name = self.address, self.address.name
        try:
            self._first_start_failed = self.started_at is None and address.last_exit is None
            address.last_exit = exit
            if not is_clean(exit):
                address.crashes[exit.cause] = address.crashes.get(exit.cause, 0) + 1
            if self.started_at and not self.retired:
                address.down_since = time.monotonic()
            try:
                self._log_exit(exit)
                self.router.announce("system.exited", name=name, cause=exit.cause, code=exit.code, error=exit.error)
            finally:
                self.release(exit)
                self.router.tell_watchers(address, exit)
        finally:
            futures.resolve(self.ready, exit)
            futures.resolve(self.exited, exit)
            self.halt()

    def on_broken(self, error: BaseException) -> None:
        try:
            log.error("Boxwood failed while running %s", self.address.name, exc_info=error)
        finally:
            self.end(Exit("exception", 1, f"{type(error).__name__}: {error}"))

    def file_report(self, decision: Decision) -> None:
        """If it crashed, log the report, now that its supervisor has decided. Only the first decision counts."""
        with self.lock:
            unfiled, self._unfiled = self._unfiled, None
        if unfiled:
            report, overdue = unfiled
            overdue.cancel()
            text = report.text(decision)
            self.address.journal.crash_report = f"{self.address.name} {text}"
            self._log(logging.WARNING, text, crash=report.fields(decision))

    def draft_report(
        self, exit: Exit, handled: int | None = None, lost: LostMessage | None = None, trace_id: str | None = None
    ) -> Report | None:
        """None unless this is a crash. Of a first start that fails, `StartFailed` says all."""
        address = self.address
        if is_clean(exit) or self._first_start_failed:
            return None
        uptime = self.started_at and time.monotonic() - self.started_at
        parent = address.parent.name if address.parent else None
        queued = max(0, len((address.pool or address).mailbox) - bool(lost and lost.fate == "redelivered"))
        facts = CrashFacts(
            address.kind, parent, address.profile, exit, uptime, handled, queued, lost, self.stuck_at, trace_id
        )
        report = Report(facts, self.router.secrecy.with_environment())
        with self.lock:
            overdue = self.router.timers.after(_WAIT_FOR_DECISION_SECONDS, lambda: self.file_report(_UNDECIDED))
            self._unfiled = (report, overdue)
        return report

    def _log_exit(self, exit: Exit) -> None:
        if self.retired and is_clean(exit):
            self._log(logging.DEBUG, "went to sleep" if self.address.is_key else "retired")
        elif self._first_start_failed:
            self._log(logging.DEBUG, f"did not start: {self.one_line(exit)}")
        elif is_clean(exit):
            self._log(logging.INFO, "stopped" if exit == Exit("shutdown") else f"stopped: {self.one_line(exit)}")

    def one_line(self, what: object) -> str:
        """For the log, though it may quote a guest or a secret."""
        return self.router.secrecy.with_environment().line(str(what))

    def _log(self, level: int, text: str, **fields: object) -> None:
        name = self.address.name
        if level == logging.INFO and name.startswith(RESERVED_PREFIX):
            level = logging.DEBUG
        self.address.journal.note(level, text)
        log.log(level, "%s %s", name, text, extra={"actor": name, **fields})


class FailedCell(Cell):
    """Stands in for a cell that could not be made, so that this start too fails with an `Exit`."""

    def __init__(self, router: Router, address: Address, error: Exception) -> None:
        super().__init__(router, address)
        self._failure = failure_to_start(address, error)

    def begin(self) -> None:
        self.end(self._failure)

    def kill(self, exit: Exit) -> None:
        """It has ended."""

    def shut_down(self, *, drain: bool) -> None:
        """It has ended."""


def failure_to_start(address: Address, error: Exception) -> Exit:
    return Exit("machine_failed" if address.kind == "box" else "exception", 1, f"{type(error).__name__}: {error}")
