"""Looking at, moving and watching the files of a box, as any user."""

import asyncio
import errno
import hashlib
import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from datetime import UTC, datetime

import pytest

import boxwood
from boxwood import Change, FileInfo, Machine, Mount

pytestmark = pytest.mark.vm


@pytest.fixture
def here(box, request):
    """An empty folder that anyone may write to."""
    path = f"/srv/{request.node.originalname}"
    sh(box, f"mkdir -m 777 {path}")
    return path


def sh(box, script, **options):
    result = box.exec(script, timeout=120, **options)
    assert result.exit_code == 0, result.stderr
    return result.stdout.decode()


def names(box, path):
    return [each.name for each in box.listdir(path)]


def told(watch):
    return [(each.kind, each.name) for each in watch.drain()]


def test_stat_and_listdir_describe_each_kind(box, here):
    script = "printf 12345 >file; chown nobody:4321 file; chmod 4640 file; touch -d @1700000000.5 file"
    sh(box, f"{script}; mkdir folder; ln -s file link; ln -s nowhere broken; mkfifo pipe", cwd=here)
    moment = datetime(2023, 11, 14, 22, 13, 20, 500_000, UTC)
    file = FileInfo("file", f"{here}/file", "file", 5, 0o4640, "nobody", "4321", moment, None)
    assert box.stat(f"{here}/file") == box.stat(f"{here}//folder/../link", follow=True) == file
    listed = box.listdir(f"{here}/")
    assert [(each.name, each.kind, each.target) for each in listed] == [
        ("broken", "link", "nowhere"),
        ("file", "file", None),
        ("folder", "folder", None),
        ("link", "link", "file"),
        ("pipe", "other", None),
    ]
    assert listed == [box.stat(each.path) for each in listed]
    assert [box.stat(each).path for each in ("/", ".", "..", "/root/")] == ["/", "/root", "/", "/root"]
    assert (box.listdir(f"{here}/folder"), "/etc" in [each.path for each in box.listdir("/")]) == ([], True)
    assert "1" in names(box, "/proc")


def test_odd_names_and_times_stay_usable(box, here):
    odd = sorted(["$(touch x)", "-rf", "line\nbreak", "\x1b[2J", "é😀", "x" * 255, "back\\slash"])
    for name in odd:
        box.mkdir(f"{here}/{name}")
    assert names(box, here) == odd
    for each in box.listdir(here):
        box.remove(each.path)
    sh(box, r"""touch "$(printf 'caf\351')"; touch -d @999999999999999 /dev/shm/late""", cwd=here)
    assert json.dumps(names(box, here), ensure_ascii=False).encode() == rb'["caf\\xe9"]'
    assert box.stat("/dev/shm/late").modified.year == 9999


def test_a_listing_of_many_pages_is_whole_while_other_calls_go_on(box):
    sh(box, "mkdir /dev/shm/many; cd /dev/shm/many; seq 1000 2499 | xargs touch")
    with ThreadPoolExecutor(24) as pool:
        listing = pool.submit(names, box, "/dev/shm/many")
        paths = [f"/dev/shm/many/{number}" for number in range(1000, 1048)]
        assert [each.path for each in pool.map(box.stat, paths)] == paths
    assert listing.result() == [str(number) for number in range(1000, 2500)]


def test_mkdir_rename_and_remove(box, here):
    for _ in range(2):
        box.mkdir(f"{here}/a/b/c")
    box.write(f"{here}/a/b/file", "new")
    box.write(f"{here}/kept/file", "old")
    box.rename(f"{here}/a/b/file", f"{here}/kept/file")
    sh(box, f"ln -s {here}/kept a/link; ln -s kept link; echo moved >a/b/c/deep", cwd=here)
    box.rename(f"{here}/a", "/dev/shm/a")
    assert (box.read("/dev/shm/a/b/c/deep"), box.stat("/dev/shm/a/link").kind) == (b"moved\n", "link")
    box.remove("/dev/shm/a", recursive=True)
    box.remove(f"{here}/link", recursive=True)
    assert (names(box, here), box.read(f"{here}/kept/file")) == (["kept"], b"new")
    assert "a" not in names(box, "/dev/shm")


