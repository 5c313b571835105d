"""How an incarnation ended."""

from typing import Literal

import msgspec

from boxwood.transport.text import clip, printable

Cause = Literal[
    "normal",
    "shutdown",
    "exception",
    "exit",
    "signal",
    "out_of_memory",
    "timeout",
    "killed",
    "machine_failed",
    "unresponsive",
    "protocol",
]


class Exit(msgspec.Struct, frozen=True):
    """How one incarnation of an actor ended.

    `code` is what a shell would report: the argument of `stop()`, the process's exit status,
    128 plus a signal's number, or 1 for any other crash. `error` is the exception's type and
    text, or a sentence about the cause. `output` holds the last lines that a box printed.
    """

    cause: Cause
    code: int = 0
    error: str | None = None
    traceback: str | None = None
    output: str = ""

    def __str__(self) -> str:
        if self.error:
            return f"{self.cause} ({printable(clip(self.error, 2_000))})"
        return f"{self.cause} (code {self.code})" if self.code else self.cause


def is_clean(exit: Exit) -> bool:
    return exit.cause in ("normal", "shutdown")
