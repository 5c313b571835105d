"""Ways to settle and combine futures when several threads may race to do so."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, InvalidStateError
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
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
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
