"""Starts something slow on a thread, so that the server answers meanwhile."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from typing import Generic, TypeVar

from boxwood.agents.blocking import in_background
from boxwood.agents.text import excerpt
from boxwood.mcp.tool import Progress

T = TypeVar("T")

log = logging.getLogger("boxwood.mcp")


class BackgroundStart(Generic[T]):
    """`start` leaves its clean-up on the stack that it is given. If it fails, the next `get` tries again."""

    def __init__(self, what: str, start: Callable[[ExitStack], T]) -> None:
        self._what = what
        self._start = start
        self._attempt: Future[tuple[T, ExitStack]] | None = None

    def begin(self) -> Future[tuple[T, ExitStack]]:
        if self._attempt is None or (self._attempt.done() and self._attempt.exception()):
            self._attempt = in_background(self._try)
        return self._attempt

    async def get(self, progress: Progress) -> T:
        attempt = self.begin()
        if not attempt.done():
            progress.report(f"Starting {self._what}. Building an image, the first time, can take some minutes")
            await asyncio.wrap_future(attempt)
            progress.report("Running")
        return attempt.result()[0]

    def discard(self, started: T) -> None:
        """Have the next `get` start another, unless that has been done already."""
        if (current := self._started()) and current[0] is started:
            self._attempt = None
            in_background(current[1].close)

    def close(self) -> None:
        """It does not wait for a start that is under way, which Boxwood ends when the program exits."""
        if current := self._started():
            current[1].close()

    def _started(self) -> tuple[T, ExitStack] | None:
        attempt = self._attempt
        return attempt.result() if attempt and attempt.done() and not attempt.exception() else None

    def _try(self) -> tuple[T, ExitStack]:
        with ExitStack() as stack:
            try:
                return self._start(stack), stack.pop_all()
            except Exception as error:
                log.warning("%s did not start: %s", self._what, excerpt(error, 2000))
                raise
