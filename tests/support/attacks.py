"""What a hostile box tries: the link, the frames as code for it to run, and what its crash then says."""

from boxwood.actors.message import encode
from boxwood.transport.frames import Call
from boxwood.transport.framing import pack
from boxwood.transport.requests import Tell

# Valid tells of 64 MiB each, written in pieces since the guest has no room for a whole one.
_HEAD = bytes(pack(Call(0, Tell("stuck", encode(bytes(64 << 20)))))[: -64 << 20])
_LARGEST_TELLS = f"(piece for _ in count() for piece in [{_HEAD!r}, *[bytes(1 << 20)] * 64])"

ATTACKS = {
    "garbage": ("mailbox", "[HEADER.pack(1000) + bytes(range(250)) * 4]", "cannot be decoded"),
    "garbage-control": ("control", "[HEADER.pack(1000) + bytes(range(250)) * 4]", "cannot be decoded"),
    "huge-length": ("mailbox", "[HEADER.pack(2**32 - 1)]", "over the limit"),
    "huge-length-control": ("control", "[HEADER.pack(2**20)]", "over the limit"),
    "endless-frame": ("mailbox", "(HEADER.pack(66 << 20) + bytes(1 << 20) for _ in count())", "cannot be decoded"),
    "forged-start": ("mailbox", "[Ready()]", "Ready out of turn"),
    "forged-result": ("mailbox", "[Result(0, b'')]", "cannot be decoded"),
    "forged-command": ("control", "[Run(1, ['true'], {}, None, None, None)]", "cannot be decoded"),
    "forged-output": ("control", "[Data(1, 1, b'x')]", "lane that is not open"),
    "forged-end": ("control", "[Ended(7, 0)]", "job that it does not have"),
    "forged-connection": ("control", "[Connected(-1)]", "connection that it cannot have"),
    "flood-of-pongs": ("control", "repeat(Pong())", "Pong out of turn"),
    "flood-of-acks": ("control", "repeat(Ack(1, 0, 1))", "never sent"),
    "flood-of-asks": ("mailbox", "(Call(n, Ask('stuck', b'', None, False)) for n in count())", "requests open"),
    "flood-unread": ("mailbox", "repeat(pack(Call(0, Tell('nobody', b''))) * 500)", "does not read"),
    "flood-of-bytes": ("mailbox", "repeat(pack(Call(0, Tell('stuck', encode(bytes(1 << 20))))))", "handler_timeout"),
    "flood-of-timers": (
        "mailbox",
        "(Call(n, SetTimer(n, 999, encode(bytes(1 << 20)))) for n in count())",
        "handler_timeout",
    ),
    "flood-of-largest": ("mailbox", _LARGEST_TELLS, "handler_timeout"),
}
