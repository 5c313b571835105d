"""What a guest says of its files and commands may be anything. These tests play the guest."""

import errno
import json
import math
import socket
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from boxwood import BoxRef, BoxwoodError
from boxwood.actors import answers, futures
from boxwood.transport.answers import MAX_ENTRIES, PAGE_ENTRIES, CaughtUp, Changed, Described, Page, Running
from boxwood.transport.framing import HEADER, pack
from boxwood.transport.levels import LEVEL


class Liar:
    """A guest that gives these bytes for any job: as its answer, or as its output."""

    env, user, level = None, None, LEVEL

    def __init__(self, *pieces):
        self.said = b"".join(each if isinstance(each, bytes) else pack(each) for each in pieces)
        self.box = BoxRef(SimpleNamespace(guest=lambda *_: self), "liar")

    def begin(self, request):
        sockets = []
        if type(request).__name__ == "WatchFolder":
            for data in (b"", self.said):
                ours, theirs = socket.socketpair()
                with theirs:
                    theirs.sendall(data)
                sockets.append(ours)
        ended = futures.resolved(0)
        return SimpleNamespace(sockets=sockets, answer=bytearray(self.said), ended=ended, kill=lambda: None)


def entry(name=b"name", **fields):
    usual = {"kind": "file", "size": 0, "mode": 0, "owner": "", "group": "", "modified": 0.0, "target": None}
    return Described(name, **(usual | {"xattrs": {}} | fields))


LIES = {
    **{
        f"name-{name!r}": Page(b"/a", [entry(name)])
        for name in (b"..", b".", b"", b"../x", b"/etc", b"a\0", b"x" * 2000)
    },
    **{f"folder-{folder!r}": Page(folder, [entry()]) for folder in (b"a", b"/a/..", b"//a", b"/a\0")},
    "negative-size": Page(b"/", [entry(size=-1)]),
    "huge-size": Page(b"/", [entry(size=2**64 - 1)]),
    "mode": Page(b"/", [entry(mode=2**20)]),
    "kind": Page(b"/", [entry(kind="<script>")]),
    "long-owner": Page(b"/", [entry(owner="x" * 256)]),
    "long-page": Page(b"/", [entry()] * (PAGE_ENTRIES + 1)),
    "other-frame": CaughtUp(b"/"),
    "huge-frame": HEADER.pack(2**31),
    "cut-short": bytes(pack(Page(b"/", [entry()])))[:-1],
}


@pytest.mark.parametrize("lie", LIES.values(), ids=[name[:30] for name in LIES])
def test_a_description_that_no_file_could_have_is_refused(lie):
    box = Liar(lie).box
    for call in (box.stat, box.listdir):
        with pytest.raises(BoxwoodError, match="liar sent an answer that is refused"):
            call("/a")


def test_stat_takes_one_file_and_only_the_root_has_no_name():
    for entries in ([], [entry(), entry()]):
        with pytest.raises(BoxwoodError, match="in place of one"):
            Liar(Page(b"/", entries)).box.stat("/name")
    with pytest.raises(BoxwoodError, match="no name"):
        Liar(Page(b"/", [entry(), entry(b"")])).box.listdir("/")


@pytest.mark.parametrize(
    ("page", "count"),
    [
        (Page(b"/", [entry(b"a")] * PAGE_ENTRIES), MAX_ENTRIES // PAGE_ENTRIES + 1),
        (Page(b"/" + b"x" * 8000, [entry(b"a")] * PAGE_ENTRIES), 40),
        (Page(b"/", [entry(xattrs={b"%d" % each: b"" for each in range(64)})] * PAGE_ENTRIES), 70),
    ],
    ids=["entries", "long-folder", "attributes"],
)
def test_a_small_answer_cannot_become_a_huge_listing(page, count):
    with pytest.raises(OSError, match="Too much to list in liar") as caught:
        Liar(*[page] * count).box.listdir("/")
    assert caught.value.errno == errno.EFBIG


@given(st.binary(max_size=40), st.text(max_size=9), st.floats() | st.sampled_from([math.nan, 1e18, -1e18]))
def test_whatever_is_accepted_is_text_and_stays_in_its_folder(name, owner, modified):
    try:
        (info,) = Liar(Page(b"/a", [entry(name, owner=owner, modified=modified, target=name)])).box.listdir("/a")
    except BoxwoodError:
        assert name in (b"", b".", b"..") or b"/" in name or b"\0" in name
        return
    assert info.path.split("/") == ["", "a", info.name]
    assert "\x1b" not in info.owner
    assert json.dumps([info.name, info.target, info.modified.isoformat()], ensure_ascii=False).encode()


def test_a_list_of_commands_is_bounded():
    with pytest.raises(BoxwoodError, match="too long"):
        Liar(*[Running(1, [""] * 1_000_000, None, {}, None, False, False)] * 3).box.processes()
    for pid, command in [(0, "true"), (1, [])]:
        with pytest.raises(BoxwoodError, match="refused"):
            Liar(Running(pid, command, None, {}, None, False, False)).box.processes()


@pytest.mark.parametrize(
    "lie",
    [Changed("created", b"../x"), Changed("renamed", b"a", b"/etc"), CaughtUp(b"/b"), HEADER.pack(2**20)],
    ids=["outside", "from-outside", "unasked", "huge"],
)
def test_a_watch_that_lies_is_closed(lie):
    with Liar(CaughtUp(b"/a"), Changed("created", b"true"), lie, Changed("created", b"late")).box.watch("/a") as watch:
        assert watch.get().path == "/a/true"
        with pytest.raises(BoxwoodError, match="refused"):
            watch.get()
        assert list(watch) == []


def test_a_watch_must_begin_and_one_drain_is_bounded(monkeypatch):
    for pieces in ([], [Changed("created", b"a")]):
        with pytest.raises(BoxwoodError, match="refused"):
            Liar(*pieces).box.watch("/a")
    monkeypatch.setattr(answers, "MAX_DECODED_CHARS", 1000)
    with Liar(CaughtUp(b"/a"), *[Changed("modified", b"a")] * 100).box.watch("/a") as watch:
        first = watch.drain()
        assert (len(first) < 20, len(first) + len(list(watch))) == (True, 100)
