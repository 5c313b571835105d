"""A running tree.

A guest imports this module too, so all that needs the host's packages is imported late.
"""

from __future__ import annotations

import asyncio
import os
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self, cast

from boxwood.actors import checks, futures, location
from boxwood.actors.box_ref import BoxRef
from boxwood.actors.errors import BoxwoodError, StartFailed
from boxwood.actors.message import encode
from boxwood.supervisors.declarations import Supervisor
from boxwood.supervisors.status import Status, status_of
from boxwood.transport.exit import Exit
from boxwood.transport.requests import Publish

if TYPE_CHECKING:
    from boxwood.supervisors.durable.dead_letters import DeadLetters
    from boxwood.supervisors.handle import SupervisorHandle
    from boxwood.supervisors.keyed.handle import KeyedHandle
    from boxwood.supervisors.subscription import Subscription

Isolation = Literal["vm", "process"]


def start(
    tree: Supervisor,
    *,
    isolation: Isolation = "vm",
    state_dir: str | os.PathLike[str] | None = None,
    cluster: str | None = None,
    metrics: str | None = None,
) -> System:
    """Run a tree. Raises `StartFailed`, with nothing left running, if any child does not start.

    `isolation="process"` runs boxes as plain child processes, which is no sandbox. Checkpoints and
    snapshots are kept in `state_dir`. `metrics` is where to serve Prometheus: "PORT" on the loopback
    interface, or "HOST:PORT". Inside a running event loop the start goes on in the background, and
    `async with` waits for it; so does the first use of the system.
    """
    system = System(tree, isolation, state_dir, cluster, metrics)
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        pass
    else:
        try:
            system._started = futures.in_background(system._runtime.start)
        except RuntimeError as error:  # The process is out of threads.
            system._runtime.stop()
            raise StartFailed(f"{tree.name} failed to start: {error}") from None
        return system
    system._runtime.start()
    return system


class System:
    """Made by `boxwood.start`. Leaving its `with` block stops it. Any thread may use it."""

    def __init__(
        self,
        tree: Supervisor,
        isolation: Isolation,
        state_dir: str | os.PathLike[str] | None,
        cluster: str | None = None,
        metrics: str | None = None,
    ) -> None:
        if location.in_box:
            raise BoxwoodError(
                "boxwood.start() was called inside a box, which imports its class's module again. "
                "Put the call under `if __name__ == '__main__':`"
            )
        checks.instance("tree", tree, Supervisor)
        checks.choice("isolation", isolation, Isolation)
        from boxwood.supervisors.system.runtime import Runtime

        self._runtime = Runtime(
            tree, isolation, None if state_dir is None else Path(state_dir).expanduser(), self, cluster, metrics
        )
        self._started = futures.resolved(None)

    def ref(self, name: str) -> BoxRef:
        """An address: for a host actor or a pool, just a `Ref`. Whether anyone has the name shows when it is used."""
        self._await_start()
        return cast(BoxRef, self._runtime.context.ref(name))

    def publish(self, topic: str, data: object = None) -> None:
        self._await_start()
        accepted = self._runtime.context.call(Publish(checks.name("topic", topic), encode(data, "the event")))
        try:
            accepted.result()
        finally:
            accepted.cancel()  # After a Ctrl-C, say, an event that still waits for room is not published.

    def subscribe(self, pattern: str) -> Subscription:
        """The events from now on whose topic matches a shell-style pattern. Use it in a `with` block."""
        from boxwood.supervisors.subscription import Subscription

        return Subscription(self._runtime.router, checks.name("pattern", pattern))

    def supervisor(self, name: str) -> SupervisorHandle:
        from boxwood.supervisors.handle import SupervisorHandle

        self._await_start()
        return SupervisorHandle(self._runtime, name)

    def keyed(self, name: str) -> KeyedHandle:
        """For listing the keys of a `Keyed`, putting them to sleep and deleting them."""
        from boxwood.supervisors.keyed.handle import KeyedHandle

        self._await_start()
        return KeyedHandle(self._runtime, name)

    @property
    def dead_letters(self) -> DeadLetters:
        """The messages that its durable actors have given up."""
        from boxwood.supervisors.durable.dead_letters import DeadLetters

        self._await_start()
        return DeadLetters(self._runtime.router, self._runtime.cell_factory.stored)

    def status(self) -> dict[str, Status]:
        """Every name in the tree, and the broker's. Of the keys, only those that are awake."""
        self._await_start()
        addresses = list(self._runtime.router.addresses.values())
        return {address.name: status_of(address) for address in addresses if address.parent}

    def wait(self, timeout: float | None = None) -> Exit:
        """Wait for the tree to end, and give the `Exit` of the significant child that ended it.

        After `stop()` the cause is `shutdown`. Raises `GaveUp` or `TimeoutError`.
        """
        try:
            outcome = futures.wait_for(self._runtime.finished, timeout)
        except TimeoutError:
            raise TimeoutError(f"the tree is still running after {timeout:g} s") from None
        self._await_start()
        if isinstance(outcome, Exit):
            return outcome
        raise outcome

    def stop(self) -> None:
        """Stop every child in order, and return when nothing is left. Calling it again does no harm."""
        if not self._runtime.called_from_inside:
            self._started.exception()
        self._runtime.stop()

    def __enter__(self) -> Self:
        try:
            self._await_start()
        except KeyboardInterrupt:
            self._runtime.abandon_start()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    async def __aenter__(self) -> Self:
        try:
            await asyncio.wrap_future(self._started)
        except asyncio.CancelledError:
            self._runtime.abandon_start()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            stopping = futures.in_background(self.stop)
        except RuntimeError:  # The process is out of threads, and the tree must stop all the same.
            self.stop()
        else:
            await asyncio.wrap_future(stopping)

    def _await_start(self) -> None:
        if not self._runtime.called_from_inside:
            self._started.result()
