"""The classes that users subclass."""

from __future__ import annotations

import itertools
from typing import Any, ClassVar, Protocol, TypeVar, cast, overload

from boxwood.actors import checks
from boxwood.actors.calls.sender import Sender
from boxwood.actors.context import Context
from boxwood.actors.errors import BoxwoodError, Rejected
from boxwood.actors.hook_loop import hook_blocks
from boxwood.actors.machine import Machine
from boxwood.actors.message import decode, decoder_for, encode
from boxwood.actors.ref import Ref
from boxwood.transport import requests
from boxwood.transport.exit import Exit

T = TypeVar("T")
D = TypeVar("D")


class ActorsContext(Context, Protocol):
    def ref(self, name: str) -> Ref:
        """On the host, a `BoxRef` for a box."""


class Binding:
    """Ties one incarnation of an actor to its system."""

    def __init__(self, name: str, context: ActorsContext, system: Any = None) -> None:
        self.name = name
        self.context = context
        self.system = system
        self.stop_code: int | None = None
        self.handles = itertools.count()


class Cancellable:
    """A timer or a monitor."""

    def __init__(self, context: Context, handle: int) -> None:
        self._context = context
        self._handle = handle

    def cancel(self) -> None:
        """Make sure that it does not fire. A monitor's notice is taken back even if already queued."""
        self._context.call(requests.Cancel(self._handle)).result()


class _Key:
    """Gives way to an attribute that an actor's own code sets."""

    def __get__(self, actor: Actor | None, owner: type) -> str:
        if actor is None or "/" not in actor.name:
            raise AttributeError(f"this {owner.__name__} has no key, since it is not declared with Keyed")
        return actor.name.partition("/")[2]


class Actor:
    """Trusted code on a thread of the host.

    Every hook may be `def` or `async def`. `__init__` and the hooks run one at a time on the actor's own thread,
    unless its `Child` has `concurrency`. Any exception from them but `Rejected` is a crash.
    """

    name: str
    #: Under `Keyed`, what follows the first slash of its name.
    key: str = cast(str, _Key())
    #: Who sent or published what is being handled. None if it came from outside the tree.
    sender: str | None = cast("str | None", Sender())
    #: The `System` that runs this actor. A box has none.
    system: Any

    _boxwood: Binding | None = None

    def on_start(self) -> Any:
        """Set up. The actor counts as started, and its next sibling starts, when this returns."""

    def on_ready(self) -> Any:
        """Begin work of the actor's own. Runs after `on_start` and before any message."""

    def on_receive(self, message: Any) -> Any:
        """Handle a message, decoded by this parameter's annotation. What is returned answers an ask."""
        raise Rejected(f"{type(self).__name__} has no on_receive")

    def on_event(self, topic: str, data: Any) -> Any:
        """Handle an event on a subscribed topic. `data` is decoded by its annotation."""
        raise Rejected(f"{type(self).__name__} has no on_event")

    def on_down(self, name: str, exit: Exit) -> Any:
        """Hear that a monitored actor has ended."""

    def on_stop(self) -> Any:
        """Clean up on an orderly stop. Not called after a crash."""

    def ref(self, name: str) -> Ref:
        """The address of another actor, for messages that have this one as their `sender`."""
        return _binding(self).context.ref(name)

    def publish(self, topic: str, data: object = None) -> None:
        """Send an event to every subscriber of `topic`."""
        _call(self, requests.Publish(checks.name("topic", topic), encode(data, "the event")))

    def subscribe(self, pattern: str) -> None:
        """Get events whose topic matches a shell-style pattern, from now on and across restarts."""
        _call(self, requests.Subscribe(checks.name("pattern", pattern)))

    def unsubscribe(self, pattern: str) -> None:
        """Undo `subscribe(pattern)`. Events already in the mailbox still arrive."""
        _call(self, requests.Unsubscribe(checks.name("pattern", pattern)))

    def send_after(self, seconds: float, message: object) -> Cancellable:
        """Tell this actor `message` later. The timer ends with this incarnation, unless the actor is durable."""
        binding, delay = _binding(self), checks.seconds("seconds", seconds, zero_ok=True)
        handle = next(binding.handles)
        _call(self, requests.SetTimer(handle, delay, encode(message)))
        return Cancellable(binding.context, handle)

    def monitor(self, name: str) -> Cancellable:
        """Have `on_down` called once, when `name` next ends, or at once if it has finished."""
        binding = _binding(self)
        handle = next(binding.handles)
        _call(self, requests.Monitor(handle, checks.name("an actor's name", name)))
        return Cancellable(binding.context, handle)

    def link(self, name: str) -> None:
        """End with the same cause when `name` next ends, unless that cause is `normal`."""
        _call(self, requests.LinkTo(checks.name("an actor's name", name)))

    def checkpoint(self, value: object) -> None:
        """Store a value for later incarnations. It is on the host's disk when this returns.

        In a durable actor's handler, it is stored together with the outcome of the message.
        """
        _call(self, requests.SaveCheckpoint(encode(value, "the checkpoint")))

    @overload  # With `Any` for None, a caller who knows that there is a checkpoint need not prove it.
    def last_checkpoint(self, type: type[T], default: None = None) -> T | Any: ...
    @overload
    def last_checkpoint(self, type: type[T], default: T | D) -> T | D: ...
    @overload
    def last_checkpoint(self, type: Any = ..., default: Any = ...) -> Any: ...
    def last_checkpoint(self, type: Any = Any, default: Any = None) -> Any:
        """The value last given to `checkpoint`, decoded as `type`, or `default` if there is none."""
        payload = _call(self, requests.LoadCheckpoint())
        return decode(decoder_for(type), payload, "the checkpoint") if payload else default

    def stop(self, code: int = 0) -> None:
        """Exit cleanly, once the running hook returns."""
        _binding(self).stop_code = checks.count("code", code, minimum=0, maximum=255)
        if not hook_blocks():
            _call(self, requests.StopSelf())


class Box(Actor):
    """An actor that runs as root inside its own VM, which `machine` describes.

    Its module is imported again in the guest. A class from a notebook, a prompt or a function is pickled instead.
    """

    machine: ClassVar[Machine] = Machine()

    def on_restore(self) -> Any:
        """Runs in place of `__init__`, `on_start` and `on_ready` when this actor carries on from a snapshot or a fork.

        Timers, monitors, links and subscriptions are not copied, so this is the place to set them again.
        """


def _binding(actor: Actor) -> Binding:
    if actor._boxwood is None:
        raise BoxwoodError(f"this {type(actor).__name__} is not running: declare it as a Child of a tree")
    return actor._boxwood


def _call(actor: Actor, request: requests.Request) -> bytes:
    return _binding(actor).context.call(request).result()
