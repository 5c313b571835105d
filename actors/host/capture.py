"""Brings a box's links to silence, copies its machine, and lets it go on."""

import time
from collections.abc import Callable
from concurrent.futures import Future

from boxwood.actors import futures
from boxwood.actors.host.backend import Incarnation, Origin
from boxwood.actors.host.pykka_runtime import Action
from boxwood.transport.control import Proceed, Suspend, Suspended
from boxwood.transport.frames import Continue, Held, Hold


class Capture:
    """Runs on the cell's thread, where it also calls `on_still`, and in the end `on_end`.

    Each link is corked behind the frame that asks for silence. So when the guest answers, nothing is
    on its way in either direction, and a copy's links begin at the edge of a frame.
    """

    def __init__(
        self,
        machine: Incarnation,
        post: Callable[[Action], None],
        on_still: Action,
        on_end: Callable[[Future[Origin]], None],
    ) -> None:
        self._machine = machine
        self._post = post
        self._on_still = on_still
        self._on_end = on_end
        #: The frame that the guest owes, if any.
        self.awaited: Held | Suspended | None = Held()
        machine.mailbox.send(Hold())
        machine.mailbox.cork()

    def advance(self) -> None:
        if self.awaited == Held():
            self.awaited = Suspended()
            self._machine.control.send(Suspend())
            self._machine.control.cork()
            return
        self.awaited = None
        self._on_still()
        futures.in_background(self._machine.capture).add_done_callback(lambda done: self._post(lambda: self._end(done)))

    def _end(self, captured: Future[Origin]) -> None:
        for link, frame in ((self._machine.control, Proceed(time.time_ns())), (self._machine.mailbox, Continue())):
            link.uncork()
            link.send(frame)
        self._on_end(captured)
