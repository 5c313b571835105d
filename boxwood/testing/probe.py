"""An actor that records what it is sent."""

import queue
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from boxwood.actors import checks
from boxwood.actors.actor import Actor
from boxwood.supervisors.declarations import Child


@dataclass(frozen=True)
class Received:
    data: Any
    sender: str | None
    #: None for a message.
    topic: str | None
    #: The name of the probe's child that got it.
    to: str


class Probe:
    """Stands in for other actors in a tree, and records their messages and events in order."""

    def __init__(self) -> None:
        self.received: list[Received] = []
        self._unread: queue.SimpleQueue[Received] = queue.SimpleQueue()

    def child(self, name: str = "probe", *, subscribe: Sequence[str] = (), reply: object = None) -> Child:
        """A child that answers every ask with `reply`. Declare it before those whose events it is to hear."""
        return Child(name, _Recorder, args=[self, checks.sequence("subscribe", subscribe), reply])

    def next(self, timeout: float = 30) -> Received:
        """The oldest record that this method has not yet given. Raises `TimeoutError`."""
        try:
            return self._unread.get(timeout=timeout)
        except queue.Empty:
            raise TimeoutError(f"the probe got nothing new in {timeout:g} s; it has {self.received}") from None

    def _record(self, received: Received) -> None:
        self.received.append(received)
        self._unread.put(received)


class _Recorder(Actor):
    def __init__(self, probe: Probe, patterns: Sequence[str], reply: object) -> None:
        self._probe = probe
        self._reply = reply
        for pattern in patterns:
            self.subscribe(pattern)

    def on_receive(self, message: Any) -> object:
        self._probe._record(Received(message, self.sender, None, self.name))
        return self._reply

    def on_event(self, topic: str, data: Any) -> None:
        self._probe._record(Received(data, self.sender, topic, self.name))
