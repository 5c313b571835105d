"""All that an actor may ask of the host. A box sends these as frames; a host actor passes them directly."""

from typing import Annotated

import msgspec

from boxwood.transport.framing import Frame
from boxwood.transport.limits import MAX_NAME_CHARS, MAX_PAYLOAD_BYTES

Name = Annotated[str, msgspec.Meta(min_length=1, max_length=MAX_NAME_CHARS)]
Payload = Annotated[bytes, msgspec.Meta(max_length=MAX_PAYLOAD_BYTES)]
Seconds = Annotated[float, msgspec.Meta(ge=0)]


class Tell(Frame):
    to: Name
    payload: Payload


class Ask(Frame):
    to: Name
    payload: Payload
    timeout: Seconds | None
    # A hook waits for the answer, so this ask can be part of a deadlock.
    blocks_hook: bool


class TellMethod(Frame):
    level = 2

    to: Name
    payload: Payload
    method: Name


class AskMethod(Frame):
    level = 2

    to: Name
    payload: Payload
    timeout: Seconds | None
    blocks_hook: bool
    method: Name
    cancellable: bool


class SendOnce(Frame):
    """A tell, an ask or a method's call that a durable actor handles once, however often it comes with this `key`."""

    level = 3

    to: Name
    payload: Payload
    method: Name | None
    key: Name
    asks: bool
    timeout: Seconds | None
    blocks_hook: bool


class OpenStream(Frame):
    """Send a message whose items are to be read under `handle`. With no `method`, it goes to `on_receive`."""

    level = 2

    to: Name
    payload: Payload
    method: Name | None
    handle: int


class ReadStream(Frame):
    """The answer is a list of the next encoded items. It is empty at the end. Any answer but items closes it."""

    level = 2

    handle: int
    timeout: Seconds | None
    blocks_hook: bool


class CloseStream(Frame):
    level = 2

    handle: int


class CountWorkers(Frame):
    """How many messages `name` can have in hand at once."""

    name: Name


class Publish(Frame):
    topic: Name
    payload: Payload


class Subscribe(Frame):
    pattern: Name


class Unsubscribe(Frame):
    pattern: Name


class SetTimer(Frame):
    handle: int
    seconds: Seconds
    payload: Payload


class Monitor(Frame):
    handle: int
    name: Name


class Cancel(Frame):
    """Cancel the timer or monitor with this handle."""

    handle: int


class LinkTo(Frame):
    name: Name


class SaveCheckpoint(Frame):
    payload: Payload


class LoadCheckpoint(Frame):
    """The answer is empty if there is no checkpoint."""


class StopSelf(Frame):
    """Sent when `stop()` is called outside a hook, where the actor may be waiting for mail."""


class Withdraw(Frame):
    """Take back the message of one of this box's open calls. The answer is empty if it was too late.

    It is answered at once, so it does not count as an open call. The other call still gets its `Result`.
    """

    level = 2

    call: int
    #: Even if it is too late, nobody waits for that call's answer any more.
    abandon: bool


Request = (
    Tell
    | Ask
    | TellMethod
    | AskMethod
    | SendOnce
    | OpenStream
    | ReadStream
    | CloseStream
    | CountWorkers
    | Publish
    | Subscribe
    | Unsubscribe
    | SetTimer
    | Monitor
    | Cancel
    | LinkTo
    | SaveCheckpoint
    | LoadCheckpoint
    | StopSelf
)
