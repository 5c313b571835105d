"""A tree, as inert values that are checked when they are made."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from boxwood.actors import checks
from boxwood.actors.actor import Actor, Box
from boxwood.actors.allow import RESERVED_PREFIX, Allow
from boxwood.actors.errors import BadMessage
from boxwood.actors.machine import Machine
from boxwood.actors.message import encode

Restart = Literal["permanent", "transient", "temporary"]
Strategy = Literal["one_for_one", "one_for_all", "rest_for_one"]
AutoShutdown = Literal["never", "any_significant", "all_significant"]
Keep = Literal["checkpoint", "machine"]

MAX_POOL_SIZE = 10_000
MAX_CONCURRENCY = 1_000
MAX_ACTIVE = 10_000


@dataclass(frozen=True)
class Backoff:
    """Wait `initial` seconds before a restart, and twice as long before each next one, up to `maximum`."""

    initial: float
    maximum: float

    def __post_init__(self) -> None:
        if checks.seconds("initial", self.initial) > checks.seconds("maximum", self.maximum):
            raise ValueError(f"maximum must be at least initial ({self.initial!r}), not {self.maximum!r}")


@dataclass(frozen=True, eq=False)
class WorkerDeclaration:
    """What `Child` and `Pool` have in common."""

    name: str
    cls: type
    _: KW_ONLY
    args: Sequence[Any] = field(default=(), repr=False)
    kwargs: Mapping[str, Any] | None = field(default=None, repr=False)
    restart: Restart = "permanent"
    significant: bool = False
    machine: Machine | None = None
    start_timeout: float = 60
    shutdown_timeout: float = 5
    handler_timeout: float | None = None
    mailbox_size: int = 10_000
    redeliver: int = 0
    allow: Allow | None = None
    concurrency: int = 1
    durable: bool = False

    def __post_init__(self) -> None:
        _check_name(self.name)
        try:
            self._check()
        except (TypeError, ValueError) as error:
            raise type(error)(f"{type(self).__name__} {self.name!r}: {error}") from None

    def _check(self) -> None:
        if not (isinstance(self.cls, type) and (issubclass(self.cls, Actor) or _is_pykka(self.cls))):
            raise TypeError(f"cls must be a subclass of Actor, Box or pykka.ThreadingActor, not {self.cls!r}")
        object.__setattr__(self, "args", checks.sequence("args", self.args))
        if self.kwargs is not None:
            checks.instance("kwargs", self.kwargs, Mapping)
        object.__setattr__(self, "kwargs", dict(self.kwargs or {}))
        checks.choice("restart", self.restart, Restart)
        checks.instance("significant", self.significant, bool)
        if self.significant and self.restart == "permanent":
            raise ValueError("significant=True needs restart='transient' or 'temporary', not 'permanent'")
        checks.seconds("start_timeout", self.start_timeout)
        checks.seconds("shutdown_timeout", self.shutdown_timeout, zero_ok=True)
        if self.handler_timeout is not None:
            checks.seconds("handler_timeout", self.handler_timeout)
        checks.count("mailbox_size", self.mailbox_size, minimum=1)
        checks.count("redeliver", self.redeliver, minimum=0)
        checks.count("concurrency", self.concurrency, minimum=1, maximum=MAX_CONCURRENCY)
        if self.concurrency > 1 and not issubclass(self.cls, Actor):
            raise ValueError("a pykka actor handles one message at a time, so concurrency must be 1")
        self._check_durable()
        self._check_arguments()
        if issubclass(self.cls, Box):
            self._check_box(self.cls)
        elif given := [option for option in ("machine", "allow") if getattr(self, option) is not None]:
            raise TypeError(f"{given[0]} is for a Box, and {self.cls.__name__} runs on the host")

    def _check_durable(self) -> None:
        checks.instance("durable", self.durable, bool)
        if self.durable and self.concurrency > 1:
            raise ValueError(
                "durable=True needs concurrency=1: handlers that run side by side share the actor's state, "
                "so the effects of one message could not be committed alone. Use a Pool or Keyed"
            )
        if self.durable and self.restart == "temporary":
            raise ValueError(
                "durable=True needs restart='permanent' or 'transient': "
                "a temporary child leaves the tree when it ends, and its stored mail would have no reader"
            )
        if self.durable and not issubclass(self.cls, Actor):
            raise ValueError("durable=True is not for a pykka actor, whose own ActorRef sends what cannot be stored")

    def _check_no_ports(self, sharers: str) -> None:
        machine = self.machine or getattr(self.cls, "machine", None)
        if isinstance(machine, Machine) and machine.network and machine.network.ports:
            raise ValueError(f"{sharers} cannot all publish the ports {machine.network.ports}")

    def _check_arguments(self) -> None:
        init = self.cls.__init__  # type: ignore[misc]
        try:
            signature = inspect.signature((lambda self: None) if init is object.__init__ else init)
            signature.bind(None, *self.args, **(self.kwargs or {}))
        except TypeError as error:
            raise TypeError(f"args and kwargs do not fit {self.cls.__name__}.__init__: {error}") from None

    def _check_box(self, cls: type[Box]) -> None:
        checks.instance("machine", cls.machine if self.machine is None else self.machine, Machine)
        if self.allow is not None:
            checks.instance("allow", self.allow, Allow)
        named = [(f"args[{i}]", value) for i, value in enumerate(self.args)]
        named += [(f"kwargs[{key!r}]", value) for key, value in (self.kwargs or {}).items()]
        try:
            for what, value in [*named, ("args", (self.args, self.kwargs))]:
                encode(value, what)
        except BadMessage as error:
            raise TypeError(f"{error}. A box's arguments must be data") from None


@dataclass(frozen=True, eq=False)
class Child(WorkerDeclaration):
    """One supervised actor or box. docs/supervision.md explains each option."""


@dataclass(frozen=True, eq=False)
class Pool(WorkerDeclaration):
    """`size` actors that take from one mailbox. The members are named `NAME.1`, `NAME.2` and so on.

    A crash with a message in hand is charged to that message, not to any restart budget.
    A member is replaced after `max_messages`, so 1 gives every message a pristine machine.
    """

    size: int
    _: KW_ONLY
    max_messages: int | None = None

    def _check(self) -> None:
        super()._check()
        checks.count("size", self.size, minimum=1, maximum=MAX_POOL_SIZE)
        checks.name("a member's name", member_names(self)[-1])
        if self.size > 1:
            self._check_no_ports(f"its {self.size} members")
        if self.max_messages is not None:
            checks.count("max_messages", self.max_messages, minimum=1)


@dataclass(frozen=True, eq=False)
class Keyed(Child):
    """An actor for each key, named `NAME/KEY`. docs/durable.md explains each option.

    It starts at its first message, and sleeps after `idle` seconds, or to stay within `max_active`.
    """

    _: KW_ONLY
    idle: float = 60
    max_active: int = 100
    keep: Keep = "checkpoint"

    def _check(self) -> None:
        super()._check()
        if "/" in self.name:
            raise ValueError("its name cannot contain '/', which sets it apart from a key")
        checks.name("the name of a key", f"{self.name}/1")
        checks.seconds("idle", self.idle, zero_ok=True)
        checks.count("max_active", self.max_active, minimum=1, maximum=MAX_ACTIVE)
        checks.choice("keep", self.keep, Keep)
        if not issubclass(self.cls, Actor):
            raise ValueError("a pykka actor has no checkpoint, so it would lose its state whenever it slept")
        if self.keep == "machine" and not issubclass(self.cls, Box):
            raise ValueError(f"keep='machine' is for a Box, and {self.cls.__name__} runs on the host")
        if self.significant:
            raise ValueError("it cannot be significant: a key that ends goes to sleep, so it never finishes")
        self._check_no_ports("its keys")


@dataclass(frozen=True, eq=False)
class Supervisor:
    """Starts its children in order, restarts them by `strategy`, and stops them in reverse.

    It gives up after more than `max_restarts` within `restart_window` seconds.
    """

    name: str
    children: Sequence[Declaration]
    _: KW_ONLY
    strategy: Strategy = "one_for_one"
    max_restarts: int = 3
    restart_window: float = 5
    auto_shutdown: AutoShutdown = "never"
    backoff: Backoff | None = None
    restart: Restart = "permanent"

    def __post_init__(self) -> None:
        _check_name(self.name)
        try:
            object.__setattr__(self, "children", checks.sequence("children", self.children))
            checks.choice("strategy", self.strategy, Strategy)
            checks.count("max_restarts", self.max_restarts, minimum=0)
            checks.seconds("restart_window", self.restart_window)
            checks.choice("auto_shutdown", self.auto_shutdown, AutoShutdown)
            checks.choice("restart", self.restart, Restart)
            if self.backoff is not None:
                checks.instance("backoff", self.backoff, Backoff)
            for child in self.children:
                check_fits(child, self)
            seen: set[str] = set()
            for name in _names(self):
                if name in seen:
                    raise ValueError(f"the name {name!r} is used twice; names are unique in the whole tree")
                seen.add(name)
            keyed = {each.name for each in walk(self) if isinstance(each, Keyed)}
            for name in seen if keyed else ():
                if "/" in name and (head := name.partition("/")[0]) in keyed:
                    raise ValueError(f"the name {name!r} is that of a key of {head}")
        except (TypeError, ValueError) as error:
            raise type(error)(f"Supervisor {self.name!r}: {error}") from None


Declaration = Child | Pool | Keyed | Supervisor


def check_fits(child: object, parent: Supervisor) -> None:
    if not isinstance(child, Declaration):
        raise TypeError(f"a child must be a Child, a Pool or a Supervisor, not {child!r}")
    if is_significant(child) and parent.auto_shutdown == "never":
        raise ValueError(
            f"{child.name!r} has significant=True, which needs auto_shutdown='any_significant' "
            "or 'all_significant', not 'never'"
        )


def is_significant(declaration: Declaration) -> bool:
    return not isinstance(declaration, Supervisor) and declaration.significant


def keeps_state(declaration: Declaration) -> bool:
    """Does it need the tree's own store, which one program owns at a time?"""
    return isinstance(declaration, Keyed) or (not isinstance(declaration, Supervisor) and declaration.durable)


def keeps_machines(declaration: Declaration) -> bool:
    return isinstance(declaration, Keyed) and declaration.keep == "machine"


def member_names(pool: Pool) -> list[str]:
    return [f"{pool.name}.{number}" for number in range(1, pool.size + 1)]


def walk(declaration: Declaration) -> Iterator[Declaration]:
    """The declaration and all below it, in starting order."""
    yield declaration
    if isinstance(declaration, Supervisor):
        for child in declaration.children:
            yield from walk(child)


def workers(declaration: Declaration) -> list[Child | Pool]:
    return [each for each in walk(declaration) if not isinstance(each, Supervisor)]


def _names(tree: Supervisor) -> Iterator[str]:
    for declaration in walk(tree):
        yield declaration.name
        if isinstance(declaration, Pool):
            yield from member_names(declaration)


def _check_name(name: object) -> None:
    if checks.name("name", name).startswith(RESERVED_PREFIX):
        raise ValueError(f"name cannot begin with {RESERVED_PREFIX!r}, as {name!r} does")


def _is_pykka(cls: type) -> bool:
    pykka = sys.modules.get("pykka")  # A guest has none.
    return pykka is not None and issubclass(cls, pykka.ThreadingActor)
