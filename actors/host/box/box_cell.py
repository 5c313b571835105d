"""The cell of a box: runs its actor over the links to its machine. states.py has its states."""

from __future__ import annotations

import logging
import signal
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from boxwood.actors import futures
from boxwood.actors.errors import from_wire, guest_too_old, too_old_for_calls
from boxwood.actors.host.box.backend import Occupant, RunningMachine, discard
from boxwood.actors.host.box.guest_jobs import GuestJobs
from boxwood.actors.host.box.guest_requests import GuestRequests, screen
from boxwood.actors.host.box.heartbeat import PATIENCE_SECONDS, SILENCE, Heartbeat
from boxwood.actors.host.box.links import Links
from boxwood.actors.host.box.polling_inbox import PollingInbox
from boxwood.actors.host.box.services import Services
from boxwood.actors.host.box.states import State, in_turn
from boxwood.actors.host.cells.worker import Turn, Worker, WorkerOptions
from boxwood.actors.host.mail.address import Address
from boxwood.actors.host.mail.router import Router
from boxwood.actors.host.mail.timers import Timer
from boxwood.actors.host.pykka_runtime import Action, Inbox
from boxwood.actors.host.reporting.box_output import BoxOutput
from boxwood.transport.control import (
    Booted,
    Exited,
    Locate,
    OfJobs,
    Output,
    Pong,
    Proceed,
    Suspended,
)
from boxwood.transport.exit import Exit
from boxwood.transport.frames import (
    Abandon,
    Assign,
    Batch,
    Blame,
    Call,
    Credit,
    Done,
    Finished,
    FromActor,
    Handled,
    Held,
    Item,
    Located,
    Ready,
    Refusal,
    Resume,
    Start,
    Stop,
)
from boxwood.transport.framing import Frame, ProtocolError
from boxwood.transport.levels import LEVEL

# How long an overdue guest has to say where its hook is.
_LOCATE_SECONDS = 1.5
# Of payloads. A larger message goes alone.
_MAX_BATCH_BYTES = 64 * 1024
# A box that has much in hand is sent more once there is room for so many, or after this long.
_FULL_BATCH = 16
_GATHER_SECONDS = 0.003
_IMPORT_ERRORS = ("ImportError", "ModuleNotFoundError", "AttributeError")


@dataclass(frozen=True)
class ActorStart:
    """How an actor is set going on a machine."""

    frame: Start | Resume
    occupant: Occupant
    services: Services | None


