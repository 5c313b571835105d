"""A future that is cheap enough to make for every message. It is the only use of `Future`'s private names."""

import _thread
from concurrent.futures import Future
from concurrent.futures._base import PENDING
from typing import Any, TypeVar

T = TypeVar("T")


class _Condition(_thread.RLock):  # type: ignore[misc]
    """As much of `threading.Condition` as `Future` uses, in one object where that has nine, and entered in C."""

    _sleepers: tuple[_thread.LockType, ...] = ()

    def wait(self, timeout: float | None = None) -> None:
        sleeper = _thread.allocate_lock()
        sleeper.acquire()
        self._sleepers += (sleeper,)
        held = self._release_save()  # type: ignore[attr-defined]
        try:
            sleeper.acquire(True, -1 if timeout is None else max(timeout, 0))
        finally:
            self._acquire_restore(held)  # type: ignore[attr-defined]
            if self._sleepers:
                self._sleepers = tuple(each for each in self._sleepers if each is not sleeper)

    def notify_all(self) -> None:
        if sleepers := self._sleepers:
            self._sleepers = ()
            for sleeper in sleepers:
                sleeper.release()


class LightFuture(Future[T]):
    """It behaves as any other, in `concurrent.futures.wait` and `asyncio.wrap_future` too."""

    def __init__(self) -> None:
        self._condition: Any = _Condition()
        self._state = PENDING
        self._result = self._exception = None
        self._waiters = []
        self._done_callbacks: list[Any] = []
