"""Turns frames into length-prefixed bytes and back."""

import struct
from typing import Any, ClassVar, Generic, TypeVar

import msgspec

from boxwood.transport.levels import FIRST_LEVEL
from boxwood.transport.text import clip

HEADER = struct.Struct("!I")
# Bound once, since under emulation each lookup shows in the time of an ask.
_HEADER_BYTES, _read_header, _write_header = HEADER.size, HEADER.unpack_from, HEADER.pack_into
_encode_into = msgspec.msgpack.Encoder().encode_into

_BINARY_32 = b"\xc6"

#: No name can be taken for it, since it is not UTF-8.
PLACEHOLDER = b"\xff the payload \xff"

F = TypeVar("F")


class Frame(msgspec.Struct, tag=True, array_like=True, forbid_unknown_fields=True):
    """The base of all that crosses a link."""

    #: The lowest level of guest that can read it. See levels.py.
    level: ClassVar[int] = FIRST_LEVEL


class ProtocolError(Exception):
    """The peer sent something that the protocol does not allow."""


def pack(frame: Frame) -> bytearray:
    buffer = bytearray()
    _encode_into(frame, buffer, _HEADER_BYTES)
    _write_header(buffer, 0, len(buffer) - _HEADER_BYTES)
    return buffer


def pack_around(frame: Frame, payload: bytes) -> tuple[bytes, ...]:
    """The pieces of a frame that has `PLACEHOLDER` where `payload` belongs. Unlike `pack`, it copies no payload."""
    before, _, after = msgspec.msgpack.encode(frame).partition(msgspec.msgpack.encode(PLACEHOLDER))
    before += _BINARY_32 + HEADER.pack(len(payload))
    return HEADER.pack(len(before) + len(payload) + len(after)) + before, payload, after


class Unpacker(Generic[F]):
    """Decodes a byte stream from an untrusted peer, into the frame types `types` and nothing else."""

    def __init__(self, types: Any, max_frame_bytes: int) -> None:
        self._decoder: msgspec.msgpack.Decoder[F] = msgspec.msgpack.Decoder(types)
        self._max_frame_bytes = max_frame_bytes
        self.buffer = bytearray()

    def feed(self, data: bytes | memoryview) -> None:
        self.buffer += data

    def whole(self, data: bytes) -> F | None:
        """A quick way for the usual read, which is one small frame and no more. Any other is fed."""
        size = len(data) - _HEADER_BYTES
        if self.buffer or not 0 < size <= self._max_frame_bytes or _read_header(data)[0] != size:
            self.buffer += data
            return None
        return self.decode(data[_HEADER_BYTES:])

    def clear(self) -> None:
        self.buffer = bytearray()

    @property
    def missing(self) -> int:
        """How many more bytes the frame in progress is known to need."""
        if len(self.buffer) < HEADER.size:
            return 0
        size: int = HEADER.unpack_from(self.buffer)[0]
        return HEADER.size + size - len(self.buffer)

    def pop(self) -> F | None:
        """The next whole frame, if there is one. Raises `ProtocolError`."""
        buffer = self.buffer
        if len(buffer) < HEADER.size:
            return None
        (size,) = HEADER.unpack_from(buffer)
        if size > self._max_frame_bytes:
            raise ProtocolError(f"a frame of {size} bytes is over the limit of {self._max_frame_bytes}")
        end = HEADER.size + size
        if len(buffer) < end:
            return None
        with memoryview(buffer) as whole, whole[HEADER.size : end] as body:
            frame = self.decode(body)
        del buffer[:end]
        return frame

    def decode(self, body: bytes | memoryview) -> F:
        try:
            return self._decoder.decode(body)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            raise ProtocolError(f"a frame cannot be decoded: {clip(str(error), 200)}") from None
