"""Messages are data: encoded when sent, and decoded only by their receiver."""

import functools
from typing import Any

import msgspec

from boxwood.actors.errors import BadMessage
from boxwood.transport.limits import MAX_PAYLOAD_BYTES, MIB
from boxwood.transport.text import clip, printable


class Message(msgspec.Struct, tag=True):
    """A message with named, typed fields.

    It travels with its class's name under the key `type`, so that a handler annotated
    `A | B` can tell the two apart.
    """


_encode = msgspec.msgpack.Encoder().encode


def encode(value: object, what: str = "the message") -> bytes:
    try:
        payload = _encode(value)
    except RecursionError:
        raise BadMessage(f"{what} is nested too deeply, or contains itself") from None
    except (TypeError, ValueError, OverflowError, AttributeError, msgspec.EncodeError) as error:
        raise BadMessage(f"{what} cannot be encoded: {error}") from None
    if len(payload) > MAX_PAYLOAD_BYTES:
        raise BadMessage(f"{what} is {len(payload):,} bytes; the limit is {MAX_PAYLOAD_BYTES // MIB} MiB")
    return payload


@functools.lru_cache(maxsize=1024)
def decoder_for(kind: Any) -> msgspec.msgpack.Decoder[Any]:
    """Raises `TypeError` if msgspec cannot decode into `kind`."""
    return msgspec.msgpack.Decoder(Any if kind is object else kind)


def decode(decoder: msgspec.msgpack.Decoder[Any], payload: bytes, what: str = "the message") -> Any:
    try:
        return decoder.decode(payload)
    except RecursionError:
        raise BadMessage(f"{what} is nested too deeply") from None
    except Exception as error:  # A `__post_init__` may raise anything.
        raise BadMessage(f"{what} cannot be decoded: {printable(clip(str(error), 1_000))}") from None
