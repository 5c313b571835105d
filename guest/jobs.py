"""Starts the host's jobs in a VM. Whatever may block runs in a process of its own, never in the agent."""

import errno
import fcntl
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from boxwood.guest import bulk, kernel, mounts, transfer, watcher
from boxwood.guest.cgroups import Groups
from boxwood.guest.commands import Commands
from boxwood.guest.file_workers import FileWorkers
from boxwood.guest.forking import fork, pipes
from boxwood.guest.network.connections import Network
from boxwood.guest.poller import Poller
from boxwood.transport import control
from boxwood.transport.control import ERRORS, INPUT, OUTPUT, Ended
from boxwood.transport.framing import Frame
from boxwood.transport.lanes import WINDOW_BYTES, Lanes
from boxwood.transport.network import NetworkJob


@dataclass
class _Helper:
    """The process of a transfer or a watch."""

    job: int
    killed: bool = False


class Jobs:
    def __init__(self, send: Callable[[Frame], None], poller: Poller, groups: Groups, bulk_fd: int) -> None:
        self._bulk_fd = bulk_fd
        self._send = send
        self._lanes = Lanes(send, poller)
        self._commands = Commands(send, poller, self._lanes, groups)
        self._file_workers = FileWorkers(send, poller)
        self._helpers: dict[int, _Helper] = {}
        self._network = Network(send, poller, self._lanes)
        self._relays: dict[int, str] = {}

    def obey(self, frame: control.Job | control.Kill | control.Steering | control.Data | control.Ack) -> None:
        if isinstance(frame, control.Data | control.Ack):
            self._lanes.receive(frame)
        elif isinstance(frame, control.FileCall):
            self._file_workers.start(frame)
        elif isinstance(frame, NetworkJob):
            self._network.start(frame)
        elif isinstance(frame, control.Kill):
            self._kill(frame)
        elif isinstance(frame, control.HandBack):
            self._commands.take_back(frame)
        elif isinstance(frame, control.Steering):
            self._commands.steer(frame)
        else:
            try:
                self._start(frame)
            except OSError as error:
                self._refuse(frame, error)

    def reaped(self, pid: int, status: int) -> None:
        self._relays.pop(pid, None)
        if helper := self._helpers.pop(pid, None):
            self._lanes.abandon(helper.job, INPUT)
            self._lanes.finish(helper.job, OUTPUT)
            self._send(Ended(helper.job, status))
        self._commands.reaped(pid, status)

    @property
    def need_patrol(self) -> bool:
        return self._commands.need_patrol

    def patrol(self) -> None:
        self._commands.patrol()
        self._file_workers.patrol()

    def disown(self) -> None:
        """This is a copy, and its host knows of none of these jobs. Commands carry on, and all else ends."""
        self._file_workers.disown()
        for pid in [*self._relays, *self._helpers]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        for path in self._relays.values():
            kernel.detach(path)
        self._relays.clear()
        for pid in self._helpers:
            os.waitpid(pid, 0)
        self._helpers.clear()
        bulk.drain(self._bulk_fd)
        self._commands.disown()
        self._lanes.disown()
        self._network.disown()

    def _start(self, frame: control.Job) -> None:
        match frame:
            case control.Run():
                self._commands.start(frame)
            case control.Attach():
                self._commands.attach(frame.job, frame.pid)
            case control.ListCommands():
                self._commands.list_all(frame.job)
            case control.Transfer():
                pid = self._fork(frame, lambda: transfer.carry_out(frame, self._bulk_fd), keep=self._bulk_fd)
                self._helpers[pid] = _Helper(frame.job)
            case control.WatchFolder():
                self._helpers[self._fork(frame, lambda: watcher.watch(frame))] = _Helper(frame.job)
            case control.MountAt():
                device = mounts.mount(frame)
                self._relays[self._fork(frame, lambda: mounts.relay(device), keep=device)] = frame.path
                os.close(device)
                self._send(Ended(frame.job, 0))

    def _refuse(self, frame: control.Job, error: OSError) -> None:
        """The host has opened the job's lanes, and must see each of them end."""
        self._lanes.refuse(frame.job, sends=OUTPUT, receives=INPUT)
        if isinstance(frame, control.Run):
            self._send(control.Data(frame.job, ERRORS, f"cannot start a process: {error.strerror}\n".encode()))
        if isinstance(frame, control.Run | control.Attach):
            self._send(control.Data(frame.job, ERRORS, b""))
        self._send(Ended(frame.job, 126 if isinstance(frame, control.Run) else error.errno or errno.EIO))

    def _fork(self, frame: control.Job, work: Callable[[], int], keep: int = 2) -> int:
        ours, theirs = pipes(2)
        if isinstance(frame, control.Transfer):
            for fd in ours:
                fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, WINDOW_BYTES)
        pid = fork(work, streams=theirs, ours=ours, keep=keep)
        self._lanes.sink(frame.job, INPUT, ours[INPUT])
        self._lanes.source(frame.job, OUTPUT, ours[OUTPUT])
        return pid

    def _kill(self, kill: control.Kill) -> None:
        self._commands.steer(kill)
        self._file_workers.kill(kill.job)
        for pid, helper in self._helpers.items():
            if helper.job == kill.job:
                os.kill(pid, signal.SIGKILL if helper.killed else signal.SIGTERM)  # One chance to remove its draft.
                helper.killed = True
