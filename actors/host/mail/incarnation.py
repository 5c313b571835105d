"""One life of an actor, as those who hold its address see it. The cell that runs it fits this protocol."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

from boxwood.actors.host.mail.spans import Handling
from boxwood.actors.host.reporting.report import Decision
from boxwood.actors.job import Guest
from boxwood.transport.exit import Exit


class Incarnation(Protocol):
    """`Cell` explains each member."""

    thread: threading.Thread
    lock: threading.RLock
    ready: Future[Exit | None]
    started_at: float | None
    stopping: bool
    exit: Exit | None
    exited: Future[Exit]
    retired: bool
    replaced: bool
    incident: str | None
    pid: int | None
    node: str | None
    guest: Guest | None

    @property
    def handling(self) -> Handling | None: ...

    def kill(self, exit: Exit) -> None: ...

    def shut_down(self, *, drain: bool) -> None: ...

    def replace(self) -> None: ...

    def after_listening(self, judge: Callable[[], object]) -> None: ...

    def file_report(self, decision: Decision) -> None: ...
