"""The cell of a box: the only user of its machine's links."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

import msgspec
import zmq

from boxwood.actors.errors import ActorCrashed, BoxwoodError
from boxwood.actors.host.address import Address
from boxwood.actors.host.backend import Incarnation, discard
from boxwood.actors.host.console import Console
from boxwood.actors.host.journal import Lines, log_output
from boxwood.actors.host.office import Office
from boxwood.actors.host.polling_inbox import PollingInbox
from boxwood.actors.host.pykka_runtime import Action, Inbox
from boxwood.actors.host.timers import Timer
from boxwood.actors.host.worker import Terms, Worker
from boxwood.transport.control import Exited, Output, Ping
from boxwood.transport.exit import Exit
from boxwood.transport.frames import Call, Done, Failure, Finished, FromActor, Ready, Result, Start, Stop
from boxwood.transport.framing import ProtocolError
from boxwood.transport.limits import MAX_OPEN_CALLS

HEARTBEAT_SECONDS = 1.0
# Counted in beats, not on the clock: a host that was suspended has not missed any.
MISSED_BEATS = 5

_RETRY_SEND_SECONDS = 0.005


class BoxCell(Worker):
    """It never blocks, and believes nothing that the guest says about anyone else."""

    _machine: Incarnation

    def __init__(
        self,
        office: Office,
        address: Address,
        terms: Terms,
        launch: Callable[[], Future[Incarnation]],
        start: Start,
    ) -> None:
        self._inbox = PollingInbox()
        super().__init__(office, address, terms)
        self._launching = launch()
        self._start = start
        self._attached = False
        self._busy = True
        self._open_calls = 0
        self._missed_beats = 0
        self._next_beat: Timer | None = None
        self._retrying = False
        self._output = Lines()
        self._console = Console()
        # An orderly end is told on both links, in no set order: `Finished` says how, and `Exited`
        # comes after the last of the output.
        self._finished: Exit | None = None
        self._output_is_whole = False

    def make_inbox(self) -> Inbox:
        return self._inbox

    def on_start(self) -> None:
        self._launching.add_done_callback(lambda _: self.post(self._attach))

    def kill(self, exit: Exit) -> None:
        self.post(lambda: self._conclude(exit))

    def work(self) -> None:
        if self._busy:
            return
        if letter := self.take():
            assert not callable(letter.delivery)
            self._send(letter.delivery)
        elif self.stopping:
            self._send(Stop())
        else:
            return
        self._busy = True

    def on_receive(self, message: Action) -> None:
        try:
            message()
        except ProtocolError as error:
            self._conclude(Exit("protocol", 1, str(error)))

    def on_last(self) -> None:
        self._inbox.close()
        if self._next_beat:
            self._next_beat.cancel()
        discard(self._launching)

    def _attach(self) -> None:
        try:
            self._machine = machine = self._launching.result()
        except (BoxwoodError, OSError, zmq.ZMQError) as error:
            self.end(Exit("machine_failed", 1, str(error)))
            return
        self._attached, self.pid = True, machine.pid
        self._inbox.watch(machine.mailbox.socket, self._read_mailbox)
        self._inbox.watch(machine.control.socket, self._read_control)
        self._inbox.watch(machine.console.fileno(), self._read_console)
        self.time_start()
        self._send(self._start)
        self._beat()

    def _send(self, frame: Any) -> None:
        self._machine.mailbox.send(frame)
        self._retry_later()

    def _retry_later(self) -> None:
        if self._machine.mailbox.backed_up and not self._retrying:
            self._retrying = True
            self.office.timers.after(_RETRY_SEND_SECONDS, lambda: self.post(self._retry))

    def _retry(self) -> None:
        self._retrying = False
        self._machine.mailbox.flush()
        self._retry_later()

    def _beat(self) -> None:
        if self._missed_beats:
            self._read_control()
        if self.exit:
            return
        if self._missed_beats >= MISSED_BEATS:
            silence = f"its machine gave no heartbeat for {MISSED_BEATS * HEARTBEAT_SECONDS:g} s"
            self._conclude(self._finished or Exit("unresponsive", 1, silence))
            return
        self._missed_beats += 1
        if not self._machine.control.backed_up:
            self._machine.control.send(Ping(time.time_ns()))
        self._machine.control.flush()
        self._next_beat = self.office.timers.after(HEARTBEAT_SECONDS, lambda: self.post(self._beat))

    def _read_mailbox(self) -> None:
        for frame in self._machine.mailbox.receive():
            self._obey(frame)
            if self.exit:
                return
        if self._machine.mailbox.peer_gone:
            self._inbox.unwatch(self._machine.mailbox.socket)
            self._expect_last_word(Exit("protocol", 1, "it closed its mailbox link"))
        else:
            self.work()

    def _obey(self, frame: FromActor) -> None:
        match frame:
            case Done() if self._busy and self.started_at and not self._finished:
                self._busy = frame.last
                self.done(frame)
                if frame.last:
                    self._expect_last_word(Exit("protocol", 1, "it stopped without saying how"))
            case Call() if self._open_calls < MAX_OPEN_CALLS:
                self._call(frame)
            case Ready() if not self.started_at:
                self.started()
            case Finished() if not self._finished:
                self._busy, self._finished = True, frame.as_exit()
                if self._output_is_whole:
                    self._conclude(self._finished)
                else:
                    self._expect_last_word(self._finished)
            case _:
                raise ProtocolError(f"it sent {type(frame).__name__} out of turn")

    def _call(self, call: Call) -> None:
        call_id = call.id
        self._open_calls += 1
        try:
            answer = self.session.call(call.request)
        except BoxwoodError as error:
            self._answer(call_id, error)
        else:
            answer.add_done_callback(lambda _: self.post(lambda: self._answer(call_id, answer)))

    def _answer(self, call_id: int, outcome: Future[bytes] | BaseException) -> None:
        self._open_calls -= 1
        value = (outcome.exception() or outcome.result()) if isinstance(outcome, Future) else outcome
        if isinstance(value, bytes):
            self._send(Result(call_id, value))
        else:
            exit = value.exit if isinstance(value, ActorCrashed) else None
            self._send(Result(call_id, Failure(type(value).__name__, str(value), exit)))

    def _read_control(self) -> None:
        for frame in self._machine.control.receive():
            self._missed_beats = 0
            if isinstance(frame, Output):
                log_output(self.address.name, self._output.feed(frame.data))
            elif isinstance(frame, Exited):
                self._hear_exit(frame)
            if self.exit:
                return
        if self._machine.control.peer_gone:
            self._drain_mailbox()
            self._conclude(self._finished or self._machine_failure())

    def _hear_exit(self, exited: Exited) -> None:
        if self._output_is_whole:
            raise ProtocolError("it sent Exited twice")
        self._output_is_whole = True
        if exited.status is not None:
            self._drain_mailbox()
            self._conclude(self._finished or _describe(exited.status, exited.out_of_memory))
        elif self._finished:
            self._conclude(self._finished)
        else:
            self._expect_last_word(Exit("protocol", 1, "it ended without saying how"))

    def _drain_mailbox(self) -> None:
        """Take a reply that was sent just before the end, and hand out nothing more."""
        self.stopping = True
        with suppress(ProtocolError):
            for frame in self._machine.mailbox.receive():
                self._obey(frame)

    def _expect_last_word(self, otherwise: Exit) -> None:
        self.stopping = True
        wait = MISSED_BEATS * HEARTBEAT_SECONDS
        self.office.timers.after(wait, lambda: self.kill(self._finished or otherwise))

    def _read_console(self) -> None:
        if not self._console.read(self._machine.console):
            self._inbox.unwatch(self._machine.console.fileno())

    def _machine_failure(self) -> Exit:
        self._console.read(self._machine.console)
        panic = self._console.panic
        return Exit("machine_failed", 1, f"its kernel panicked: {panic}" if panic else "its machine vanished")

    def _conclude(self, exit: Exit) -> None:
        if self.exit:
            return
        if self._attached:
            self._machine.kill(wait=exit.cause == "killed")
            with suppress(ProtocolError):
                for frame in self._machine.control.receive():
                    if isinstance(frame, Output):
                        log_output(self.address.name, self._output.feed(frame.data))
            log_output(self.address.name, self._output.finish())
        self.end(msgspec.structs.replace(exit, output=self._output.tail))


def _describe(status: int, out_of_memory: bool) -> Exit:
    if status >= 0:
        return Exit("exit", status, f"its process exited with status {status}")
    if out_of_memory:
        return Exit("out_of_memory", 128 - status, "the guest's kernel killed it for lack of memory")
    name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
    return Exit("signal", 128 - status, f"its process was killed by {name}")
