"""Erlang-style supervision for actors that each run in their own virtual machine.

The names here, and `boxwood.testing`, are the public API. Every other module is private.
"""

from boxwood.actors.actor import Actor, Box
from boxwood.actors.allow import Allow
from boxwood.actors.broker import Broker
from boxwood.actors.errors import (
    ActorCrashed,
    AlreadyStarted,
    AskTimeout,
    BadMessage,
    BoxwoodError,
    Deadlock,
    GaveUp,
    MailboxFull,
    NoSuchActor,
    NotAllowed,
    Rejected,
    StartFailed,
)
from boxwood.actors.image import Image
from boxwood.actors.machine import Machine
from boxwood.actors.message import Message
from boxwood.actors.ref import Ref
from boxwood.supervisors.declarations import Backoff, Child, Pool, Supervisor
from boxwood.supervisors.system import System, start
from boxwood.transport.exit import Exit

__all__ = [
    "Actor",
    "ActorCrashed",
    "Allow",
    "AlreadyStarted",
    "AskTimeout",
    "Backoff",
    "BadMessage",
    "Box",
    "BoxwoodError",
    "Broker",
    "Child",
    "Deadlock",
    "Exit",
    "GaveUp",
    "Image",
    "Machine",
    "MailboxFull",
    "Message",
    "NoSuchActor",
    "NotAllowed",
    "Pool",
    "Ref",
    "Rejected",
    "StartFailed",
    "Supervisor",
    "System",
    "start",
]
