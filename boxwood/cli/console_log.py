"""Shows the log on a terminal."""

import io
import logging
import sys
import time

from rich.console import Console
from rich.text import Text

from boxwood.actors.host.journal import log, output_log


class _ConsoleHandler(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._console = Console(highlight=False, soft_wrap=True)
        self._began = time.time()

    def emit(self, record: logging.LogRecord) -> None:
        style = "red" if record.levelno >= logging.WARNING else "" if record.name == output_log.name else "green"
        stamp = f"{record.created - self._began:7.2f} s  "
        text = self.format(record).replace("\n", "\n" + " " * len(stamp))
        try:
            if self._console.is_terminal:
                self._console.print(Text.assemble((stamp, "dim"), (text, style)))  # A `Text` is never markup.
            else:
                print(stamp + text, flush=True)
        except OSError:
            pass  # The reader has gone, as after `| head`. That is no reason to crash an actor.


def install() -> None:
    """Unless the user's program has set up logging of its own."""
    if log.level == logging.NOTSET:
        log.setLevel(logging.INFO)
    if not logging.root.handlers:
        log.addHandler(_ConsoleHandler())
        log.propagate = False
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