def test_errors_are_the_usual_ones_and_nothing_is_lost(box, here):
    box.write(file := f"{here}/full/file", "kept")
    for number, call in [
        (errno.ENOENT, lambda: box.stat(f"{here}/missing")),
        (errno.ENOENT, lambda: box.listdir(f"{here}/missing")),
        (errno.ENOENT, lambda: box.watch(f"{here}/missing")),
        (errno.ENOENT, lambda: box.remove(f"{here}/missing", recursive=True)),
        (errno.ENOENT, lambda: box.rename(file, f"{here}/missing/file")),
        (errno.ENOTDIR, lambda: box.listdir(file)),
        (errno.ENOTDIR, lambda: box.watch(file)),
        (errno.ENOTDIR, lambda: box.mkdir(f"{file}/below")),
        (errno.EEXIST, lambda: box.mkdir(file)),
        (errno.ENOTEMPTY, lambda: box.remove(f"{here}/full")),
        (errno.ENOTEMPTY, lambda: box.remove(f"{here}/full/..", recursive=True)),
        (errno.EISDIR, lambda: box.rename(file, "/dev/shm/../pts")),
        (errno.ENAMETOOLONG, lambda: box.stat(here + "/x" * 3000)),
    ]:
        with pytest.raises(OSError, match=here) as caught:
            call()
        assert caught.value.errno == number
    with pytest.raises(OSError, match="busy"):
        box.remove("/", recursive=True)
    for call in (lambda: box.remove(""), lambda: box.rename(file, "a\0"), lambda: box.stat(file, user="a:")):
        with pytest.raises(ValueError, match=r"NUL|uid:gid"):
            call()
    assert box.read(file) == b"kept"


def test_every_file_call_acts_as_its_user(box, here, tmp_path):
    (tmp_path / "file").write_text("data")
    box.write(f"{here}/by-name/file", "data", user="nobody")
    box.mkdir(f"{here}/by-number", user=4000)
    box.upload(tmp_path, f"{here}/by-pair", user="4000:4001")
    assert [(each.owner, each.group) for each in box.listdir(here)] == [
        ("nobody", "nogroup"),
        ("4000", "4000"),
        ("4000", "4001"),
    ]
    sh(box, "mkdir -m 700 private; echo secret >private/file; echo root >by-name/roots", cwd=here)
    private = f"{here}/private/file"
    calls = [
        lambda user: box.stat(private, user=user),
        lambda user: box.listdir(f"{here}/private", user=user),
        lambda user: box.watch(f"{here}/private", user=user),
        lambda user: box.read(private, user=user),
        lambda user: list(box.read_chunks(private, user=user)),
        lambda user: box.write(f"{here}/by-name/roots", "replaced", user=user),
        lambda user: box.mkdir(f"{here}/private/new", user=user),
        lambda user: box.remove(private, user=user),
        lambda user: box.rename(private, f"{here}/out", user=user),
        lambda user: box.upload(tmp_path / "file", private, user=user),
        lambda user: box.download(private, tmp_path / "out", user=user),
    ]
    for call in calls:
        with pytest.raises(PermissionError):
            call("nobody")
        with pytest.raises(OSError, match="No such user or group in sandbox: 'ghost'"):
            call("ghost")
    assert (box.stat(private).size, box.read(f"{here}/by-name/roots")) == (7, b"root\n")


def test_root_can_write_for_an_owner_and_with_attributes(box, here):
    box.write(file := f"{here}/new/file", "1", owner="nobody", xattrs={"user.a": "é", "user.b": "2"})
    box.mkdir(f"{here}/new/a/b", owner="4000:4001")
    owners = [box.stat(each).owner for each in (here, f"{here}/new", file, f"{here}/new/a", f"{here}/new/a/b")]
    assert owners == ["root", "nobody", "nobody", "4000", "4000"]
    box.write(file, "2")
    assert box.stat(file).xattrs == {"user.a": "é", "user.b": "2"}
    box.write(file, "3", xattrs={"user.c": ""})
    assert box.listdir(f"{here}/new")[1].xattrs == {"user.c": ""}
    for xattrs in ({"trusted.a": "1"}, {"user.a": "x" * 5000}):
        with pytest.raises(ValueError, match="xattrs"):
            box.write(file, "4", xattrs=xattrs)


def test_a_watch_tells_of_each_kind_of_change_until_its_folder_goes(box, here):
    with box.watch(here) as watch:
        with pytest.raises(TimeoutError, match="nothing changed"):
            watch.get(0)
        sh(box, "echo 1 >a; chmod 600 a; mv a b; mkdir sub; touch sub/unseen", cwd=here)
        assert watch.drain() == [
            Change("created", "a", f"{here}/a"),
            Change("modified", "a", f"{here}/a"),
            Change("attributes", "a", f"{here}/a"),
            Change("renamed", "b", f"{here}/b", f"{here}/a"),
            Change("created", "sub", f"{here}/sub"),
        ]
        box.write(f"{here}/b", "replaced")
        assert (told(watch), told(watch)) == ([("modified", "b")], [])
        box.remove(here, recursive=True)
        assert sorted((each.kind, each.name) for each in watch) == [("removed", name) for name in ("", "b", "sub")]


def test_a_recursive_watch_follows_folders_that_are_made_and_moved(box, here):
    box.mkdir(f"{here}/old/deep")
    with box.watch(here, recursive=True) as watch:
        sh(box, "mkdir -p new/a/b; : >new/a/b/file; mv old moved", cwd=here)
        assert {("created", "new/a/b/file"), ("renamed", "moved")} <= set(told(watch))
        box.mkdir(f"{here}/moved/deep/er")
        assert next(watch) == Change("created", "moved/deep/er", f"{here}/moved/deep/er")


