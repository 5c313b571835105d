"""The one VM that a server's tools work in, which is replaced when it crashes."""

import posixpath
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

import boxwood
from boxwood import ActorCrashed, BoxRef, BoxwoodError, Machine, NoSuchActor, Rejected, Snapshots
from boxwood.agents.interpreter import Interpreter, InterpreterBox, prepare
from boxwood.agents.text import excerpt
from boxwood.mcp.background_start import BackgroundStart
from boxwood.mcp.snapshots import KeptSnapshots
from boxwood.mcp.tool import Progress, ToolError

_FIRST_COMMAND_SECONDS = 60


@dataclass(frozen=True)
class Computer:
    """One VM, from its start to its crash."""

    box: BoxRef
    python: Interpreter
    folder: str
    home: str

    def resolve(self, path: str) -> str:
        """As a shell that has just started would."""
        return self.home + path[1:] if path.partition("/")[0] == "~" else posixpath.join(self.folder, path)

    async def is_alive(self) -> bool:
        try:
            await self.box.aio.stat("/")
        except (ActorCrashed, NoSuchActor):
            return False
        return True


class Sandbox:
    def __init__(self, machine: Machine, cwd: str | None, state_dir: str | None) -> None:
        self.snapshots = KeptSnapshots(Snapshots(state_dir))
        self._machine = machine
        self._cwd = cwd
        self._state_dir = state_dir
        self._computer = BackgroundStart("the sandbox", self._start)

    def begin(self) -> None:
        self._computer.begin()

    def close(self) -> None:
        self._computer.close()
        self.snapshots.close()

    @asynccontextmanager
    async def computer(self, progress: Progress) -> AsyncIterator[Computer]:
        """If it is found to have crashed, this raises a `ToolError` that says what was lost."""
        computer = await self._computer.get(progress)
        try:
            yield computer
        except (ActorCrashed, NoSuchActor) as error:
            if await computer.is_alive():
                raise ToolError("This call was cut short, because a snapshot was restored meanwhile.") from None
            if isinstance(error, NoSuchActor):
                raise self.lost(computer, "The sandbox had crashed before this call, which was not run") from None
            raise self.lost(computer, f"The sandbox crashed ({excerpt(error.exit)})") from None

    async def living_computer(self, progress: Progress) -> Computer:
        """For a call to which an earlier crash makes no difference."""
        if not await (computer := await self._computer.get(progress)).is_alive():
            self._computer.discard(computer)
        return await self._computer.get(progress)

    def lost(self, computer: Computer, how: str) -> ToolError:
        self._computer.discard(computer)
        self._computer.begin()
        return ToolError(
            f"{how}. Its files, except those in mounted folders, its processes and its Python variables were lost. "
            f"The next call gets a clean sandbox. {self.snapshots}"
        )

    def _start(self, stack: ExitStack) -> Computer:
        machine = prepare(self._machine, state_dir=self._state_dir)
        box = stack.enter_context(boxwood.sandbox(machine, cls=InterpreterBox, state_dir=self._state_dir))
        places = box.exec('pwd; echo "$HOME"', cwd=self._cwd, timeout=_FIRST_COMMAND_SECONDS)
        if places.exit_code:
            raise BoxwoodError(f"the sandbox cannot run commands: {excerpt(places.stderr.decode(errors='replace'))}")
        folder, _, home = places.stdout.decode(errors="replace").removesuffix("\n").rpartition("\n")
        python = Interpreter.on(box, cwd=folder)
        with suppress(Rejected):  # An image without Python is still good for commands and files.
            python.start()
        return Computer(box, python, folder, home)
