"""A delivery that the host can name while it is in hand, to let its stream go on or to give it up."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from boxwood.transport.frames import Abandon, Credit
from boxwood.transport.limits import STREAM_WINDOW_BYTES, STREAM_WINDOW_ITEMS

T = TypeVar("T")


class Assignment:
    """`steer` is for any thread. The rest is for the thread or the task that runs the handler."""

    abandoned = False
    #: The coroutine or generator of its handler, if that is `async`.
    awaitable: Any = None
    # Each pair has one writer, so sending an item takes no lock.
    _sent_items = _sent_bytes = 0
    _read_items = _read_bytes = 0
    # Wakes a generator that waits for its reader.
    _wake: Callable[[], object] | None = None
    _cancellable: asyncio.Task[Any] | None = None

    def __init__(self, number: int, send_item: Callable[[int, bytes], None]) -> None:
        self.number = number
        self._send_item = send_item
        self._lock = threading.Lock()

    def steer(self, frame: Credit | Abandon) -> None:
        with self._lock:
            if isinstance(frame, Credit):
                self._read_items += frame.items
                self._read_bytes += frame.bytes
            elif not self.abandoned:
                self.abandoned = True
                if task := self._cancellable:
                    _call_soon(task.get_loop(), self._cancel)
            if wake := self._wake:
                self._wake = None
                wake()

    def send(self, item: bytes) -> None:
        self._sent_items += 1
        self._sent_bytes += len(item)
        self._send_item(self.number, item)

    def must_wait(self) -> bool:
        """Is the reader a whole window behind?"""
        full = (
            self._sent_items - self._read_items >= STREAM_WINDOW_ITEMS
            or self._sent_bytes - self._read_bytes >= STREAM_WINDOW_BYTES
        )
        return full and not self.abandoned

    def wait(self) -> None:
        steered = threading.Semaphore(0)
        while self._will_wake(steered.release):
            steered.acquire()

    async def wait_async(self) -> None:
        steered, loop = asyncio.Event(), asyncio.get_running_loop()
        while self._will_wake(lambda: _call_soon(loop, steered.set)):
            await steered.wait()
            steered.clear()

    async def cancellably(self, work: Awaitable[T], if_cancelled: T) -> T:
        """Await `work`, and cancel it if the caller gives up. Any other cancellation is passed on."""
        with self._lock:
            self._cancellable = task = asyncio.current_task()
            assert task is not None
            if self.abandoned:
                _call_soon(task.get_loop(), self._cancel)
        try:
            return await work
        except asyncio.CancelledError:
            if not self.abandoned:
                raise
            task.uncancel()
            return if_cancelled
        finally:
            self._cancellable = None

    def shield(self) -> None:
        """Its generator is about to be closed. A cancellation that is still on its way would cut its cleanup short."""
        self._cancellable = None

    def _will_wake(self, wake: Callable[[], object]) -> bool:
        """False if it need not wait. Otherwise the next `steer` calls `wake`."""
        with self._lock:
            self._wake = wake if self.must_wait() else None
            return self._wake is not None

    def _cancel(self) -> None:
        if self._cancellable:
            self._cancellable.cancel()


class Assignments:
    """Those in hand, by number. The host's word about one may come before its handler begins, or after it ends."""

    def __init__(self, send_item: Callable[[int, bytes], None]) -> None:
        self._send_item = send_item
        self._lock = threading.Lock()
        self._by_number: dict[int, Assignment] = {}
        self._last_begun = -1

    def begin(self, number: int) -> Assignment:
        with self._lock:
            self._last_begun = number
            return self._get(number)

    def end(self, assignment: Assignment) -> None:
        self._by_number.pop(assignment.number, None)

    def find(self, number: int) -> Assignment | None:
        return self._by_number.get(number)

    def steer(self, frame: Credit | Abandon) -> None:
        with self._lock:
            assignment = self._get(frame.number) if frame.number > self._last_begun else self.find(frame.number)
        if assignment:
            assignment.steer(frame)

    def abandon_all(self) -> None:
        for number in list(self._by_number):
            self.steer(Abandon(number))

    def _get(self, number: int) -> Assignment:
        return self._by_number.get(number) or self._by_number.setdefault(number, Assignment(number, self._send_item))


def _call_soon(loop: asyncio.AbstractEventLoop, action: Callable[[], object]) -> None:
    with suppress(RuntimeError):  # The actor has ended, and its loop is closed.
        loop.call_soon_threadsafe(action)
