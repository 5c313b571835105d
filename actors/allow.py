"""The names and topics that a box may use."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal

from boxwood.actors import checks

RESERVED_PREFIX = "system."

Verb = Literal["send", "publish", "subscribe"]


@dataclass(frozen=True)
class Allow:
    """Shell-style patterns of the actors a box may send to (or monitor, or link to) and of its topics.

    Only a pattern that itself begins with `system.` reaches a name or topic that does.
    """

    send: Sequence[str] = ()
    publish: Sequence[str] = ()
    subscribe: Sequence[str] = ()

    def __post_init__(self) -> None:
        for verb in ("send", "publish", "subscribe"):
            patterns = checks.sequence(verb, getattr(self, verb))
            object.__setattr__(self, verb, tuple(checks.name(f"a pattern in {verb}", p) for p in patterns))


ANY_ORDINARY = Allow(send=["*"], publish=["*"], subscribe=["*"])
# For pool members and sandboxes. Unlike a user's own `Allow()` it has no checkpoints either, or one
# pristine machine could leave word for the next.
ONLY_REPLY = Allow()


def permits(allow: Allow, verb: Verb, name: str) -> bool:
    reserved = name.startswith(RESERVED_PREFIX)
    return any(
        name == pattern or fnmatchcase(name, pattern)
        for pattern in getattr(allow, verb)
        if not reserved or pattern.startswith(RESERVED_PREFIX)
    )
