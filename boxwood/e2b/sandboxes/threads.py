"""Blocking calls, from the server's event loop."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


async def in_thread(call: Callable[[], T]) -> T:
    """Each call has a thread of its own. asyncio's pool has only a few, and an image's build in one delays the exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="boxwood-serve", daemon=True).start()
    return await asyncio.wrap_future(future)
