"""Keeps the latest output of detached commands."""

import os

from boxwood.guest.poller import Poller
from boxwood.transport.control import BACKLOG_BYTES
from boxwood.transport.limits import MIB

#: For all of a machine's commands, since this is the agent's memory, which the kernel cannot take back.
MAX_TOTAL_BYTES = 32 * MIB

_READ_BYTES = 64 * 1024


class Backlog:
    """Of one stream."""

    def __init__(self, fd: int | None, data: bytearray) -> None:
        #: None once the stream has ended.
        self.fd = fd
        self.data = data
        self.truncated = False

    def trim(self, size: int) -> None:
        if len(self.data) > size:
            del self.data[: len(self.data) - size]
            self.truncated = True


class Backlogs:
    def __init__(self, poller: Poller) -> None:
        self._poller = poller
        self._all: set[Backlog] = set()

    def open(self, fd: int | None, data: bytearray) -> Backlog:
        """It owns `fd`, and reads it from now on."""
        self._all.add(backlog := Backlog(fd, data))
        if fd is not None:
            self._poller.watch(fd, lambda: self._read(backlog))
        return backlog

    def put_back(self, backlog: Backlog, earlier: bytes) -> None:
        if not backlog.truncated:
            backlog.data[:0] = earlier
            self._trim(backlog)

    def finish(self, backlog: Backlog) -> int | None:
        """Its command has ended, so read what is left. Gives the descriptor, if a background process holds it open."""
        for _ in range(BACKLOG_BYTES // 4096):
            if not self._read(backlog):
                break
        return self._take_fd(backlog)

    def close(self, backlog: Backlog) -> int | None:
        """Gives the descriptor back, unless the stream has ended."""
        self._all.remove(backlog)
        return self._take_fd(backlog)

    def _take_fd(self, backlog: Backlog) -> int | None:
        fd, backlog.fd = backlog.fd, None
        if fd is not None:
            self._poller.unwatch(fd)
        return fd

    def _read(self, backlog: Backlog) -> bool:
        if (fd := backlog.fd) is None:
            return False
        try:
            data = os.read(fd, _READ_BYTES)
        except BlockingIOError:
            return False
        except OSError:  # A terminal that nobody has open.
            data = b""
        if data:
            backlog.data += data
            self._trim(backlog)
        else:
            self._take_fd(backlog)
            os.close(fd)
        return bool(data)

    def _trim(self, backlog: Backlog) -> None:
        backlog.trim(BACKLOG_BYTES)
        while sum(len(each.data) for each in self._all) > MAX_TOTAL_BYTES:
            longest = max(self._all, key=lambda each: len(each.data))
            longest.trim(len(longest.data) // 2)
