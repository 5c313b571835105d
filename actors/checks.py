"""Checks on the values that users pass in. Each error names the field and the value."""

import difflib
import math
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any, get_args

from boxwood.transport.limits import MAX_NAME_CHARS

MAX_TERMINAL_SIDE = 65_535


def name(field: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{field} must be a string, not {value!r}")
    if not 0 < len(value) <= MAX_NAME_CHARS or not value.isprintable():
        raise ValueError(f"{field} must be 1 to {MAX_NAME_CHARS} printable characters, not {value[:300]!r}")
    return value


def count(field: str, value: object, *, minimum: int, maximum: float = math.inf) -> int:
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{field} must be a whole number, not {value!r}")
    if not minimum <= value <= maximum:
        bounds = f"at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
        raise ValueError(f"{field} must be {bounds}, not {value!r}")
    return value


def seconds(field: str, value: object, *, zero_ok: bool = False) -> float:
    if not isinstance(value, int | float) or isinstance(value, bool):
        raise TypeError(f"{field} must be a number of seconds, not {value!r}")
    if not (value >= 0 if zero_ok else value > 0):
        raise ValueError(f"{field} must be {'at least' if zero_ok else 'more than'} 0 seconds, not {value!r}")
    return float(value)


def choice(field: str, value: object, literal: Any) -> None:
    options = get_args(literal)
    if value not in options:
        close = difflib.get_close_matches(str(value), options, n=1)
        hint = f" (did you mean {close[0]!r}?)" if close else ""
        raise ValueError(f"{field} must be one of {', '.join(options)}, not {value!r}{hint}")


def instance(field: str, value: object, kind: type) -> None:
    if not isinstance(value, kind):
        article = "an" if kind.__name__[0] in "AEIOU" else "a"
        raise TypeError(f"{field} must be {article} {kind.__name__}, not {value!r}")


def sequence(field: str, value: object) -> tuple[Any, ...]:
    """A lone string is refused: it would pass for a sequence of letters."""
    if isinstance(value, str | bytes | dict) or not isinstance(value, Iterable):
        raise TypeError(f"{field} must be a list or tuple, not {value!r}")
    return tuple(value)


def path(field: str, value: object, *, empty_ok: bool = False) -> str:
    """A string or path, as text that the operating system can take."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise TypeError(f"{field} must be a string or a path, not {value!r}")
    if not (text or empty_ok) or re.search("[\0\ud800-\udfff]", text):
        raise ValueError(f"{field} must be text that is not empty and has no NUL, not {text[:300]!r}")
    return text


def user(field: str, value: object) -> str | int:
    """A name, a number or `user:group`."""
    if isinstance(value, int):
        return count(field, value, minimum=0, maximum=2**31)
    if not re.fullmatch("[^:]+(:[^:]+)?", text := name(field, value)):
        raise ValueError(f"{field} must be a name, a number or uid:gid, not {text!r}")
    return text


def terminal(value: object) -> tuple[int, int]:
    """Takes columns and rows, as users say them, and gives rows and columns, as Linux does."""
    if len(sides := sequence("terminal", value)) != 2:
        raise ValueError(f"terminal must be (columns, rows), not {value!r}")
    columns = count("columns", sides[0], minimum=1, maximum=MAX_TERMINAL_SIDE)
    return count("rows", sides[1], minimum=1, maximum=MAX_TERMINAL_SIDE), columns


def environment(value: object) -> dict[str, str]:
    """The errors do not quote a variable's value, which may be a secret."""
    if not isinstance(value, Mapping):
        raise TypeError(f"env must be a dict, not {type(value).__name__}")
    for key, text in value.items():
        if "=" in name("a key of env", key):
            raise ValueError(f"a key of env cannot contain '=', as {key!r} does")
        if not isinstance(text, str):
            raise TypeError(f"env[{key!r}] must be a str, not {type(text).__name__}")
        if re.search("[\0\ud800-\udfff]", text):
            raise ValueError(f"env[{key!r}] must be text with no NUL")
    return dict(value)