class BoxCell(Worker):
    """It never blocks, and believes nothing that the guest says about anyone else."""

    _links: Links
    _requests: GuestRequests
    _heartbeat: Heartbeat

    def __init__(
        self,
        router: Router,
        address: Address,
        options: WorkerOptions,
        launch: Callable[[], Future[RunningMachine]],
        actor_start: ActorStart,
    ) -> None:
        self._inbox = PollingInbox()
        # What `work` has taken and not yet sent.
        self._orders: list[Assign] = []
        self._orders_bytes = 0
        self._gathering: Timer | None = None
        try:
            super().__init__(router, address, options)
            self._expect(launch(), actor_start)
        except BaseException:
            self._inbox.close()
            raise

    def _expect(self, launching: Future[RunningMachine], actor_start: ActorStart) -> None:
        """Begin with a machine. `_attach` goes on when it is there."""
        self._state = State.LAUNCHING
        self._launching = launching
        self._actor_start = actor_start
        self._jobs: GuestJobs | None = None
        self._may_say_booted = True
        self._output = BoxOutput(self.address.name, self.address.output_quota, self.address.journal)
        # An orderly end is told on both links, in no set order: `Finished` says how, and `Exited`
        # comes after the last of the output.
        self._finished: Exit | None = None
        self._output_is_whole = False

    def make_inbox(self) -> Inbox:
        return self._inbox

    def on_start(self) -> None:
        self._launching.add_done_callback(lambda _: self.post(self._attach))

    def on_receive(self, message: Action) -> None:
        try:
            message()
            if self._state is not State.LAUNCHING and self._links.paused and self._may_read_again():
                self._links.resume()
        except ProtocolError as error:
            overdue = self._finished if self._state is State.LOCATING else None
            self._conclude(overdue or Exit("protocol", 1, str(error)))

    def kill(self, exit: Exit) -> None:
        self.post(lambda: self._conclude(exit))

    def after_listening(self, judge: Callable[[], object]) -> None:
        def listen() -> None:
            if self._state is not State.LAUNCHING:
                if not (self._links.paused or self.exit):
                    self._read_mailbox()
                if not self.exit:
                    self._read_control()

        self.post(listen)
        self.post(judge)

    def time_out(self, exit: Exit) -> None:
        in_a_hook = self._state in (State.STARTING, State.READYING, State.RUNNING)
        if not (in_a_hook and exit.cause == "timeout" and self._links.machine.level >= Locate.level):
            self._conclude(self._finished or exit)
            return
        self._state, self._finished = State.LOCATING, exit
        self.context.revoke()
        self._links.send_control(Locate(self.culprit))
        self.router.timers.deadline(_LOCATE_SECONDS, lambda: self.kill(exit))

    def steer(self, frame: Credit | Abandon) -> None:
        self.post(lambda: self._links.send(frame) if frame.number in self.in_hand else None)

    def work(self) -> None:
        if self._gathering:
            self._gathering.cancel()
            self._gathering = None
        if self._state is State.RUNNING:
            self._heartbeat.stir()
        while self._state is State.RUNNING and len(self.in_hand) < self.slots and (turn := self.take()):
            self._deliver(turn)
        if self._orders:
            self._send_batch()
        if self.stopping and self._state is State.RUNNING and not self.in_hand:
            self._stop_actor()

    def release(self, exit: Exit) -> None:
        if self._state is not State.LAUNCHING:
            self._heartbeat.stop()
        if self._jobs:
            self._jobs.close(exit)
        super().release(exit)

    def on_last(self) -> None:
        self._inbox.close()
        discard(self._launching)

    def _stop_actor(self) -> None:
        self._state = State.STOPPING
        self._links.send(Stop())

    def _deliver(self, turn: Turn) -> None:
        delivery = turn.letter.delivery
        assert not callable(delivery)
        if delivery.level > self._links.machine.level:
            self.conclude(turn.number, too_old_for_calls(self.address.name))
        elif (order := self.assign(turn, delivery)) and order.concurrent and self._links.machine.level >= Batch.level:
            if self._orders and self._orders_bytes + turn.letter.size > _MAX_BATCH_BYTES:
                self._send_batch()
            self._orders.append(order)
            self._orders_bytes += turn.letter.size
        else:
            self._links.send(order or delivery)

    def _send_batch(self) -> None:
        orders, self._orders, self._orders_bytes = self._orders, [], 0
        self._links.send(Batch(orders) if len(orders) > 1 else orders[0])

    def _hear_standstill(self, frame: Held | Suspended) -> None:
        raise ProtocolError(f"it sent {type(frame).__name__} out of turn")

    def _attach(self) -> None:
        if error := self._launching.exception():
            self.end(Exit("machine_failed", 1, str(error)))
            return
        machine, timers = self._launching.result(), self.router.timers
        self._links = links = Links(machine, self._inbox, timers, self.post, self._read_mailbox, self._read_control)
        self._requests = GuestRequests(self.context, self.post, links.send, lambda: machine.mailbox.unsent_bytes)
        self._heartbeat = Heartbeat(
            timers,
            self.post,
            links.send_control,
            self._read_control,
            lambda: self._conclude(self._finished or self._loss() or SILENCE),
            lambda: self._state is not State.RUNNING or bool(self.in_hand or (self._jobs and self._jobs.in_use)),
        )
        self._state, self.pid, self.node = State.STARTING, machine.pid, machine.node
        self.slots = self.address.concurrency if machine.level >= Assign.level else 1
        if self.slots < self.address.concurrency:
            advice = guest_too_old("it", "have more than one message in hand")
            self._log(logging.WARNING, f"runs without its concurrency: {advice}")
        self.time_start()
        self._heartbeat.start()
        if (services := self._actor_start.services) is None:
            links.send(self._actor_start.frame)
            return
        name, heartbeat = self.address.name, self._heartbeat

        def send_for_job(frame: Frame) -> None:
            heartbeat.stir()
            links.send_control(frame)

        try:
            self._jobs = GuestJobs(name, services, send_for_job, self._inbox, timers, machine.bulk, machine.level)
            equipping = self._jobs.equip()
        except (OSError, RuntimeError) as lack:  # Of descriptors or threads.
            equipping = futures.failed(lack)
        equipping.add_done_callback(lambda equipped: self.post(lambda: self._start_actor(equipped)))
        self.guest = self._jobs

    def _start_actor(self, equipped: Future[None]) -> None:
        if error := equipped.exception():
            self._conclude(Exit("machine_failed", 1, str(error)))
        else:
            self._links.send_control(Proceed(time.time_ns()))
            self._links.send(self._actor_start.frame)

    def _may_read_again(self) -> bool:
        return not (self._requests.saturated or self.exit or self._links.machine.mailbox.peer_gone)

    def _read_mailbox(self) -> None:
        link = self._links.machine.mailbox
        for frame in link.receive():
            self._obey(frame)
            if self.exit:
                return
            if self._requests.saturated:
                self._links.pause()
                break
        if link.arriving and not self._requests.may_read(link.arriving):
            self._links.pause()
        if link.peer_gone:
            self._links.pause()
            self._expect_last_word(Exit("protocol", 1, "it closed its mailbox link"))
        elif len(self.in_hand) < _FULL_BATCH or self.slots - len(self.in_hand) >= _FULL_BATCH:
            self.work()
        elif self._gathering is None:
            self._gathering = self.router.timers.after(_GATHER_SECONDS, lambda: self.post(self.work))

    def _obey(self, frame: FromActor) -> None:
        if self._state is State.LOCATING and type(frame) is not Located:
            return
        if not in_turn(self._state, frame, owes_done=self.slots == 1 and bool(self.in_hand)):
            raise ProtocolError(f"it sent {type(frame).__name__} out of turn")
        match frame:
            case Done():
                self._state = State.STOPPING if frame.last else State.RUNNING
                self.conclude(next(iter(self.in_hand), -1), screen(frame.outcome), last=frame.last)
                if frame.last:
                    self._expect_last_word(Exit("protocol", 1, "it stopped without saying how"))
            case Item() | Handled() | Blame():
                self._hear_of_turn(frame)
            case Located():
                assert self._finished is not None
                self._conclude(msgspec.structs.replace(self._finished, traceback=frame.traceback))
            case Call():
                self._requests.take(frame)
            case Ready():
                self._state = State.READYING
                self.started()
            case Held():
                self._hear_standstill(frame)
            case Finished():
                self._state, self._finished = State.FINISHED, self._exit_of(frame)
                if self._output_is_whole:
                    self._conclude(self._finished)
                else:
                    self._expect_last_word(self._finished)

    def _hear_of_turn(self, frame: Item | Handled | Blame) -> None:
        turn = self.in_hand.get(frame.number)
        if not (
            turn and self.runs_a_hook(turn.letter) and (turn.letter.stream if type(frame) is Item else self.slots > 1)
        ):
            raise ProtocolError(f"it sent {type(frame).__name__} for a message that is owed none")
        if type(frame) is Handled:
            self.conclude(frame.number, screen(frame.outcome))
        elif type(frame) is Item:
            if isinstance(refusal := screen(frame.payload), Refusal):
                self.router.refuse(turn.source, turn.letter, from_wire(refusal))
            self.item(frame.number, frame.payload)
        elif self.culprit is None:
            self.culprit = frame.number

    def _exit_of(self, finished: Finished) -> Exit:
        exit, error = finished.as_exit(), finished.error or ""
        if self._links.machine.level < LEVEL and error.startswith(_IMPORT_ERRORS) and "'boxwood" in error:
            advice = guest_too_old("A box", "import what is new in Boxwood")
            return msgspec.structs.replace(exit, error=f"{error}. {advice}")
        return exit

    def _read_control(self) -> None:
        link = self._links.machine.control
        for frame in link.receive():
            self._heartbeat.hear()
            match frame:
                case Output():
                    self._output.feed(frame.data)
                case _ if self._jobs and isinstance(frame, OfJobs):
                    self._jobs.receive(frame)
                case Pong() if self._heartbeat.accept_pong(frame):
                    pass
                case Suspended():
                    self._hear_standstill(frame)
                case Booted() if self._may_say_booted:
                    self._may_say_booted = False
                case Exited() if not self._output_is_whole:
                    self._hear_exit(frame)
                case _:
                    raise ProtocolError(f"it sent {type(frame).__name__} out of turn")
            if self.exit:
                return
        if link.peer_gone:
            self._drain_mailbox()
            self._conclude(self._finished or self._loss() or self._machine_failure())

    def _hear_exit(self, exited: Exited) -> None:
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
            for frame in self._links.machine.mailbox.receive():
                self._obey(frame)

    def _expect_last_word(self, otherwise: Exit) -> None:
        self.stopping = True
        self.end_within(PATIENCE_SECONDS, otherwise)

    def _loss(self) -> Exit | None:
        self.incident = lost = self._links.machine.lost
        return Exit("machine_failed", 1, lost) if lost else None

    def _machine_failure(self) -> Exit:
        panic = self._links.panic()
        return Exit("machine_failed", 1, f"its kernel panicked: {panic}" if panic else "its machine vanished")

    def _conclude(self, exit: Exit) -> None:
        if self.exit:
            return
        if self._state is not State.LAUNCHING:
            self._links.machine.kill(wait=exit.cause == "killed")
            with suppress(ProtocolError):
                for frame in self._links.machine.control.receive():
                    if isinstance(frame, Output):
                        self._output.feed(frame.data)
        self.end(msgspec.structs.replace(exit, output=self._output.finish()))


def _describe(status: int, out_of_memory: bool) -> Exit:
    if status >= 0:
        return Exit("exit", status, f"its process exited with status {status}")
    if out_of_memory:
        return Exit("out_of_memory", 128 - status, "the guest's kernel killed it for lack of memory")
    name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
    return Exit("signal", 128 - status, f"its process was killed by {name}")
