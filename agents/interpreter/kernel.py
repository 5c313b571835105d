"""A kernel, the process that holds a context's variables, as its actor sees it."""

import fcntl
import mmap
import os
import select
import signal
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Pipe

import msgspec

from boxwood import Rejected
from boxwood.agents.interpreter import kernel_process, shell
from boxwood.agents.interpreter.kernel_process import Run
from boxwood.agents.interpreter.messages import MAX_RESULT_BYTES, MAX_RESULTS, POLL_SECONDS, Progress, Shown

#: What a kernel may print between two polls, on each stream, before it has to wait.
PIPE_BYTES = 1024 * 1024


class Kernel:
    """It is forked from the actor, so it need not import IPython, and its death costs the machine nothing."""

    warm_up = staticmethod(shell.warm_up)

    def __init__(self, like: int) -> None:
        #: The machine has been restored or forked since the last cell.
        self.copied = False
        self._running = self._interrupted = False
        self._death: str | None = None
        self._in_cell = mmap.mmap(-1, 1)
        self._link, theirs = Pipe()
        self._outputs, inputs = zip(os.pipe(), os.pipe(), strict=True)
        for fd in self._outputs:
            fcntl.fcntl(fd, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
            os.set_blocking(fd, False)
        self._pid = os.fork()
        if self._pid == 0:
            try:
                kernel_process.live(theirs, inputs, self._in_cell, like)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        theirs.close()
        for fd in inputs:
            os.close(fd)
        self._pid_fd = os.pidfd_open(self._pid)  # The link does not close while a process forked by a cell has it.
        self._events = select.poll()
        for fd in (self._link.fileno(), self._pid_fd):
            self._events.register(fd, select.POLLIN)
        try:
            self._link.recv_bytes()
        except EOFError:
            reason = _read(self._outputs[1]).decode(errors="replace")
            self.close()
            raise Rejected(f"the interpreter's process did not start: {reason}") from None

    @property
    def alive(self) -> bool:
        return self._death is None and all(fd != self._pid_fd for fd, _ in self._events.poll(0))

    def begin(self, code: str, env: dict[str, str]) -> Progress:
        if self._running:
            return Progress("busy")
        with suppress(OSError):  # The poll will say how it died.
            self._link.send_bytes(msgspec.msgpack.encode(Run(code, env, dict(os.environ) if self.copied else None)))
        self._running, self._interrupted, self.copied = True, False, False
        return self.poll(None)

    def poll(self, stop: str | None) -> Progress:
        if not self._running:
            return Progress("idle")
        # A signal that came before the cell had begun would be lost, so it waits for a later poll.
        if stop == "interrupt" and not self._interrupted and self._in_cell[0]:
            self._interrupted = True
            os.killpg(self._pid, signal.SIGINT)
        progress = Progress("running", interrupted=self._interrupted)
        try:
            self._listen(progress)
        except (EOFError, OSError, msgspec.DecodeError):
            stop = "kill"
        if stop == "kill" and progress.state == "running":
            progress.state, progress.death = "died", self._kill()
        self._running = progress.state == "running"
        progress.stdout, progress.stderr = map(_read, self._outputs)
        return progress

    def close(self) -> None:
        self._kill()
        self._link.close()
        for fd in (*self._outputs, self._pid_fd):
            os.close(fd)

    def _listen(self, progress: Progress) -> None:
        deadline, room = time.monotonic() + POLL_SECONDS, MAX_RESULT_BYTES
        while room > 0 and len(progress.results) < MAX_RESULTS and (left := deadline - time.monotonic()) > 0:
            ready = dict(self._events.poll(1000 * left))
            if self._link.fileno() in ready:
                data = self._link.recv_bytes(2 * MAX_RESULT_BYTES)
                report = kernel_process.REPORTS.decode(data)
                if not isinstance(report, Shown):
                    progress.state, progress.ended = "ended", report
                    return
                progress.results.append(report)
                room -= len(data)
            elif ready:
                raise EOFError

    def _kill(self) -> str:
        """End it and what it started, and say how it died, which may have been earlier."""
        if self._death is None:
            with suppress(ProcessLookupError):
                os.killpg(self._pid, signal.SIGKILL)
            code = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
            self._death = f"exited with status {code}" if code >= 0 else f"was killed ({signal.strsignal(-code)})"
            if code == -signal.SIGKILL:
                self._death = "was killed, as happens when memory runs out"
        return self._death


def _read(fd: int) -> bytes:
    try:
        return os.read(fd, PIPE_BYTES)
    except BlockingIOError:
        return b""
