"""The store of snapshots, on files that stand in for a machine's."""

import hashlib
import itertools
import os
import random
import signal
import sqlite3
import sys
from contextlib import closing
from datetime import UTC, datetime
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from boxwood import SnapshotFailed, Snapshots
from boxwood.actors.host.box.backend import Hardware, Occupant
from boxwood.actors.image import Step
from boxwood.agents.history import recorder
from boxwood.machines.images.interpreter import Python
from boxwood.machines.qemu import memory
from boxwood.machines.snapshots.database import Database, Record
from boxwood.transport import archive, control, exit, network, requests
from boxwood.transport import frames as mailbox_frames

from support.folders import on_a_small_disk
from support.programs import REPOSITORY, run

PAGE = 4096


def noise(seed, pages):
    return random.Random(seed).randbytes(pages * PAGE)


def save(folder, content, like=None, base_id=None, changes=None):
    (folder / "disk").write_bytes(b"base")
    (folder / "ram").write_bytes(content)
    memory.write_changes(folder / "changes", changes or {})
    record = Record(
        box="a",
        created=datetime.now(UTC),
        hardware=Hardware((Step("debian"),), 256, 1, 2048),
        occupant=Occupant("app:A", "", ""),
        disk_id="disk",
        python=Python("/usr/bin/python3", "3.11", False, {}),
        qemu="",
        cpu="",
        base_id=base_id,
    )
    files = {"disk.raw": folder / "disk", "ram": folder / "ram", "changes": folder / "changes"}
    return Database(folder).save(record, files, like or {})


def load(folder, snapshot_id, like=None):
    Database(folder).extract(snapshot_id, {"ram": folder / "out", "changes": folder / "changes"}, like or {})
    memory.apply(memory.read_changes(folder / "changes"), folder / "out")
    return (folder / "out").read_bytes()


def size(folder):
    return (folder / "snapshots.sqlite3").stat().st_size


runs = st.tuples(st.sampled_from([b"\0", b"a", b"bc"]), st.sampled_from([1, PAGE, 64 * PAGE, 70 * PAGE + 5]))
contents = st.lists(runs, max_size=5).map(lambda parts: b"".join(unit * count for unit, count in parts))


@settings(max_examples=40)
@given(contents, contents, st.booleans(), *[st.sampled_from(["", memory.BOOTED])] * 2)
def test_a_file_comes_back_whole_whatever_it_is_likened_to(
    tmp_path_factory, first, second, forgotten, kind, other_kind
):
    folder = tmp_path_factory.mktemp("store")
    first_id = save(folder, first, base_id=f"{kind}1")
    like = {"ram": (Database(folder).record(first_id).files["ram"], (folder / "ram").rename(folder / "like"))}
    if forgotten:
        Database(folder).delete([first_id])
    second_id = save(folder, second, like, base_id=f"{other_kind}2")
    assert load(folder, second_id) == load(folder, second_id, like) == second
    assert Database(folder).record(save(folder, b"")).losses == 0


changes = st.dictionaries(st.integers(0, 199), st.sampled_from([bytes(PAGE), b"a" * PAGE, noise(1, 1)]))


@settings(max_examples=25)
@given(st.lists(changes, min_size=2, max_size=3))
def test_changes_come_back_over_their_base_though_the_first_snapshot_of_it_is_deleted(tmp_path_factory, all_changes):
    folder, base = tmp_path_factory.mktemp("store"), noise(0, 100) + bytes(100 * PAGE)
    first, *others = (save(folder, base, base_id=f"{memory.BOOTED}1", changes=each) for each in all_changes)
    Database(folder).delete([first])
    for snapshot_id, changed in zip(others, all_changes[1:], strict=True):
        assert load(folder, snapshot_id) == b"".join(changed.get(n, base[n * PAGE :][:PAGE]) for n in range(200))


@settings(max_examples=25)
@given(changes, changes, st.sampled_from(["kept", "deleted", "no file"]))
def test_changes_come_back_whatever_they_are_likened_to(tmp_path_factory, first, second, fate):
    folder, base = tmp_path_factory.mktemp("store"), bytes(200 * PAGE)
    first_id = save(folder, base, changes=first)
    like = {"changes": (Database(folder).record(first_id).files["changes"], folder / "like")}
    if fate != "no file":
        (folder / "changes").rename(folder / "like")
    if fate == "deleted":
        Database(folder).delete([first_id])
    second_id = save(folder, base, like, changes=first | second)
    assert load(folder, second_id) == b"".join((first | second).get(n, bytes(PAGE)) for n in range(200))


