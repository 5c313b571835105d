"""Describes an exception in the user's code, with Boxwood's own frames left out."""

import os
import traceback

from boxwood.transport.frames import Finished
from boxwood.transport.text import clip

_NOT_THE_USERS = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    *(os.path.join(os.path.dirname(traceback.__file__), name, "") for name in ("asyncio", "concurrent")),
    os.path.join(os.path.dirname(traceback.__file__), "importlib", ""),
    "<frozen ",
)


def describe(error: BaseException) -> Finished:
    try:
        text = str(error)
    except Exception:
        text = "<its __str__ failed>"
    summary = f"{type(error).__name__}: {text}" if text else type(error).__name__
    cause = "out_of_memory" if isinstance(error, MemoryError) else "exception"
    return Finished(cause, 1, clip(summary), _traceback(error))  # type: ignore[arg-type]


def _traceback(error: BaseException) -> str | None:
    try:
        whole = traceback.TracebackException.from_exception(error)
        untrimmed = [whole]
        while untrimmed:
            part = untrimmed.pop()
            part.stack[:] = [frame for frame in part.stack if _is_the_users(frame)]
            untrimmed += filter(None, [part.__cause__, part.__context__, *(part.exceptions or ())])
        return clip("".join(whole.format())) if whole.stack or isinstance(error, SyntaxError) else None
    except Exception:  # The box may have run out of memory, or deleted the modules that this needs.
        return None


def _is_the_users(frame: traceback.FrameSummary) -> bool:
    made_by_dataclass = (frame.filename, frame.name) == ("<string>", "__init__")
    return not (made_by_dataclass or frame.filename.startswith(_NOT_THE_USERS))
