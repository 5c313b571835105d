"""What the store holds, as plain values."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec

from boxwood.actors.errors import ActorCrashed, BoxwoodError, from_wire
from boxwood.transport.frames import Deliver, Failure, Invoke, Published

#: How a message ended: with its encoded reply, or with an error.
Outcome = bytes | BoxwoodError


class Mail(NamedTuple):
    """A message for the actor `name`."""

    name: str
    sender: str | None
    kind: Literal["message", "call", "event"]
    #: A call's method, or an event's topic.
    subject: str | None
    wants_reply: bool
    key: str | None
    payload: bytes

    @classmethod
    def of(cls, name: str, delivery: object, key: str | None) -> Mail | None:
        """None for what makes sense only in this run: a stream, a monitor's notice or an errand."""
        match delivery:
            case Deliver():
                return cls(name, delivery.sender, "message", None, delivery.wants_reply, key, delivery.payload)
            case Invoke() if delivery.wants != "items":
                wants_reply = delivery.wants == "reply"
                return cls(name, delivery.sender, "call", delivery.method, wants_reply, key, delivery.payload)
            case Published():
                return cls(name, delivery.sender, "event", delivery.topic, False, key, delivery.payload)
        return None

    def delivery(self) -> Deliver | Invoke | Published:
        match self.kind:
            case "message":
                return Deliver(self.sender, self.payload, bool(self.wants_reply))
            case "call":
                return Invoke(
                    self.sender, self.payload, self.subject, "reply" if self.wants_reply else "nothing", False
                )
            case "event":
                return Published(self.sender, self.payload, str(self.subject))

    def digest(self) -> bytes:
        """Tells a repeat from another message under the same key."""
        digest = hashlib.sha256(msgspec.msgpack.encode(self.subject))
        digest.update(self.payload)
        return digest.digest()


class StoredMail(NamedTuple):
    #: They rise in the order of acceptance.
    id: int
    #: How often its actor has crashed with it in hand.
    attempts: int
    mail: Mail


class Repeat(NamedTuple):
    """Its key is known. Until the first message has settled there is no `outcome`."""

    outcome: Outcome | None


#: What became of a message that was offered to the store: its id, or why it has none.
Acceptance = int | Repeat | BoxwoodError


class Settlement(NamedTuple):
    #: None for a letter that is not stored.
    id: int | None
    key: str | None
    outcome: Outcome
    #: It has failed, and no asker will hear of that.
    is_dead_letter: bool


class TimerId(NamedTuple):
    #: Each incarnation numbers its handles from 0, and this tells their timers apart. A stored machine keeps its own.
    life: int
    handle: int


class StoredTimer(NamedTuple):
    #: In seconds since the epoch.
    due: float
    payload: bytes


class StoredMachine(NamedTuple):
    #: None once the actor in it has stopped itself.
    snapshot: str | None
    life: int


@dataclass
class Changes:
    """All that one actor commits in one transaction."""

    settled: list[Settlement] = field(default_factory=list)
    checkpoint: bytes | None = None
    #: None cancels one.
    timers: dict[TimerId, StoredTimer | None] = field(default_factory=dict)
    tells: list[Mail] = field(default_factory=list)
    machine: StoredMachine | None = None

    @property
    def size(self) -> int:
        """The bytes of its checkpoint, timers and replies. A tell is counted by its mailbox."""
        replies = sum(len(each.outcome) for each in self.settled if isinstance(each.outcome, bytes))
        return len(self.checkpoint or b"") + replies + sum(len(each.payload) for each in self.timers.values() if each)


def encode_error(error: BoxwoodError) -> bytes:
    exit = error.exit if isinstance(error, ActorCrashed) else None
    return msgspec.msgpack.encode(Failure(type(error).__name__, as_utf8(str(error)), exit))


def decode_error(encoded: bytes) -> BoxwoodError:
    return from_wire(msgspec.msgpack.decode(encoded, type=Failure))


def as_utf8(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
