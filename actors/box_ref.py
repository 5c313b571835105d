"""A box's address on the host, which also reaches into its machine."""

from __future__ import annotations

import errno
import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any, BinaryIO, Protocol, cast

from boxwood.actors import answers, checks, command_line, futures, transfer
from boxwood.actors.answers import ProcessInfo
from boxwood.actors.box_files import AsyncBoxFiles, BoxFiles, Path
from boxwood.actors.errors import BoxwoodError, guest_too_old
from boxwood.actors.job import Job
from boxwood.actors.process import DEFAULT_MAX_OUTPUT, ExecResult, Process, once_started
from boxwood.actors.ref import DEFAULT_TIMEOUT
from boxwood.actors.snapshot import Snapshot, id_of
from boxwood.actors.sources import as_source
from boxwood.transport import control
from boxwood.transport.answers import MAX_PID
from boxwood.transport.framing import pack
from boxwood.transport.levels import FIRST_LEVEL
from boxwood.transport.limits import MAX_CONTROL_FRAME_BYTES

MAX_FORKS = 256

# Room for the job's number, which is given later.
_SPARE_BYTES = 64
_FEED_BYTES = 64 * 1024
_TERMINAL_ENV = {"TERM": "xterm-256color"}


class Copier(Protocol):
    """Copies one box's machine. Each method blocks, and `timeout` bounds the wait for its turn."""

    def snapshot(self, timeout: float | None) -> Snapshot: ...

    def restore(self, snapshot_id: str, timeout: float | None) -> bool: ...

    def fork(self, count: int, timeout: float | None) -> list[str]: ...

    def reboot(self, timeout: float | None) -> None: ...


class CopierAccess(Protocol):
    def copier(self, name: str) -> Copier: ...


class BoxRef(BoxFiles):
    """Commands and file calls run beside the box's hooks, in whichever incarnation is up.

    A relative path in the guest starts at the user's home, by default /root. Errors of the guest's
    filesystem are raised as the usual `OSError`s, and the box's end during a call as `ActorCrashed`.
    """

    @property
    def aio(self) -> AsyncBoxRef:
        return AsyncBoxRef(self)

    def exec(
        self,
        command: str | Sequence[Path],
        *,
        stdin: bytes | str | BinaryIO | None = None,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        user: str | int | None = None,
        timeout: float | None = None,
        max_output: int = DEFAULT_MAX_OUTPUT,
    ) -> ExecResult:
        """Run a string in `sh`, or a list as it is, and wait for it.

        At `timeout` it is killed with all of its descendants. Output beyond `max_output` bytes is dropped.
        If the box is down for all of `timeout`, this raises `AskTimeout`, and the command never runs.
        """
        with self.spawn(
            command, stdin=stdin, env=env, cwd=cwd, user=user, timeout=timeout, max_output=max_output
        ) as it:
            return it.wait()

    def spawn(
        self,
        command: str | Sequence[Path],
        *,
        stdin: bytes | str | BinaryIO | None = None,
        env: Mapping[str, str] | None = None,
        cwd: Path | None = None,
        user: str | int | None = None,
        timeout: float | None = None,
        max_output: int = DEFAULT_MAX_OUTPUT,
        terminal: tuple[int, int] | None = None,
    ) -> Process:
        """Like `exec`, but returns at once. Without `stdin`, the process's own `stdin` stays open for writing.

        With `terminal=(columns, rows)` it runs on a pseudo-terminal, and all of its output is `stdout`.
        """
        checks.count("max_output", max_output, minimum=0)
        source = None if stdin is None else as_source("stdin", stdin)
        size = None if terminal is None else checks.terminal(terminal)
        job = start_command(self, command, env=env, cwd=cwd, user=user, timeout=timeout, terminal=size)
        return Process(job, max_output, functools.partial(_feed, source) if source else None, terminal=bool(size))

    def processes(self) -> list[ProcessInfo]:
        """The commands that are running, detached or not. What they have started themselves is not listed."""
        self._require(guest := self._guest(), control.ListCommands, "list its commands")
        try:
            status, found = self._answer(guest, control.ListCommands(0), answers.commands)
        except answers.TooLarge:
            raise BoxwoodError(f"the list of the commands of {self.name} is too long") from None
        if status:
            raise BoxwoodError(f"{self.name} cannot list its commands: {os.strerror(abs(status))}")
        return found

    def attach(self, pid: int, *, max_output: int = DEFAULT_MAX_OUTPUT) -> Process:
        """A `Process` for a command, in place of any that it has. Its output begins with what was kept for it."""
        checks.count("pid", pid, minimum=1, maximum=MAX_PID)
        checks.count("max_output", max_output, minimum=0)
        self._require(guest := self._guest(), control.Attach, "attach to a command")
        job = guest.begin(control.Attach(0, pid))
        process = once_started(Process(job, max_output, None))
        if job.started.done():
            return process
        with process:
            number = abs(job.ended.result()) or errno.EIO
        raise OSError(number, f"{os.strerror(number)} among the commands of {self.name}: {pid}")

    def expose(self, port: int) -> int:
        """Publish a port of the guest on a free one of the host's loopback, and give that one's number."""
        checks.count("port", port, minimum=1, maximum=65_535)
        return self._guest().expose(port)

    def snapshot(self, *, timeout: float | None = DEFAULT_TIMEOUT) -> Snapshot:
        """Store the box's memory, processes and disk. They are on the host's disk when this returns.

        Like `restore` and `fork`, it takes its turn in the mailbox, and waits up to `timeout` for that.
        """
        limit = _limit(timeout)
        return self._copier().snapshot(limit)

    def restore(self, snapshot: Snapshot | str, *, timeout: float | None = DEFAULT_TIMEOUT) -> bool:
        """Put the box back as it was in a snapshot. False if only its files could be, since QEMU has changed."""
        snapshot_id, limit = id_of(snapshot), _limit(timeout)
        return self._copier().restore(snapshot_id, limit)

    def fork(self, n: int = 1, *, timeout: float | None = DEFAULT_TIMEOUT) -> list[BoxRef]:
        """Start `n` copies of the box as it is now. Each is a temporary child of its supervisor: `stop` ends it."""
        count, limit = checks.count("n", n, minimum=1, maximum=MAX_FORKS), _limit(timeout)
        return [BoxRef(self._context, name) for name in self._copier().fork(count, limit)]

    def reboot(self, *, timeout: float | None = DEFAULT_TIMEOUT) -> None:
        """Boot the box anew from its disk, with today's guest code. Its files stay, and its actor starts afresh."""
        limit = _limit(timeout)
        self._copier().reboot(limit)

    def _copier(self) -> Copier:
        return cast(CopierAccess, self._context).copier(self.name)