def test_a_base_is_stored_again_once_it_has_been_found_damaged(tmp_path):
    damaged = save(tmp_path, noise(0, 5), base_id="same")
    with closing(sqlite3.connect(tmp_path / "snapshots.sqlite3")) as database, database:
        database.execute("UPDATE pages SET content = 'text' WHERE rowid = 3")
    with pytest.raises(SnapshotFailed, match="is damaged"):
        load(tmp_path, damaged)
    assert load(tmp_path, save(tmp_path, noise(0, 5), base_id="same")) == noise(0, 5)


def test_a_snapshot_costs_what_changed_and_deleting_frees_only_what_no_other_uses(tmp_path):
    shared = noise(0, 2000)
    first = save(tmp_path, shared + noise(1, 1000))
    alone = size(tmp_path)
    second = save(tmp_path, shared + noise(2, 10))
    assert size(tmp_path) - alone < 40 * PAGE
    Snapshots(tmp_path).delete(first)
    assert size(tmp_path) < 0.7 * alone
    assert load(tmp_path, second) == shared + noise(2, 10)
    with pytest.raises(SnapshotFailed, match=f"there is no snapshot {first}"):
        Snapshots(tmp_path).delete(second, first)
    assert [each.id for each in Snapshots(tmp_path)] == [second]
    Snapshots(tmp_path).delete(second)
    assert size(tmp_path) < 200_000


def killed_at(step, work):
    """Do `work` in a process that is killed at its SQL statement of that number. False if it has too few."""
    if (pid := os.fork()) == 0:
        connect, steps = sqlite3.connect, itertools.count()

        def watched(*arguments, **options):
            database = connect(*arguments, **options)
            database.execute("PRAGMA cache_size = 1")  # So that the file is written to before the commit.
            database.set_trace_callback(lambda _: next(steps) == step and os.kill(os.getpid(), signal.SIGKILL))
            return database

        sqlite3.connect = watched
        try:
            work()
        finally:
            os._exit(0)
    return os.waitpid(pid, 0)[1] != 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_kill_9_at_any_point_of_a_save_or_a_delete_loses_no_finished_snapshot(tmp_path):
    content, other = noise(0, 12), noise(0, 6) + noise(1, 12)
    kept = save(tmp_path, content)

    def others():
        return list(Database(tmp_path).records())[1:]

    for deleting in (False, True):
        for step in itertools.count():
            if deleting and not others():
                save(tmp_path, other)
            killed = killed_at(
                step, partial(Database(tmp_path).delete, others()) if deleting else partial(save, tmp_path, other)
            )
            assert [load(tmp_path, each) for each in [kept, *others()]] == [content, *[other] * len(others())]
            if not killed:
                break
        assert step > 10
    with closing(sqlite3.connect(tmp_path / "snapshots.sqlite3")) as database:
        assert database.execute("SELECT count(*) FROM pages").fetchone() == (12 + 1 + 2,)


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM pages WHERE rowid = 3",
        "UPDATE pages SET content = (SELECT content FROM pages WHERE rowid = 4) WHERE rowid = 3",
        "UPDATE pages SET content = 'text'",
        "UPDATE pages SET content = CAST(substr(content, 1, 99) || 'xx' || substr(content, 102) AS BLOB) "
        "WHERE rowid = 3",
        "UPDATE snapshots SET record = CAST(replace(record, '256', '257') AS BLOB)",
    ],
)
def test_damage_is_refused_by_name_and_spreads_to_no_later_snapshot(tmp_path, damage):
    damaged = save(tmp_path, noise(0, 5))
    with closing(sqlite3.connect(tmp_path / "snapshots.sqlite3")) as database, database:
        database.execute(damage)
    with pytest.raises(SnapshotFailed, match=f"the snapshot {damaged} in .* is damaged"):
        load(tmp_path, damaged)
    Database(tmp_path).delete([damaged])
    assert load(tmp_path, save(tmp_path, noise(0, 5))) == noise(0, 5)


def rewrite_record(folder, snapshot_id, old, new, *, intact):
    with closing(sqlite3.connect(folder / "snapshots.sqlite3")) as database, database:
        (record,) = database.execute("SELECT record FROM snapshots WHERE id = ?", (snapshot_id,)).fetchone()
        record = record.replace(old, new)
        new_id = hashlib.sha256(record).hexdigest()[:16] if intact else snapshot_id
        database.execute("UPDATE snapshots SET id = ?, record = ? WHERE id = ?", (new_id, record, snapshot_id))
    return new_id


