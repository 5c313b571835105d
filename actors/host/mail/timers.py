"""One thread for all of a system's timers and deadlines."""

import heapq
import itertools
import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from boxwood.actors import futures

_LONGEST_SLEEP_SECONDS = 3600
_SMALLEST_COMPACTION = 1024
# While a deadline is pending the clock is read this often, so a much longer gap means that the program stood still.
_TICK_SECONDS = 0.1
_PAUSE_SECONDS = 0.3

log = logging.getLogger("boxwood")


class Timer:
    __slots__ = ("action",)

    def __init__(self, action: Callable[[], object]) -> None:
        self.action: Callable[[], object] | None = action

    @property
    def cancelled(self) -> bool:
        """One that has fired can still be cancelled, for the sake of an action that is carried out elsewhere."""
        return self.action is None

    def cancel(self) -> None:
        self.action = None


class _Heap:
    def __init__(self) -> None:
        self._entries: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._compact_at = _SMALLEST_COMPACTION

    def push(self, due: float, timer: Timer) -> None:
        # Nearly every timer is an ask's, and is cancelled long before it is due.
        if len(self._entries) >= self._compact_at:
            self._entries = [entry for entry in self._entries if entry[2].action]
            heapq.heapify(self._entries)
            self._compact_at = max(_SMALLEST_COMPACTION, 2 * len(self._entries))
        heapq.heappush(self._entries, (due, next(self._order), timer))

    def first_due(self) -> float:
        while self._entries and self._entries[0][2].action is None:
            heapq.heappop(self._entries)
        return self._entries[0][0] if self._entries else math.inf

    def pop(self) -> Timer:
        return heapq.heappop(self._entries)[2]


class Timers:
    """Actions run on the timers' thread, in order of their times, and must not block."""

    def __init__(
        self, clock: Callable[[], float] = time.monotonic, cpu_clock: Callable[[], float] = time.process_time
    ) -> None:
        self._clock, self._cpu_clock = clock, cpu_clock
        self._timers, self._deadlines = _Heap(), _Heap()
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._wakes_at = math.inf
        self._closed = False
        self._ticking = False
        self._read_at, self._cpu_at = clock(), cpu_clock()
        self._paused_seconds = 0.0
        self._thread = threading.Thread(target=self._run, name="boxwood-timers", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def after(self, seconds: float, action: Callable[[], object]) -> Timer:
        timer = Timer(action)
        due = self._clock() + seconds
        with self._lock:
            self._timers.push(due, timer)
            self._wake_by(due)
        return timer

    def deadline(self, seconds: float, action: Callable[[], object]) -> Timer:
        """Like `after`, for an action that blames someone. Time for which the program is paused does not count."""
        timer = Timer(action)
        with self._lock:
            now = self._now()
            self._deadlines.push(now - self._paused_seconds + seconds, timer)
            self._ticking = True
            self._wake_by(now + min(seconds, _TICK_SECONDS))
        return timer

    def resolve_within(self, seconds: float, future: Future[None]) -> Future[None]:
        """Resolve `future` at a deadline, unless it has settled by then. Gives it back."""
        timer = self.deadline(seconds, lambda: futures.resolve(future, None))
        future.add_done_callback(lambda _: timer.cancel())
        return future

    def running_time(self) -> float:
        """The clock that deadlines go by."""
        with self._lock:
            return self._now() - self._paused_seconds

    def run_due(self) -> None:
        while True:
            with self._lock:
                wait, heap = self._first(self._now())
                if wait > 0:
                    return
                action = heap.pop().action
            try:
                if action:
                    action()
            except BaseException:  # It may have run the callbacks of a user's future.
                log.exception("a timer failed")

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._changed.notify()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        while True:
            self.run_due()
            with self._lock:
                if self._closed:
                    return
                now, self._cpu_at = self._now(), self._cpu_clock()
                self._ticking = self._deadlines.first_due() < math.inf
                wait = min(self._first(now)[0], _TICK_SECONDS if self._ticking else _LONGEST_SLEEP_SECONDS)
                self._wakes_at = now + wait
                self._changed.wait(wait)

    def _first(self, now: float) -> tuple[float, _Heap]:
        timer, deadline = self._timers.first_due(), self._deadlines.first_due() + self._paused_seconds
        return (timer - now, self._timers) if timer <= deadline else (deadline - now, self._deadlines)

    def _now(self) -> float:
        now = self._clock()
        if self._ticking and (gap := now - self._read_at) > _PAUSE_SECONDS:
            # A thread that kept the interpreter's lock leaves a gap too, but it used the processor.
            cpu = self._cpu_clock()
            self._paused_seconds += max(0, gap - (cpu - self._cpu_at))
            self._cpu_at = cpu
        self._read_at = now
        return now

    def _wake_by(self, due: float) -> None:
        if due < self._wakes_at:
            self._wakes_at = due
            self._changed.notify()
