"""An interpreter, as a program uses it."""

from __future__ import annotations

import asyncio
import dataclasses
import inspect
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import TYPE_CHECKING, Annotated, Self

from msgspec import Meta

from boxwood import BoxRef, BoxwoodError, Machine, NoSuchActor
from boxwood.agents.blocking import on_a_thread
from boxwood.agents.interpreter import machines
from boxwood.agents.interpreter.cell import Cell, Draft, OnOutput
from boxwood.agents.interpreter.context import Context
from boxwood.agents.option_checks import Seconds, Text, check, check_callable

if TYPE_CHECKING:
    from boxwood.agents.tools import Tool

_MAIN = "main"
_Variables = dict[Annotated[str, Meta(pattern=r"^[^=\0]+$")], Annotated[str, Meta(pattern=r"^[^\0]*$")]]


class Interpreter:
    """IPython in a VM of its own, for as long as a `with` block lasts. Any thread may use it, and cells take turns.

    With `name`, the VM is stored when the block ends, and the next block with that name carries on from there.
    """

    def __init__(
        self,
        machine: Machine | None = None,
        *,
        name: str | None = None,
        cwd: str | os.PathLike[str] | None = None,
        state_dir: machines.StateDir = None,
    ) -> None:
        check("name", name, Text | None)
        self._machine: Machine | None = machines.with_ipython(machine)
        self._owns_box = True
        self._name = name
        self._cwd = None if cwd is None else os.fspath(cwd)
        self._state_dir = state_dir
        self._context: Context | None = None
        self._closing = ExitStack()
        self._turn = threading.RLock()
        self._stops: set[threading.Event] = set()

    @classmethod
    def on(
        cls,
        box: BoxRef,
        context: str = _MAIN,
        *,
        user: str | int | None = None,
        cwd: str | os.PathLike[str] | None = None,
    ) -> Self:
        """One in a box of yours, whose class is `InterpreterBox`. Each context has its own variables."""
        if not isinstance(box, BoxRef):
            raise TypeError(f"box must be the ref of a box, not {box!r:.300}")
        check("context", context, Text)
        interpreter = cls(cwd=cwd)
        interpreter._machine, interpreter._context = None, Context(box, context, user, interpreter._cwd)
        interpreter._owns_box = False
        return interpreter

    @property
    def box(self) -> BoxRef:
        """For commands, files and snapshots."""
        return self._running().box

    @property
    def aio(self) -> AsyncInterpreter:
        return AsyncInterpreter(self)

    def start(self) -> None:
        """What entering its `with` block does."""
        with self._turn:
            try:
                if self._machine and not self._context:
                    box = machines.start(self._closing, self._machine, self._name, self._state_dir)
                    self._context = Context(box, _MAIN, None, self._cwd)
                    if self._cwd is None and self._machine.user is None and not self._machine.env:
                        self._context.adopt_spare()
                self._running().open()
            except BaseException:
                self.close()
                raise

    def run(
        self,
        code: str,
        *,
        timeout: float | None = None,
        on_output: OnOutput | None = None,
        env: Mapping[str, str] | None = None,
    ) -> Cell:
        """Run a cell. Whatever goes wrong with it is its `error`.

        `on_output` gets `"stdout"` or `"stderr"` and the text, as it is printed. `env` is set for this cell alone.
        """
        with self._stoppable() as stop:
            return self._run(code, timeout, on_output, env, stop)

    def interrupt(self) -> None:
        """Raise `KeyboardInterrupt` in the cell that is running, and in any that wait their turn. It does not wait."""
        for stop in self._stops.copy():
            stop.set()

    def reset(self) -> None:
        """Start again with no variables. The files stay."""
        self.interrupt()
        with self._turn:
            self._running().close()
            self._running().open()

    def fork(self, n: int = 1) -> list[Interpreter]:
        """Copies of it, each in a copy of its machine. One lasts until its `close()`, or until the original's."""
        with self._turn:
            context = self._running()
            forks = [Interpreter.on(box) for box in context.box.fork(n)]
        for fork in forks:
            fork._context = dataclasses.replace(context, box=fork.box)
            fork._closing.callback(_stop, fork.box)
            fork._owns_box = True
        return forks

    def tool(self, name: str = "python", *, timeout: float = 60) -> Tool:
        """For `run_agent`. The model is given each cell as text."""
        from boxwood.agents.tools import Tool

        check("timeout", timeout, Seconds)

        def python(code: str) -> str:
            """Run Python in IPython, and get what it printed and the value of its last expression.

            Variables and files last from call to call. `!command` runs a shell command.
            """
            return str(self.run(code, timeout=timeout)) or "(no output)"

        return Tool(python, name=name)

    def close(self) -> None:
        """What leaving its `with` block does. Calling it again does no harm."""
        self.interrupt()
        with self._turn, self._closing:
            if self._owns_box:
                self._context = None
            elif self._context:
                self._context.close()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        await self.aio.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aio.close()

    def _running(self) -> Context:
        if self._context is None:
            raise BoxwoodError("the interpreter is not running: use it in a `with` block")
        return self._context

    @contextmanager
    def _stoppable(self) -> Iterator[threading.Event]:
        self._stops.add(stop := threading.Event())
        try:
            yield stop
        finally:
            self._stops.remove(stop)

    def _run(
        self,
        code: str,
        timeout: float | None,
        on_output: OnOutput | None,
        env: Mapping[str, str] | None,
        stop: threading.Event,
    ) -> Cell:
        if not isinstance(code, str):
            raise TypeError(f"code must be a string, not {type(code).__name__}")
        check("timeout", timeout, Seconds | None)
        check("env", env, _Variables | None)
        if on_output is not None:
            check_callable("on_output", on_output)

        def attempt() -> Cell:
            return self._running().run(code.removeprefix("\ufeff"), dict(env or {}), timeout, stop, draft)

        draft = Draft(on_output)
        with self._turn:
            try:
                return attempt()
            except NoSuchActor:
                if self._name is None:
                    raise
            # A named sandbox is not restarted after a crash, so it is opened again.
            self._context = None
            self._closing.close()
            self.start()
            draft.note("The machine had crashed, so it is now as it was when it was last stored")
            return attempt()


