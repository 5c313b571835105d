"""The frames on a box's control link, between its cell and its control agent."""

from typing import Annotated

import msgspec

from boxwood.transport.framing import Frame


class Begin(Frame):
    """What makes a copy of a template a machine of its own. No user code runs before it."""

    entropy: bytes
    time_ns: int
    hostname: str


class Ping(Frame):
    time_ns: int


ToAgent = Begin | Ping


class Booted(Frame):
    """The guest is idle and may be frozen into a template."""


class Pong(Frame):
    pass


class Output(Frame):
    data: bytes


class Exited(Frame):
    """The actor process is over, and all that it printed has been sent."""

    # The exit status, or minus the signal's number. None if it sent `Finished`.
    status: Annotated[int, msgspec.Meta(ge=-64, le=255)] | None
    out_of_memory: bool = False


FromAgent = Booted | Pong | Output | Exited
