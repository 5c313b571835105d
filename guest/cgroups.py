"""A control group for each command, so that all of its descendants can be counted, stopped and killed."""

import itertools
import os
from contextlib import suppress

from boxwood.guest import kernel

_ROOT = "/sys/fs/cgroup"
_TASKS_PER_MIB = 2


class Group:
    def __init__(self, path: str, max_tasks: int | None) -> None:
        self._path = path
        os.mkdir(path)
        self._write("pids.max", str(max_tasks or "max"))

    def join(self) -> None:
        self._write("cgroup.procs", "0")

    def kill(self) -> None:
        with suppress(OSError):
            self._write("cgroup.kill", "1")

    @property
    def empty(self) -> bool:
        return b"populated 1" not in self._read("cgroup.events")

    @property
    def overflowed(self) -> bool:
        """It has been refused a process or a thread."""
        return self._read("pids.events")[:6] not in (b"max 0\n", b"")

    def remove(self) -> None:
        with suppress(OSError):
            os.rmdir(self._path)

    def _write(self, name: str, text: str) -> None:
        _write(f"{self._path}/{name}", text)

    def _read(self, name: str) -> bytes:
        with suppress(OSError), open(f"{self._path}/{name}", "rb", 0) as file:
            return file.read(256)
        return b""


class Groups:
    def __init__(self) -> None:
        kernel.mount("cgroup2", _ROOT, options="favordynmods")  # Or each join waits out an RCU grace period.
        with open(f"{_ROOT}/cgroup.subtree_control", "w") as controllers:
            controllers.write("+pids")
        self._max_tasks = _TASKS_PER_MIB * kernel.memory_mib()
        self._numbers = itertools.count()
        self._free: list[Group] = []
        #: Those that hold processes which a command left behind.
        self.lingering: list[Group] = []

    def take(self) -> Group:
        return self._free.pop() if self._free else Group(f"{_ROOT}/command-{next(self._numbers)}", self._max_tasks)

    def for_actor(self) -> Group:
        return Group(f"{_ROOT}/actor-{next(self._numbers)}", None)

    def freeze(self, frozen: bool) -> None:
        """Unlike a signal, this is invisible to the processes. None runs any more of its own code."""
        with suppress(OSError):
            for entry in os.scandir(_ROOT):
                if entry.name.startswith(("actor-", "command-")):
                    _write(f"{entry.path}/cgroup.freeze", str(int(frozen)))

    def give_back(self, group: Group, *, killed: bool = False) -> None:
        """Its command has ended, though processes that it started may go on."""
        if not group.empty:
            self.lingering.append(group)
        elif killed or group.overflowed:
            group.remove()
        else:
            self._free.append(group)

    def patrol(self, running: list[Group]) -> None:
        """Kill fork bombs, which would otherwise press against their limit for ever."""
        for group in running + self.lingering:
            if group.overflowed:
                group.kill()
        lingering, self.lingering = self.lingering, []
        for group in lingering:
            self.give_back(group, killed=True)


def _write(path: str, text: str) -> None:
    fd = os.open(path, os.O_WRONLY)
    try:
        os.write(fd, text.encode())
    finally:
        os.close(fd)
