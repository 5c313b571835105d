"""Calls an actor's hooks, plain or `async`, one at a time on one thread."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from boxwood.actors import futures

T = TypeVar("T")


class _Current(threading.local):
    in_hook = False
    hook_task: asyncio.Task[Any] | None = None


_current = _Current()


def hook_blocks() -> bool:
    """Would blocking this thread hold up a hook?"""
    return _current.in_hook


def hook_awaits() -> bool:
    """Would suspending this task hold up a hook? A task that the hook spawned may be in the background."""
    return _current.hook_task is not None and _current.hook_task is asyncio.current_task()


class HookLoop:
    """Has an event loop only once a hook has needed one."""

    def __init__(self) -> None:
        self._runner: asyncio.Runner | None = None

    def call(self, hook: Callable[..., Any], *args: Any) -> Any:
        _current.in_hook = True
        try:
            result = hook(*args)
            if result is not None and inspect.iscoroutine(result):
                self._runner = self._runner or asyncio.Runner()
                return self._runner.get_loop().run_until_complete(_as_hook(result))
            return result
        finally:
            _current.in_hook = False

    def idle(self, wait: Callable[[], T]) -> T:
        """Call `wait`, which blocks, while tasks that hooks left behind carry on."""
        if self._runner is None:
            return wait()
        loop = self._runner.get_loop()
        return loop.run_until_complete(asyncio.wrap_future(futures.in_background(wait), loop=loop))

    def close(self) -> None:
        """Cancel the tasks that are left."""
        if self._runner is not None:
            self._runner.close()


async def _as_hook(hook: Awaitable[T]) -> T:
    _current.hook_task = asyncio.current_task()
    try:
        return await hook
    finally:
        _current.hook_task = None
