"""What running a cell gives."""

import codecs
from collections.abc import Callable
from dataclasses import dataclass

from boxwood.agents.interpreter.messages import BINARY_TYPES, MAX_RESULT_BYTES, MAX_RESULTS, Progress
from boxwood.agents.text import Ends

#: Of each of a cell's two streams.
MAX_OUTPUT_CHARS = 1_000_000

OnOutput = Callable[[str, str], object]
Result = dict[str, str | bytes]


@dataclass(frozen=True)
class CellError:
    """`type` is the exception's name, or `TimeoutError`, or `VariablesLost`."""

    type: str
    text: str
    traceback: str = ""

    def __str__(self) -> str:
        summary = f"{self.type}: {self.text}" if self.text else self.type
        return self.traceback if summary in self.traceback else f"{self.traceback}\n{summary}".lstrip()


@dataclass(frozen=True)
class Cell:
    """Each result is a dict by MIME type. `value` is the result that is the last expression's, if there is one."""

    stdout: str
    stderr: str
    results: list[Result]
    error: CellError | None
    value: Result | None
    #: IPython's number for it, or 0 if it never ended.
    count: int
    #: Output or results were left out.
    truncated: bool

    def __str__(self) -> str:
        """All of it as plain text, as a model might be shown it."""
        parts = [self.stdout, self.stderr]
        parts += [str(each.get("text/plain", f"<{', '.join(each)}>")) for each in self.results]
        parts.append(str(self.error or ""))
        return "\n".join(part.removesuffix("\n") for part in parts if part)


class Draft:
    """A cell that is still running. It keeps a bounded part of what the guest reports."""

    def __init__(self, on_output: OnOutput | None = None) -> None:
        self._on_output = on_output
        self._texts = {name: Ends(MAX_OUTPUT_CHARS) for name in ("stdout", "stderr")}
        self._decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in self._texts}
        self._results: list[Result] = []
        self._value: Result | None = None
        self._room = MAX_RESULT_BYTES
        self._left_out = 0

    def add(self, progress: Progress) -> None:
        for shown in progress.results:
            size = sum(len(mime) + len(data) for mime, data in shown.data.items())
            if not 0 < size <= self._room or len(self._results) == MAX_RESULTS:
                self._left_out += 1
                continue
            self._room -= size
            self._results.append({mime: _decoded(mime, data) for mime, data in shown.data.items()})
            if shown.is_value:
                self._value = self._results[-1]
        for name, data in (("stdout", progress.stdout), ("stderr", progress.stderr)):
            self._print(name, self._decoders[name].decode(data, final=progress.state != "running"))

    def note(self, text: str) -> None:
        """Add a line of Boxwood's own to the cell's errors."""
        self._print("stderr", f"[{text}]\n")

    def finish(self, error: CellError | None, count: int = 0) -> Cell:
        if self._left_out:
            self.note(f"Results left out, as too many or too large: {self._left_out:,}")
        stdout, stderr = self._texts.values()
        truncated = bool(self._left_out) or stdout.truncated or stderr.truncated
        return Cell(str(stdout), str(stderr), self._results, error, self._value, count, truncated)

    def _print(self, name: str, text: str) -> None:
        if text:
            self._texts[name].add(text)
            if self._on_output:
                self._on_output(name, text)


def _decoded(mime: str, data: bytes) -> str | bytes:
    return data if mime in BINARY_TYPES else data.decode(errors="replace")
