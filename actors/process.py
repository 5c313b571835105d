"""A command that is running in a box."""

from __future__ import annotations

import concurrent.futures
import errno
import io
import signal
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, BinaryIO, Self

from boxwood.actors import checks, futures, lane_files
from boxwood.actors.job import CommandDetached, Deadline, Job, SourceFailed
from boxwood.transport import control
from boxwood.transport.limits import MIB

DEFAULT_MAX_OUTPUT = 64 * MIB

_LANES = {"stdout": control.OUTPUT, "stderr": control.ERRORS}

Chunk = tuple[str, bytes]


@dataclass(frozen=True)
class ExecResult:
    """`exit_code` is 128 plus the number if a signal ended it. `truncated` says that output was dropped."""

    exit_code: int
    stdout: bytes
    stderr: bytes
    timed_out: bool
    truncated: bool


class Process:
    """`stdin`, `stdout` and `stderr` are binary files. A command whose output is not read will wait.

    Dropping a `Process` leaves its command running. Leaving its `with` block kills it, unless it was detached.
    What may block is also a coroutine on `aio`.
    """

    def __init__(
        self, job: Job, max_output: int, feed: Callable[[BinaryIO], object] | None, *, terminal: bool = False
    ) -> None:
        self._job = job
        self.stdin = lane_files.as_file(job.sockets[0], "w")
        self.stdout, self.stderr = (lane_files.as_file(each, "r") for each in job.sockets[1:])
        self._terminal = terminal
        self._room = max_output
        self._kept = {name: io.BytesIO() for name in _LANES}
        self._detached = False
        self._feeding_error: Exception | None = None
        self._feeding = None
        try:
            self._feeding = futures.in_background(lambda: self._feed(feed)) if feed else None
        except BaseException:
            self.__exit__()
            raise

    @property
    def aio(self) -> AsyncProcess:
        return AsyncProcess(self)

    @property
    def pid(self) -> int:
        """Its number in the guest. Raises `ProcessLookupError` if no process could be made for it."""
        self._await_start()
        if not self._job.started.done():
            self._job.ended.result()
            raise ProcessLookupError(errno.ESRCH, "The command has no pid, because it never started")
        return self._job.started.result().pid

    def __iter__(self) -> Iterator[Chunk]:
        """Yield `("stdout", data)` and `("stderr", data)` as output comes, until both end."""
        return self._chunks(Deadline(None))

    def __aiter__(self) -> AsyncIterator[Chunk]:
        return self._async_chunks(Deadline(None))

    def poll(self) -> int | None:
        """Its exit code, or None while it runs."""
        self._check_attached()
        return _exit_code(self._job.ended.result()) if self._job.ended.done() else None

    def wait(self, timeout: float | None = None, *, close_stdin: bool = True) -> ExecResult:
        """Close `stdin`, wait for the end, and give the output that has not been read.

        Raises `TimeoutError`, with the command still running, or `ActorCrashed` if the box ends first.
        """
        with self._waiting(timeout, close_stdin) as deadline:
            for chunk in self._chunks(deadline):
                self._keep(*chunk)
            while not concurrent.futures.wait([self._job.ended], deadline.left()).done:
                deadline.check()
        return self._result()

    def send_signal(self, number: int) -> None:
        """A command that was given as a string gets it in its whole process group. One that has ended gets nothing."""
        checks.count("the signal", number, minimum=1, maximum=signal.NSIG - 1)
        self._steer(control.Signal(0, int(number)))

    def resize(self, columns: int, rows: int) -> None:
        size = checks.terminal((columns, rows))
        started = self._job.started
        if not (self._terminal or (started.done() and not started.exception() and started.result().terminal)):
            raise OSError(errno.ENOTTY, "The command has no terminal; spawn it with terminal=(columns, rows)")
        self._steer(control.Resize(0, size))

    def kill(self) -> None:
        """Kill the command and all of its descendants, and return when they are gone."""
        self._job.kill()
        self._job.ended.exception()
        self._check_attached()

    def detach(self) -> None:
        """Let the command run on alone. The guest keeps the last of its unread output for whoever attaches."""
        job = self._job
        if self._detached or self._was_taken():
            self._close()
            return
        job.steer(control.Detach(0, keep_input=self._feeding is None and not self.stdin.closed))
        pid, self._detached = self.pid, True
        unread = {name: bytearray(kept.getvalue()) for name, kept in self._kept.items()}
        truncated = job.truncated or self._room < 0
        try:
            for name, data in self._chunks(Deadline(None)):
                unread[name] += data
                del unread[name][: -control.BACKLOG_BYTES - 1]  # The byte too many shows that some were dropped.
            status = None if self._was_taken(wait=True) else job.ended.result()
        finally:
            self._close()
        for name, left in unread.items():
            cut, data = truncated or len(left) > control.BACKLOG_BYTES, bytes(left[-control.BACKLOG_BYTES :])
            job.steer(control.HandBack(0, pid, _LANES[name], data, cut, status, job.timed_out))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with suppress(CommandDetached):
            self.kill()
        self._close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        try:
            with suppress(CommandDetached):
                await self.aio.kill()
        finally:
            self._close()

    def _await_start(self) -> None:
        either: list[Future[Any]] = [self._job.started, self._job.ended]
        concurrent.futures.wait(either, return_when=concurrent.futures.FIRST_COMPLETED)

    def _was_taken(self, *, wait: bool = False) -> bool:
        """Has the guest parted the command from this job, as it does for `detach` and for another's `attach`?"""
        return (wait or self._job.ended.done()) and isinstance(self._job.ended.exception(), CommandDetached)

    def _check_attached(self) -> None:
        if self._detached or self._was_taken():
            raise CommandDetached

    def _steer(self, frame: control.Steering) -> None:
        self._check_attached()
        self._job.steer(frame)

    def _close(self) -> None:
        self.stdout.close()
        self.stderr.close()
        if self._feeding is None:
            lane_files.close_input(self.stdin)

    def _feed(self, feed: Callable[[BinaryIO], object]) -> None:
        try:
            with suppress(ConnectionError):  # The command need not read its input.
                feed(self.stdin)
        except Exception as error:
            self._feeding_error = error.args[0] if isinstance(error, SourceFailed) else error
            with suppress(CommandDetached):
                self.kill()  # Before its input closes, or it would take a part for the whole.
        finally:
            lane_files.close_input(self.stdin)

    @contextmanager
    def _waiting(self, timeout: float | None, close_stdin: bool) -> Iterator[Deadline]:
        self._check_attached()
        if close_stdin and self._feeding is None:
            lane_files.close_input(self.stdin)
        try:
            yield Deadline(timeout)
        except TimeoutError:
            raise TimeoutError(f"the command is still running after {timeout:g} s") from None

    def _keep(self, name: str, data: bytes) -> None:
        self._kept[name].write(data[: max(0, self._room)])
        self._room -= len(data)

    def _result(self) -> ExecResult:
        status = self._job.ended.result()
        if self._feeding_error:
            raise self._feeding_error
        stdout, stderr = (kept.getvalue() for kept in self._kept.values())
        truncated = self._room < 0 or self._job.truncated
        return ExecResult(_exit_code(status), stdout, stderr, self._job.timed_out, truncated)

    def _chunks(self, deadline: Deadline) -> Iterator[Chunk]:
        for step in self._steps(deadline):
            if isinstance(step, list):
                if fds := [file.fileno() for file in step if not file.closed]:
                    lane_files.wait_to_read(fds, deadline.left())
            else:
                yield step

    async def _async_chunks(self, deadline: Deadline) -> AsyncIterator[Chunk]:
        for step in self._steps(deadline):
            if isinstance(step, list):
                await lane_files.readable(step, deadline.left())
            else:
                yield step

    def _steps(self, deadline: Deadline) -> Iterator[Chunk | list[BinaryIO]]:
        """Yields output, and the files that its caller must wait for before it goes on. It never blocks."""
        files = {"stdout": self.stdout, "stderr": self.stderr}
        for name, file in files.items():
            if not file.closed and (buffered := lane_files.already_read(file)):
                yield name, buffered
        while files:
            yield list(files.values())
            busy = False
            for name, file in list(files.items()):
                if (data := lane_files.read_now(file)) == b"":
                    del files[name]
                elif data:
                    yield name, data
                busy |= data is not None
            if files:
                deadline.check(busy=busy)


def _exit_code(status: int) -> int:
    return status if status >= 0 else 128 - status


def once_started(process: Process) -> Process:
    """After this, `pid` does not block."""
    process._await_start()
    return process


class AsyncProcess:
    """The methods of a `Process` that may block. Cancelling one leaves the command running."""

    def __init__(self, process: Process) -> None:
        self._process = process

    async def write(self, data: bytes) -> None:
        """Write all of it to `stdin`. Raises `ConnectionError` if the command no longer reads."""
        await lane_files.write_all(self._process.stdin, data)

    async def wait(self, timeout: float | None = None, *, close_stdin: bool = True) -> ExecResult:
        process = self._process
        with process._waiting(timeout, close_stdin) as deadline:
            async for chunk in process._async_chunks(deadline):
                process._keep(*chunk)
            while not await futures.settled(process._job.ended, deadline.left()):
                deadline.check()
        return process._result()

    async def kill(self) -> None:
        self._process._job.kill()
        await futures.settled(self._process._job.ended)
        self._process._check_attached()

    async def detach(self) -> None:
        await futures.off_the_loop(self._process.detach)
