"""IPython, made to hand over a cell's results and its error instead of printing them."""

# The host has no IPython to check against.
# mypy: disable-error-code="import-not-found, misc"

import base64
import functools
import gc
import json
import os
import subprocess
import sys
import traceback
import warnings
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from IPython.core.async_helpers import get_asyncio_loop
from IPython.core.displayhook import DisplayHook
from IPython.core.displaypub import DisplayPublisher
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from boxwood.agents.interpreter.messages import BINARY_TYPES, MAX_RESULT_BYTES, Ended, Shown
from boxwood.agents.text import abridged

MAX_ERROR_CHARS = 100_000

_FIRST_CELLS = ["x = [1]", "x", "display(x)", "x[1]", "x x"]


class _Values(DisplayHook):
    def write_format_data(self, format_dict: dict[str, Any], md_dict: object = None) -> None:
        self.shell.show(format_dict, is_value=True)

    def write_output_prompt(self) -> None:
        pass

    def log_output(self, format_dict: object) -> None:
        pass


class _Displays(DisplayPublisher):
    def publish(self, data: dict[str, Any], *_: object, **__: object) -> None:
        self.shell.show(data, is_value=False)

    def clear_output(self, wait: bool = False) -> None:
        pass


class Shell(InteractiveShell):
    send: Callable[[Shown], object] = staticmethod(lambda _: None)
    _error: tuple[str, str, str] | None = None

    def run(self, code: str) -> None:
        self._error = None
        result = self.run_cell(code, store_history=True)
        if self._error is None and result is not None and not result.success:
            self.fail(result.error_before_exec or result.error_in_exec)

    def outcome(self) -> Ended:
        return Ended(self.execution_count - 1, self._error)

    def fail(self, error: BaseException, lines: str | None = None) -> None:
        try:
            text = str(error)
        except Exception:
            text = "<its str() failed>"
        lines = lines or "".join(traceback.format_exception_only(error))
        self._error = (_sendable(type(error).__name__), _sendable(text), _sendable(lines.strip()))

    def show(self, data: dict[str, Any], *, is_value: bool) -> None:
        encoded = {mime: _encoded(mime, value) for mime, value in data.items()}
        self.send(Shown(encoded if sum(map(len, encoded.values())) <= MAX_RESULT_BYTES else {}, is_value))

    def run_coroutine(self, cell: Coroutine[Any, Any, Any]) -> Any:
        loop = get_asyncio_loop()
        task = loop.create_task(cell)
        try:
            return loop.run_until_complete(task)
        except KeyboardInterrupt:  # It came while the cell was waiting, which would go on beside the next one.
            task.cancel()
            result = loop.run_until_complete(task)
            if self._error and self._error[0] == "CancelledError":
                self._error = ("KeyboardInterrupt", "", self._error[2].replace("CancelledError", "KeyboardInterrupt"))
            return result

    # The rest replace methods of IPython's.

    def _showtraceback(self, etype: type, evalue: BaseException, stb: list[str]) -> None:
        self.fail(evalue, self.InteractiveTB.stb2text(stb))

    def _tee(self, channel: str) -> AbstractContextManager[None]:
        return nullcontext()  # IPython would keep all that is ever printed.

    def system(self, cmd: str) -> None:
        """`!command`, with no terminal between it and the cell's streams."""
        self.user_ns["_exit_code"] = subprocess.call(self.var_expand(cmd, depth=1), shell=True)

    def enable_gui(self, gui: object = None) -> None:
        pass

    def ask_exit(self) -> None:
        raise SystemExit


@functools.cache
def warm_up() -> None:
    """Make the shell in the actor and use it a little, so that no kernel pays for its slow first calls."""
    shell = Shell.instance(
        config=Config({"HistoryManager": {"enabled": False}}),
        displayhook_class=_Values,
        display_pub_class=_Displays,
        colors="nocolor",
        xmode="Plain",
        separate_out="",
        separate_out2="",
    )
    shell.loop_runner = shell.run_coroutine
    for code in _FIRST_CELLS:
        shell.run(code)
    shell.reset()
    gc.freeze()  # Or a kernel's first collection would copy every page that it shares with the actor.


def take(send: Callable[[Shown], object]) -> Shell:
    """The shell, for the kernel that this process now is."""
    shell: Shell = Shell.instance()
    shell.send = send
    sys.path.insert(0, "")
    os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")
    warnings.filterwarnings("ignore", "To exit: use")
    return shell


def _encoded(mime: str, value: object) -> bytes:
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str):
        return json.dumps(value, default=str).encode()
    return base64.b64decode(value) if mime in BINARY_TYPES else value.encode(errors="backslashreplace")


def _sendable(text: str) -> str:
    return abridged(text, MAX_ERROR_CHARS).encode(errors="backslashreplace").decode()
