"""One job on a box's control link, as the host sees it."""

from __future__ import annotations

import signal
import socket
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Protocol

from boxwood.actors import futures
from boxwood.actors.errors import guest_too_old
from boxwood.actors.host.mail.timers import Timer
from boxwood.actors.host.pykka_runtime import Action
from boxwood.transport import control
from boxwood.transport.framing import Frame


class Jobs(Protocol):
    """All of a box's jobs. `post`, `begin` and `enroll` are for any thread, and the rest for the cell's."""

    name: str
    level: int
    send: Callable[[Frame], None]

    def post(self, action: Action) -> None:
        """Run it on the cell's thread."""

    def begin(self, job: control.Job, timeout: float | None = None) -> OpenJob: ...

    def enroll(self, lanes: int) -> OpenJob:
        """Number a job that the guest has not heard of yet. Raises `ActorCrashed` once the box has ended."""

    def start(self, job: OpenJob, request: control.Job, timeout: float | None) -> None: ...

    def withdraw(self, job: OpenJob, status: int) -> None: ...

    def kill(self, job: OpenJob) -> None: ...

    def steer(self, job: OpenJob, frame: control.Steering) -> None: ...


class OpenJob:
    def __init__(self, jobs: Jobs, number: int, lanes: int) -> None:
        self.number = number
        self.ended: Future[int] = Future()
        self.started: Future[control.Started] = Future()
        #: What has come of it, for a job that is answered.
        self.answer: bytearray | None = None
        #: Unlike a mount or a connection, which belongs to the machine.
        self.for_caller = False
        self.timed_out = False
        self.truncated = False
        #: Set at once by the thread that asks, so that a job which is still queued never starts.
        self.unwanted = False
        self.overdue = False
        self.killed = False
        #: It has ended, and all of its output has come.
        self.over = False
        #: What is to follow its request, which waits while the machine is copied.
        self.held_frames: list[Frame] = []
        self.timer: Timer | None = None
        with ExitStack() as undo:
            pairs = [[undo.enter_context(end) for end in socket.socketpair()] for _ in range(lanes)]
            undo.pop_all()
        self.sockets = [pair[0] for pair in pairs]
        self.inner = [pair[1] for pair in pairs]
        self._jobs = jobs

    def kill(self) -> None:
        if not (self.over or self.unwanted):
            self.unwanted = True
            self._jobs.post(lambda: self._jobs.kill(self))

    def settle(self, status: int) -> None:
        if not self.ended.done():
            # One that ended by itself was in time, however late that is heard.
            self.timed_out = self.overdue and status == -signal.SIGKILL
            futures.resolve(self.ended, status)

    def steer(self, frame: control.Steering) -> None:
        if frame.level > self._jobs.level:
            raise guest_too_old(self._jobs.name, "signal or detach a command")
        frame.job = self.number
        self._jobs.post(lambda: self._jobs.steer(self, frame))
