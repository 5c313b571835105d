"""The ways to wait for an ask's reply."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from boxwood.actors import futures
from boxwood.actors.context import Context
from boxwood.actors.errors import BoxwoodError
from boxwood.actors.light_future import LightFuture


class _Reply(LightFuture[Any]):
    def __init__(self, answer: Future[bytes], context: Context | None, convert: Callable[[bytes], Any]) -> None:
        """With a `context`, it can be cancelled only if that can still withdraw its message."""
        LightFuture.__init__(self)
        self._pending: tuple[Future[bytes], Context | None] | None = (answer, context)
        self._convert = convert
        answer.add_done_callback(self._follow)

    def cancel(self) -> bool:
        if pending := self._pending:
            answer, context = pending
            if context.withdraw(answer) if context else answer.cancel():
                super().cancel()
        return self.cancelled()

    def _follow(self, answer: Future[bytes]) -> None:
        self._pending = None
        try:
            try:
                value = self._convert(answer.result())
            except BaseException as error:
                if answer.cancelled():
                    super().cancel()
                    self.set_running_or_notify_cancel()  # Wakes `concurrent.futures.wait`.
                else:
                    futures.fail(self, error)
            else:
                futures.resolve(self, value)
        except (SystemExit, asyncio.CancelledError):  # It would crash whichever actor's thread this is.
            logging.getLogger("boxwood").exception("a callback of a future failed")


def wait(answer: Future[bytes]) -> bytes:
    try:
        return answer.result()
    except BaseException:
        answer.cancel()  # After a Ctrl-C, say, its message must not stay in the mailbox.
        raise


def submit(
    context: Context, ask: Callable[[], Future[bytes]], convert: Callable[[bytes], Any], *, cancellable: bool = False
) -> Future[Any]:
    """A future of the converted reply, once the message is in its mailbox.

    Unless it is `cancellable`, it can be cancelled only while the message is still there.
    """
    try:
        answer = ask()
    except BoxwoodError as error:
        return futures.failed(error)
    try:
        context.wait_for_room(answer)
    except BaseException:
        answer.cancel()
        raise
    return _Reply(answer, None if cancellable else context, convert)
