"""Connects this process's standard streams to a command in a box."""

import codecs
import os
import signal
import sys
import termios
import tty
from collections.abc import Callable
from contextlib import ExitStack
from typing import BinaryIO

from boxwood.actors import futures
from boxwood.actors.job import Job
from boxwood.actors.process import Process
from boxwood.transport.text import printable

_TIMED_OUT = 124  # As timeout(1) reports it.
_SHELL = "command -v bash >/dev/null && exec bash; exec sh"

#: `start_command`, with its box already chosen.
Start = Callable[..., Job]


def run(start: Start, command: list[str], *, cwd: str | None, user: str | None, timeout: float | None) -> int:
    """A pipe or a file gets the command's bytes as they are. A terminal gets them as plain text."""
    job = start(command, cwd=cwd, user=user, timeout=timeout)
    decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in ("stdout", "stderr")}
    with Process(job, 0, _feed) as process:
        for name, data in process:
            stream = getattr(sys, name)
            stream.buffer.write(printable(decoders[name].decode(data)).encode() if stream.isatty() else data)
            stream.buffer.flush()
        result = process.wait()
    if result.timed_out:
        print(f"boxwood: the command was killed after {timeout:g} s", file=sys.stderr)
    return _TIMED_OUT if result.timed_out else result.exit_code


def shell(start: Start, *, cwd: str | None, user: str | None) -> int:
    """The guest controls the terminal for as long as this lasts, as the far end of ssh would."""
    if not (os.isatty(0) and os.isatty(1)):
        return run(start, ["/bin/sh", "-c", _SHELL], cwd=cwd, user=user, timeout=None)
    env = {"TERM": "xterm-256color" if "256color" in os.environ.get("TERM", "") else "xterm"}
    job = start(["/bin/sh", "-c", _SHELL], env=env, cwd=cwd, user=user, terminal=termios.tcgetwinsize(1))
    with ExitStack() as restore:
        restore.callback(termios.tcsetattr, 0, termios.TCSADRAIN, termios.tcgetattr(0))
        tty.setraw(0, termios.TCSANOW)
        process = restore.enter_context(Process(job, 0, _feed, terminal=True))

        def resize(*_: object) -> None:
            futures.in_background(lambda: process.resize(*os.get_terminal_size(1)))

        restore.callback(signal.signal, signal.SIGWINCH, signal.signal(signal.SIGWINCH, resize))
        resize()  # It may have changed since the command was started.
        for _, data in process:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
        return process.wait().exit_code


def _feed(target: BinaryIO) -> None:
    while sys.stdin and (data := os.read(0, 256 * 1024)):
        target.write(data)
