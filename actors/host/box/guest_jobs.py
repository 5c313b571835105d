"""The host's side of the jobs on one box's control link."""

from __future__ import annotations

import errno
import itertools
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress

from boxwood.actors import futures
from boxwood.actors.errors import ActorCrashed, AskTimeout, BoxwoodError, guest_too_old
from boxwood.actors.host.box.connections import Connections
from boxwood.actors.host.box.job import OpenJob
from boxwood.actors.host.box.polling_inbox import PollingInbox
from boxwood.actors.host.box.services import Services, in_thread
from boxwood.actors.host.mail.timers import Timers
from boxwood.actors.host.pykka_runtime import Action, envelope
from boxwood.actors.job import GRACE_SECONDS, LATE_SECONDS, CommandDetached
from boxwood.transport import control
from boxwood.transport.answers import MAX_ANSWER_BYTES
from boxwood.transport.control import ERRORS, INPUT, OUTPUT
from boxwood.transport.exit import Exit
from boxwood.transport.framing import Frame, ProtocolError
from boxwood.transport.lanes import Lanes
from boxwood.transport.network import Dial, FromNetwork

# A guest that does not report a killed job in this time is not waited for.
_KILL_SECONDS = 3
_COMMAND_LANES = 3
_LANES = (
    (control.Run | control.Attach, _COMMAND_LANES),
    (control.Transfer | control.WatchFolder, 2),
    (control.MountAt, 1),
)
_FOR_CALLERS = (
    control.Run | control.Attach | control.ListCommands | control.FileCall | control.Transfer | control.WatchFolder
)

_News = control.Answer | control.Started | control.Overdue | control.Detached | control.Ended


