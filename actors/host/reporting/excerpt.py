"""Shows the beginning of an encoded message, at a cost that does not grow with its size."""

import re
from contextlib import suppress

import msgspec

from boxwood.actors.host.reporting.secrecy import HIDDEN, SHORTEST_GUESSED, Secrecy, names_a_secret
from boxwood.transport.value_count import span_of

MAX_CHARS = 600
_MAX_STRING_CHARS = 200
_MAX_BYTES = 32
_MAX_ITEMS = 10
_MAX_FIELDS = 30
_MAX_DEPTH = 6
# Passing over a list takes a step for each value in it.
_MAX_STEPS = 2_000
_LONGEST_SECRET_BYTES = 4096

_STRINGS = frozenset([*range(0xA0, 0xC0), 0xD9, 0xDA, 0xDB])
_BYTES = frozenset([0xC4, 0xC5, 0xC6])
_LISTS = frozenset([*range(0x90, 0xA0), 0xDC, 0xDD])
_DICTS = frozenset([*range(0x80, 0x90), 0xDE, 0xDF])
_TAG = re.compile(rb"(?:[\x81-\x8f]|\xde..)\xa4type(?:([\xa1-\xbf])|\xd9(.))", re.DOTALL)


def class_of(payload: bytes, at: int = 0) -> str | None:
    """The name of a `Message`'s class."""
    if tag := _TAG.match(payload, at):
        size = tag[1][0] - 0xA0 if tag[1] else tag[2][0]
        name = payload[tag.end() : tag.end() + size].decode(errors="replace")
        if name.isidentifier() and not name[0].islower():
            return name
    return None


class _Enough(Exception):
    pass


class Excerpt:
    """`text` reads like Python. `withheld` has the values of fields such as `password`, to hide elsewhere too."""

    def __init__(self, payload: bytes, secrecy: Secrecy) -> None:
        self.withheld: list[str] = []
        self.size = len(payload)
        self._payload = payload
        self._secrecy = secrecy
        self._at = 0
        self._steps = 0
        self._text = ""
        try:
            self._value(0)
        except _Enough:
            self._text += "..."
        except (IndexError, ValueError, OverflowError, msgspec.DecodeError):  # A box may send any bytes.
            self._text += "<malformed>"
        self.text = secrecy.including(self.withheld).line(self._text)
        self._payload = b""

    def _value(self, depth: int) -> None:
        if len(self._text) > MAX_CHARS:
            raise _Enough
        payload, begins = self._payload, self._at
        first = payload[begins]
        start, end, count = self._step()
        if first in _DICTS:
            self._dict(count // 2, class_of(payload, begins), depth)
        elif first in _LISTS:
            self._list(count, depth)
        elif first in _STRINGS:
            self._text += self._string(start, end, _MAX_STRING_CHARS)
        elif first in _BYTES:
            self._text += self._bytes(start, end)
        elif end - start > _MAX_BYTES:
            self._text += f"<{end - start:,} bytes>"
        else:
            value = msgspec.msgpack.decode(payload[begins:end])
            self._text += f"<{end - start} bytes>" if isinstance(value, msgspec.msgpack.Ext) else str(value)

    def _list(self, count: int, depth: int) -> None:
        shown = min(count, _MAX_ITEMS) if depth < _MAX_DEPTH else 0
        self._text += "["
        for index in range(shown):
            self._text += ", " if index else ""
            self._value(depth + 1)
        self._close("]", shown, count - shown, 1)

    def _dict(self, count: int, cls: str | None, depth: int) -> None:
        if cls:
            self._pass_over(2)
            count -= 1
        shown = min(count, _MAX_FIELDS) if depth < _MAX_DEPTH else 0
        self._text += f"{cls}(" if cls else "{"
        for index in range(shown):
            self._text += ", " if index else ""
            key = self._next_string()
            if cls and key.isidentifier() and len(key) <= _MAX_STRING_CHARS:
                self._pass_over(1)
                self._text += f"{key}="
            else:
                self._value(depth + 1)
                self._text += ": "
            if len(self._text) > MAX_CHARS:
                raise _Enough
            if names_a_secret(key):
                self._withhold()
            else:
                self._value(depth + 1)
        self._close(")" if cls else "}", shown, count - shown, 2)

    def _withhold(self) -> None:
        if len(value := self._next_string()) >= SHORTEST_GUESSED:
            self.withheld.append(value)
        self._text += HIDDEN
        self._pass_over(1)

    def _close(self, bracket: str, shown: int, left: int, values_each: int) -> None:
        if left > 0:
            self._text += f"{', ' if shown else ''}... {left:,} more"
        self._text += bracket
        self._pass_over(left * values_each)

    def _string(self, start: int, end: int, limit: int) -> str:
        read = min(end, start + 4 * (limit + self._secrecy.reach + 1))
        text = self._payload[start:read].decode(errors="replace")
        return repr(self._secrecy.cut(text, limit)) + (f"... ({end - start:,} bytes)" if len(text) > limit else "")

    def _bytes(self, start: int, end: int) -> str:
        read = min(end, start + _MAX_BYTES + 4 * self._secrecy.reach)
        text = self._payload[start:read].decode(errors="surrogateescape")
        shown = self._secrecy.cut(text, _MAX_BYTES).encode(errors="surrogateescape")
        return repr(shown) + (f"... ({end - start:,} bytes)" if len(text) > _MAX_BYTES or read < end else "")

    def _next_string(self) -> str:
        """The value that comes next, without moving on. Empty unless it is a string of modest length."""
        if self._payload[self._at] in _STRINGS:
            start, end = span_of(self._payload, self._at)
            with suppress(UnicodeDecodeError):
                return self._payload[start:end].decode() if end - start <= _LONGEST_SECRET_BYTES else ""
        return ""

    def _pass_over(self, values: int) -> None:
        if self._steps + values > _MAX_STEPS:
            raise _Enough
        while values > 0:
            values += self._step()[2] - 1
            if self._steps > _MAX_STEPS:
                raise _Enough

    def _step(self) -> tuple[int, int, int]:
        """Move past one value's own bytes. Gives where they start and end, and how many values are directly in it."""
        first = self._payload[self._at]
        start, end = span_of(self._payload, self._at)
        self._at, self._steps = end, self._steps + 1
        if end > len(self._payload):
            raise IndexError
        if first not in _LISTS and first not in _DICTS:
            return start, end, 0
        count = int.from_bytes(self._payload[start:end]) if end > start else first & 0x0F
        return start, end, count * (2 if first in _DICTS else 1)
