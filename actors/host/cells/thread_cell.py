"""The cell of a host actor, whose hooks run on the cell's own thread."""

from __future__ import annotations

import copy
import functools
import logging
import queue
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import msgspec

from boxwood.actors import crash
from boxwood.actors.actor import Actor, Binding
from boxwood.actors.host.cells.host_context import HostContext
from boxwood.actors.host.cells.worker import Turn, Worker, WorkerOptions
from boxwood.actors.host.mail.address import Address
from boxwood.actors.host.mail.router import Router
from boxwood.actors.host.pykka_runtime import Inbox, PykkaEnvelope
from boxwood.actors.host.reporting.excerpt import Excerpt
from boxwood.actors.runner import Runner
from boxwood.transport.exit import Exit, is_clean
from boxwood.transport.frames import Abandon, Credit, Deliver, Delivery, Finished, Invoke, Published, Stop
from boxwood.transport.limits import LARGE_BYTES


class _Current(threading.local):
    #: The context of the actor whose thread this is.
    context: HostContext | None = None


current = _Current()


class _IdlingInbox:
    """Keeps the actor's event loop, if it has one, turning while the cell waits."""

    def __init__(self) -> None:
        self._posted: queue.SimpleQueue[PykkaEnvelope] = queue.SimpleQueue()
        self.runner: Runner | None = None
        self.on_crash: Callable[[Finished], None] | None = None

    def put(self, posted: PykkaEnvelope, /) -> None:
        self._posted.put(posted)
        if runner := self.runner:
            runner.loop.wake()

    def get(self) -> PykkaEnvelope:
        runner, on_crash = self.runner, self.on_crash
        if runner and on_crash and runner.loop.has_loop and (finished := runner.idle(self._posted.qsize)):
            on_crash(finished)
        return self._posted.get()

    def empty(self) -> bool:
        return self._posted.empty()


class ThreadCell(Worker):
    def __init__(
        self,
        router: Router,
        address: Address,
        options: WorkerOptions,
        cls: type[Actor],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        system: object,
    ) -> None:
        self._inbox = _IdlingInbox()
        super().__init__(router, address, options)
        self._recipe = (cls, args, kwargs)
        self._runner = self._inbox.runner = Runner(Binding(address.name, self.context, system), self)
        self._inbox.on_crash = self._conclude
        self._hooks, self._assignments = self._runner.loop, self._runner.assignments
        self._in_hook = False

    def make_inbox(self) -> Inbox:
        return self._inbox

    def on_start(self) -> None:
        current.context = self.context
        cls, args, kwargs = self._recipe
        if not self.exit:
            self.time_start()
            self._in_hook = True
            self._conclude(self._runner.start(cls, _afresh(tuple(args)), _afresh(dict(kwargs))))
            self.work()

    def work(self) -> None:
        while turn := self.take():
            self._in_hook = True
            delivery = turn.letter.delivery if turn.letter.size < LARGE_BYTES else self._hand_over(turn)
            if not callable(delivery) and (order := self.assign(turn, delivery)):
                finished = self._runner.assign(order, functools.partial(self._within, turn))
            elif turn.handling:
                with turn.handling.current():
                    finished = self._runner.handle(delivery)
            else:
                finished = self._runner.handle(delivery)
            self._conclude(finished)
        if self.stopping and not (self.exit or self.overdue or self.in_hand):
            self._in_hook = True
            self._conclude(self._runner.handle(Stop()))

    def steer(self, frame: Credit | Abandon) -> None:
        self._assignments.steer(frame)

    def crashed(self, number: int, finished: Finished) -> None:
        with self.lock:
            if self.exit or self.overdue:
                return
            self.overdue, self.culprit = True, number
        self.end(finished.as_exit())

    def kill(self, exit: Exit) -> None:
        busy, runner = self._in_hook or bool(self.in_hand), self._inbox.runner
        if runner and busy and not self.exit and threading.current_thread() is not self.thread:
            number = next(iter(list(self.in_hand)), None) if self.culprit is None else self.culprit
            self.stuck_at = runner.whereabouts(number, crash.frame_of(self.thread))
            if exit.cause == "timeout" and self.overdue:
                exit = msgspec.structs.replace(exit, traceback=self.stuck_at)
            # A clean exit means that it was still starting when it was told to stop, which is no fault.
            if self._in_hook and not (self._hooks.hook_task or is_clean(exit)):
                text = "is in a hook, and a thread cannot be killed: it counts as dead and can send nothing more"
                self._log(logging.WARNING, text)
        self.end(exit)
        self._hooks.cancel()  # Only now, or the cancellation would be taken for the cause.

    def release(self, exit: Exit) -> None:
        super().release(exit)
        self._assignments.abandon_all()  # Frees the handlers that wait for a reader.

    def _hand_over(self, turn: Turn) -> Delivery | Callable[[Any], Any]:
        """A copy of a large delivery, for the runner to empty. The letter keeps the payload only if it may need it."""
        letter, delivery = turn.letter, turn.letter.delivery
        if not isinstance(delivery, Deliver | Published | Invoke):
            return delivery
        if letter.attempts >= self.options.redeliver and not turn.source.mailbox.is_durable:
            letter.excerpt = Excerpt(delivery.payload, self.router.secrecy.with_environment())
            letter.delivery = msgspec.structs.replace(delivery, payload=b"")
        return copy.copy(delivery)

    @contextmanager
    def _within(self, turn: Turn) -> Iterator[None]:
        current.context = self.context
        with turn.handling.current() if turn.handling else nullcontext():
            yield

    def on_last(self) -> None:
        self._runner.close()
        self._inbox.runner = None
        del self._runner  # The address keeps its last cell, but need not keep the actor.

    def _conclude(self, finished: Finished | None) -> None:
        self._in_hook = False
        if finished:
            self.end(finished.as_exit())


def _afresh(value: Any) -> Any:
    """Copy plain data, so that no incarnation sees another's changes. Live objects are shared."""
    kind = type(value)
    if kind in (list, tuple, set):
        return kind(map(_afresh, value))
    if kind is dict:
        return {key: _afresh(item) for key, item in value.items()}
    if kind is bytearray:
        return value.copy()
    if isinstance(value, msgspec.Struct):
        value = copy.copy(value)
        for name in value.__struct_fields__:
            msgspec.structs.force_setattr(value, name, _afresh(getattr(value, name)))
    return value
