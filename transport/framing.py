"""Turns frames into length-prefixed bytes and back."""

import struct
from typing import Any, Generic, TypeVar

import msgspec

from boxwood.transport.text import clip

HEADER = struct.Struct("!I")
_encoder = msgspec.msgpack.Encoder()

F = TypeVar("F")


class Frame(msgspec.Struct, tag=True, array_like=True, forbid_unknown_fields=True):
    """The base of all that crosses a link."""


class ProtocolError(Exception):
    """The peer sent something that the protocol does not allow."""


def pack(frame: Frame) -> bytearray:
    buffer = bytearray()
    _encoder.encode_into(frame, buffer, HEADER.size)
    HEADER.pack_into(buffer, 0, len(buffer) - HEADER.size)
    return buffer


class Unpacker(Generic[F]):
    """Decodes a byte stream from an untrusted peer, into the frame types `types` and nothing else."""

    def __init__(self, types: Any, max_frame_bytes: int) -> None:
        self._decoder: msgspec.msgpack.Decoder[F] = msgspec.msgpack.Decoder(types)
        self._max_frame_bytes = max_frame_bytes
        self._buffer = bytearray()

    def feed(self, data: bytes | memoryview) -> None:
        self._buffer += data

    def clear(self) -> None:
        self._buffer = bytearray()

    @property
    def missing(self) -> int:
        """How many more bytes the frame in progress is known to need."""
        if len(self._buffer) < HEADER.size:
            return 0
        size: int = HEADER.unpack_from(self._buffer)[0]
        return HEADER.size + size - len(self._buffer)

    def pop(self) -> F | None:
        """The next whole frame, if there is one. Raises `ProtocolError`."""
        buffer = self._buffer
        if len(buffer) < HEADER.size:
            return None
        (size,) = HEADER.unpack_from(buffer)
        if size > self._max_frame_bytes:
            raise ProtocolError(f"a frame of {size} bytes is over the limit of {self._max_frame_bytes}")
        end = HEADER.size + size
        if len(buffer) < end:
            return None
        try:
            with memoryview(buffer) as whole, whole[HEADER.size : end] as body:
                frame = self._decoder.decode(body)
        except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
            raise ProtocolError(f"a frame cannot be decoded: {clip(str(error), 200)}") from None
        del buffer[:end]
        return frame
