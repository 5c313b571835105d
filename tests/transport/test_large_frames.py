"""A large frame, read piece by piece into its payload's final place."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from boxwood.transport.frames import Call, Done, FromActor, Handled, Item
from boxwood.transport.framing import HEADER, ProtocolError, Unpacker, pack
from boxwood.transport.large_frame import WRAPPING_BYTES, LargeFrame
from boxwood.transport.limits import MAX_MAILBOX_FRAME_BYTES, MAX_NAME_CHARS, MAX_PAYLOAD_BYTES
from boxwood.transport.requests import Ask, SaveCheckpoint, SendOnce, Tell

PAYLOAD = bytes(range(256)) * 300
LONGEST_NAME = "😀" * MAX_NAME_CHARS
FRAMES = [
    Done(PAYLOAD, True),
    Handled(0xC6C6, PAYLOAD),
    Item(0xC6, PAYLOAD),
    Call(1, SaveCheckpoint(PAYLOAD)),
    Call(2**40, Tell("\u01b1", PAYLOAD)),
    Call(1, Ask("a", PAYLOAD, 1.5, True)),
    Call(1, SendOnce(LONGEST_NAME, PAYLOAD, LONGEST_NAME, LONGEST_NAME, True, None, False)),
]


def read(data, size=8192):
    """Gives the frame, and what came after it."""
    large, beyond = LargeFrame(data[:WRAPPING_BYTES]), b""
    for start in range(WRAPPING_BYTES, len(data), size):
        beyond += large.feed(data[start : start + size])
    return large.finish(Unpacker(FromActor, MAX_MAILBOX_FRAME_BYTES).decode), beyond


@given(st.sampled_from(FRAMES), st.integers(100, 8192))
def test_it_is_the_same_frame_however_it_arrives(frame, size):
    assert read(bytes(pack(frame)) + b"next", size) == (frame, b"next")


@settings(max_examples=500)
@given(st.sampled_from(FRAMES), st.lists(st.tuples(st.integers(4, 30), st.integers(0, 255)), min_size=1, max_size=4))
def test_damaged_it_is_refused_or_is_what_a_plain_read_gives(frame, damage):
    data, unpacker = pack(frame), Unpacker(FromActor, MAX_MAILBOX_FRAME_BYTES)
    for position, byte in damage:
        data[position] = byte
    try:
        damaged, _ = read(bytes(data))
    except ProtocolError:
        return
    unpacker.feed(data)
    assert pack(damaged) == pack(unpacker.pop())


@pytest.mark.parametrize(
    "body", [b"", b"\xdb\x04\x00\x00\x00", b"\xc6\x00\x00\x00\x01", b"\xc6" + HEADER.pack(MAX_PAYLOAD_BYTES + 1)]
)
def test_one_that_is_not_a_payload_within_the_limit_is_refused_from_its_beginning(body):
    with pytest.raises(ProtocolError, match="cannot be decoded"):
        LargeFrame(HEADER.pack(MAX_PAYLOAD_BYTES + 10) + body + bytes(WRAPPING_BYTES))
