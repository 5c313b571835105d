"""The inbox of a cell that owns sockets."""

import os
import select
import threading
from collections import deque
from typing import Any

from boxwood.actors.host.pykka_runtime import Action, PykkaEnvelope, envelope
from boxwood.transport.link import Link


class PollingInbox:
    """A pykka inbox that also waits on sockets, and gives the action for each that is ready as a message.

    It polls a link's descriptor itself, since `zmq.Poller` makes several system calls for each socket and each wait.
    """

    def __init__(self) -> None:
        self._posted: deque[PykkaEnvelope] = deque()
        self._poller = select.poll()
        self._actions: dict[int | Link[Any], PykkaEnvelope] = {}
        self._links: dict[int, Link[Any]] = {}
        self._ready: deque[tuple[int | Link[Any], PykkaEnvelope]] = deque()
        self._lock = threading.Lock()
        self._bell: int | None = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._poller.register(self._bell, select.POLLIN)
        # Only then does a post have to ring the bell.
        self._may_be_asleep = False

    def watch(self, fd: int | Link[Any], action: Action, events: int = select.POLLIN) -> None:
        """`fd` may also be a link, which is watched for input."""
        self._actions[fd] = envelope(action)
        if not isinstance(fd, int):
            self._links[fd.fileno()] = fd
        self._poller.register(fd, events)

    def unwatch(self, fd: int | Link[Any]) -> None:
        if self._actions.pop(fd, None):
            if not isinstance(fd, int):
                del self._links[fd.fileno()]
            self._poller.unregister(fd)

    def put(self, posted: PykkaEnvelope, /) -> None:
        with self._lock:  # The bell's number must not be written to once it is closed and reused.
            if self._bell is not None:
                self._posted.append(posted)
                if self._may_be_asleep:
                    os.eventfd_write(self._bell, 1)

    def get(self) -> PykkaEnvelope:
        while not self._posted:
            while self._ready:
                source, action = self._ready.popleft()
                if self._actions.get(source) is action:  # An earlier action may have closed it.
                    return action
            self._poll()
        return self._posted.popleft()

    def empty(self) -> bool:
        return not self._posted

    def close(self) -> None:
        with self._lock:
            assert self._bell is not None
            os.close(self._bell)
            self._bell = None

    def _poll(self) -> None:
        links = self._links
        ready: dict[int | Link[Any], None] = {}
        for link in links.values():
            if link.is_stirred and link.has_input():
                ready[link] = None
        self._may_be_asleep = True  # Before the last look at what is posted.
        polled = self._poller.poll(0 if ready or self._posted else None)
        self._may_be_asleep = False
        for fd, _ in polled:
            if fd == self._bell:
                os.eventfd_read(fd)
            else:
                ready[links.get(fd, fd)] = None
        for source in ready:
            self._ready.append((source, self._actions[source]))
