"""The box that runs an X server, and keeps one connection to it."""

import mmap
import os
import shutil
import subprocess
import zlib
from pathlib import Path
from typing import Any

from boxwood import Box, Message, Rejected
from boxwood.agents.desktop import actions as actions
from boxwood.agents.desktop.actions import Action
from boxwood.agents.desktop.x_keyboard import Keyboard
from boxwood.agents.desktop.x_pacing import Backlog, await_idle
from boxwood.agents.desktop.x_windows import Windows
from boxwood.agents.restored import WasRestored

DISPLAY = ":0"

# From the X protocol.
_BUTTON_PRESS, _BUTTON_RELEASE, _MOTION = 4, 5, 6
_BUTTONS = {"left": 1, "middle": 2, "right": 3}
_WHEEL_UP, _WHEEL_DOWN, _WHEEL_LEFT, _WHEEL_RIGHT = 4, 5, 6, 7

_FRAME_FOLDER = Path("/dev/shm")
_SERVER_LOG = Path("/var/log/Xvfb.log")
_READING_SECONDS = 2
_READING_TEXT_SECONDS = 20
# A program that animates is never idle, so it always costs this much.
_DRAWING_SECONDS = 0.25
_DRAWING_TEXT_SECONDS = 1
_FIRST_DRAWING_SECONDS = 3


class Grab(Message):
    """Answered with the screen's pixels as blue, green, red and a spare byte, compressed by zlib."""


class CountWindows(Message):
    """Answered with how many have ever been opened."""


class AwaitWindow(Message):
    """Answered with whether more than `count` have now been opened."""

    count: int
    seconds: float


class Screen(Box):
    def __init__(self, width: int, height: int) -> None:
        self._size = f"{width}x{height}x24"
        self._frame_bytes = 4 * width * height
        self._restored = False

    def on_start(self) -> None:
        try:
            from Xlib.display import Display  # type: ignore[import-untyped]
        except ImportError:
            raise RuntimeError(_lacking("python3-xlib")) from None
        self._start_server()
        self._display: Any = Display(DISPLAY)
        self._display.set_error_handler(lambda *_: None)  # A window may close while a request for it is on its way.
        self._windows = Windows(self._display)
        self._backlog = Backlog(self._server.pid)
        self._keyboard = Keyboard(self._display, self._await_text_read)
        with (_FRAME_FOLDER / "Xvfb_screen0").open("rb") as file:
            self._frame = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)

    def on_restore(self) -> None:
        self._restored = True

    def on_receive(self, message: Grab | WasRestored | CountWindows | AwaitWindow | Action) -> bytes | int | None:
        self._windows.catch_up()
        match message:
            case Grab():
                return self._grab()
            case WasRestored():
                return self._restored
            case CountWindows():
                return self._windows.opened
            case AwaitWindow(count, seconds):
                if opened := self._windows.await_more_than(count, seconds):
                    self._settle(_READING_SECONDS, _FIRST_DRAWING_SECONDS)
                return opened
            case _:
                self._perform(message)
                self._settle(_READING_SECONDS, _DRAWING_SECONDS)
                return None

    def _start_server(self) -> None:
        if not shutil.which("Xvfb"):
            raise RuntimeError(_lacking("xvfb"))
        ready, told = os.pipe()
        # GLX would load a software renderer that is larger than all the rest.
        options = ["-nocursor", "-noreset", "-nolisten", "tcp", "-extension", "GLX", "-s", "0", "-dpi", "96"]
        screen = ["-screen", "0", self._size, "-fbdir", str(_FRAME_FOLDER), "-displayfd", str(told)]
        with _SERVER_LOG.open("wb") as log:
            self._server = subprocess.Popen(["Xvfb", DISPLAY, *options, *screen], stderr=log, pass_fds=[told])
        os.close(told)
        with open(ready, "rb") as announcement:
            if not announcement.readline():
                raise RuntimeError(f"Xvfb did not start: {_SERVER_LOG.read_text(errors='replace')[-1000:]}")

    def _grab(self) -> bytes:
        self._display.grab_server()  # So that nothing draws during the copy.
        self._display.sync()
        pixels = self._frame[-self._frame_bytes :]  # They follow a header and a palette.
        self._display.ungrab_server()
        self._display.flush()
        return zlib.compress(pixels, 1)

    def _perform(self, action: Action) -> None:
        if isinstance(action, actions.MouseMove | actions.Click | actions.Scroll):
            self._display.xtest_fake_input(_MOTION, x=action.x, y=action.y)
        if isinstance(action, actions.MouseDown | actions.Click):
            self._windows.focus_under_pointer()
        match action:
            case actions.KeyDown(key):
                self._keyboard.down(actions.keysym(key))
            case actions.KeyUp(key):
                self._keyboard.up(actions.keysym(key))
            case actions.Press(keys):
                self._keyboard.press(actions.combination(keys))
            case actions.TypeText(text):
                self._keyboard.type(text)
                self._settle(_READING_TEXT_SECONDS, _DRAWING_TEXT_SECONDS)
            case actions.MouseDown(button):
                self._display.xtest_fake_input(_BUTTON_PRESS, _BUTTONS[button])
            case actions.MouseUp(button):
                self._display.xtest_fake_input(_BUTTON_RELEASE, _BUTTONS[button])
            case actions.Click(button=button, count=count):
                self._click(_BUTTONS[button], count)
            case actions.Scroll(down=down, right=right):
                self._click(_WHEEL_DOWN if down > 0 else _WHEEL_UP, abs(down))
                self._click(_WHEEL_RIGHT if right > 0 else _WHEEL_LEFT, abs(right))

    def _click(self, button: int, count: int) -> None:
        for event in [_BUTTON_PRESS, _BUTTON_RELEASE] * count:
            self._display.xtest_fake_input(event, button)

    def _settle(self, reading_seconds: float, drawing_seconds: float) -> bool:
        """So that the next screenshot shows what the program made of its input. False if it has not read it."""
        self._windows.catch_up()
        read = self._backlog.await_read(self._windows.nudge, reading_seconds)
        await_idle(drawing_seconds)
        return read

    def _await_text_read(self) -> None:
        # Twice, since a program goes back to its socket when it has worked through what it took from there.
        if not all(self._settle(_READING_TEXT_SECONDS, _DRAWING_TEXT_SECONDS) for _ in range(2)):
            raise Rejected(f"the program has read no input for {_READING_TEXT_SECONDS} s, so the text is not all typed")


def _lacking(package: str) -> str:
    return f"the image has no {package}. Build on boxwood.agents.desktop.IMAGE, or add .apt('xvfb', 'python3-xlib')"
