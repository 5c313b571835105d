"""Calls an actor's hooks, plain or `async`, one at a time on one thread."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import suppress
from types import CoroutineType
from typing import Any, TypeVar

T = TypeVar("T")


class _Current(threading.local):
    in_hook = False

    def __init__(self) -> None:
        self.hook_tasks: set[asyncio.Task[Any] | None] = set()


_current = _Current()


def hook_blocks() -> bool:
    """Would blocking this thread hold up a hook?"""
    return _current.in_hook


def hook_awaits() -> bool:
    """Would suspending this task hold up a hook? A task that the hook spawned may be in the background."""
    return bool(_current.hook_tasks) and asyncio.current_task() in _current.hook_tasks


class HookLoop:
    """Has an event loop only once a hook has needed one."""

    def __init__(self) -> None:
        self._runner: asyncio.Runner | None = None
        self.has_loop = False
        self._hook_task: asyncio.Task[Any] | None = None
        self._cancelled = False
        self._idling: asyncio.Future[None] | None = None

    def call(self, hook: Callable[..., Any], *args: Any) -> Any:
        _current.in_hook = True
        try:
            result = hook(*args)
            if type(result) is CoroutineType:
                return self._loop().run_until_complete(self._as_hook(result))
            return result
        finally:
            _current.in_hook = False

    def begin(self, hooks: Iterable[Coroutine[Any, Any, None]]) -> None:
        """Run each `async` hook in turn up to its first wait. They go on beside any others, in `idle`."""
        loop, tasks = self._loop(), _current.hook_tasks
        for hook in hooks:
            tasks.add(task := loop.create_task(hook))
            task.add_done_callback(tasks.discard)
        loop.call_soon(loop.stop)
        loop.run_forever()

    def idle(self, ready: Callable[[], object]) -> None:
        """Run the tasks that hooks left behind until `ready()`. Whoever makes that true calls `wake`."""
        assert self._runner is not None
        loop = self._runner.get_loop()
        try:
            while True:
                self._idling = woken = loop.create_future()  # Before looking, or a `wake` could be missed.
                if ready():
                    return
                loop.run_until_complete(woken)
        finally:
            self._idling = None

    def wake(self) -> None:
        """From any thread."""
        if woken := self._idling:
            with suppress(RuntimeError):  # Its loop has just been closed.
                woken.get_loop().call_soon_threadsafe(_set, woken)

    @property
    def hook_task(self) -> asyncio.Task[Any] | None:
        """The `async` hook that is running."""
        return self._hook_task

    def cancel(self) -> None:
        """From any thread: cancel the `async` hook that is running, or else the next."""
        self._cancelled = True
        if task := self._hook_task:
            with suppress(RuntimeError):  # It has just ended, and its loop is closed.
                task.get_loop().call_soon_threadsafe(task.cancel)

    def close(self) -> None:
        """Cancel the tasks that are left."""
        if self._runner is not None:
            with suppress(SystemExit, KeyboardInterrupt):  # From a task. The actor has already ended.
                self._runner.close()

    def _loop(self) -> asyncio.AbstractEventLoop:
        if self._runner is None:
            self._runner, self.has_loop = asyncio.Runner(), True
        return self._runner.get_loop()

    async def _as_hook(self, hook: Awaitable[T]) -> T:
        self._hook_task = task = asyncio.current_task()
        _current.hook_tasks.add(task)
        if task and self._cancelled:
            task.cancel()
        try:
            return await hook
        finally:
            self._hook_task = None
            _current.hook_tasks.discard(task)


def _set(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)
