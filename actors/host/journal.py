"""The log: what happens in a tree, and what its boxes print."""

import logging
import sys
import textwrap
from collections import deque

from boxwood.transport.exit import Exit
from boxwood.transport.text import printable

MAX_LINE_BYTES = 8_192
_TAIL_LINES = 40

log = logging.getLogger("boxwood")
output_log = logging.getLogger("boxwood.output")


class _UntilConfigured(logging.Handler):
    """In a program that has not set up logging, shows warnings and what boxes print."""

    def emit(self, record: logging.LogRecord) -> None:
        alone = log.handlers == [self] and not output_log.handlers and not logging.root.handlers
        if alone and (record.levelno >= logging.WARNING or record.name == output_log.name):
            print(self.format(record), file=sys.stderr)


_fallback = _UntilConfigured()
log.addHandler(_fallback)


def with_details(headline: str, exit: Exit) -> str:
    """The headline, and under it the traceback if there is one."""
    if not exit.traceback:
        return headline
    return headline + "\n" + textwrap.indent(printable(exit.traceback.rstrip()), "    ", lambda _: True)


class Lines:
    """Splits a guest's bytes into lines of bounded length, and keeps the last of them."""

    def __init__(self) -> None:
        self._partial = b""
        self._tail: deque[str] = deque(maxlen=_TAIL_LINES)

    def feed(self, data: bytes) -> list[str]:
        *whole, rest = (self._partial + data).split(b"\n")
        cut = len(rest) - len(rest) % MAX_LINE_BYTES
        whole += [rest[:cut]] if cut else []
        self._partial = rest[cut:]
        lines = [
            line[start : start + MAX_LINE_BYTES].removesuffix(b"\r").decode(errors="replace")
            for line in whole
            for start in range(0, len(line) or 1, MAX_LINE_BYTES)
        ]
        self._tail += lines
        return lines

    def finish(self) -> list[str]:
        return self.feed(b"\n") if self._partial else []

    @property
    def tail(self) -> str:
        return "\n".join(self._tail)


def log_output(name: str, lines: list[str]) -> None:
    enabled = output_log.isEnabledFor(logging.INFO)
    for line in lines:
        arguments = (name, printable(line))
        if enabled:
            output_log.info("%s | %s", *arguments, extra={"actor": name})
        elif output_log.level == log.level == logging.NOTSET:  # Silenced only by the root's default.
            _fallback.handle(output_log.makeRecord(output_log.name, logging.INFO, "", 0, "%s | %s", arguments, None))