def start_command(
    box: BoxRef,
    command: str | Sequence[Path],
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    user: str | int | None = None,
    timeout: float | None = None,
    terminal: tuple[int, int] | None = None,
) -> Job:
    """`terminal` is rows and then columns, as the guest takes them."""
    given = [command] if isinstance(command, str) else checks.sequence("command", command)
    if not given:
        raise ValueError("command cannot be an empty list")
    words = [checks.path("a word of the command", word, empty_ok=True) for word in given]
    variables = checks.environment(env or {})
    command_line.check_total(words, variables)
    if isinstance(command, str):
        words = command_line.shell_words(command)
    command_line.check_words(words, variables)
    if user is not None:
        checks.user("user", user)
    folder = None if cwd is None else checks.path("cwd", cwd)
    seconds = _limit(timeout)
    guest = box._guest(seconds)
    variables = {**(_TERMINAL_ENV if terminal else {}), **guest.env, **variables}
    request: control.Run
    if guest.level >= control.Spawn.level:
        script = isinstance(command, str)
        request = control.Spawn(0, words, variables, folder, user, terminal, script, guest.user, seconds)
    elif ":" in str(user) or (user is None and guest.user is not None):
        raise guest_too_old(box.name, "run a command as its Machine's user, or in a given group")
    else:
        request = control.Run(0, words, variables, folder, user, terminal)
    command_line.check_words((), request.env)
    size = len(pack(request)) + _SPARE_BYTES
    if size > control.MAX_TO_AGENT_BYTES:
        raise ValueError(f"with its folder and its machine's env, the command is too long: {size:,} bytes")
    if size > MAX_CONTROL_FRAME_BYTES and guest.level == FIRST_LEVEL:
        raise guest_too_old(box.name, "run so long a command")
    job = guest.begin(request, seconds)
    futures.undo_on_cancel(job.kill)
    return job


def _limit(timeout: float | None) -> float | None:
    return None if timeout is None else checks.seconds("timeout", timeout)


def _feed(source: BinaryIO, stdin: BinaryIO) -> None:
    for _, data in transfer.extents(source, _FEED_BYTES):
        stdin.write(data)


class AsyncBoxRef(AsyncBoxFiles):
    """Takes the same arguments as `BoxRef`. Cancelling a call kills its command or its transfer."""

    def __init__(self, ref: BoxRef) -> None:
        super().__init__(ref)
        self._box = ref

    async def exec(self, command: str | Sequence[Path], **options: Any) -> ExecResult:
        return await futures.off_the_loop(lambda: self._box.exec(command, **options))

    async def spawn(self, command: str | Sequence[Path], **options: Any) -> Process:
        return await futures.off_the_loop(lambda: once_started(self._box.spawn(command, **options)))

    async def processes(self) -> list[ProcessInfo]:
        return await futures.off_the_loop(self._box.processes)

    async def attach(self, pid: int, **options: Any) -> Process:
        """If it is cancelled, the command is left detached."""

        def attach() -> Process:
            process = self._box.attach(pid, **options)
            futures.undo_on_cancel(lambda: futures.in_background(process.detach))
            return process

        return await futures.off_the_loop(attach)

    async def expose(self, port: int) -> int:
        return await futures.off_the_loop(lambda: self._box.expose(port))

    async def snapshot(self, **options: Any) -> Snapshot:
        return await futures.off_the_loop(lambda: self._box.snapshot(**options))

    async def restore(self, snapshot: Snapshot | str, **options: Any) -> bool:
        return await futures.off_the_loop(lambda: self._box.restore(snapshot, **options))

    async def fork(self, n: int = 1, **options: Any) -> list[BoxRef]:
        return await futures.off_the_loop(lambda: self._box.fork(n, **options))

    async def reboot(self, **options: Any) -> None:
        await futures.off_the_loop(lambda: self._box.reboot(**options))
