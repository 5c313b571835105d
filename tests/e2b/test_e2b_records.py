"""The server's own file."""

import sqlite3
from contextlib import closing

import pytest

from boxwood import BoxwoodError
from boxwood.e2b.sandboxes.egress import Egress
from boxwood.e2b.sandboxes.records import Contents, SandboxRecord, SnapshotRecord, Store, Unwanted

from support.programs import REPOSITORY


def stored(state_dir, script):
    path = state_dir / "serve" / "e2b.sqlite3"
    path.parent.mkdir()
    with closing(sqlite3.connect(path)) as database:
        database.executescript(script)
    return path


def test_format_1_still_opens_and_gives_the_same_tokens(tmp_path):
    stored(tmp_path, (REPOSITORY / "tests/formats/serve-1.sql").read_text())
    with closing(Store(tmp_path, "e2b")) as store:
        (sandbox,), (snapshot,) = store.load(SandboxRecord), store.load(SnapshotRecord)
        assert sandbox.contents == Contents("base", env={"A": "b"}, snapshot="1111111111111111")
        assert (sandbox.metadata, sandbox.egress) == ({"owner": "tests"}, Egress(internet=False))
        assert (snapshot.id, snapshot.contents.snapshot) == ("ready:default", "2222222222222222")
        assert store.load(Unwanted) == [Unwanted("3333333333333333")]
        assert store.token("access", sandbox.id) == ("f2d9d02fe23738d9e02d20acb960b5cf8df4c039191355b813135bb54377abfa")


def test_a_newer_or_damaged_file_is_refused_and_left_as_it_is(tmp_path):
    path = stored(tmp_path, "PRAGMA user_version = 2")
    for content, complaint in [(path.read_bytes(), "is in format 2"), (b"junk" * 500, "not a database")]:
        path.write_bytes(content)
        with pytest.raises(BoxwoodError, match=complaint):
            Store(tmp_path, "e2b")
        assert path.read_bytes() == content
