"""Runs a coroutine for a caller that blocks, and a blocking call for a coroutine."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

T = TypeVar("T")

# Python notices a signal that comes just as a wait begins only when that wait ends.
_LOOK_FOR_SIGNALS_SECONDS = 0.1


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    if not _loop_is_running():
        # With a factory, the runner leaves alone the loop that an actor's thread keeps for its async hooks.
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            return runner.run(coroutine)
    abandoned: Future[None] = Future()
    with ThreadPoolExecutor(1) as thread:
        try:
            running = thread.submit(asyncio.run, _unless(abandoned, coroutine))
            while not wait([running], _LOOK_FOR_SIGNALS_SECONDS).done:
                pass
            return running.result()
        finally:
            abandoned.set_result(None)  # After Ctrl-C it would otherwise run to its end, and be waited for.


async def _unless(abandoned: Future[None], coroutine: Coroutine[Any, Any, T]) -> T:
    task = asyncio.ensure_future(coroutine)
    asyncio.wrap_future(abandoned).add_done_callback(lambda _: task.cancel())
    return await task


def _loop_is_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def on_a_thread(call: Callable[[], T]) -> asyncio.Future[T]:
    """Each call has its own thread, since asyncio's executor would run only a few at once."""
    return asyncio.wrap_future(in_background(call))


def in_background(call: Callable[[], T]) -> Future[T]:
    """The program's exit does not wait for it."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome
