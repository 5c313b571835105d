"""The report of one crash. docs/crashes.md explains it to users."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

from boxwood.actors.host.reporting.excerpt import Excerpt
from boxwood.actors.host.reporting.secrecy import Secrecy
from boxwood.actors.host.reporting.source_map import SourceMap, split_fatal_error
from boxwood.transport.exit import Exit
from boxwood.transport.frames import Deliver, Down, Invoke, Published
from boxwood.transport.text import clip, printable

_MAX_HEADLINE_CHARS = 400
_MAX_OUTPUT_LINES = 15
_MAX_TRACEBACK_LINES = 100
_MAX_LINE_CHARS = 500


@dataclass(frozen=True)
class ActorInfo:
    """What an incarnation is made of."""

    cls: str | None = None
    memory_mib: int | None = None
    sources: SourceMap = field(default_factory=SourceMap)


class LostMessage(NamedTuple):
    """What was in hand, and what became of it."""

    delivery: object
    asked: bool
    fate: Literal["failed", "dead_letter", "redelivered", "dropped"]
    attempt: int
    attempts_allowed: int
    #: If its delivery no longer has its payload.
    excerpt: Excerpt | None = None


@dataclass(frozen=True)
class InHand:
    kind: Literal["ask", "tell", "event", "down", "call"]
    sender: str | None
    topic: str | None
    excerpt: str | None
    bytes: int | None
    fate: str
    attempt: int
    attempts_allowed: int

    def __str__(self) -> str:
        origin = f"from {self.sender or 'outside the tree'}"
        size = f", {self.bytes:,} bytes" if self.bytes and self.bytes >= 1000 else ""
        match self.kind:
            case "ask" | "tell":
                return f"{self.kind} {origin}{size}: {self.excerpt}"
            case "event":
                return f"event {self.topic} {origin}{size}: {self.excerpt}"
            case "down":
                return f"notice that {self.sender} ended"
            case "call":
                return "a call from the host, such as a snapshot or a pykka message"

    @property
    def outcome(self) -> str:
        if self.fate == "redelivered":
            return f"it is delivered again, for attempt {self.attempt + 1} of {self.attempts_allowed}"
        words = {"failed": "its asker got ActorCrashed", "dead_letter": "it is a dead letter"}
        after = f", after {self.attempt} attempts" if self.attempt > 1 else ""
        return words.get(self.fate, "it is dropped, since nobody waits for it") + after


@dataclass(frozen=True)
class Decision:
    """What the supervisor does about a crash."""

    action: Literal["restart", "give_up", "none", "pending"]
    text: str
    delay_seconds: float = 0
    siblings: tuple[str, ...] = ()
    restarts_used: int | None = None
    max_restarts: int | None = None


@dataclass(frozen=True)
class CrashFacts:
    """All that is known when an incarnation ends."""

    kind: str
    parent: str | None
    profile: ActorInfo
    exit: Exit
    #: None if it never started.
    uptime_seconds: float | None
    handled: int | None
    queued: int
    lost: LostMessage | None
    #: Where a host actor's hook was when it was killed.
    stack: str | None
    trace_id: str | None


class Report:
    """Holds only bounded plain text, and no secret. All that it still lacks is the decision."""

    def __init__(self, facts: CrashFacts, secrecy: Secrecy) -> None:
        exit = facts.exit
        self._message: InHand | None = None
        if facts.lost:
            self._message, secrecy = _in_hand(facts.lost, secrecy)
        error = secrecy.hide(exit.error) if exit.error else "kill() was called" if exit.cause == "killed" else None
        brief = Exit(exit.cause, exit.code, error and secrecy.line(clip(error, _MAX_HEADLINE_CHARS)))
        self.headline = f"{'failed to start' if facts.uptime_seconds is None else 'crashed'}: {brief}"
        self._who = _who(facts)
        self._queued = facts.queued
        self.traceback, self._output = traceback_and_output(exit, facts.profile.sources, secrecy, facts.stack)
        self._fields = {
            "kind": facts.kind,
            "class": facts.profile.cls,
            "cause": exit.cause,
            "code": exit.code,
            "error": error and printable(error),
            "uptime_seconds": facts.uptime_seconds and round(facts.uptime_seconds, 3),
            "handled": facts.handled,
            "queued": facts.queued,
            "message": self._message and asdict(self._message),
            "traceback": self.traceback,
            "output": self._output,
            "trace_id": facts.trace_id,
        }
        self._trace_id, self._parent = facts.trace_id, facts.parent

    def fields(self, decision: Decision) -> dict[str, Any]:
        return {**self._fields, "supervisor": {"name": self._parent, **asdict(decision)}}

    def text(self, decision: Decision) -> str:
        """All that follows the actor's name. Each line that an actor could have written stands behind a bar."""
        rows = [
            ("actor", self._who),
            ("message", self._message and str(self._message)),
            ("outcome", self._message and self._message.outcome),
            ("mailbox", f"{_count(self._queued, 'message')} waiting" if self._queued else None),
            ("supervisor", f"{self._parent} {decision.text}" if self._parent else None),
            ("trace", self._trace_id),
        ]
        lines = [self.headline, *(f"  {label:<11}{value}" for label, value in rows if value)]
        for label, block in (("last output", self._output), ("traceback", self.traceback)):
            if block:
                lines += [f"  {label}", *(f"  | {line}".rstrip() for line in block.split("\n"))]
        return "\n".join(lines)


