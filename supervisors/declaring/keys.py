"""A place in a TOML file, and the errors that name it."""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Collection
from dataclasses import dataclass

from boxwood.actors.errors import BoxwoodError

_KINDS = {
    bool: "a boolean",
    int: "a whole number",
    float: "a decimal",
    str: "a string",
    list: "a list",
    dict: "a table",
}
_WANTED = _KINDS | {float: "a number", bool: "true or false"}
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_LONGEST_QUOTED = 100


@dataclass(frozen=True)
class Key:
    file: str
    path: str = ""
    #: What is here may be a secret, so no error quotes it.
    hidden: bool = False

    def __truediv__(self, name: str) -> Key:
        part = name if re.fullmatch(r"[\w-]+", name) else _spell(name)
        return Key(self.file, f"{self.path}.{part}" if self.path else part, self.hidden or name in ("env", "secrets"))

    def item(self, index: int, value: object) -> Key:
        """An item goes by its name if it has one, since that is easier to find than its number."""
        name = value.get("name") if isinstance(value, dict) else None
        return Key(self.file, f"{self.path}[{_spell(name) if isinstance(name, str) else index}]", self.hidden)

    def error(self, text: str) -> BoxwoodError:
        return BoxwoodError(f"{self.file}: {self.path}: {text}" if self.path else f"{self.file}: {text}")

    def unknown(self, name: str, owner: str, known: Collection[str], others: Collection[str] = ()) -> BoxwoodError:
        """`others` are the keys of what else the table may have been meant to be."""
        close = nearest(name, {*known, *others} - {name}) if name not in others else None
        advice = f"did you mean {close}?" if close else f"its keys are {', '.join(known) or 'none'}"
        return (self / name).error(f"{owner} has no such key; {advice}")

    def mismatch(self, value: object, wanted: Collection[type]) -> BoxwoodError:
        names = [_WANTED[kind] for kind in wanted]
        text = f"must be {' or '.join(names)}, not {_KINDS.get(type(value), 'a date or time')}"
        if list in wanted and isinstance(value, dict):
            return self.error(f"{text}; did you mean [[double brackets]], or [{{...}}]?")
        meant = None if self.hidden else _meant(value, wanted)
        return self.error(f"{text}; did you mean {meant}?" if meant and len(meant) <= _LONGEST_QUOTED else text)


def nearest(name: str, known: Collection[str]) -> str | None:
    """The right spelling: the most alike, or else one that has `name` in it, as `memory_mib` has `memory`."""
    ranked = difflib.get_close_matches(name.lower(), sorted(known), n=1, cutoff=0.65)
    return next(iter(ranked or sorted(each for each in known if name.lower() in each.split("_"))), None)


def _meant(value: object, wanted: Collection[type]) -> str | None:
    if not isinstance(value, str | int | float):
        return None
    text = str(value).strip().lower()
    if bool in wanted and text in _BOOLEANS:
        return _spell(_BOOLEANS[text])
    if (int in wanted and re.fullmatch(r"\d+(\.0)?", text)) or (float in wanted and re.fullmatch(r"\d+(\.\d+)?", text)):
        return text.removesuffix(".0")
    if list in wanted:
        return _spell([value])
    return _spell(text) if str in wanted else None


def _spell(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
