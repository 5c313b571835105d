"""Wakes when a stored timer is due, or a stored reply has expired. They cost no memory meanwhile."""

import math
import threading
import time
from collections.abc import Callable

from boxwood.actors.errors import BoxwoodError
from boxwood.actors.host.mail.timers import Timer, Timers
from boxwood.supervisors.durable.committer import Committer
from boxwood.supervisors.durable.database import Database
from boxwood.supervisors.durable.records import StoredMail, TimerId

# Stored times are those of the wall clock, which may be set while it sleeps.
_LONGEST_SLEEP_SECONDS = 60.0
_RETRY_SECONDS = 1.0


class Alarm:
    def __init__(
        self,
        timers: Timers,
        committer: Committer,
        must_wait: Callable[[str, TimerId], bool],
        deliver: Callable[[StoredMail], None],
    ) -> None:
        self._timers, self._committer, self._must_wait, self._deliver = timers, committer, must_wait, deliver
        self._lock = threading.Lock()
        self._due = math.inf
        self._timer: Timer | None = None

    def ring_by(self, due: float) -> None:
        now = time.time()
        with self._lock:
            if (due := min(due, now + _LONGEST_SLEEP_SECONDS)) < self._due:
                if self._timer:
                    self._timer.cancel()
                self._due, self._timer = due, self._timers.after(max(0, due - now), self._ring)

    def close(self) -> None:
        with self._lock:
            self._due = -math.inf
            if self._timer:
                self._timer.cancel()

    def _ring(self) -> None:
        with self._lock:
            if self._due == -math.inf:
                return
            self._due = math.inf
        self._committer.submit(self._fire, self._conclude, "refuse")

    def _fire(self, database: Database) -> tuple[list[StoredMail], float]:
        fired = database.fire_timers(self._must_wait)
        database.drop_old_replies()
        return fired, min((each for each in database.next_due() if each is not None), default=math.inf)

    def _conclude(self, outcome: tuple[list[StoredMail], float] | BoxwoodError) -> None:
        fired, due = ([], time.time() + _RETRY_SECONDS) if isinstance(outcome, BoxwoodError) else outcome
        self.ring_by(due)
        for stored in fired:
            self._deliver(stored)
