"""The host's hold on one machine: its folder, its links and its process."""

import os
import secrets
import shutil
import signal
import socket
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil
import zmq

from boxwood.actors.errors import NotAllowed, StartFailed
from boxwood.actors.host.box.backend import Origin
from boxwood.machines.cache.workspace import Workspace
from boxwood.transport.control import Begin, Booted, FromAgent
from boxwood.transport.frames import FromActor, Load
from boxwood.transport.levels import LEVEL
from boxwood.transport.limits import MAX_CONTROL_FRAME_BYTES, MAX_MAILBOX_FRAME_BYTES
from boxwood.transport.link import Link
from boxwood.transport.text import printable

_CONNECT_SECONDS = 30
_KNOCK_SECONDS = 0.1
_BOOT_SECONDS = 180
_DEATH_SECONDS = 2
_MAX_CONSOLE_BYTES = 1 << 20


class GuestMachine:
    """A `RunningMachine`. Its sockets are fresh, so the host knows who speaks from the socket alone."""

    console: socket.socket
    bulk: socket.socket | None = None
    pid: int
    node: str | None = None
    level = LEVEL

    def __init__(self, workspace: Workspace, context: zmq.Context[Any]) -> None:
        self.folder = workspace.new_folder("box")
        self._process: psutil.Process | None = None
        self._killable = False
        with ExitStack() as self._resources:
            self._resources.callback(_remove, self.folder)
            short = workspace.short(self.folder)
            self.mailbox: Link[FromActor] = Link(context, f"{short}/mailbox", FromActor, MAX_MAILBOX_FRAME_BYTES)
            self._resources.callback(self.mailbox.close)
            self.control: Link[FromAgent] = Link(context, f"{short}/control", FromAgent, MAX_CONTROL_FRAME_BYTES)
            self._resources.callback(self.control.close)
            self._resources = self._resources.pop_all()

    @property
    def alive(self) -> bool:
        try:
            return bool(self._process and self._process.is_running() and self._process.status() != "zombie")
        except psutil.Error:
            return False
        except OSError:  # No descriptor to look with. If it has died, its links will say so.
            return True

    @property
    def lost(self) -> str | None:
        return None

    def adopt(self, pid: int) -> None:
        self.pid, self._killable = pid, True
        try:
            self._process = psutil.Process(pid)
        except psutil.NoSuchProcess:
            self._killable = False

    def connect(self, console: socket.socket) -> None:
        self.console = self._resources.enter_context(console)
        console.setblocking(False)
        knocks = iter(range(int(_CONNECT_SECONDS / _KNOCK_SECONDS)))  # Not by the clock: the program may be paused.
        for link in (self.mailbox, self.control):
            while not link.accept(_KNOCK_SECONDS):
                if not self.alive or next(knocks, None) is None:
                    raise self._failure("never connected")

    def connect_bulk(self, bulk: socket.socket) -> None:
        self.bulk = self._resources.enter_context(bulk)

    def await_boot(self, circumstances: str) -> None:
        said = b""
        for _ in range(int(_BOOT_SECONDS / _KNOCK_SECONDS)):
            if Booted() in (frames := self.control.wait(_KNOCK_SECONDS)):
                return
            if frames or self.control.peer_gone:
                break
            said = self._hear_console(said)  # It holds only a few hundred characters, and then the guest waits.
        outcome = "failed to boot" if self.control.peer_gone else "did not boot in time"
        raise self._failure(f"{outcome} {circumstances}", said)

    def begin(self, load: Load | None, *, suspended: bool = False) -> None:
        new_actor = suspended and load is not None
        self.control.send(Begin(os.urandom(32), time.time_ns(), f"box-{secrets.token_hex(4)}", new_actor))
        if suspended:  # Until it answers, the old actor could still read what is meant for the new.
            self.await_boot("from its snapshot")
        if load:
            self.mailbox.send(load)

    def check_room(self) -> None:
        raise NotAllowed("a box under process isolation has no machine to copy")

    def capture(self) -> Origin:
        raise NotAllowed("a box under process isolation has no machine to copy")

    def kill(self, *, wait: bool = False) -> None:
        if self._killable and self._is_still_ours():
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)
        self._killable = False
        deadline = time.monotonic() + _DEATH_SECONDS
        while wait and self.alive and time.monotonic() < deadline:
            time.sleep(0.001)

    def close(self) -> None:
        with self._resources:
            self.kill()

    def _is_still_ours(self) -> bool:
        """Once the process has died, another may have its pid."""
        with suppress(OSError):  # psutil needs a descriptor.
            if self._process:
                return self._process.is_running()
        return not self.control.peer_gone

    def _hear_console(self, said: bytes) -> bytes:
        with suppress(OSError):
            said += self.console.recv(_MAX_CONSOLE_BYTES)
        return said[-_MAX_CONSOLE_BYTES:]

    def _failure(self, what: str, said: bytes = b"") -> StartFailed:
        lines = printable(self._hear_console(said).decode(errors="replace").replace("\r", "")).strip().splitlines()
        return StartFailed("\n    ".join([f"the machine {what}{':' if lines else ''}", *lines[-40:]]))


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    # That needs descriptors, and a start may have failed for lack of them. It then got no further than these.
    for name in ("mailbox", "control"):
        with suppress(OSError):
            (folder / name).unlink()
    with suppress(OSError):
        folder.rmdir()
