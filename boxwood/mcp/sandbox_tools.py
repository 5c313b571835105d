"""The tools that work in the sandbox. A method's docstring and annotations are what the model is told."""

import asyncio
import functools
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

from boxwood import ExecResult, FileInfo, exposed
from boxwood.agents.blocking import in_background, on_a_thread
from boxwood.agents.interpreter import Cell
from boxwood.mcp import file_text
from boxwood.mcp.output import Output
from boxwood.mcp.sandbox import Computer, Sandbox
from boxwood.mcp.tool import Answer, Progress, Tool, ToolError, answer

_READ_ONLY = ("read_file", "list_files")

_Path = Annotated[str, Meta(min_length=1, description="In the sandbox. A relative one starts at the working folder.")]
_Timeout = Annotated[float, Meta(gt=0, description="Seconds after which it is stopped. The server has a limit too.")]
_Count = Annotated[int, Meta(ge=1)]


def sandbox_tools(sandbox: Sandbox, time_limit: float) -> list[Tool]:
    writing = asyncio.Lock()

    async def call(method: Any, arguments: dict[str, Any], progress: Progress) -> Answer:
        run = getattr(_Call(sandbox, time_limit, writing, progress), method.name)
        result: Answer = await run(**method.bind(arguments).arguments)
        return result

    return [
        Tool(each.name, each.doc, each.schema, functools.partial(call, each), each.name in _READ_ONLY)
        for each in exposed.methods(_Call)
    ]


@dataclass
class _Call:
    sandbox: Sandbox
    time_limit: float
    #: Clients send several edits of one file at once, and none may undo another.
    writing: asyncio.Lock
    progress: Progress

    @exposed
    async def run_command(self, command: str, timeout: _Timeout | None = None) -> Answer:
        """Run a command with `sh` in the sandbox, a Linux virtual machine, and get its output and exit code.

        Files last from call to call, and so do processes that are left in the background with `&`.
        Each command starts in the working folder, with no input. Long output is cut in the middle.
        """
        output, seconds = Output(self.progress), self._seconds(timeout)

        def follow() -> ExecResult:
            with process:
                process.stdin.close()
                output.read(process)
                return process.wait()

        async with self.sandbox.computer(self.progress) as computer:
            process = await computer.box.aio.spawn(command, cwd=computer.folder, timeout=seconds)
            try:
                result = await on_a_thread(follow)
            except asyncio.CancelledError:
                in_background(process.kill)
                raise
        ending = f"[Killed after {seconds:g} s]" if result.timed_out else f"[Exit code {result.exit_code}]"
        return answer(*output.parts(), ending, failed=result.exit_code != 0)

    @exposed
    async def run_python(self, code: str, timeout: _Timeout | None = None) -> Answer:
        """Run a cell of IPython in the sandbox, and get what it printed and the value of its last expression.

        Variables and imports last from call to call, even after an exception or a timeout. `await` works at the
        top level. Matplotlib's figures come back as images. Long output is cut in the middle.
        """
        output = Output(self.progress)
        async with self.sandbox.computer(self.progress) as computer:
            cell = await computer.python.aio.run(code, timeout=self._seconds(timeout), on_output=output.add)
            if cell.error and cell.error.type == "VariablesLost" and not await computer.is_alive():
                raise self.sandbox.lost(computer, "The sandbox crashed while the cell was running")
        results = "\n".join(str(each.get("text/plain", f"<{', '.join(each)}>")) for each in cell.results)
        return answer(*output.parts(), results, str(cell.error or ""), images=_images(cell), failed=bool(cell.error))

    @exposed
    async def read_file(self, path: _Path, first_line: _Count = 1, line_count: _Count | None = None) -> Answer:
        """Read a text file of the sandbox, or see a PNG, JPEG, GIF or WebP image.

        Long text is cut in the middle: read the rest with `first_line` and `line_count`.
        """
        async with self._in_time() as computer:
            data = await computer.box.aio.read(computer.resolve(path))
        if mime := file_text.image_type(data):
            return answer(f"[An image of {len(data):,} bytes]", images=[(mime, data)])
        return answer(*file_text.lines_of(data, first_line, line_count))

    @exposed
    async def write_file(self, path: _Path, content: str) -> Answer:
        """Write a text file in the sandbox, in place of any that is there. Missing folders are made."""
        async with self._in_time() as computer, self.writing:
            await computer.box.aio.write(computer.resolve(path), content)
        return answer(f"Wrote {len(content.encode()):,} bytes to {computer.resolve(path)}.")

    @exposed
    async def edit_file(
        self, path: _Path, old_text: Annotated[str, Meta(min_length=1)], new_text: str, replace_all: bool = False
    ) -> Answer:
        """Replace `old_text` with `new_text` in a file of the sandbox.

        `old_text` must match exactly, and in only one place unless `replace_all` is set.
        """
        async with self._in_time() as computer, self.writing:
            place = computer.resolve(path)
            edited, count = file_text.replaced(await computer.box.aio.read(place), old_text, new_text, replace_all)
            await computer.box.aio.write(place, edited)
        return answer(f"Changed {count:,} place{'s' * (count > 1)} in {place}.")

    @exposed
    async def list_files(self, path: _Path = ".") -> Answer:
        """List a folder of the sandbox. A folder's name ends in `/`, a file has its size, and a link its target."""
        async with self._in_time() as computer:
            entries = await computer.box.aio.listdir(computer.resolve(path))
        return answer("\n".join(sorted(map(_entry, entries))) or "[The folder is empty]")

    @exposed
    async def take_snapshot(self) -> Answer:
        """Store the sandbox's files, processes and Python variables, and get a number for `restore_snapshot`.

        Take one before a risky step. Only the latest few are kept. Mounted folders are not part of it.
        """
        async with self._in_time() as computer:
            number = await self.sandbox.snapshots.take(computer.box)
        return answer(f"Took snapshot {number}. {self.sandbox.snapshots}")

    @exposed
    async def restore_snapshot(self, number: int) -> Answer:
        """Put the sandbox back as it was at a snapshot, which undoes all that was done since. It works after a crash.

        Changes in mounted folders are not undone.
        """
        snapshot = self.sandbox.snapshots.find(number)
        await self.sandbox.living_computer(self.progress)
        async with self._in_time() as computer:
            whole = await computer.box.aio.restore(snapshot)
        note = "" if whole else "Only its files could be restored: its processes and Python variables were lost."
        return answer(f"The sandbox is as it was at snapshot {number}.", note)

    def _seconds(self, timeout: float | None) -> float:
        return min(timeout or self.time_limit, self.time_limit)

    @asynccontextmanager
    async def _in_time(self) -> AsyncIterator[Computer]:
        """For calls that have no timeout of their own."""
        async with self.sandbox.computer(self.progress) as computer:
            try:
                async with asyncio.timeout(self.time_limit):
                    yield computer
            except TimeoutError:
                raise ToolError(f"The sandbox did not answer within {self.time_limit:g} s.") from None


def _images(cell: Cell) -> list[tuple[str, bytes]]:
    """At most one of each result. A client may fail on an image that is not what it claims to be."""
    images = []
    for result in cell.results:
        data = next((result[mime] for mime in file_text.IMAGE_TYPES if mime in result), None)
        if isinstance(data, bytes) and (mime := file_text.image_type(data)):
            images.append((mime, data))
    return images


def _entry(info: FileInfo) -> str:
    name = info.name if info.name.isprintable() else ascii(info.name)
    ending = {"folder": "/", "file": f"  ({info.size:,} bytes)", "link": f" -> {info.target!r}"}
    return name + ending.get(info.kind, "")
