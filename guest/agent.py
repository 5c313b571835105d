"""The control agent: answers the heartbeat, reports on the actor process, and starts the host's jobs."""

import os
import signal
import socket
from contextlib import suppress
from pathlib import Path

from boxwood.guest import actor_process
from boxwood.guest.jobs import Jobs
from boxwood.guest.kernel import Kernel, stay_responsive
from boxwood.guest.poller import Poller
from boxwood.transport.control import Begin, Booted, Exited, Output, Ping, Pong, ToAgent
from boxwood.transport.limits import MAX_CONTROL_FRAME_BYTES
from boxwood.transport.stream import Stream

_PIPE_BYTES = 64 * 1024


def run(mailbox_fd: int, control_fd: int, source_dir: str, kernel: Kernel | None) -> None:
    """Fork the actor process and serve until the host goes. `kernel` is None outside a VM."""
    output, actor_output = os.pipe()
    leash, actor_leash = socket.socketpair()
    pid = os.fork()
    if pid == 0:
        os.close(control_fd)
        os.close(output)
        leash.close()
        if kernel:
            os.close(kernel.bulk_fd)
            os.setsid()
            Path("/proc/self/oom_score_adj").write_text("500")
        actor_process.run(mailbox_fd, actor_leash, actor_output, source_dir)
    os.close(mailbox_fd)
    actor_leash.close()
    if kernel:
        stay_responsive()
    with suppress(EOFError, BrokenPipeError):
        _Agent(Stream(control_fd, ToAgent, MAX_CONTROL_FRAME_BYTES), pid, leash, output, kernel).serve()


class _Agent:
    """On `leash` the actor process says once that it is idle, is told to go, and says once that it is done."""

    def __init__(
        self, control: Stream[ToAgent], pid: int, leash: socket.socket, output: int, kernel: Kernel | None
    ) -> None:
        self._control = control
        self._pid = pid
        self._leash = leash
        self._output = output
        self._kernel = kernel
        self._reported = False
        self._poller = Poller()
        self._jobs = Jobs(control.send, self._poller, kernel.bulk_fd) if kernel else None
        self._child_ended, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        os.set_blocking(output, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGINT, signal.SIG_IGN)

    def serve(self) -> None:
        self._poller.watch(self._control.fd, self._obey)
        self._poller.watch(self._output, self._forward_output)
        self._poller.watch(self._leash.fileno(), self._hear_actor)
        self._poller.watch(self._child_ended, self._reap)
        self._leash.recv(1)
        self._control.send(Booted())
        self._poller.run()

    def _obey(self) -> None:
        for frame in self._control.receive_some():
            match frame:
                case Begin():
                    if self._kernel:
                        self._kernel.begin(frame)
                    self._leash.send(b"g")
                case Ping():
                    if self._kernel:
                        self._kernel.catch_up(frame.time_ns)
                    self._control.send(Pong())
                    if self._jobs:
                        self._jobs.patrol()
                case _ if self._jobs:
                    self._jobs.obey(frame)

    def _forward_output(self) -> None:
        with suppress(BlockingIOError):
            self._control.send(Output(os.read(self._output, _PIPE_BYTES)))

    def _hear_actor(self) -> None:
        self._poller.unwatch(self._leash.fileno())
        if self._actor_is_done():
            self._report(None)

    def _actor_is_done(self) -> bool:
        try:
            return bool(self._leash.recv(1, socket.MSG_DONTWAIT | socket.MSG_PEEK))
        except OSError:
            return False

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