@pytest.mark.parametrize(
    ("old", "new", "intact", "others_freed"),
    [(b'"debian"', b'"nix"', True, True), (b'"files"', b'"parts"', True, False), (b":256", b":257", False, False)],
    ids=["a-newer-step", "newer-files", "damaged"],
)
def test_deleting_spares_the_pages_of_a_record_that_cannot_be_read(tmp_path, caplog, old, new, intact, others_freed):
    kept, other = save(tmp_path, noise(0, 20)), save(tmp_path, noise(1, 200))
    unreadable, before = rewrite_record(tmp_path, kept, old, new, intact=intact), size(tmp_path)
    with pytest.raises(SnapshotFailed, match="needs a newer Boxwood" if intact else "is damaged"):
        load(tmp_path, unreadable)
    Snapshots(tmp_path).delete(other)
    assert (size(tmp_path) < before / 2, unreadable in caplog.text) == (others_freed, not others_freed)
    assert load(tmp_path, rewrite_record(tmp_path, unreadable, new, old, intact=True)) == noise(0, 20)
    Snapshots(tmp_path).delete(kept)
    assert size(tmp_path) < 200_000


@pytest.mark.parametrize("free_kib", [0, 256])
def test_deleting_on_a_full_disk_frees_the_space_or_else_changes_nothing(tmp_path, free_kib):
    save(tmp_path, noise(0, 3000))
    program = f"""if True:
        import os, shutil, boxwood
        shutil.copy("{tmp_path}/snapshots.sqlite3", ".")
        with open("filler", "wb") as filler:
            os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(".").free - {free_kib} * 1024)
        try:
            boxwood.Snapshots(".").delete(*boxwood.Snapshots("."))
        except boxwood.SnapshotFailed as error:
            print("full" in str(error), end=" ")
        print(len(list(boxwood.Snapshots("."))), shutil.disk_usage(".").free > 10_000_000)
    """
    (tmp_path / "small").mkdir()
    result = run(*on_a_small_disk(tmp_path / "small", 30), sys.executable, "-c", program)
    assert result.stdout == ("0 True\n" if free_kib else "True 1 False\n"), result.stderr


def test_a_store_that_is_newer_or_no_store_is_refused_and_left_as_it_is(tmp_path):
    assert list(Snapshots(tmp_path / "nothing")) == []
    assert not (tmp_path / "nothing").exists()
    path = tmp_path / "snapshots.sqlite3"
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 3")
    for content, complaint in [(path.read_bytes(), "is in snapshot format 3"), (b"junk" * 500, "not a database")]:
        path.write_bytes(content)
        with pytest.raises(SnapshotFailed, match=complaint):
            save(tmp_path, b"x")
        assert path.read_bytes() == content


@pytest.mark.parametrize("version", [1, 2])
def test_each_format_still_opens_and_takes_more(tmp_path, version):
    with closing(sqlite3.connect(tmp_path / "snapshots.sqlite3")) as database:
        database.executescript((REPOSITORY / f"tests/formats/snapshots-{version}.sql").read_text())
    (snapshot,) = Snapshots(tmp_path)
    assert (snapshot.box, snapshot.image, snapshot.memory_mib) == ("a", "Image.debian()", 256)
    assert load(tmp_path, snapshot.id) == b"first" + bytes(100 * PAGE) + b"last"
    later = save(tmp_path, noise(0, 20), base_id=f"{memory.BOOTED}later", changes={0: bytes(PAGE)})
    assert load(tmp_path, later) == bytes(PAGE) + noise(0, 20)[PAGE:]
    Snapshots(tmp_path).delete(later)
    assert load(tmp_path, snapshot.id) == b"first" + bytes(100 * PAGE) + b"last"


def frames():
    modules = (control, network, mailbox_frames, requests, archive, exit, recorder)
    classes = {each for module in modules for each in vars(module).values() if hasattr(each, "__struct_fields__")}
    return {" ".join([each.__name__, *each.__struct_fields__]) for each in classes}


def test_the_frames_that_a_stored_guest_speaks_have_not_changed():
    """A snapshot holds the runtime of the release that took it. New frames may be added, and these must stay."""
    assert set((REPOSITORY / "tests/formats/frames-1.txt").read_text().splitlines()) <= frames()
