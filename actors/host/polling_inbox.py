"""The inbox of a cell that owns sockets."""

import os
import queue
import threading
from typing import Any

import zmq

from boxwood.actors.host.pykka_runtime import Action, PykkaEnvelope, envelope


class PollingInbox:
    """A pykka inbox that also waits on sockets, and gives each one's reader as a message."""

    def __init__(self) -> None:
        self._posted: queue.SimpleQueue[PykkaEnvelope] = queue.SimpleQueue()
        self._poller = zmq.Poller()
        self._readers: dict[Any, Action] = {}
        self._lock = threading.Lock()
        self._bell: int | None = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._poller.register(self._bell, zmq.POLLIN)

    def watch(self, source: Any, reader: Action) -> None:
        self._readers[source] = reader
        self._poller.register(source, zmq.POLLIN)

    def unwatch(self, source: Any) -> None:
        self._poller.unregister(source)

    def put(self, posted: PykkaEnvelope, /) -> None:
        with self._lock:  # The bell's number must not be written to once it is closed and reused.
            if self._bell is not None:
                self._posted.put(posted)
                os.eventfd_write(self._bell, 1)

    def get(self) -> PykkaEnvelope:
        while self._posted.empty():
            for source, _ in self._poller.poll():
                if source == self._bell:
                    os.eventfd_read(source)
                else:
                    self._posted.put(envelope(self._readers[source]))
        return self._posted.get()

    def empty(self) -> bool:
        return self._posted.empty()

    def close(self) -> None:
        with self._lock:
            assert self._bell is not None
            os.close(self._bell)
            self._bell = None
