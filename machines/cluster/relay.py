"""Keeps the pieces moving between the gateway and one node, and notices when the node is gone."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

from boxwood.actors import futures
from boxwood.machines.cluster.pump import Pump

_SILENCE_SECONDS = 5
_STEP_SECONDS = 0.25


class Carrier(Protocol):
    """Joins two pumps. Each step is taken over and over on a thread of its own, and raises if the peer is gone."""

    steps: list[Callable[[], None]]

    def stop(self) -> None:
        """Free the steps that wait for the peer."""

    def close(self) -> None: ...


def carry(carrier: Carrier, end: Future[str]) -> Future[None]:
    """Until `end` is resolved, which a step that fails also does. Gives the end of the last step."""

    def repeat(step: Callable[[], None]) -> None:
        try:
            while not end.done():
                step()
        finally:
            futures.resolve(end, "its Ray actor has ended")

    end.add_done_callback(lambda _: carrier.stop())
    threads = [futures.in_background(functools.partial(repeat, step)) for step in carrier.steps]
    return futures.forward(futures.all_of(threads), Future(), lambda _: carrier.close())


class Relay:
    def __init__(self, pump: Pump, carrier: Carrier) -> None:
        self.pump = pump
        #: Why the node is lost.
        self.loss: Future[str] = Future()
        carry(carrier, self.loss).add_done_callback(lambda _: pump.close())
        futures.in_background(self._watch)

    def _watch(self) -> None:
        await_silence(self.pump, _SILENCE_SECONDS, self.loss.done)
        futures.resolve(self.loss, f"it gave no answer for {_SILENCE_SECONDS} s")


def await_silence(pump: Pump, seconds: float, stop: Callable[[], bool] = lambda: False) -> None:
    """Counted in steps, not on the clock: a host that was suspended has missed nothing."""
    silence, seen = 0.0, pump.deliveries
    while silence < seconds and not stop():
        time.sleep(_STEP_SECONDS)
        silence = silence + _STEP_SECONDS if seen == pump.deliveries else 0
        seen = pump.deliveries
