"""Makes text from a model or a guest fit to pass on."""

from boxwood.transport.line import one_line


def excerpt(text: object, limit: int = 500) -> str:
    """For an error's text: its first words, with nothing that a terminal would act on."""
    words = " ".join(str(text).split())
    return one_line(words[:limit]) + ("..." if len(words) > limit else "")


def last_bytes(text: str, count: int) -> str:
    """The end of the text, with no character cut in two."""
    return text.encode(errors="replace")[-count:].decode(errors="ignore")


def abridged(text: str, limit: int) -> str:
    """Both ends of a long text: a compiler's first error matters most, and a traceback's last line."""
    ends = Ends(limit)
    ends.add(text)
    return str(ends)


class Ends:
    """Takes a text in pieces, and keeps only as much as `abridged` would give of it."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._kept = ""
        self._length = 0

    @property
    def truncated(self) -> bool:
        return self._length > self._limit

    def add(self, piece: str) -> None:
        self._length += len(piece)
        self._kept += piece
        if self.truncated:
            half = self._limit // 2
            self._kept = self._kept[:half] + self._kept[-half:]

    def __str__(self) -> str:
        if not self.truncated:
            return self._kept
        half = self._limit // 2
        return f"{self._kept[:half]}\n[{self._length - 2 * half:,} characters left out]\n{self._kept[half:]}"
