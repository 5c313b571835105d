"""Runs cells in one context of a box. The host keeps the time, since a cell can do as it likes with its guest."""

import math
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from boxwood import ActorCrashed, AskTimeout, BadMessage, BoxRef, BoxwoodError, NoSuchActor, Rejected
from boxwood.agents.interpreter.cell import Cell, CellError, Draft
from boxwood.agents.interpreter.messages import Adopt, Begin, Close, Open, Poll, Progress
from boxwood.agents.text import excerpt

#: How long an interrupted cell has to end, before its kernel is killed.
INTERRUPT_SECONDS = 5
#: How long the box has to answer about a running cell, before its machine is killed.
ANSWER_SECONDS = 30
#: For importing IPython, or for a restart.
START_SECONDS = 180

# A command that waits while a new kernel copies its user, its folder and its variables.
_MODEL = "echo $$; read _"
# A context that is opened before a machine is frozen, with the image's own user and folder. No other name is blank.
_SPARE = ""


def open_spare(box: BoxRef) -> None:
    with suppress(Rejected):  # An image without IPython is still good for commands and files.
        Context(box, _SPARE, None, None).open()


@dataclass
class Context:
    """One thread at a time may use it."""

    box: BoxRef
    name: str
    user: str | int | None
    cwd: str | None
    is_open: bool = False

    def open(self) -> None:
        if self.is_open:
            return
        with self.box.spawn(_MODEL, user=self.user, cwd=self.cwd, timeout=START_SECONDS, max_output=1000) as model:
            if not (pid := model.stdout.readline(10).strip()).isdigit():
                reason = model.wait().stderr.decode(errors="replace")
                raise BoxwoodError(f"the interpreter cannot start: {excerpt(reason)}")
            self.box.ask(Open(self.name, int(pid)), reply=None, timeout=START_SECONDS)
        self.is_open = True

    def adopt_spare(self) -> None:
        """A quicker `open`, if the box has a spare. It is only for a context with the image's user, folder and env."""
        self.is_open = self.box.ask(Adopt(self.name, _SPARE), reply=bool, timeout=START_SECONDS)

    def close(self) -> None:
        self.is_open = False
        with suppress(ActorCrashed, NoSuchActor):
            self.box.ask(Close(self.name), reply=None)

    def run(self, code: str, env: dict[str, str], timeout: float | None, stop: threading.Event, draft: Draft) -> Cell:
        """Setting `stop` interrupts it."""
        self.open()
        if stop.is_set():
            return draft.finish(CellError("KeyboardInterrupt", "the cell was interrupted before it began"))
        try:
            progress, began = self._begin(Begin(self.name, code, env), draft)
            deadline = began + (timeout or math.inf)
            progress = self._follow(progress, deadline, stop, draft)
        except _Lost as lost:
            self.is_open = False
            return draft.finish(CellError("VariablesLost", str(lost)))
        except BaseException:  # Ctrl-C, or an error in `on_output`.
            with suppress(BoxwoodError, _Lost):
                self._abandon()
            raise
        if progress.ended is None:
            return draft.finish(CellError("VariablesLost", "the box was restored while the cell was running"))
        error = progress.ended.error and CellError(*progress.ended.error)
        if progress.interrupted and not stop.is_set():
            text = f"the cell was stopped after {timeout:g} s, and the variables are kept"
            error = CellError("TimeoutError", text, error.traceback if error else "")
        return draft.finish(error, progress.ended.count)

    def _begin(self, begin: Begin, draft: Draft) -> tuple[Progress, float]:
        began, progress = time.monotonic(), self._ask(begin)
        if progress.state == "busy":  # The machine was copied in the middle of a cell, which nobody now follows.
            with suppress(_Lost):
                self._abandon()
            began, progress = time.monotonic(), self._ask(begin)
        if progress.state == "absent":
            draft.note("The interpreter has restarted since the last cell, so its variables were lost")
            self.is_open = False
            self.open()
            began, progress = time.monotonic(), self._ask(begin)
        return progress, began

    def _abandon(self) -> None:
        self._follow(Progress("running"), 0, threading.Event(), Draft())

    def _follow(self, progress: Progress, deadline: float, stop: threading.Event, draft: Draft) -> Progress:
        """Poll until the cell has ended."""
        action: Literal["interrupt", "kill"] | None = None
        draft.add(progress)
        while progress.state == "running":
            if action == "kill":
                raise self._kill_machine("did not stop the cell")
            if time.monotonic() >= deadline or (stop.is_set() and not action):
                action, deadline = "kill" if action else "interrupt", time.monotonic() + INTERRUPT_SECONDS
            progress = self._ask(Poll(self.name, action))
            draft.add(progress)
        if progress.state == "died":
            cause = f"the interpreter's process {excerpt(progress.death)}"
            if action == "kill":
                cause = f"the cell was still running {INTERRUPT_SECONDS} s after it was interrupted, and was killed"
            raise _Lost(f"{cause}, so the variables were lost; the files are kept")
        if progress.state == "absent":
            raise _Lost("the machine restarted, so the variables and the files were lost")
        return progress

    def _ask(self, message: Begin | Poll) -> Progress:
        try:
            return self.box.ask(message, reply=Progress, timeout=ANSWER_SECONDS)
        except ActorCrashed as crash:
            raise _Lost(f"the machine crashed, so the variables and the files were lost: {crash.exit}") from None
        except AskTimeout:
            raise self._kill_machine(f"did not answer for {ANSWER_SECONDS} s") from None
        except (BadMessage, NoSuchActor) as error:
            if isinstance(message, Begin):
                raise
            raise _Lost(f"the machine is gone, so the variables and the files were lost: {error}") from None

    def _kill_machine(self, reason: str) -> "_Lost":
        with suppress(NoSuchActor):
            self.box.kill()
        return _Lost(f"the machine {reason} and was killed, so the variables and the files were lost")


class _Lost(Exception):
    pass
