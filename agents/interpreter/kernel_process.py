"""The life of a kernel: it leaves the actor that it was forked from, and runs one cell after another."""

import faulthandler
import io
import mmap
import os
import random
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import msgspec

from boxwood.agents.interpreter import shell
from boxwood.agents.interpreter.messages import Ended, Shown

REPORTS = msgspec.msgpack.Decoder(Shown | Ended)

_HIGHEST_FD = 1 << 20


class Run(msgspec.Struct):
    code: str
    #: For this cell alone.
    env: dict[str, str]
    #: The machine's, if it is a copy that has run no cell yet.
    machine_env: dict[str, str] | None


def live(link: Connection, outputs: Sequence[int], in_cell: mmap.mmap, like: int) -> None:
    """An empty message on `link` says that it is ready. `in_cell` is a byte that the actor can read."""
    _leave_the_actor(link.fileno(), outputs)
    machine_env = dict(os.environ)
    _become_like(like)
    cells = _Cells(link, in_cell, machine_env)
    link.send_bytes(b"")
    runs = msgspec.msgpack.Decoder(Run)
    with suppress(EOFError):
        while True:
            cells.run(runs.decode(link.recv_bytes()))


class _Cells:
    def __init__(self, link: Connection, in_cell: mmap.mmap, machine_env: dict[str, str]) -> None:
        self._link = link
        self._in_cell = in_cell
        self._machine_env = machine_env
        self._pid = os.getpid()
        self._folder = os.getcwd()
        self._sending = threading.Lock()
        self._sender: int | None = None
        self._interrupt_waits = False
        self._shell = shell.take(self._send)
        signal.signal(signal.SIGINT, self._on_interrupt)

    def run(self, run: Run) -> None:
        if run.machine_env is not None:
            self._become_a_copy(run.machine_env)
        before = {name: os.environ[name] for name in run.env if name in os.environ}
        os.environ.update(run.env)
        try:
            try:
                self._in_cell[0] = 1
                self._shell.run(run.code)
            finally:
                self._in_cell[0] = 0
                signal.signal(signal.SIGINT, self._on_interrupt)  # The cell may have put another in its place.
        except KeyboardInterrupt as error:  # It came while IPython's own code was running.
            self._in_cell[0] = 0
            self._shell.fail(error)
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            with suppress(Exception):
                stream.flush()  # type: ignore[union-attr]
        if os.getpid() != self._pid:  # The cell forked.
            os._exit(0)
        for name in run.env:
            os.environ.pop(name, None)
        os.environ.update(before)
        with suppress(OSError):
            self._folder = os.getcwd()
        self._send(self._shell.outcome())

    def _become_a_copy(self, machine_env: dict[str, str]) -> None:
        """Copies would repeat each other's random numbers, and a working folder in a mount would be stale."""
        random.seed()
        if seed := getattr(sys.modules.get("numpy.random"), "seed", None):
            seed()
        if add := getattr(sys.modules.get("_ssl"), "RAND_add", None):
            add(os.urandom(32), 32)
        os.environ.update(machine_env.items() - self._machine_env.items())
        self._machine_env = machine_env
        with suppress(OSError):
            os.chdir(self._folder)

    def _on_interrupt(self, *_: object) -> None:
        if not self._in_cell[0]:
            return
        if self._sender != threading.get_ident():
            raise KeyboardInterrupt
        self._interrupt_waits = True  # Half a report would put the link out of step.

    def _send(self, report: Shown | Ended) -> None:
        if os.getpid() != self._pid:
            return
        data = msgspec.msgpack.encode(report)
        with self._sending:
            self._sender = threading.get_ident()
            try:
                self._link.send_bytes(data)
            finally:
                self._sender = None
            if self._interrupt_waits:
                self._interrupt_waits = False
                raise KeyboardInterrupt


def _leave_the_actor(link: int, outputs: Sequence[int]) -> None:
    os.setsid()
    signal.set_wakeup_fd(-1)
    faulthandler.disable()  # Its report would be mostly of the actor's frames.
    for target, fd in enumerate(outputs, 1):
        os.dup2(fd, target)
    os.closerange(3, link)
    os.closerange(link + 1, _HIGHEST_FD)
    for stream in (sys.stdout, sys.stderr):
        assert isinstance(stream, io.TextIOWrapper)
        stream.reconfigure(line_buffering=True, write_through=False)
    Path("/proc/self/oom_score_adj").write_bytes(b"1000")  # When memory runs out, it goes before the actor does.


def _become_like(pid: int) -> None:
    """So that cells have what commands have, however the machine and its image decide that."""
    process = Path(f"/proc/{pid}")
    status = dict(line.partition(":")[::2] for line in (process / "status").read_text().splitlines())
    uid, gid = (int(status[key].split()[0]) for key in ("Uid", "Gid"))
    variables = (process / "environ").read_bytes().split(b"\0")[:-1]
    os.environb.update(each.partition(b"=")[::2] for each in variables)
    os.chdir(process / "cwd")
    for fd in (1, 2):
        os.fchown(fd, uid, gid)  # So that it can open /dev/stdout.
    os.setgroups([int(each) for each in status["Groups"].split()])
    os.setgid(gid)
    os.setuid(uid)
