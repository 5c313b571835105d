"""The control agent: answers the heartbeat, and reports what the actor process prints and how it ends."""

import os
import select
import signal
import socket
from contextlib import suppress
from pathlib import Path

from boxwood.guest import actor_process
from boxwood.guest.kernel import Kernel, stay_responsive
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
        self._poller = select.poll()
        self._child_ended, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        os.set_blocking(output, False)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGINT, signal.SIG_IGN)

    def serve(self) -> None:
        handlers = {
            self._control.fd: self._obey,
            self._output: self._forward_output,
            self._leash.fileno(): self._hear_actor,
            self._child_ended: self._reap,
        }
        for fd in handlers:
            self._poller.register(fd, select.POLLIN)
        self._leash.recv(1)
        self._control.send(Booted())
        while True:
            for fd, _ in self._poller.poll():
                handlers[fd]()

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

    def _forward_output(self) -> None:
        with suppress(BlockingIOError):
            self._control.send(Output(os.read(self._output, _PIPE_BYTES)))

    def _hear_actor(self) -> None:
        self._poller.unregister(self._leash)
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
                if ended[0] == self._pid:
                    self._report(None if self._actor_is_done() else os.waitstatus_to_exitcode(ended[1]))

    def _report(self, status: int | None) -> None:
        if self._reported:
            return
        self._reported = True
        self._forward_output()
        for_memory = status == -signal.SIGKILL and bool(self._kernel and self._kernel.killed_for_memory())
        self._control.send(Exited(status, for_memory))
