"""Inspect's `SandboxEnvironment`, as a VM for each sample."""

from __future__ import annotations

import asyncio
import errno
import os
import posixpath
import stat
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import Any, Literal, overload

import anyio
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxEnvironment,
    SandboxEnvironmentConfigType,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)

import boxwood
from boxwood.inspect.config import MachineConfig, from_log, machine_for

FILE_TIMEOUT_SECONDS = 600
SANDBOXES_PER_CPU = 2

# As a shell reports it.
_CANNOT_RUN = 126

# Inspect hands what `task_init` sets to the samples and the `task_cleanup` of the same configuration.
_running: ContextVar[set[BoxwoodSandbox]] = ContextVar("running")


@sandboxenv(name="boxwood")
class BoxwoodSandbox(SandboxEnvironment):
    """One sample's VM. `sandbox().as_type(BoxwoodSandbox).box` is its `BoxRef`."""

    def __init__(self, box: boxwood.BoxRef, folder: boxwood.FileInfo, ending: AsyncExitStack) -> None:
        super().__init__()
        self.box = box
        self._folder = folder
        self._ending = ending

    @classmethod
    def config_files(cls) -> list[str]:
        """Compose files are found so as to be refused. Otherwise their task would run on the wrong image."""
        return ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml", "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> MachineConfig:
        return from_log(config)

    @classmethod
    def default_concurrency(cls) -> int:
        return SANDBOXES_PER_CPU * len(os.sched_getaffinity(0))

    @classmethod
    async def task_init(cls, task_name: str, config: SandboxEnvironmentConfigType | None) -> None:
        """Builds the image, so that one that fails does so once, and not in every sample."""
        async with boxwood.sandbox(machine_for(config)):
            _running.set(set())

    @classmethod
    async def sample_init(
        cls, task_name: str, config: SandboxEnvironmentConfigType | None, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        async with AsyncExitStack() as ending:
            box = await ending.enter_async_context(boxwood.sandbox(machine_for(config)))
            sandbox = cls(box, await box.aio.stat(".", follow=True), ending.pop_all())
        running = _running.get(set())
        running.add(sandbox)
        sandbox._ending.callback(running.discard, sandbox)
        return {"default": sandbox}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: SandboxEnvironmentConfigType | None,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for each in environments.values():
            await each.as_type(cls)._end()

    @classmethod
    async def task_cleanup(cls, task_name: str, config: SandboxEnvironmentConfigType | None, cleanup: bool) -> None:
        """Ends those that `--no-sandbox-cleanup` kept, since no VM outlives its program anyway."""
        for each in list(_running.get(set())):
            await each._end()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        limit = SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE
        folder = self._path(cwd) if cwd else self._start_folder(user)
        try:
            with _unavailable_after_a_crash():
                result = await self.box.aio.exec(
                    cmd, stdin=input, env=env, cwd=folder, user=user, timeout=timeout, max_output=2 * limit
                )
        except ValueError as error:  # A model's command may be too long, or hold a NUL. Its sample goes on.
            return ExecResult(False, _CANNOT_RUN, "", f"{error}\n")
        stdout, stderr = (each[:limit].decode(errors="replace") for each in (result.stdout, result.stderr))
        if result.timed_out:
            raise SandboxTimeoutError(f"Command timed out after {timeout} seconds", stdout + stderr, reason="command")
        if result.truncated or max(len(result.stdout), len(result.stderr)) > limit:
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, stdout + stderr)
        if (result.exit_code, stderr) == (_CANNOT_RUN, f"{cmd[0]}: Permission denied\n"):
            raise PermissionError(errno.EACCES, "Permission denied", cmd[0])
        return ExecResult(result.exit_code == 0, result.exit_code, stdout, stderr)

    async def write_file(self, file: str, contents: str | bytes, *, user: str | None = None) -> None:
        async with _file_call(file):
            await self.box.aio.write(self._path(file), contents, user=user)

    @overload
    async def read_file(self, file: str, text: Literal[True] = True, *, user: str | None = None) -> str: ...

    @overload
    async def read_file(self, file: str, text: Literal[False], *, user: str | None = None) -> bytes: ...

    async def read_file(self, file: str, text: bool = True, *, user: str | None = None) -> str | bytes:
        data = bytearray()
        async with _file_call(file), aclosing(self.box.aio.read_chunks(self._path(file), user=user)) as chunks:
            async for chunk in chunks:
                data += chunk
                if len(data) > SandboxEnvironmentLimits.MAX_READ_FILE_SIZE:
                    raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR, None)
        return data.decode() if text else bytes(data)

    def _path(self, path: str) -> str:
        """For Inspect, a relative path starts in the same folder whoever the user is."""
        return posixpath.join(self._folder.path, path)

    def _start_folder(self, user: str | None) -> str | None:
        """None, which is the user's own home, if the sample's folder is closed to others, as /root is."""
        may_enter = user in (None, "root", "0") or self._folder.mode & stat.S_IXOTH
        return self._folder.path if may_enter else None

    async def _end(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._ending.aclose()


@contextmanager
def _unavailable_after_a_crash() -> Iterator[None]:
    try:
        yield
    except (boxwood.ActorCrashed, boxwood.NoSuchActor) as error:
        raise SandboxUnavailableError(f"The sample's VM has ended, and its files are lost: {error}") from error


@asynccontextmanager
async def _file_call(file: str) -> AsyncIterator[None]:
    """Bounds its time, and raises the errors that Inspect knows."""
    if "\0" in file:
        raise FileNotFoundError(errno.ENOENT, "No file has a NUL in its name", file)
    try:
        with _unavailable_after_a_crash():
            async with asyncio.timeout(FILE_TIMEOUT_SECONDS):
                yield
    except TimeoutError:
        raise SandboxTimeoutError(f"{file} took more than {FILE_TIMEOUT_SECONDS} seconds", reason="unknown") from None
    except OSError as error:
        if error.errno == errno.EINVAL and str(error.strerror).startswith("No such user"):
            raise SandboxUserUnsupportedError(f"No such user in the sandbox: {error.filename}") from None
        raise
