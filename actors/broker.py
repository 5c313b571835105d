"""The actor behind topics."""

from collections.abc import Callable

from boxwood.actors.actor import Actor

BROKER = "system.broker"


class Broker(Actor):
    """Passes each published event on to its subscribers. Every system runs one, named `system.broker`.

    Its messages are tickets for events that the system holds. A ticket works once, so when the
    broker is killed in the middle of one, the next incarnation can safely be given it again.
    """

    def __init__(self, fan_out: Callable[[int], None]) -> None:
        self._fan_out = fan_out

    def on_receive(self, ticket: int) -> None:
        self._fan_out(ticket)
