"""One thread for all of a system's deadlines."""

import heapq
import itertools
import logging
import threading
import time
from collections.abc import Callable

_LONGEST_SLEEP_SECONDS = 3600
_SMALLEST_COMPACTION = 1024

log = logging.getLogger("boxwood")


class Timer:
    __slots__ = ("action",)

    def __init__(self, action: Callable[[], object]) -> None:
        self.action: Callable[[], object] | None = action

    def cancel(self) -> None:
        self.action = None


class Timers:
    """Actions run on the timers' thread, in order of their times, and must not block."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._compact_at = _SMALLEST_COMPACTION
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._wakes_at = float("inf")
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="boxwood-timers", daemon=True)
        self._thread.start()

    def after(self, seconds: float, action: Callable[[], object]) -> Timer:
        timer = Timer(action)
        due = time.monotonic() + seconds
        with self._lock:
            # Nearly every timer is an ask's, and is cancelled long before it is due.
            if len(self._heap) >= self._compact_at:
                self._heap = [entry for entry in self._heap if entry[2].action]
                heapq.heapify(self._heap)
                self._compact_at = max(_SMALLEST_COMPACTION, 2 * len(self._heap))
            heapq.heappush(self._heap, (due, next(self._order), timer))
            if due < self._wakes_at:
                self._wakes_at = due
                self._changed.notify()
        return timer

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _run(self) -> None:
        while timer := self._next_due():
            try:
                if action := timer.action:
                    action()
            except Exception:
                log.exception("a timer failed")
            timer = action = None

    def _next_due(self) -> Timer | None:
        with self._lock:
            while not self._closed:
                now = time.monotonic()
                if self._heap and (self._heap[0][0] <= now or not self._heap[0][2].action):
                    return heapq.heappop(self._heap)[2]
                self._wakes_at = min(self._heap[0][0] if self._heap else float("inf"), now + _LONGEST_SLEEP_SECONDS)
                self._changed.wait(self._wakes_at - now)
        return None