def test_closing_a_watch_frees_its_reader(box, here):
    with ThreadPoolExecutor(1) as pool:
        with box.watch(here) as watch:
            reading = pool.submit(list, watch)
            box.stat(here)
        assert reading.result(60) == []


def test_aio_has_every_file_call(box, here):
    async def main():
        async with box.aio.watch(here) as watch:
            first = asyncio.ensure_future(anext(watch))
            await box.aio.mkdir(f"{here}/a", user="nobody")
            assert (await first).path == (await box.aio.stat(f"{here}/a")).path
            await box.aio.rename(f"{here}/a", f"{here}/b")
            assert [each.owner for each in await box.aio.listdir(here)] == ["nobody"]
            await box.aio.remove(f"{here}/b")
            both = await asyncio.gather(watch.aio.drain(), watch.aio.drain())
            assert sorted(each.kind for changes in both for each in changes) == ["removed", "renamed"]
        watch = await box.aio.watch(here)
        waiting = asyncio.ensure_future(anext(watch, "ended"))
        await box.aio.stat(here)
        watch.close()
        assert await waiting == "ended"

    asyncio.run(main())


def test_a_file_streams_both_ways_and_a_stream_that_fails_replaces_nothing(box, here):
    block, path = os.urandom(1_500_000), f"{here}/streamed"

    async def chunks(ending=None):
        for each in (block, b"", b"end"):
            yield each
        if ending:
            await ending()

    async def fail():
        raise ConnectionResetError("the client left")

    async def main():
        await box.aio.write(path, chunks())
        with pytest.raises(ConnectionResetError, match="the client left"):
            await box.aio.write(path, chunks(fail))
        async with aclosing(chunks(lambda: writing.cancel() and asyncio.Event().wait())) as stalled:
            writing = asyncio.ensure_future(box.aio.write(path, stalled))
            await asyncio.wait([writing])
        with pytest.raises(FileNotFoundError):
            await anext(box.aio.read_chunks(f"{here}/missing"))
        async with aclosing(box.aio.read_chunks(f"{here}/huge")) as huge:
            assert set(await anext(huge)) == {0}
        return b"".join([each async for each in box.aio.read_chunks(path)])

    sh(box, f"truncate -s 1T {here}/huge")
    read = [asyncio.run(main()), b"".join(box.read_chunks(path)), block + b"end"]
    assert len({hashlib.sha256(each).digest() for each in read}) == 1


def test_a_machines_user_is_made_and_is_the_default_for_commands_and_files(tmp_path):
    (tmp_path / "shown").write_text("from the host")
    with boxwood.sandbox(Machine(user="coder", mounts=[Mount(tmp_path, "/shared")])) as box:
        script = "id; echo $HOME $USER $PWD; echo through >/dev/stdout"
        assert sh(box, script) == (
            "uid=1000(coder) gid=1000(coder) groups=1000(coder)\n/home/coder coder /home/coder\nthrough\n"
        )
        box.write("work/note", "mine")
        info = box.stat("work/note")
        assert (info.path, info.owner, sh(box, "cat note", cwd="work")) == ("/home/coder/work/note", "coder", "mine")
        assert (names(box, "/shared"), box.read("/shared/shown")) == (["shown"], b"from the host")
        with pytest.raises(PermissionError):
            box.mkdir("/etc/new")
        box.mkdir("/etc/new", user="root")
        assert sh(box, "id -u; pwd", user=0) + sh(box, "id -u; id -G", user="7:8") == "0\n/root\n7\n8\n"


@pytest.mark.parametrize(
    ("user", "identity"),
    [
        ("coder", "uid=1001(coder) gid=1001(coder) groups=1001(coder) /home/coder"),
        (1500, "uid=1500(user1500) gid=1500(user1500) groups=1500(user1500) /home/user1500"),
        ("7:8", "uid=7(user7) gid=8(user7) groups=8(user7) /home/user7"),
        ("coder:team", "uid=1001(coder) gid=1001(team) groups=1001(team) /home/coder"),
        ("taken", "uid=1000(taken) gid=1000(taken) groups=1000(taken) /tmp"),
    ],
)
def test_only_what_is_missing_of_an_account_is_made(box, user, identity):
    tables = {"/etc/passwd": "# no newline follows\n\ntaken:x:1000:1000::/tmp:/bin/sh", "/etc/group": "taken:x:1000:"}
    before = {path: box.read(path) for path in tables}
    try:
        for path, text in tables.items():
            box.write(path, text)
        for _ in range(2):
            box._file_call("add_user", "/", user)  # As a machine with this user does when it starts.
        assert sh(box, "touch mine; echo $(id) $PWD; rm mine", user=user) == f"{identity}\n"
        assert box.read("/etc/passwd").count(b":x:") == (1 if user == "taken" else 2)
    finally:
        for path, text in before.items():
            box.write(path, text)
