"""The control agent's event loop."""

import select
from collections.abc import Callable


class Poller:
    def __init__(self) -> None:
        self._poll = select.poll()
        self._actions: dict[int, Callable[[], object]] = {}

    def watch(self, fd: int, action: Callable[[], object], events: int = select.POLLIN) -> None:
        self._actions[fd] = action
        self._poll.register(fd, events)

    def unwatch(self, fd: int) -> None:
        if self._actions.pop(fd, None):
            self._poll.unregister(fd)

    def run(self) -> None:
        while True:
            for fd, action in [(fd, self._actions[fd]) for fd, _ in self._poll.poll()]:
                if self._actions.get(fd) is action:  # An earlier action may have closed it, and reused its number.
                    action()
