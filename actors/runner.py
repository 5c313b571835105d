"""Takes one incarnation of an actor through its hooks, the same way on the host and in a guest."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import FrameType
from typing import Any, Protocol

from boxwood.actors import crash
from boxwood.actors.actor import Actor, Binding, Box
from boxwood.actors.calls import sender
from boxwood.actors.calls.assignment import Assignment, Assignments
from boxwood.actors.calls.handlers import NO_REPLY, Handlers
from boxwood.actors.calls.threads import Threads
from boxwood.actors.errors import Rejected
from boxwood.actors.hook_loop import HookLoop
from boxwood.transport.frames import Assign, Deliver, Delivery, Done, Finished, Invoke, Refusal, Stop
from boxwood.transport.requests import StopSelf
from boxwood.transport.text import clip

Around = Callable[[], AbstractContextManager[object]]


class Owner(Protocol):
    """Whoever feeds a runner its deliveries, and hears how far it has got."""

    def started(self) -> None:
        """`on_start` has returned."""

    def done(self, done: Done) -> None:
        """`on_ready`, or the hook for a delivery, has returned."""

    def item(self, number: int, payload: bytes) -> None:
        """The handler of an assigned delivery has yielded. Like the two below, it comes on any thread."""

    def handled(self, number: int, outcome: bytes | Refusal) -> None:
        """A handler that ran beside others has returned."""

    def crashed(self, number: int, finished: Finished) -> None:
        """A handler that ran beside others has raised, which ends the actor."""


class Runner:
    """Each method gives `Finished` if the incarnation is over, and None if it goes on. None raises."""

    def __init__(self, binding: Binding, owner: Owner) -> None:
        self.loop = HookLoop()
        self._binding = binding
        self._owner = owner
        self.assignments = Assignments(owner.item)
        self._threads = Threads(binding.name)

    def start(self, cls: type[Actor], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Finished | None:
        try:
            self._handlers = Handlers(cls)
            # Bound before `__init__`, which therefore need not call `super()` and may use `self.ref`.
            self.actor = self._handlers.actor = actor = cls.__new__(cls)
            actor._boxwood = self._binding
            actor.name = self._binding.name
            if self._binding.system is not None:
                actor.system = self._binding.system
            self.loop.call(lambda: cls.__init__(actor, *args, **kwargs))
            self.loop.call(actor.on_start)
            self._owner.started()
            if self._binding.stop_code is None:
                self.loop.call(actor.on_ready)
            return self._conclude(NO_REPLY)
        except BaseException as error:
            return crash.describe(error)

    def resume(self, name: str) -> Finished | None:
        """Carry on as a copy of the box that this was."""
        try:
            assert isinstance(self.actor, Box)
            self.actor.name = self._binding.name = name
            self.actor.sender = None
            self.assignments = Assignments(self._owner.item)  # The new cell numbers them afresh.
            self.loop.call(self.actor.on_restore)
            self._owner.started()
            return self._conclude(NO_REPLY)
        except BaseException as error:
            return crash.describe(error)

    def handle(self, delivery: Delivery | Stop | Callable[[Any], Done]) -> Finished | None:
        """Run the hook for a delivery. A callable is called with the actor, as if it were a hook."""
        try:
            if type(delivery) is Deliver or type(delivery) is Invoke:
                self.actor.sender = delivery.sender
                return self._conclude(self._handlers.run_plainly(delivery, self.loop))
            if type(delivery) is Stop:
                return self._stop()
            if callable(delivery):
                return self._conclude(self._call_with_actor(delivery))
            self.actor.sender = getattr(delivery, "sender", None)
            return self._conclude(self._handlers.run(delivery, self.loop))  # type: ignore[arg-type]
        except BaseException as error:
            return crash.describe(error)

    def assign(self, order: Assign, around: Around | None = None) -> Finished | None:
        """Like `handle`, but a concurrent handler is only begun. It runs within `around()`, wherever that is."""
        if order.concurrent:
            return self.begin([order], around)
        delivery, assignment = order.delivery, self.assignments.begin(order.number)
        try:
            self.actor.sender = getattr(delivery, "sender", None)
            with (around or nullcontext)():
                if self._handlers.is_async(delivery):
                    done = self.loop.call(self._handlers.run_async, delivery, assignment)
                else:
                    done = self._handlers.run(delivery, self.loop, assignment)
            self.assignments.end(assignment)
            return self._conclude(done)
        except BaseException as error:
            return crash.describe(error)

    def begin(self, orders: list[Assign], around: Around | None = None) -> Finished | None:
        """Begin concurrent handlers, in order."""
        try:
            vars(self.actor).pop("sender", None)
            for are_async, alike in self._handlers.group(orders):
                if are_async:
                    self.loop.begin(
                        self._run_as_task(each.delivery, self.assignments.begin(each.number), around) for each in alike
                    )
                    continue
                for order in alike:
                    if type(order.delivery) is Invoke and order.delivery.cancellable:  # The host steers no other.
                        self.assignments.begin(order.number)
                self._threads.begin(alike, self._run_on_thread if around is None else partial(self._run_within, around))
        except BaseException as error:
            return crash.describe(error)
        return None

    def whereabouts(self, number: int | None, frame: FrameType | None) -> str | None:
        """Where the handler of that assignment is, or else the hook on the actor's own thread, which is at `frame`."""
        if number is not None:
            assignment = self.assignments.find(number)
            if thread := self._threads.running(number):
                frame = crash.frame_of(thread)
            if thread or assignment:
                return crash.whereabouts(frame, assignment and assignment.awaitable)
        return crash.whereabouts(frame, self.loop.hook_task and self.loop.hook_task.get_coro())

    def idle(self, ready: Callable[[], object]) -> Finished | None:
        """See `HookLoop.idle`. What a task raises out of the event loop, as `sys.exit` does, is a crash."""
        try:
            self.loop.idle(ready)
        except BaseException as error:
            return crash.describe(error)
        return None

    def close(self) -> None:
        self.loop.close()
        self._threads.close()
        vars(self).pop("actor", None)
        vars(self).pop("_handlers", None)

    def _call_with_actor(self, function: Callable[[Any], Done]) -> Done:
        try:
            done: Done = self.loop.call(function, self.actor)
        except Rejected as rejection:
            return Done(Refusal("Rejected", clip(str(rejection))))
        return done

    async def _run_as_task(self, delivery: Delivery, assignment: Assignment, around: Around | None) -> None:
        try:
            sender.current.set(getattr(delivery, "sender", None))
            with (around or nullcontext)():
                done = await self._handlers.run_async(delivery, assignment)
                self._conclude_beside_others(assignment.number, assignment, done)
        except BaseException as error:
            self._owner.crashed(assignment.number, crash.describe(error))

    def _run_on_thread(self, order: Assign, loop: HookLoop) -> None:
        number, delivery = order.number, order.delivery
        try:
            sender.current.set(getattr(delivery, "sender", None))
            assignment = self.assignments.find(number) if type(delivery) is Invoke else None
            self._conclude_beside_others(number, assignment, self._handlers.run_plainly(delivery, loop, assignment))
        except BaseException as error:
            self._owner.crashed(number, crash.describe(error))

    def _run_within(self, around: Around, order: Assign, loop: HookLoop) -> None:
        with around():
            self._run_on_thread(order, loop)

    def _conclude_beside_others(self, number: int, assignment: Assignment | None, done: Done) -> None:
        if assignment:
            self.assignments.end(assignment)
        if self._binding.stop_code is not None:  # It stops once the others have returned too.
            self._binding.context.call(StopSelf())
        self._owner.handled(number, done.outcome)

    def _conclude(self, done: Done) -> Finished | None:
        if self._binding.stop_code is None:
            self._owner.done(done)
            return None
        # As in OTP, a handler that stops its actor has cleaned up by the time its asker hears back.
        try:
            return self._stop()
        finally:
            self._owner.done(Done(done.outcome, last=True))

    def _stop(self) -> Finished:
        code = self._binding.stop_code
        self.actor.sender = None
        self.loop.call(self.actor.on_stop)
        return Finished("shutdown") if code is None else Finished("normal", code)
