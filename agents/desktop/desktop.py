"""A desktop in a box, as the host drives it."""

from __future__ import annotations

import dataclasses
import os
import shlex
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from msgspec import Meta

import boxwood
from boxwood import (
    ActorCrashed,
    Allow,
    AskTimeout,
    BoxRef,
    Child,
    Image,
    Machine,
    NoSuchActor,
    Rejected,
    Supervisor,
    System,
)
from boxwood.agents import prepared
from boxwood.agents.desktop.actions import Action, DesktopError, TypeText, Wait, as_action, check_possible
from boxwood.agents.desktop.screen import DISPLAY, AwaitWindow, CountWindows, Grab, Screen
from boxwood.agents.desktop.screenshot import Screenshot
from boxwood.agents.desktop.situation import Logs
from boxwood.agents.option_checks import Seconds, check
from boxwood.agents.text import excerpt

if TYPE_CHECKING:
    from boxwood.agents.desktop.host.program import Program

#: Debian with an X server and Tk. Add to it what your program needs.
IMAGE = Image.debian().apt("xvfb", "python3-xlib", "python3-tk")

_ROOT = "desktops"
_BOX = "desktop"
_FOLDER = "/app"
_ENV = {"DISPLAY": DISPLAY, "LANG": "C.UTF-8", "PYTHONUNBUFFERED": "1"}
_Side = Annotated[int, Meta(ge=64, le=2560)]
_START_SECONDS = 120
_ANSWER_SECONDS = 30
_TYPING_SECONDS = 180
_LOOK_SECONDS = 0.2
_LAST_OUTPUT_SECONDS = 1


