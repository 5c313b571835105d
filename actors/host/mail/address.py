"""All that belongs to a name rather than to one incarnation."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Literal, NamedTuple, Protocol

import msgspec

from boxwood.actors.allow import Allow
from boxwood.actors.host.mail.incarnation import Incarnation
from boxwood.actors.host.mail.mailbox import Letter, Mailbox
from boxwood.actors.host.reporting.box_output import OutputQuota
from boxwood.actors.host.reporting.journal import Journal
from boxwood.actors.host.reporting.report import ActorInfo
from boxwood.transport.exit import Exit
from boxwood.transport.text import clip

Kind = Literal["actor", "box", "pool", "keyed", "supervisor", "subscription"]

_REMEMBERED_ERROR_CHARS = 500


class Wait(NamedTuple):
    """A hook waits for `answer`, which comes of sending `letter` to `target`."""

    target: Address
    letter: Letter
    answer: Future[Any]


Figures = dict[str, float | None]


class Store(Protocol):
    """Where the state of a durable or keyed actor is kept, in place of the ordinary checkpoints."""

    def save(self, name: str, payload: bytes, *, fork: bool) -> Future[bytes]: ...

    def load(self, name: str, *, fork: bool) -> Future[bytes]: ...

    def delete(self, name: str, *, fork: bool) -> Future[bytes]:
        """Delete all that is stored under the name."""

    def figures(self, address: Address) -> Future[Figures]:
        """What an operator is shown of it. Ask for those of all addresses first, and they share one wait."""


class Address:
    def __init__(
        self,
        name: str,
        kind: Kind,
        mailbox_size: int,
        parent: Address | None = None,
        allow: Allow | None = None,
    ) -> None:
        self.name = name
        self.kind = kind
        self.parent = parent
        #: None for trusted code, which may do anything.
        self.allow = allow
        self.is_fork = False
        self.mailbox = Mailbox(mailbox_size)
        #: The declared children of a supervisor, or the members of a pool.
        self.members: list[Address] = []
        #: The latest incarnation, which may have ended.
        self.cell: Incarnation | None = None
        self.profile = ActorInfo()
        self.last_exit: Exit | None = None
        #: When an incarnation that had started last ended, on the monotonic clock.
        self.down_since: float | None = None
        self.restarts = 0
        self.dead_letters = 0
        self.handled = 0
        #: How many of each cause.
        self.crashes: dict[str, int] = {}
        #: Monitors and links, each called once with the next exit.
        self.watchers: dict[Callable[[Exit], None], None] = {}
        #: Callers who wait for its next start.
        self.awaited: list[Future[Incarnation]] = []
        self.output_quota = OutputQuota()
        self.journal = Journal()
        #: How many messages it may have in hand.
        self.concurrency = 1
        #: What its hooks wait for. Some may have settled.
        self.blocked_on: list[Wait] = []
        self.store: Store | None = None
        #: Of a `Keyed`: gives the address for a name that begins with its own and a slash.
        self.find_key: Callable[[str], Address] | None = None

    @property
    def is_key(self) -> bool:
        return self.parent is not None and self.parent.kind == "keyed"

    def summon(self) -> None:
        """Someone waits for it to run. An address that can sleep wakes for this."""

    @property
    def pool(self) -> Address | None:
        return self.parent if self.parent and self.parent.kind == "pool" else None

    @property
    def workers(self) -> list[Address]:
        """Those who take from this address's mailbox."""
        return [member for member in self.members if not member.mailbox.closed] if self.kind == "pool" else [self]

    def remains(self, parent: Address | None) -> Address:
        """What is worth keeping once the name has left the tree. A cell would keep its machine's plan and code."""
        remains = Address(self.name, self.kind, 0, parent)
        remains.mailbox.close()
        remains.last_exit, remains.journal = self.last_exit, self.journal
        return remains

    def drop_logs(self) -> None:
        self.journal = Journal()
        if exit := self.last_exit:
            error = exit.error and clip(exit.error, _REMEMBERED_ERROR_CHARS)
            self.last_exit = msgspec.structs.replace(exit, error=error, traceback=None, output="")
