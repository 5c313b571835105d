"""The threads on which an actor's plain handlers run side by side."""

import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from operator import length_hint

from boxwood.actors.hook_loop import HookLoop
from boxwood.transport.frames import Assign

_Run = Callable[[Assign, HookLoop], None]

# Handlers are quick if they take no longer than this, on average over at most so many.
_QUICK_SECONDS, _SAMPLE = 0.0006, 8
# Once they have proved slow, so many batches go by before they are tried again.
_BATCHES_BETWEEN_TRIALS = 8


class _Shift:
    """One thread's time with a batch. That thread releases the two locks."""

    def __init__(self, first: Assign, rest: Iterator[Assign], run: _Run) -> None:
        self.order: Assign | None = first
        self.rest, self.run = rest, run
        self.is_in_charge = True
        self.begun, self.ended = threading.Lock(), threading.Lock()
        self.begun.acquire()
        self.ended.acquire()


_Inbox = queue.SimpleQueue[_Shift | None]


class Threads:
    """One thread hands out the work. There are never many more threads than handlers under way.

    A switch of threads costs more than a quick handler, so one thread is put in charge of a whole batch. Meanwhile
    `begin` waits for the interpreter's lock, which it gets when a handler blocks or runs for long. It then puts
    another thread in charge of the rest. Writing an answer frees that lock too, so at first `begin` keeps away from
    it, for as long as the handlers are quick.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._idle: list[_Inbox] = []
        self._all: list[_Inbox] = []
        self._busy: dict[threading.Thread, _Shift] = {}
        self._batches_until_trial = 0

    def begin(self, orders: list[Assign], run: _Run) -> None:
        """Returns once each has begun, so that handlers begin in the order of their messages."""
        rest = iter(orders)
        self._batches_until_trial -= 1
        for first in rest:
            inbox = self._idle.pop() if self._idle else self._new_thread()
            shift, left, waking_at = _Shift(first, rest, run), length_hint(rest), time.monotonic()
            inbox.put(shift)
            while left and self._batches_until_trial < 0:
                count = min(left, _SAMPLE)
                waking_at = time.monotonic() + count * _QUICK_SECONDS
                if shift.ended.acquire(timeout=count * _QUICK_SECONDS):
                    return
                if (now_left := length_hint(rest)) > left - count:
                    self._batches_until_trial = _BATCHES_BETWEEN_TRIALS
                elif not now_left:
                    break
                else:
                    left = now_left
            shift.begun.acquire()
            # After so long, the lock may have been taken by force, from a handler that was just about to begin.
            # So wait until the thread stays with one.
            if time.monotonic() - waking_at >= (interval := sys.getswitchinterval()):
                while (now_left := length_hint(rest)) < left and not shift.ended.acquire(timeout=interval):
                    left = now_left
            shift.is_in_charge = False

    def running(self, number: int) -> threading.Thread | None:
        for thread, shift in self._busy.copy().items():
            if (order := shift.order) and order.number == number:
                return thread
        return None

    def close(self) -> None:
        for inbox in self._all:
            inbox.put(None)

    def _new_thread(self) -> _Inbox:
        self._all.append(inbox := _Inbox())
        threading.Thread(target=self._serve, args=[inbox], name=f"boxwood:{self._name}", daemon=True).start()
        return inbox

    def _serve(self, inbox: _Inbox) -> None:
        loop, thread = HookLoop(), threading.current_thread()
        while shift := inbox.get():
            self._busy[thread] = shift
            shift.begun.release()
            while shift.order is not None:
                shift.run(shift.order, loop)
                shift.order = next(shift.rest, None) if shift.is_in_charge else None
            self._idle.append(inbox)
            self._busy.pop(thread).ended.release()
            del shift
        loop.close()
