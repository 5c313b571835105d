"""What a tool is, and what it answers, apart from the protocol."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from boxwood.agents.text import Ends, abridged, excerpt

#: Of each part of an answer: a stream, a file, a listing, a result or an error.
MAX_TEXT_CHARS = 20_000
#: Of one answer.
MAX_IMAGES = 10
MAX_IMAGE_BYTES = 3 * 1024 * 1024

_MAX_NEWS_CHARS = 200


class ToolError(Exception):
    """Its text is all that the model is told."""


@dataclass(frozen=True)
class Answer:
    text: str
    #: Each one's MIME type and content.
    images: list[tuple[str, bytes]] = field(default_factory=list)
    failed: bool = False


def answer(*parts: str | Ends, images: list[tuple[str, bytes]] | None = None, failed: bool = False) -> Answer:
    """Each part begins a line, and is cut in the middle if it is long."""
    texts = [abridged(part, MAX_TEXT_CHARS) if isinstance(part, str) else str(part) for part in parts]
    kept = [each for each in images or () if len(each[1]) <= MAX_IMAGE_BYTES][:MAX_IMAGES]
    if left_out := len(images or ()) - len(kept):
        texts.append(f"[Images left out: {left_out}. The limit is {MAX_IMAGES}, each of {MAX_IMAGE_BYTES:,} bytes]")
    text = "\n".join(each.removesuffix("\n") for each in texts if each) or "(no output)"
    return Answer(text.encode(errors="backslashreplace").decode(), kept, failed)  # A file's name need not be UTF-8.


class Progress:
    """What a client is told while it waits for one call. Any thread may report."""

    def __init__(self) -> None:
        self.news = "Running"

    def report(self, text: str) -> None:
        """Its last line becomes the news."""
        if line := text.rstrip()[-_MAX_NEWS_CHARS:].rpartition("\n")[2]:
            self.news = excerpt(line)


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    schema: dict[str, Any]
    call: Callable[[dict[str, Any], Progress], Awaitable[Answer]]
    read_only: bool = False
