"""Finds the handler for a delivery, runs it, and turns what it gives into the answer."""

import functools
from collections.abc import AsyncIterable, Callable
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from boxwood.actors import crash
from boxwood.actors.calls.assignment import Assignment
from boxwood.actors.calls.items import Items
from boxwood.actors.calls.methods import Method, is_async, methods_of
from boxwood.actors.errors import BadMessage, Rejected
from boxwood.actors.hook_loop import HookLoop
from boxwood.actors.message import decode, encode
from boxwood.actors.signatures import parameter_decoder
from boxwood.transport.frames import Assign, Deliver, Delivery, Done, Down, Invoke, Published, Refusal, Wants
from boxwood.transport.limits import LARGE_BYTES
from boxwood.transport.text import clip

NO_REPLY = Done()

_CANCELLED = Done(Refusal("Rejected", "its caller cancelled it"))
_HOOKS = {Deliver: "on_receive", Invoke: "on_receive", Published: "on_event", Down: "on_down"}
_GENERATORS = (GeneratorType, AsyncGeneratorType)


class Handlers:
    """What a handler raises is passed on, as a crash, unless it is `Rejected` or its method `raises` it.

    A delivery loses a large payload once that is decoded, to leave room for the handler.
    """

    actor: Any
    _last_hook: object = None
    _last_is_async = False

    def __init__(self, cls: Any) -> None:
        self._messages = parameter_decoder(cls.on_receive, 1)
        self._events = parameter_decoder(cls.on_event, 2)
        self._methods = methods_of(cls)
        self._plain_methods: dict[str | None, Method] = {
            name: method for name, method in self._methods.items() if method.is_plain
        }

    def is_async(self, delivery: Delivery) -> bool:
        if type(delivery) is Invoke and delivery.method is not None:
            return delivery.method in self._methods and self._methods[delivery.method].is_async
        hook = getattr(self.actor, _HOOKS[type(delivery)])
        if hook != self._last_hook:  # An actor may replace its hooks, and to inspect one is slow.
            self._last_hook, self._last_is_async = hook, is_async(hook)
        return self._last_is_async

    def group(self, orders: list[Assign]) -> list[tuple[bool, list[Assign]]]:
        """Splits them where the handlers change between plain and `async`. Each part comes with True if `async`."""
        parts: list[tuple[bool, list[Assign]]] = []
        last_handler: object = None
        for order in orders:
            delivery = order.delivery
            if (handler := (type(delivery) is Invoke and delivery.method) or type(delivery)) != last_handler:
                last_handler, are_async = handler, self.is_async(delivery)
                if not parts or parts[-1][0] != are_async:
                    parts.append((are_async, []))
            parts[-1][1].append(order)
        return parts

    def run_plainly(self, delivery: Delivery, loop: HookLoop, assignment: Assignment | None = None) -> Done:
        """A short cut through `run` for most messages. Under emulation it saves an eighth of an ask's time."""
        if type(delivery) is Deliver:
            method, hook, replies = None, self.actor.on_receive, delivery.wants_reply
        elif (
            type(delivery) is Invoke
            and (method := self._plain_methods.get(delivery.method))
            and delivery.wants == "reply"
        ):
            hook, replies = method.function, True
        else:
            return self.run(delivery, loop, assignment)
        try:
            if method:
                args = (self.actor, *method.decode_in_order(delivery.payload))
            else:
                args = (decode(self._messages, delivery.payload),)
        except BadMessage as error:
            return self._bad_message(error)
        if len(delivery.payload) >= LARGE_BYTES:
            delivery.payload = b""
        try:
            result = loop.call(hook, *args)
            del args
            if type(result) in _GENERATORS:
                return self._drain(result, loop, Items("reply" if replies else "nothing", assignment))
        except Exception as error:
            return _refusal(error, method)
        return self._reply(result) if replies else NO_REPLY

    def run(self, delivery: Delivery, loop: HookLoop, assignment: Assignment | None = None) -> Done:
        try:
            call, method, wants = self._bind(delivery)
        except BadMessage as error:
            return self._bad_message(error)
        try:
            result = loop.call(call)
            del call  # Its message and the encoded reply may each be a quarter of a machine's memory.
            if type(result) in _GENERATORS or wants == "items" or (method and method.streams):
                return self._drain(_items_of(result, method), loop, Items(wants, assignment))
        except Exception as error:
            return _refusal(error, method)
        return NO_REPLY if wants == "nothing" else self._reply(result)

    async def run_async(self, delivery: Delivery, assignment: Assignment) -> Done:
        try:
            call, method, wants = self._bind(delivery)
        except BadMessage as error:
            return self._bad_message(error)

        async def work() -> Done:
            if type(result := call()) is CoroutineType:
                assignment.awaitable = result
                result = await result
            if type(result) in _GENERATORS or wants == "items":
                items, sink = _items_of(result, method), Items(wants, assignment)
                return self._done(await sink.drain_async(_asynchronously(items)))
            return NO_REPLY if wants == "nothing" else self._reply(result)

        try:
            return await (assignment.cancellably(work(), _CANCELLED) if method and method.cancellable else work())
        except Exception as error:
            return _refusal(error, method)

    def _bind(self, delivery: Delivery) -> tuple[Callable[[], Any], Method | None, Wants]:
        actor = self.actor
        if type(delivery) is Down:
            return functools.partial(actor.on_down, delivery.name, delivery.exit), None, "nothing"
        assert not isinstance(delivery, Down)
        payload = delivery.payload
        if len(delivery.payload) >= LARGE_BYTES:
            delivery.payload = b""
        if type(delivery) is Deliver:
            call = functools.partial(actor.on_receive, decode(self._messages, payload))
            return call, None, "reply" if delivery.wants_reply else "nothing"
        if type(delivery) is Published:
            return functools.partial(actor.on_event, delivery.topic, decode(self._events, payload)), None, "nothing"
        assert type(delivery) is Invoke
        if delivery.method is None:
            return functools.partial(actor.on_receive, decode(self._messages, payload)), None, delivery.wants
        if (method := self._methods.get(delivery.method)) is None:
            exposed = ", ".join(self._methods) or "none"
            raise BadMessage(f"there is no exposed method {delivery.method!r}; {type(actor).__name__} has: {exposed}")
        return method.decode_call(actor, payload), method, delivery.wants

    def _drain(self, items: Any, loop: HookLoop, sink: Items) -> Done:
        return self._done(loop.call(sink.drain_async if isinstance(items, AsyncIterable) else sink.drain, items))

    def _reply(self, result: object) -> Done:
        try:
            return Done(encode(result, "the reply"))
        except BadMessage as error:
            return self._bad_message(error)

    def _done(self, outcome: bytes | BadMessage) -> Done:
        return Done(outcome) if isinstance(outcome, bytes) else self._bad_message(outcome)

    def _bad_message(self, error: BadMessage) -> Done:
        return Done(Refusal("BadMessage", clip(f"at {self.actor._boxwood.name}, {error}")))


def _items_of(result: Any, method: Method | None) -> Any:
    """To one who asks for a stream, what a handler simply returns is the only item."""
    return result if type(result) in _GENERATORS or (method and method.streams) else [result]


def _asynchronously(items: Any) -> AsyncIterable[Any]:
    async def each() -> Any:
        for item in items:
            yield item

    return items if isinstance(items, AsyncIterable) else each()


def _refusal(error: Exception, method: Method | None) -> Done:
    if isinstance(error, Rejected):
        return Done(Refusal("Rejected", clip(str(error))))
    if method and isinstance(error, method.raises):
        return Done(Refusal("Rejected", crash.summarize(error)))
    raise error