def traceback_and_output(
    exit: Exit, sources: SourceMap, secrecy: Secrecy, stack: str | None = None
) -> tuple[str | None, str]:
    output, fatal = split_fatal_error(exit.output) if exit.cause == "signal" else (exit.output, None)
    traceback = exit.traceback or fatal or stack
    if traceback:
        lines = secrecy.hide(sources.translate(traceback.rstrip())).split("\n")
        if (left_out := len(lines) - _MAX_TRACEBACK_LINES) > 1:
            kept = _MAX_TRACEBACK_LINES // 4
            lines[kept : kept + left_out] = [f"... {left_out:,} lines left out"]
        traceback = _block(lines)
    return traceback, _block(secrecy.hide(output).split("\n")[-_MAX_OUTPUT_LINES:])


def _block(lines: list[str]) -> str:
    return "\n".join(printable(clip(line, _MAX_LINE_CHARS)) for line in lines)


def _in_hand(lost: LostMessage, secrecy: Secrecy) -> tuple[InHand, Secrecy]:
    delivery, ending = lost.delivery, (lost.fate, lost.attempt, lost.attempts_allowed)
    if isinstance(delivery, Down):
        return InHand("down", delivery.name, None, None, None, *ending), secrecy
    if not isinstance(delivery, Deliver | Published | Invoke):
        return InHand("call", None, None, None, None, *ending), secrecy
    excerpt = lost.excerpt or Excerpt(delivery.payload, secrecy)
    secrecy, size = secrecy.including(excerpt.withheld), excerpt.size
    shown = secrecy.hide(excerpt.text) if lost.excerpt else excerpt.text  # There may be new secrets since.
    if isinstance(delivery, Published):
        return InHand("event", delivery.sender, secrecy.line(delivery.topic), shown, size, *ending), secrecy
    method = delivery.method if isinstance(delivery, Invoke) else None
    text = f"{secrecy.line(method)}({shown})" if method else shown
    return InHand("ask" if lost.asked else "tell", delivery.sender, None, text, size, *ending), secrecy


def _who(facts: CrashFacts) -> str:
    profile = facts.profile
    parts = [" ".join(filter(None, ["host actor" if facts.kind == "actor" else facts.kind, profile.cls]))]
    if profile.memory_mib:
        parts[0] += f" with {profile.memory_mib} MiB"
    if facts.uptime_seconds is not None:
        parts.append(f"up for {_duration(facts.uptime_seconds)}")
        if facts.handled is not None:
            parts.append(f"{_count(facts.handled, 'message')} handled")
    return ", ".join(parts)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _duration(seconds: float) -> str:
    for size, unit in ((86_400, "days"), (3_600, "h"), (60, "min"), (1, "s")):
        if seconds >= size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds * 1000:.0f} ms"
