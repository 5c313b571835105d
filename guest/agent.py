"""The control agent: answers the heartbeat, reports on the actor process, and starts the host's jobs."""

import os
import signal
import socket
from contextlib import suppress

from boxwood.guest import actor_process, locator
from boxwood.guest.cgroups import Groups
from boxwood.guest.forking import leave_the_agent
from boxwood.guest.jobs import Jobs
from boxwood.guest.kernel import Kernel, stay_responsive
from boxwood.guest.poller import Poller
from boxwood.transport.blocking_link import BlockingLink
from boxwood.transport.control import (
    MAX_TO_AGENT_BYTES,
    Begin,
    Booted,
    Exited,
    Idle,
    Locate,
    Output,
    Ping,
    Pong,
    Proceed,
    Suspend,
    Suspended,
    ToAgent,
)

_PIPE_BYTES = 64 * 1024


def run(mailbox_fd: int, control_fd: int, source_dir: str, kernel: Kernel | None) -> None:
    """Fork the actor process and serve until the host goes. `kernel` is None outside a VM."""
    with suppress(EOFError, BrokenPipeError):
        _Agent(mailbox_fd, BlockingLink(control_fd, ToAgent, MAX_TO_AGENT_BYTES), source_dir, kernel).serve()


class _Agent:
    """On `_channel` the actor process says that it is idle, is told to go, and says once that it is done.

    After a `Preload` it is idle a second time.
    """

    def __init__(self, mailbox_fd: int, control: BlockingLink[ToAgent], source_dir: str, kernel: Kernel | None) -> None:
        self._mailbox_fd = mailbox_fd
        self._control = control
        self._source_dir = source_dir
        self._kernel = kernel
        self._groups = Groups() if kernel else None
        self._suspended = False
        self._poller = Poller()
        self._output, self._actor_output = os.pipe()
        self._fork_actor()
        self._jobs: Jobs | None = None
        if kernel and self._groups:
            stay_responsive()
            self._jobs = Jobs(control.send, self._poller, self._groups, kernel.bulk_fd)
        else:
            os.close(mailbox_fd)  # A VM keeps it, for the actor that a copy of it may get.
        self._child_ended, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        os.set_blocking(self._output, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGINT, signal.SIG_IGN)

    def serve(self) -> None:
        self._poller.watch(self._control.fd, self._listen)
        self._poller.watch(self._output, self._forward_output)
        self._poller.watch(self._child_ended, self._reap)
        self._control.send(Booted())
        self._poller.run()

    def _fork_actor(self) -> None:
        self._channel, channel = socket.socketpair()
        self._reported = False
        group = self._groups.for_actor() if self._groups else None
        self._pid = os.fork()
        if self._pid == 0:
            self._channel.close()
            if group:
                group.join()
                leave_the_agent([self._mailbox_fd, channel.fileno(), self._actor_output], oom_score=500)
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                signal.signal(signal.SIGINT, signal.default_int_handler)
            else:
                os.close(self._control.fd)
                os.close(self._output)
            for_template = self._kernel is not None and not self._suspended
            actor_process.run(self._mailbox_fd, channel, self._actor_output, self._source_dir, warm_up=for_template)
        channel.close()
        self._channel.recv(1)
        self._poller.watch(self._channel.fileno(), lambda: self._hear_actor())

    def _listen(self) -> None:
        frames = self._control.receive_some()
        while frames:
            frame = frames.pop(0)
            self._obey(frame)
            while isinstance(frame, Suspend) and not frames:  # The machine is copied in this wait.
                frames = self._control.receive_some()

    def _obey(self, frame: ToAgent) -> None:
        match frame:
            case Begin():
                if self._kernel:
                    self._kernel.begin(frame)
                if self._suspended:
                    self._begin_as_copy(frame)
                else:
                    self._channel.send(b"g")
            case Suspend():
                assert self._kernel is not None
                self._suspend(True)
                self._kernel.write_out_disk()
                self._forward_output()
                self._control.send(Suspended())
            case Proceed():
                if self._kernel and self._suspended:
                    self._kernel.catch_up(frame.time_ns)
                    self._suspend(False)
            case Ping():
                if self._kernel:
                    self._kernel.catch_up(frame.time_ns)
                self._control.send(Pong() if self._jobs and self._jobs.need_patrol else Idle())
                if self._jobs:
                    self._jobs.patrol()
            case Locate():
                locator.ask(self._pid, self._channel, frame.number)
            case _ if self._jobs:
                self._jobs.obey(frame)

    def _suspend(self, suspended: bool) -> None:
        assert self._groups is not None
        self._suspended = suspended
        self._groups.freeze(suspended)

    def _begin_as_copy(self, begin: Begin) -> None:
        assert self._jobs is not None
        self._jobs.disown()
        if begin.new_actor:
            self._poller.unwatch(self._channel.fileno())
            self._channel.close()
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
            self._fork_actor()
            self._channel.send(b"g")
        self._control.send(Booted())

    def _forward_output(self) -> None:
        with suppress(BlockingIOError):
            self._control.send(Output(os.read(self._output, _PIPE_BYTES)))

    def _hear_actor(self) -> None:
        if self._peek() == b"i":
            self._channel.recv(1)
            self._forward_output()
            self._control.send(Booted())
            return
        self._poller.unwatch(self._channel.fileno())
        if self._actor_is_done():
            self._report(None)

    def _actor_is_done(self) -> bool:
        return self._peek() == b"d"

    def _peek(self) -> bytes:
        try:
            return self._channel.recv(1, socket.MSG_DONTWAIT | socket.MSG_PEEK)
        except OSError:
            return b""

    def _reap(self) -> None:
        os.read(self._child_ended, _PIPE_BYTES)
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                pid, status = ended[0], os.waitstatus_to_exitcode(ended[1])
                for_memory = status == -signal.SIGKILL and bool(self._kernel and self._kernel.killed_for_memory())
                if pid == self._pid:
                    self._report(None if self._actor_is_done() else status, for_memory)
                elif self._jobs:
                    self._jobs.reaped(pid, status)

    def _report(self, status: int | None, for_memory: bool = False) -> None:
        if not self._reported:
            self._reported = True
            self._forward_output()
            self._control.send(Exited(status, for_memory))
