"""Keeps secrets out of what is logged."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Iterable, Mapping
from urllib.parse import quote

from boxwood.transport.text import printable

HIDDEN = "<hidden>"
# A shorter value could well be in a text by chance.
SHORTEST_GUESSED = 8

# What `clip` leaves in place of a text's middle.
_CUT = " ... "
_MAX_CUTS = 50
_SHORTEST_PART = 4

_SECRET_NAME = re.compile(
    r"(password|passwd|passphrase|secret|token|credential|authorization|cookie|(api|access|private|secret)[-_]?key)$",
    re.IGNORECASE,
)


def names_a_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def secrets_in(environment: Mapping[str, str]) -> list[str]:
    values = (environment.get(name, "") for name in environment if name.endswith("_KEY") or names_a_secret(name))
    return [value for value in values if len(value) >= SHORTEST_GUESSED]


class Secrecy:
    """Hides some values, as they are and as Python, JSON and URLs spell them."""

    def __init__(self, spellings: Iterable[str] = ()) -> None:
        self._spellings = sorted(set(spellings), key=len, reverse=True)
        #: How far past a cut a text must be read, to see a secret that the cut would split.
        self.reach = len(self._spellings[0]) if self._spellings else 0

    def including(self, values: Iterable[str]) -> Secrecy:
        spellings = (
            each
            for value in values
            for each in (value, repr(value)[1:-1], json.dumps(value)[1:-1], quote(value, safe="", errors="replace"))
        )
        return Secrecy([*self._spellings, *spellings])

    def with_environment(self) -> Secrecy:
        return self.including(secrets_in(os.environ))

    def hide(self, text: str) -> str:
        for spelling in self._spellings:
            text = text.replace(spelling, HIDDEN)
        # An error may have had its middle cut out before it came here, with part of a secret.
        pieces = text.split(_CUT, _MAX_CUTS)
        for index, spelling in itertools.product(range(1, len(pieces)), self._spellings):
            before, after = pieces[index - 1], pieces[index]
            start = before.find(spelling[:_SHORTEST_PART], max(0, len(before) - len(spelling)))
            if start >= 0 and spelling.startswith(before[start:]):
                pieces[index - 1] = before[:start] + HIDDEN
            end = after.rfind(spelling[-_SHORTEST_PART:], 0, len(spelling)) + _SHORTEST_PART
            if end >= _SHORTEST_PART and spelling.endswith(after[:end]):
                pieces[index] = HIDDEN + after[end:]
        return _CUT.join(pieces)

    def cut(self, text: str, limit: int) -> str:
        """The first `limit` characters, or fewer if that would leave the beginning of a secret."""
        for spelling in self._spellings:
            start = text.find(spelling, max(0, limit - len(spelling) + 1))
            if 0 <= start < limit:
                limit = start
        return self.hide(text[:limit])

    def line(self, text: str) -> str:
        """As one line of plain text, so that no part of it can pass for another record of the log."""
        return printable(self.hide(text)).replace("\n", "\\n")