class GuestJobs:
    """`begin`, `expose` and `in_use` are for any thread. All else runs on the cell's."""

    def __init__(
        self,
        name: str,
        services: Services,
        send: Callable[[Frame], None],
        inbox: PollingInbox,
        timers: Timers,
        bulk: socket.socket | None,
        level: int,
    ) -> None:
        self.level = level
        self.env = services.env
        self.user = services.user
        self.capacity_bytes = services.capacity_bytes
        self.send = send
        self.name = name
        self._free_bulk = bulk
        self._services = services
        self._inbox = inbox
        self._timers = timers
        self._lanes = Lanes(send, inbox)
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        self._open: dict[int, OpenJob] = {}
        self._draining: list[OpenJob] = []
        self._held: dict[OpenJob, Action] | None = None
        self._crash: ActorCrashed | None = None
        self.connections = Connections(self, services, self._lanes, inbox, timers)

    @property
    def in_use(self) -> bool:
        """A caller has a command, a file call, a transfer or a watch in progress, or has output left to read."""
        with self._lock:
            jobs = list(self._open.values())
        if any(job.for_caller and not job.over for job in jobs):
            return True
        return any(job.for_caller and self._has_output_left(job) for job in self._draining)

    def post(self, action: Action) -> None:
        self._inbox.put(envelope(action))

    def begin(self, job: control.Job, timeout: float | None = None) -> OpenJob:
        if job.level > self.level:
            raise guest_too_old(self.name, f"run a job of the kind {type(job).__name__}")
        lanes = next((count for kind, count in _LANES if isinstance(job, kind)), 0)
        with self._lock, ExitStack() as undo:
            if self._crash:
                raise ActorCrashed(*self._crash.args)
            job.job = next(self._numbers)
            begun = OpenJob(self, job.job, lanes)
            begun.for_caller = isinstance(job, _FOR_CALLERS)
            if isinstance(job, control.FileCall | control.ListCommands):
                begun.answer = bytearray()
            elif type(job) is control.Run:
                futures.fail(begun.started, guest_too_old(self.name, "tell a command's pid"))
            elif isinstance(job, control.Transfer) and job.kind == "upload" and (bulk := self._free_bulk):
                for each in (*begun.sockets, *begun.inner):
                    undo.enter_context(each)
                begun.sockets[INPUT].close()
                begun.sockets[INPUT] = bulk.dup()
                undo.pop_all()
                self._free_bulk, job.bulk = None, True
                begun.ended.add_done_callback(lambda ended: self._release_bulk(bulk, ended))
            self._open[job.job] = begun
            self.post(lambda: self.start(begun, job, timeout))
        return begun

    def expose(self, port: int) -> int:
        return self.connections.expose(port)

    def enroll(self, lanes: int) -> OpenJob:
        with self._lock:
            if self._crash:
                raise ActorCrashed(*self._crash.args)
            job = OpenJob(self, next(self._numbers), lanes)
            self._open[job.number] = job
        return job

    def equip(self) -> Future[None]:
        """Set up the mounts, the network and the account. The future may fail with a `BoxwoodError`."""
        services, steps = self._services, {}
        try:
            if network := self.connections.equip():
                steps["set up the network"] = network
            for path, read_only, serve in services.mounts:
                what = f"mount {path}"
                job = self.begin(control.MountAt(0, path, read_only), None)
                steps[what] = job.ended
                in_thread(serve, job.sockets[0])
            if self.user is not None and self.level >= control.FileCall.level:  # An older one refuses each call.
                what = f"make the account {self.user}"
                steps[what] = self.begin(control.FileCall(0, "add_user", "", self.user)).ended
        except BoxwoodError as error:
            return futures.failed(error)
        except (OSError, RuntimeError) as error:
            reason = os.strerror(error.errno or 0) if isinstance(error, OSError) else error
            return futures.failed(BoxwoodError(f"cannot {what}: {reason}"))

        def check(_: None) -> None:
            for what, ended in steps.items():
                if status := ended.result():
                    raise BoxwoodError(f"cannot {what}: {os.strerror(abs(status))}")

        return futures.forward(futures.all_of(steps.values()), Future(), check)

    def receive(self, frame: control.OfJobs) -> None:
        if isinstance(frame, control.Data | control.Ack):
            self._lanes.receive(frame)
        elif isinstance(frame, FromNetwork):
            self.connections.receive(frame)
        elif job := self._open.get(frame.job):
            self._hear(job, frame)
        else:
            what = "the end of" if isinstance(frame, control.Ended) else "on"
            raise ProtocolError(f"it reported {what} a job that it does not have")

    def hold(self) -> None:
        """The machine is being copied. New jobs wait here, where they can still be withdrawn."""
        self._held = {}

    def release(self) -> None:
        held, self._held = self._held or {}, None
        for start in held.values():
            start()

    def kill(self, job: OpenJob) -> None:
        if job.over or job.killed:
            return
        if self._held and self._held.pop(job, None):
            if job.overdue:
                futures.fail(job.ended, AskTimeout(f"{self.name} was being copied, so the command was not run"))
            self.withdraw(job, -signal.SIGKILL)
            return
        job.killed = True
        if not job.ended.done():
            self.send(control.Kill(job.number))
        self._later(job, _KILL_SECONDS, self._give_up)

    def steer(self, job: OpenJob, frame: control.Steering) -> None:
        if self._held and job in self._held:
            job.held_frames.append(frame)
        else:
            self.send(frame)

    def close(self, exit: Exit) -> None:
        with self._lock:
            self._crash = ActorCrashed(f"{self.name} ended during the call: {exit}", exit)
            jobs, self._open = list(self._open.values()), {}
        for job in jobs:
            self._forget(job)
            futures.fail(job.ended, ActorCrashed(*self._crash.args))
            for each in job.inner:
                each.close()
        for job in filter(self._has_output_left, self._draining):
            self._forget(job)
            job.truncated = True
        self._lanes.close()
        self.connections.close()

    def start(self, job: OpenJob, request: control.Job, timeout: float | None) -> None:
        if self._crash:
            return
        if job.unwanted:
            self.withdraw(job, -signal.SIGKILL)
            return
        if timeout is not None:
            self._later(job, timeout, self._time_out)
        if self._held is not None:
            self._held[job] = lambda: self.start(job, request, timeout)
            return
        if isinstance(request, control.MountAt | Dial):
            try:
                self._lanes.bridge(job.number, job.inner[0], sends=INPUT, receives=OUTPUT)
            except OSError as error:
                self.withdraw(job, error.errno or errno.EIO)
                return
        else:
            for lane, inner in enumerate(job.inner):
                if lane == INPUT:
                    self._lanes.source(job.number, lane, inner.detach())
                else:
                    self._lanes.sink(job.number, lane, inner.detach(), keep_reading=len(job.inner) == _COMMAND_LANES)
        for frame in (request, *job.held_frames):
            self.send(frame)

    def withdraw(self, job: OpenJob, status: int) -> None:
        """End a job that the guest has not heard of."""
        with self._lock:
            self._open.pop(job.number, None)
        for each in job.inner:
            each.close()
        self._forget(job)
        job.settle(status)

    def _hear(self, job: OpenJob, frame: _News) -> None:
        is_command = len(job.sockets) == _COMMAND_LANES
        match frame:
            case control.Answer() if job.answer is not None:
                if not (job.unwanted or job.over):
                    job.answer += frame.data[: MAX_ANSWER_BYTES + 1 - len(job.answer)]
                if frame.status is not None:
                    self._hear_end(job, frame.status)
                elif len(job.answer) > MAX_ANSWER_BYTES:
                    job.kill()
            case control.Ended():
                self._hear_end(job, frame.status)
            case control.Started() if is_command and not job.started.done():
                job.truncated = frame.truncated
                job.started.set_result(frame)
            case control.Overdue() if is_command:
                job.overdue = True
            case control.Detached() if is_command and job.started.done():
                self._hear_end(job, None)
            case _:
                raise ProtocolError(f"it sent {type(frame).__name__} out of turn")

    def _hear_end(self, job: OpenJob, status: int | None) -> None:
        """With no status, its command has been detached."""
        with self._lock:
            del self._open[job.number]
        if len(job.sockets) > 1 and status is not None:  # A mount's lanes, or a connection's, outlast its job.
            self._lanes.end(job.number, INPUT)
        for lane in (unfinished := self._unfinished(job)):
            self._lanes.expect_end(job.number, lane)
        if not unfinished:
            self._forget(job)
        self._draining = list(filter(self._has_output_left, [*self._draining, job]))
        if status is None:
            futures.fail(job.ended, CommandDetached())
        else:
            job.settle(status)

    def _forget(self, job: OpenJob) -> None:
        job.over = True
        if job.timer:
            job.timer.cancel()

    def _release_bulk(self, bulk: socket.socket, ended: Future[int]) -> None:
        if not ended.exception() and ended.result() == 0:
            self._free_bulk = bulk
        else:  # Unread bytes are left in it, so later uploads use their lanes. This also frees the sender.
            with suppress(OSError):
                bulk.shutdown(socket.SHUT_RDWR)

    def _later(self, job: OpenJob, seconds: float, action: Callable[[OpenJob], None], *, patient: bool = True) -> None:
        """In place of the job's earlier timer."""
        due = time.monotonic() + seconds

        def fire() -> None:
            if job.over or job.timer is not timer:
                return
            if patient and time.monotonic() > due + LATE_SECONDS:
                self._later(job, GRACE_SECONDS, action, patient=False)
            else:
                action(job)

        if job.timer:
            job.timer.cancel()
        job.timer = timer = self._timers.after(seconds, lambda: self.post(fire))

    def _time_out(self, job: OpenJob) -> None:
        job.overdue = True
        self.kill(job)

    def _give_up(self, job: OpenJob) -> None:
        unfinished = self._unfinished(job)
        if any(self._lanes.waits_for_reader(job.number, lane) for lane in unfinished):
            self._later(job, _KILL_SECONDS, self._give_up)
            return
        if not job.ended.done():
            self.send(control.Kill(job.number))  # The first only asks a transfer to end.
        job.truncated = bool(unfinished)
        self._lanes.end(job.number, INPUT)
        for lane in unfinished:
            self._lanes.abandon(job.number, lane)
        self._forget(job)
        job.settle(-signal.SIGKILL)
        job.answer = None if job.answer is None else bytearray()  # The job stays for as long as the guest likes.

    def _unfinished(self, job: OpenJob) -> list[int]:
        return [lane for lane in (OUTPUT, ERRORS) if self._lanes.is_unfinished(job.number, lane)]

    def _has_output_left(self, job: OpenJob) -> bool:
        return any(self._lanes.is_open(job.number, lane) for lane in range(OUTPUT, len(job.sockets)))
