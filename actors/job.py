"""Work in a guest, as the thread that asked for it sees it."""

import math
import socket
import time
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Protocol

from boxwood.actors.errors import BoxwoodError
from boxwood.transport import control

#: A deadline that is noticed this much too late may mean that the program was paused.
LATE_SECONDS = 0.25
#: What came meanwhile is then given so long to be read, before anything is judged.
GRACE_SECONDS = 1.0

_LONGEST_POLL_SECONDS = 3600


class Job(Protocol):
    """The host's end of some work in a guest."""

    #: A socket for each lane: its input, its output and, for a command, its errors.
    sockets: list[socket.socket]
    #: What a job that has no lanes has answered. It is whole when the job has ended.
    answer: bytearray | None
    #: For a command. It never settles if the command could not be started.
    started: Future[control.Started]
    #: Its status, `ActorCrashed` or `CommandDetached`.
    ended: Future[int]
    timed_out: bool
    #: Some of its output never came.
    truncated: bool

    def kill(self) -> None: ...

    def steer(self, frame: control.Steering) -> None:
        """Send it, under this job's number. Raises `NotAllowed` for a frame that is above the guest's level."""


class Guest(Protocol):
    """One incarnation's machine."""

    env: Mapping[str, str]
    #: That of its `Machine`.
    user: control.User
    #: More than its disk and its memory hold together cannot be an honest download.
    capacity_bytes: int
    #: Its protocol level.
    level: int

    @property
    def in_use(self) -> bool:
        """A caller has a job in progress, so it must not be put to sleep."""

    def begin(self, job: control.Job, timeout: float | None = None) -> Job:
        """Raises `NotAllowed` for a job that is above its level."""

    def expose(self, port: int) -> int: ...


class CommandDetached(BoxwoodError):
    def __init__(self, text: str = "the command was detached from this Process; attach(pid) gives a new one") -> None:
        super().__init__(text)


class SourceFailed(Exception):
    """Carries an error of the caller's own file, which could otherwise pass for one of a job's streams."""


class Deadline:
    def __init__(self, timeout: float | None) -> None:
        self._due = math.inf if timeout is None else time.monotonic() + timeout
        self._checked = time.monotonic()
        self._extended = False

    def left(self) -> float:
        return min(max(0, self._due - time.monotonic()), _LONGEST_POLL_SECONDS)

    def check(self, *, busy: bool = False) -> None:
        """Raises `TimeoutError` when it has passed. While output is still coming, there is a moment more."""
        now, before = time.monotonic(), self._checked
        self._checked = now
        if now > max(self._due, before) + LATE_SECONDS and not self._extended:
            self._due, self._extended = now + GRACE_SECONDS, True
        if now >= self._due + (GRACE_SECONDS if busy else 0):
            raise TimeoutError
