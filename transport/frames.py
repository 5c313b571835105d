"""The frames on a box's mailbox link, between its cell and its actor process.

The host sends `Load`, then `Start`. The guest answers `Ready` when `on_start` has returned and
`Done` when `on_ready` has. From then on each delivery gets one `Done`, and `Finished` is the last
frame. A `Call` may come at any time after `Start`, and gets one `Result`.

A delivery that the host must be able to name comes inside an `Assign`: one that streams, may be cancelled, or runs
beside others. The guest then sends an `Item` for each that it yields, and hears `Credit` and `Abandon`. Several
that run beside each other may come in one `Batch`.

Between deliveries the host may send `Hold`, to copy the machine. From `Held` until `Continue` nothing
crosses the link. A copy gets `Resume` in place of that, and answers as it would `Start`.
"""

from typing import Annotated, Literal

import msgspec

from boxwood.transport.exit import Exit
from boxwood.transport.framing import Frame
from boxwood.transport.limits import MAX_TEXT_CHARS
from boxwood.transport.requests import Payload, Request, Withdraw

Wants = Literal["nothing", "reply", "items"]
Text = Annotated[str, msgspec.Meta(max_length=MAX_TEXT_CHARS)]


class Load(Frame):
    """Write `files` and import `module`: from the file `script` among them, if it is in no package."""

    files: dict[str, bytes]
    module: str
    script: str | None
    env: dict[str, str]
    # The module's top level may use mounts or the network, which are there only from `Start`.
    after_start: bool = False


class Preload(Frame):
    """In place of `Load`, in a machine that is to become a template. No module of the user's is imported yet.

    The control agent says `Booted` when the libraries are imported. Each copy carries on with `load` after its `Begin`.
    """

    level = 3

    load: Load
    #: The top-level names of the user's modules.
    own_modules: list[str]
    #: Those of the user's modules that are sure to be imported, each with its file. They are compiled, and not run.
    leading: dict[str, str]
    #: Each library, with the names that are imported from it.
    imports: list[tuple[str, list[str]]]


class Start(Frame):
    name: str
    qualname: str
    arguments: bytes


class Deliver(Frame):
    sender: str | None
    payload: bytes
    wants_reply: bool


class Published(Frame):
    sender: str | None
    payload: bytes
    topic: str


class Down(Frame):
    handle: int
    name: str
    exit: Exit


class Invoke(Frame):
    """Call an exposed method with the arguments in `payload`, or with no `method`, call `on_receive`."""

    level = 2

    sender: str | None
    payload: bytes
    method: str | None
    wants: Wants
    #: The caller may give up, and the handler should then hear of it.
    cancellable: bool


Delivery = Deliver | Published | Down | Invoke


class Assign(Frame):
    level = 2

    #: Each is greater than the last.
    number: int
    delivery: Delivery
    #: It runs beside others, and is answered with `Handled` in place of `Done`.
    concurrent: bool


class Batch(Frame):
    """Concurrent deliveries, to be begun in this order. Each is answered as if it had come alone."""

    level = 3

    orders: list[Assign]


class Credit(Frame):
    """The reader has taken so much of a stream, so as much again may be sent."""

    level = 2

    number: int
    items: int
    bytes: int


class Abandon(Frame):
    """Nobody waits for this answer any more. It must still be sent."""

    level = 2

    number: int


class Stop(Frame):
    """Run `on_stop`, then finish."""


class Hold(Frame):
    pass


class Continue(Frame):
    pass


class Resume(Frame):
    name: str
    env: dict[str, str]


class Failure(Frame):
    """A `BoxwoodError` on its way into a guest."""

    kind: str
    text: str
    exit: Exit | None


class Result(Frame):
    id: int
    outcome: bytes | Failure


ToActor = (
    Load | Preload | Start | Delivery | Assign | Batch | Credit | Abandon | Stop | Result | Hold | Continue | Resume
)


class Ready(Frame):
    pass


class Held(Frame):
    pass


class Refusal(Frame):
    kind: Literal["Rejected", "BadMessage"]
    text: Text


class Done(Frame):
    outcome: Payload | Refusal = b""
    # The actor has stopped itself and takes nothing more.
    last: bool = False


class Handled(Frame):
    level = 2

    number: int
    outcome: Payload | Refusal


class Item(Frame):
    level = 2

    number: int
    payload: Payload


class Blame(Frame):
    """Of the deliveries in hand, this one's handler has raised. `Finished` follows."""

    level = 2

    number: int


class Located(Frame):
    """The answer to the control link's `Locate`: where the hook is."""

    level = 2

    traceback: Text | None


class Call(Frame):
    id: int
    request: Request | Withdraw


class Finished(Frame):
    cause: Literal["normal", "shutdown", "exception", "out_of_memory"]
    code: Annotated[int, msgspec.Meta(ge=0, le=255)] = 0
    error: Text | None = None
    traceback: Text | None = None

    def as_exit(self) -> Exit:
        return Exit(self.cause, self.code, self.error, self.traceback)


FromActor = Ready | Held | Done | Handled | Item | Blame | Located | Call | Finished
