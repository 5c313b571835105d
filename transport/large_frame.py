"""Reads a large frame from a guest so that its payload is in memory only once."""

import io
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from boxwood.transport.framing import HEADER, PLACEHOLDER, ProtocolError
from boxwood.transport.limits import MAX_PAYLOAD_BYTES
from boxwood.transport.value_count import span_of

#: All that comes before a payload fits in this, and so does all that comes after.
WRAPPING_BYTES = 4096

_BINARY_32 = 0xC6
_STRINGS = frozenset([*range(0xA0, 0xC0), 0xD9, 0xDA, 0xDB])

F = TypeVar("F")


class LargeFrame:
    """A frame that is still arriving. Only its payload is large."""

    def __init__(self, beginning: bytes) -> None:
        """`beginning` has at least `WRAPPING_BYTES`, and far from all of the frame. Raises `ProtocolError`."""
        #: The strings before its payload, which for a request are "Call", the request's name, and whom it is for.
        self.words: list[str] = []
        #: How many more bytes it needs.
        self.missing: int = HEADER.size + HEADER.unpack_from(beginning)[0]
        position = HEADER.size
        while position < WRAPPING_BYTES and beginning[position] != _BINARY_32:
            start, end = span_of(beginning, position)
            if beginning[position] in _STRINGS:
                self.words.append(beginning[start:end].decode(errors="replace"))
            position = end
        start, end = span_of(beginning, position) if position < WRAPPING_BYTES else (0, 0)
        self.payload_bytes, self._after_bytes = end - start, self.missing - end
        if (
            start > len(beginning)
            or self.payload_bytes > MAX_PAYLOAD_BYTES
            or not 0 <= self._after_bytes <= WRAPPING_BYTES
        ):
            raise ProtocolError("a frame cannot be decoded: it is large, and is not one payload within the limit")
        self._wrapping = beginning[HEADER.size : position] + msgspec.msgpack.encode(PLACEHOLDER)
        # Its pages take memory only as they are written, and `getvalue` gives them without a copy.
        self._payload: io.BytesIO | None = io.BytesIO(bytes(self.payload_bytes))
        self.missing -= start
        self.feed(beginning[start:])

    def discard(self) -> None:
        """The frame will have an empty payload."""
        self._payload = None

    def feed(self, data: bytes) -> bytes:
        """Gives what is beyond the frame's end."""
        of_payload, of_frame = max(0, self.missing - self._after_bytes), min(self.missing, len(data))
        if self._payload:
            self._payload.write(data[:of_payload])
        self._wrapping += data[of_payload:of_frame]
        self.missing -= of_frame
        return data[of_frame:]

    def finish(self, decode: Callable[[bytes], F]) -> F:
        frame, payload, self._payload = decode(self._wrapping), self._payload, None
        _fill(frame, payload.getvalue() if payload else b"")
        return frame


def _fill(frame: Any, payload: bytes) -> None:
    for name in frame.__struct_fields__:
        if isinstance(value := getattr(frame, name), msgspec.Struct):
            _fill(value, payload)
        elif value == PLACEHOLDER:
            setattr(frame, name, payload)