class Desktop:
    """An `Environment` in a VM of its own. One thread at a time may use it.

    `uploads` are files and folders that are copied into /app, where the program starts. A `with` block
    starts it, and from the second `start` keeps a spare VM until the block ends, so that further ones are quick.
    """

    def __init__(
        self,
        *,
        uploads: Sequence[str | os.PathLike[str]] = (),
        machine: Machine | None = None,
        size: tuple[int, int] = (800, 600),
        window_timeout: float = 60,
        state_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(uploads, list | tuple):
            raise TypeError(f"uploads must be a list of paths, not {uploads!r}")
        machine = Machine() if machine is None else machine
        if not isinstance(machine, Machine):
            raise TypeError(f"machine must be a Machine, not {machine!r}")
        if machine.snapshot:
            raise ValueError("a desktop starts from a snapshot of its own, so its machine cannot name one")
        check("size", size, tuple[_Side, _Side])
        check("window_timeout", window_timeout, Seconds)
        self._uploads = [Path(os.path.abspath(each)) for each in uploads]
        if len({path.name for path in self._uploads}) < len(uploads):
            raise ValueError(f"uploads all go into {_FOLDER}, so their names must differ: {uploads!r}")
        image = IMAGE if machine.image == Image.debian() else machine.image
        self._machine = dataclasses.replace(machine, image=image, env={**_ENV, **(machine.env or {})})
        self._size = (size[0], size[1])
        self._window_timeout = window_timeout
        self._state_dir = state_dir
        self._in_block = False
        self._system: System | None = None
        self._box: BoxRef | None = None
        self._program: Program | None = None

    @property
    def box(self) -> BoxRef:
        """For commands and files."""
        if self._box is None:
            raise DesktopError("the desktop is not running")
        return self._box

    def start(self) -> None:
        """Give it a clean machine with an empty screen, in place of any that it has."""
        self.stop()
        self._program = None
        for path in self._uploads:
            if not path.exists():
                raise DesktopError(f"there is no file or folder {path}")
        self._system = self._system or boxwood.start(Supervisor(_ROOT, []), state_dir=self._state_dir)
        try:
            screen = Child(
                _BOX,
                Screen,
                args=self._size,
                machine=self._machine,
                restart="temporary",
                allow=Allow(),
                start_timeout=_START_SECONDS,
                shutdown_timeout=1,
            )
            self._box, _ = prepared.start(self._system, _ROOT, screen, self._state_dir)
            for path in self._uploads:
                try:
                    self._box.upload(path, f"{_FOLDER}/")
                except OSError as error:
                    raise DesktopError(f"{path} cannot be copied to the desktop: {error}") from None
        except BaseException:
            self.stop()
            raise

    def launch(self, command: Sequence[str]) -> None:
        """Start the program, and wait until it has opened a window."""
        from boxwood.agents.desktop.host.program import Program

        check("command", command, Annotated[list[str], Meta(min_length=1)])
        if self._program and not self._program.ended.is_set():
            raise DesktopError(f"the program {self._program.name} is still running")
        waiting = AwaitWindow(self._ask(CountWindows(), int), _LOOK_SECONDS)
        process = self.box.spawn(command, stdin=b"", cwd=_FOLDER if self._uploads else None)
        self._program = program = Program(excerpt(shlex.join(command), 200), process)
        deadline = time.monotonic() + self._window_timeout
        while True:
            ended = program.ended.is_set()  # Read first: it may open its window and end while we ask.
            if self._ask(waiting, bool):
                return
            if ended:
                program.check()
                raise DesktopError(f"the program {program.name} exited without opening a window")
            if time.monotonic() > deadline:
                raise DesktopError(f"the program {program.name} opened no window within {self._window_timeout:g} s")

    def screenshot(self) -> Screenshot:
        """Raises `DesktopError` if the program has crashed."""
        packed = self._ask(Grab(), bytes)
        if self._program:
            self._program.check()
        return _unpacked(packed, *self._size)

    def send(self, action: Action) -> None:
        """Returns when the program has handled it, or has had 2 s to (20 s for `TypeText`)."""
        action = as_action(action)
        check_possible(action, *self._size)
        if isinstance(action, Wait):
            time.sleep(action.duration_ms / 1000)
        else:
            self._ask(action, None, _TYPING_SECONDS if isinstance(action, TypeText) else _ANSWER_SECONDS)

    def logs(self) -> Logs:
        """What the program has printed since the last call, even if the VM has gone."""
        return self._program.logs() if self._program else Logs()

    def stop(self) -> None:
        """Destroy the VM. Calling it again does no harm."""
        system, self._box = self._system, None
        if system and self._in_block:
            with suppress(NoSuchActor):
                system.supervisor(_ROOT).stop_child(_BOX)
        elif system:
            self._system = None
            system.stop()

    def __enter__(self) -> Self:
        self.start()
        self._in_block = True
        return self

    def __exit__(self, *_: object) -> None:
        self._in_block = False
        self.stop()

    def _ask(self, message: object, reply: Any, timeout: float = _ANSWER_SECONDS) -> Any:
        try:
            return self.box.ask(message, reply=reply, timeout=timeout)
        except Rejected as error:
            raise DesktopError(excerpt(error)) from None
        except AskTimeout:
            raise DesktopError(f"the desktop's X server did not answer within {timeout:g} s") from None
        except (ActorCrashed, NoSuchActor) as error:
            # If it ended between two asks, then only the program has heard how.
            exit = error.exit if isinstance(error, ActorCrashed) else None
            if self._program and self._program.ended.wait(_LAST_OUTPUT_SECONDS):
                exit = exit or self._program.loss
            raise DesktopError(f"the desktop is gone: {excerpt(exit or error)}") from error


def _unpacked(packed: bytes, width: int, height: int) -> Screenshot:
    """Only pixels come from the guest, so no picture that a browser or a model opens is of its making."""
    count, pixels = width * height, b""
    with suppress(zlib.error):
        pixels = zlib.decompressobj().decompress(packed, 4 * count + 1)
    if len(pixels) != 4 * count:
        raise DesktopError(f"the desktop sent what is not a screenshot of {width}x{height}")
    rgb = bytearray(3 * count)
    for channel in range(3):
        rgb[channel::3] = pixels[2 - channel :: 4]
    return Screenshot(width, height, bytes(rgb))
