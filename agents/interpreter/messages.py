"""What the host and an `InterpreterBox` say to each other. Stored interpreters read these, so they must not change."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from boxwood import Message

#: Of one cell, together.
MAX_RESULTS = 1000
MAX_RESULT_BYTES = 16 * 1024 * 1024
#: The longest that the box waits for a cell before it answers. Other messages have their turn in between.
POLL_SECONDS = 0.1

#: The types of result that stay bytes. All others are text.
BINARY_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")


class Open(Message):
    """Start the context's kernel, unless it is running, with the user, folder and variables of the process `like`."""

    context: str
    like: int


class Adopt(Message):
    """Give the kernel of `spare` to `context`, unless that has one. Answered with whether it has one now."""

    context: str
    spare: str


class Close(Message):
    context: str


class Begin(Message):
    """Answered with a `Progress`."""

    context: str
    code: str
    env: dict[str, str]


class Poll(Message):
    """Answered with a `Progress`."""

    context: str
    stop: Literal["interrupt", "kill"] | None = None


class Shown(Struct, tag=True):
    """A result, by MIME type. It is empty if it was too large."""

    data: Annotated[dict[str, bytes], Meta(max_length=64)]
    is_value: bool


class Ended(Struct, tag=True):
    count: int
    #: The exception's type, text and traceback.
    error: tuple[str, str, str] | None


class Progress(Struct, omit_defaults=True):
    """`busy` is an earlier cell, `idle` is no cell, and `absent` is no kernel."""

    state: Literal["running", "ended", "died", "busy", "idle", "absent"]
    stdout: bytes = b""
    stderr: bytes = b""
    results: Annotated[list[Shown], Meta(max_length=MAX_RESULTS)] = []
    ended: Ended | None = None
    interrupted: bool = False
    #: How a kernel died.
    death: str = ""
