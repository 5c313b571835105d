"""An atheris target for all that the host decodes from a guest.

pip install atheris && python tests/fuzz_frames.py -max_total_time=600
"""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["boxwood"]):
    from boxwood.transport import answers, control, frames, network, requests
    from boxwood.transport.archive import Entry
    from boxwood.transport.framing import HEADER, ProtocolError, Unpacker, pack
    from boxwood.transport.value_count import holds_more_than

SEEDS = [
    frames.Ready(),
    frames.Done(b"\xc0", True),
    frames.Done(frames.Refusal("Rejected", "no")),
    frames.Finished("exception", 1, "error", "traceback"),
    frames.Call(1, requests.Ask("name", b"\xc0", 1.5, True)),
    frames.Call(2, requests.SetTimer(3, 0.5, b"\xc0")),
    frames.Call(3, requests.Monitor(4, "name")),
    control.Exited(-9, True),
    control.Data(1, 1, b"data"),
    control.Ack(1, 0, 10),
    control.Answer(1, b"data", 0),
    control.Started(1, 2, False, False),
    answers.Page(b"/", [answers.Described(b"name", "link", 6, 0o777, "root", "root", 1.5, b"target", {b"a": b"b"})]),
    answers.Running(2, ["sleep", "1"], None, {"A": "b"}, 0, False, True),
    answers.Changed("renamed", b"new", b"old"),
    network.Connected(-1),
    network.Lookup(-2, "example.com"),
    network.Reach(-3, "example.com", 443),
    Entry([b"a", b"b"], "link", 0o644, 0, b"target"),
]


def try_input(data):
    """Whatever comes, a decoder gives frames of its own types, or `ProtocolError`."""
    holds_more_than(len(data) // 4, data)
    for types in (frames.FromActor, control.FromAgent, Entry, answers.Page | answers.Running | answers.Changed):
        # As a stream in two pieces; and behind a right length, since few mutations would keep one.
        for pieces in ([data[: len(data) // 2], data[len(data) // 2 :]], [HEADER.pack(len(data)), data]):
            unpacker = Unpacker(types, 100_000)
            with suppress(ProtocolError):
                for piece in pieces:
                    unpacker.feed(piece)
                    assert all(isinstance(frame, types) for frame in iter(unpacker.pop, None))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="boxwood-corpus-") as corpus:
        for number, seed in enumerate(SEEDS):
            Path(corpus, str(number)).write_bytes(pack(seed)[HEADER.size :])
        atheris.Setup([*sys.argv, corpus], try_input)
        atheris.Fuzz()
