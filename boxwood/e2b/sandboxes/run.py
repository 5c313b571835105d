"""A sandbox's box, from its start until it is paused or ends, and all that is open in it."""

import asyncio
import posixpath
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from boxwood import BoxRef, Watch
from boxwood.agents.interpreter import Interpreter
from boxwood.e2b.errors import Refusal
from boxwood.e2b.limits import MAX_COMMANDS_PER_SANDBOX
from boxwood.e2b.sandboxes.commands import Command

#: E2B's daemon reaches files as root, whoever the client says it is.
ROOT = "root"

_KEPT_SAMPLES = 100


class Run:
    def __init__(self, box: BoxRef, user: str) -> None:
        self.box = box
        #: Who a client is, unless it says.
        self.user = user
        #: For each request that is under way, a function that ends it with an error.
        self.requests: set[Callable[[Refusal], None]] = set()
        self.commands: dict[int, Command] = {}
        #: Each polled watch, its folder, and whether its events carry entries.
        self.watchers: dict[str, tuple[Watch, str, bool]] = {}
        self.interpreters: dict[str, Interpreter] = {}
        #: Its latest metrics, and the CPU's ticks at the last of them: in all, and idle.
        self.samples: deque[dict[str, Any]] = deque(maxlen=_KEPT_SAMPLES)
        self.ticks = (0, 0)
        self._homes: dict[str, str] = {}
        self._attaching = asyncio.Lock()

    def interrupt(self, why: Refusal) -> None:
        """End every request and watch. Commands go on for as long as the box does."""
        for end in list(self.requests):
            end(why)
        while self.watchers:
            self.watchers.popitem()[1][0].close()

    async def home(self, user: str) -> str:
        if user not in self._homes:
            try:
                self._homes[user] = (await self.box.aio.stat(".", user=user)).path
            except OSError as error:
                raise Refusal(401, f"Cannot act as the user {user!r}: {error.strerror}") from None
        return self._homes[user]

    async def resolve(self, path: str, user: str) -> str:
        """An absolute path. A relative one, or `~`, starts at the user's home."""
        if path == "~" or path.startswith("~/"):
            path = "." + path[1:]
        return "/" + posixpath.normpath(posixpath.join(await self.home(user), path)).lstrip("/")

    async def start(
        self, words: Sequence[str], *, tag: str | None, terminal: tuple[int, int] | None, **options: Any
    ) -> Command:
        """`options` are those of `spawn`."""
        if len(self.commands) >= MAX_COMMANDS_PER_SANDBOX:
            raise Refusal(429, f"A sandbox may run {MAX_COMMANDS_PER_SANDBOX} commands at once")
        process = await self.box.aio.spawn(words, terminal=terminal, **options)
        return self._keep(Command(process, terminal=terminal is not None, tag=tag))

    async def command(self, pid: int) -> Command:
        """One that was started before a pause or a fork is attached when it is first asked for."""
        async with self._attaching:
            if pid in self.commands:
                return self.commands[pid]
            try:
                for each in await self.box.aio.processes():
                    if each.pid == pid and each.detached:
                        return self._keep(Command(await self.box.aio.attach(pid), terminal=each.terminal))
            except ProcessLookupError:
                pass
        raise Refusal(404, f"No command with the pid {pid} is running")

    def _keep(self, command: Command) -> Command:
        pid = command.process.pid
        self.commands[pid] = command
        command.ended.add_done_callback(lambda _: self.commands.pop(pid, None))
        return command
