"""Ways to settle, combine and cancel futures when several threads may race to do so."""

import asyncio
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import contextmanager
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")


def resolve(future: Future[T], value: T) -> None:
    """Set the result, unless the future is already settled."""
    try:  # noqa: SIM105 - on the path of every message, where `suppress` costs three calls
        future.set_result(value)
    except InvalidStateError:
        pass


def fail(future: Future[Any], error: BaseException) -> None:
    """Set the error, unless the future is already settled."""
    try:  # noqa: SIM105
        future.set_exception(error)
    except InvalidStateError:
        pass


def resolved(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future


def failed(error: BaseException) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_exception(error)
    return future


def uncancellable() -> Future[Any]:
    """For work that goes on whatever its caller does. A guest that could cancel a request would escape its quota."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def capture(future: Future[T], compute: Callable[[], T]) -> None:
    """Settle `future` with what `compute` returns or raises."""
    try:
        value = compute()
    except BaseException as error:
        fail(future, error)
    else:
        resolve(future, value)


def forward(source: Future[T], target: Future[U], convert: Callable[[T], U]) -> Future[U]:
    """Settle `target` as `source` settles, with its result passed through `convert`."""
    source.add_done_callback(lambda done: capture(target, lambda: convert(done.result())))
    return target


def in_background(compute: Callable[[], T]) -> Future[T]:
    """Run `compute` on a thread that does not keep the interpreter alive."""
    future: Future[T] = uncancellable()
    threading.Thread(target=capture, args=(future, compute), name="boxwood-background", daemon=True).start()
    return future


def all_of(futures: Iterable[Future[Any]]) -> Future[None]:
    """Resolves once every one of `futures` has settled, in whichever way."""
    everything: Future[None] = Future()
    waiting = [*futures, resolved(None)]
    left = len(waiting)
    lock = threading.Lock()

    def count_down(_: Future[Any]) -> None:
        nonlocal left
        with lock:
            left -= 1
            if left:
                return
        resolve(everything, None)

    for future in waiting:
        future.add_done_callback(count_down)
    return everything


async def settled(future: Future[Any], timeout: float | None = None) -> bool:
    """Wait until it has settled, in whichever way. False at `timeout`. Cancelling this leaves the future as it is."""
    if not future.done():
        await asyncio.wait([asyncio.wrap_future(all_of([future]))], timeout=timeout)
    return future.done()


class _Cancellation:
    """What is to be done if the task that awaits one blocking call is cancelled."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._callbacks: list[Callable[[], object]] | None = []

    @property
    def cancelled(self) -> bool:
        return self._callbacks is None

    def add(self, callback: Callable[[], object]) -> None:
        with self._lock:
            if self._callbacks is not None:
                self._callbacks.append(callback)
                return
        callback()

    def remove(self, callback: Callable[[], object]) -> None:
        with self._lock:
            if self._callbacks is not None:
                self._callbacks.remove(callback)

    def cancel(self) -> None:
        with self._lock:
            callbacks, self._callbacks = self._callbacks or [], None
        for callback in reversed(callbacks):
            callback()


class _Current(threading.local):
    cancellation: _Cancellation | None = None


_current = _Current()


async def off_the_loop(call: Callable[[], T]) -> T:
    """Run a blocking call, and pass on the task's cancellation to it, through `on_cancel` and `wait_for`.

    Each has its own thread, since asyncio's executor would run only a few at once.
    """
    cancellation = _Cancellation()

    def run() -> T:
        _current.cancellation = cancellation
        return call()

    try:
        return await asyncio.wrap_future(in_background(run))
    except asyncio.CancelledError:
        cancellation.cancel()
        raise


@contextmanager
def on_cancel(callback: Callable[[], object]) -> Iterator[None]:
    """Under `off_the_loop`, call `callback` if the task is cancelled by the block's end. It must not block."""
    undo_on_cancel(callback)
    try:
        yield
    finally:
        if _current.cancellation:
            _current.cancellation.remove(callback)


def undo_on_cancel(callback: Callable[[], object]) -> None:
    """Like `on_cancel`, until the task has the call's result. It is for what nobody else could end."""
    if _current.cancellation:
        _current.cancellation.add(callback)


def check_cancelled() -> None:
    """Under `off_the_loop`, raise `CancelledError` if the task has been cancelled."""
    if _current.cancellation and _current.cancellation.cancelled:
        raise CancelledError


def wait_for(future: Future[T], timeout: float | None = None) -> T:
    """`future.result(timeout)`, but a cancelled `off_the_loop` gets `CancelledError`. The future is left as it is."""
    if timeout is not None and timeout > threading.TIMEOUT_MAX:
        timeout = None
    if _current.cancellation is None:
        return future.result(timeout)
    first: Future[bool] = Future()
    with on_cancel(lambda: resolve(first, False)):
        future.add_done_callback(lambda _: resolve(first, True))
        if not first.result(timeout):
            raise CancelledError
    return future.result()
