"""Starts the host's jobs in a VM. Whatever may block runs in a process of its own, never in the agent."""

import errno
import fcntl
import os
import signal
import termios
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from boxwood.guest import bulk, command, kernel, mounts, transfer
from boxwood.guest.cgroups import Group, Groups
from boxwood.guest.forking import leave_the_agent
from boxwood.guest.network.connections import Network
from boxwood.guest.poller import Poller
from boxwood.transport import control
from boxwood.transport.control import ERRORS, INPUT, OUTPUT, Ended
from boxwood.transport.framing import Frame
from boxwood.transport.lanes import WINDOW_BYTES, Lanes
from boxwood.transport.network import NetworkJob

# The number of a command that was started before this machine was copied.
_NOBODYS = 0


@dataclass
class _Child:
    job: int
    group: Group | None = None
    terminal: int | None = None
    #: Kept open when the host that wrote to it is gone, so that the command does not take that for its end.
    input: int | None = None
    killed: bool = False
    status: int | None = None


class Jobs:
    def __init__(self, send: Callable[[Frame], None], poller: Poller, groups: Groups, bulk_fd: int) -> None:
        self._bulk_fd = bulk_fd
        self._send = send
        self._poller = poller
        self._lanes = Lanes(send, poller)
        self._groups = groups
        self._children: dict[int, _Child] = {}
        self._network = Network(send, poller, self._lanes)
        self._relays: dict[int, str] = {}

    def obey(self, frame: control.Job | control.Kill | control.Resize | control.Data | control.Ack) -> None:
        if isinstance(frame, control.Data | control.Ack):
            self._lanes.receive(frame)
        elif isinstance(frame, NetworkJob):
            self._network.start(frame)
        elif isinstance(frame, control.Kill | control.Resize):
            for pid, child in list(self._children.items()):
                if child.job == frame.job:
                    self._signal(pid, child, frame)
        else:
            try:
                self._start(frame)
            except OSError as error:
                self._refuse(frame, error)

    def reaped(self, pid: int, status: int) -> None:
        self._relays.pop(pid, None)
        if child := self._children.get(pid):
            child.status = status
        # A killed command is reported only when the last of its descendants has gone too.
        for each_pid, each in list(self._children.items()):
            if each.status is not None and not (each.killed and each.group and not each.group.empty):
                del self._children[each_pid]
                self._conclude(each, each.status)

    def patrol(self) -> None:
        self._groups.patrol([child.group for child in self._children.values() if child.group])
        self.reaped(0, 0)

    def disown(self) -> None:
        """This is a copy, and its host knows of none of these jobs. Commands carry on, and all else ends."""
        transfers = [pid for pid, child in self._children.items() if child.group is None]
        for pid in [*self._relays, *transfers]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for path in self._relays.values():
            kernel.detach(path)
        self._relays.clear()
        for pid in transfers:
            os.waitpid(pid, 0)
            del self._children[pid]
        bulk.drain(self._bulk_fd)
        inputs = self._lanes.disown()
        for child in self._children.values():
            child.input, child.job = inputs.pop(child.job, child.input), _NOBODYS
        for fd in inputs.values():
            os.close(fd)
        self._network.disown()

    def _start(self, frame: control.Job) -> None:
        match frame:
            case control.Run():
                group = self._groups.take()
                child = _Child(frame.job, group)
                self._children[self._fork(child, lambda: command.become(frame, group), frame)] = child
            case control.Transfer():
                child = _Child(frame.job)
                pid = self._fork(child, lambda: transfer.carry_out(frame, self._bulk_fd), frame, keep=self._bulk_fd)
                self._children[pid] = child
            case control.MountAt():
                device = mounts.mount(frame)
                pid = self._fork(_Child(frame.job), lambda: mounts.relay(device), frame, keep=device)
                self._relays[pid] = frame.path
                os.close(device)
                self._send(Ended(frame.job, 0))

    def _refuse(self, frame: control.Job, error: OSError) -> None:
        """The host has opened the job's lanes, and must see each of them end."""
        self._lanes.refuse(frame.job, sends=OUTPUT, receives=INPUT)
        if isinstance(frame, control.Run):
            for data in (f"cannot start a process: {error.strerror}\n".encode(), b""):
                self._send(control.Data(frame.job, ERRORS, data))
        self._send(Ended(frame.job, 126 if isinstance(frame, control.Run) else error.errno or errno.EIO))

    def _fork(self, child: _Child, work: Callable[[], int], frame: control.Job, keep: int = 2) -> int:
        ours, theirs = _streams(frame)
        try:
            pid = os.fork()
        except OSError:
            for fd in {*ours, *theirs}:
                os.close(fd)
            raise
        if pid == 0:
            status = errno.EIO
            try:
                for target, fd in enumerate(theirs):
                    os.dup2(fd, target)
                # When memory runs out, a command goes before the actor does, and Boxwood's own helpers after.
                leave_the_agent([keep], oom_score=1000 if child.group else None)
                status = work()
            finally:
                os._exit(status)
        for fd in set(theirs):
            os.close(fd)
        self._lanes.sink(child.job, INPUT, ours[INPUT])
        for lane, fd in enumerate(ours[OUTPUT:], OUTPUT):
            self._lanes.source(child.job, lane, fd)
        if isinstance(frame, control.Run) and frame.terminal:
            child.terminal = os.dup(ours[INPUT])
        return pid

    def _signal(self, pid: int, child: _Child, frame: control.Kill | control.Resize) -> None:
        if isinstance(frame, control.Resize):
            if child.terminal is not None:
                termios.tcsetwinsize(child.terminal, frame.terminal)
            return
        gently = not (child.group or child.killed)  # A transfer has one chance to remove its draft.
        child.killed = True
        if child.status is None:  # First, as it may not have joined its group yet.
            os.kill(pid, signal.SIGTERM if gently else signal.SIGKILL)
        if child.group:
            child.group.kill()

    def _conclude(self, child: _Child, status: int) -> None:
        if child.job != _NOBODYS:
            self._lanes.abandon(child.job, INPUT)
            for lane in (OUTPUT, ERRORS):
                self._lanes.finish(child.job, lane)
            self._send(Ended(child.job, status))
        for fd in (child.terminal, child.input):
            if fd is not None:
                os.close(fd)
        if child.group:
            self._groups.give_back(child.group, killed=child.killed)


def _streams(frame: control.Job) -> tuple[list[int], list[int]]:
    """The agent's descriptor for each lane, and the child's."""
    if isinstance(frame, control.Run) and frame.terminal:
        master, slave = os.openpty()
        termios.tcsetwinsize(master, frame.terminal)
        return [master, os.dup(master), os.open(os.devnull, os.O_RDONLY)], [slave] * 3
    (read_input, write_input), *outputs = (os.pipe() for _ in range(3 if isinstance(frame, control.Run) else 2))
    if isinstance(frame, control.Transfer):
        for fd in (write_input, outputs[0][0]):
            fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, WINDOW_BYTES)
    return [write_input, *(each[0] for each in outputs)], [read_input, *(each[1] for each in outputs)]