def _stop(box: BoxRef) -> None:
    with suppress(NoSuchActor):
        box.stop()


class AsyncInterpreter:
    """An `Interpreter`'s methods as coroutines."""

    def __init__(self, interpreter: Interpreter) -> None:
        self._interpreter = interpreter

    async def start(self) -> None:
        starting = on_a_thread(self._interpreter.start)
        try:
            await asyncio.shield(starting)
        except asyncio.CancelledError:
            starting.add_done_callback(lambda _: on_a_thread(self._interpreter.close))
            raise

    async def run(
        self,
        code: str,
        *,
        timeout: float | None = None,
        on_output: OnOutput | None = None,
        env: Mapping[str, str] | None = None,
    ) -> Cell:
        """`on_output` runs on the event loop, and may be `async def`. Cancelling this interrupts the cell."""
        loop, interpreter = asyncio.get_running_loop(), self._interpreter
        outputs: asyncio.Queue[tuple[str, str] | None] = asyncio.Queue()
        taken, left = threading.Semaphore(0), threading.Event()

        def hand_over(name: str, text: str) -> None:
            if not left.is_set():
                loop.call_soon_threadsafe(outputs.put_nowait, (name, text))
                taken.acquire()

        if on_output is not None:
            check_callable("on_output", on_output)
        with interpreter._stoppable() as stop:
            running = on_a_thread(lambda: interpreter._run(code, timeout, on_output and hand_over, env, stop))
            running.add_done_callback(lambda _: outputs.put_nowait(None))
            try:
                while on_output and (output := await outputs.get()):
                    if inspect.isawaitable(result := on_output(*output)):
                        await result
                    taken.release()
                return await running
            finally:
                running.cancel()
                stop.set()
                left.set()
                taken.release()

    async def interrupt(self) -> None:
        self._interpreter.interrupt()

    async def reset(self) -> None:
        await on_a_thread(self._interpreter.reset)

    async def fork(self, n: int = 1) -> list[Interpreter]:
        return await on_a_thread(lambda: self._interpreter.fork(n))

    async def close(self) -> None:
        await on_a_thread(self._interpreter.close)
