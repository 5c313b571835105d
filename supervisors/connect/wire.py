"""The frames on a control socket after its `connect` request. Each `Call` gets one `Result`."""

from boxwood.transport.frames import Published, Result
from boxwood.transport.framing import Frame
from boxwood.transport.requests import Name, Request, Withdraw

#: Both ends must have the same. It goes up when a frame is added or changed.
VERSION = 2


class AwaitRoom(Frame):
    """It is answered once the message of that call is in its mailbox, or has failed."""

    call: int


class End(Frame):
    name: Name
    kill: bool


class Listen(Frame):
    handle: int
    pattern: Name


class StopListening(Frame):
    handle: int


class Lost(Frame):
    """The client could not take this event, so it is a dead letter."""

    handle: int
    event: Published
    kind: str
    text: str


AnyRequest = Request | Withdraw | AwaitRoom | End | Listen | StopListening | Lost


class Call(Frame):
    id: int
    request: AnyRequest


class Heard(Frame):
    handle: int
    event: Published


ToClient = Result | Heard
