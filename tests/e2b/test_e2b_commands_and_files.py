"""E2B's Python SDK, sync and async, in one sandbox."""

import asyncio
import gzip
import io
import random
import socket

import pytest
from e2b import (
    AsyncSandbox,
    AuthenticationException,
    CommandExitException,
    FileNotFoundException,
    FileType,
    InvalidArgumentException,
    NotEnoughSpaceException,
    NotFoundException,
    PtySize,
    Sandbox,
    SandboxException,
    TimeoutException,
)

from support.e2b_server import headers_of, serving, wait_until

pytestmark = pytest.mark.vm


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with serving(tmp_path_factory.mktemp("e2b")) as served:
        yield served


@pytest.fixture(scope="module")
def sandbox(served):
    with Sandbox.create(envs={"SHARED": "all", "OWN": "none"}, timeout=3600, request_timeout=230) as sandbox:
        yield sandbox


def test_a_command_runs_as_the_user_at_home_with_both_sets_of_variables(sandbox):
    result = sandbox.commands.run("echo $(whoami) $PWD $SHARED $OWN; sudo whoami >&2", envs={"OWN": "mine"})
    assert (result.stdout, result.stderr, result.error) == ("user /home/user all mine\n", "root\n", None)
    assert sandbox.commands.run("echo $E2B_SANDBOX_ID").stdout.strip() == sandbox.sandbox_id


def test_a_command_takes_a_user_and_a_folder_and_refuses_unknown_ones(sandbox):
    assert sandbox.commands.run("echo $(whoami) $PWD", user="root", cwd="../etc").stdout == "root /etc\n"
    with pytest.raises(InvalidArgumentException, match="cwd '/nowhere' does not exist"):
        sandbox.commands.run("true", cwd="/nowhere")
    with pytest.raises(AuthenticationException, match="stranger"):
        sandbox.commands.run("true", user="stranger")


def test_a_failing_command_gives_its_code_and_its_output(sandbox):
    with pytest.raises(CommandExitException) as failure:
        sandbox.commands.run("echo so far; exit 3")
    assert (failure.value.exit_code, failure.value.stdout, failure.value.error) == (3, "so far\n", "exit status 3")


def test_a_command_is_killed_at_its_timeout(sandbox):
    command = sandbox.commands.run("sleep 1000", background=True, timeout=2)
    with pytest.raises(TimeoutException):
        command.wait()
    wait_until(lambda: command.pid not in [each.pid for each in sandbox.commands.list()])


def test_a_command_outlives_its_client_and_can_be_listed_joined_and_fed(sandbox):
    first = sandbox.commands.run("cat", background=True, stdin=True, envs={"A": "b"}, cwd="/tmp")
    first.disconnect()
    (listed,) = [each for each in sandbox.commands.list() if each.pid == first.pid]
    assert (listed.cmd, listed.args, listed.cwd) == ("/bin/bash", ["-l", "-c", "cat"], "/tmp")
    assert listed.envs == {"A": "b"}
    readers = [sandbox.commands.connect(first.pid) for _ in range(2)]
    sandbox.commands.send_stdin(first.pid, "one ")
    sandbox.commands.stream_input(first.pid, ["two ", b"three"])
    sandbox.commands.close_stdin(first.pid)
    assert [each.wait().stdout for each in readers] == ["one two three"] * 2
    with pytest.raises(NotFoundException):
        sandbox.commands.connect(first.pid)


def test_a_command_has_no_input_unless_it_asks_and_can_be_killed_once(sandbox):
    command = sandbox.commands.run("cat; sleep 1000", background=True)
    with pytest.raises(InvalidArgumentException, match="takes no input"):
        command.send_stdin("lost")
    assert command.kill()
    with pytest.raises(CommandExitException):
        command.wait()
    assert not command.kill()


def test_a_reader_that_stalls_holds_up_neither_the_command_nor_another_reader(sandbox):
    stalled = sandbox.commands.run("read; head -c 20000000 /dev/zero", background=True, stdin=True, timeout=0)
    reading = sandbox.commands.connect(stalled.pid, timeout=0)
    reading.send_stdin("\n")
    assert len(reading.wait().stdout) == 20_000_000
    with pytest.raises(SandboxException, match="behind another reader"):
        stalled.wait()


def test_a_terminal_takes_keys_and_a_new_size(sandbox):
    terminal, screen = sandbox.pty.create(PtySize(rows=30, cols=100), envs={"WORD": "spoken"}), []
    sandbox.pty.resize(terminal.pid, PtySize(rows=40, cols=120))
    with pytest.raises(InvalidArgumentException, match="has a terminal"):
        sandbox.commands.send_stdin(terminal.pid, "exit\n")
    sandbox.pty.send_stdin(terminal.pid, b"echo $WORD $(stty size); exit\n")
    terminal.wait(on_pty=screen.append)
    assert b"spoken 40 120" in b"".join(screen)


@pytest.mark.parametrize("how", [{}, {"gzip": True}, {"use_octet_stream": True}])
@pytest.mark.parametrize("size", [0, 700_000])
def test_a_file_comes_back_as_it_was_written(sandbox, how, size):
    data = random.Random(size).randbytes(size)
    assert sandbox.files.write("~/a/b/data", data, **how).path == "/home/user/a/b/data"
    assert sandbox.files.read("a/b/data", format="bytes", gzip="gzip" in how) == data


def test_several_files_keep_their_odd_names(sandbox):
    names = ['odd/"quoted"; x=1', "odd/back\\slash", "odd/naïve 100%", "odd/new\nline"]
    sandbox.files.write_files([{"path": name, "data": io.BytesIO(name.encode())} for name in names])
    assert [each.path for each in sandbox.files.list("odd")] == [f"/home/user/{name}" for name in names]
    assert [sandbox.files.read(name) for name in names] == names


def test_a_name_that_is_not_utf_8_spoils_neither_a_listing_nor_a_watch(sandbox):
    sandbox.files.make_dir("latin")
    watcher = sandbox.files.watch_dir("latin")
    sandbox.commands.run(r"mkdir -p latin/$'caf\xe9'")
    assert [each.name for each in sandbox.files.list("latin", depth=2)] == [r"caf\xe9"]
    assert [each.name for each in watcher.get_new_events()] == [r"caf\xe9"]
    watcher.stop()


def test_an_upload_that_does_not_fit_says_so_and_leaves_the_old_file(sandbox):
    sandbox.files.write("crowded", "old")
    sandbox.commands.run("fallocate -l $(( $(stat -f -c '%a * %S' /) - 1000000 )) filler")
    with pytest.raises(NotEnoughSpaceException):
        sandbox.files.write("crowded", (b"x" * 1_000_000 for _ in range(150)))
    sandbox.files.remove("filler")
    assert sandbox.files.read("crowded") == "old"


def test_transfers_that_stall_and_then_vanish_hold_up_no_other_and_leave_nothing(served, sandbox):
    sandbox.commands.run("mkdir stalled; truncate -s 1G stalled/huge; echo old >stalled/kept")
    headers = "".join(f"{name}: {value}\r\n" for name, value in (headers_of(sandbox) | {"Host": "x"}).items())
    address = ("127.0.0.1", served.http.base_url.port)
    with socket.create_connection(address) as reader, socket.create_connection(address) as writer:
        reader.sendall(f"GET /files?path=stalled/huge HTTP/1.1\r\n{headers}\r\n".encode())
        assert reader.recv(12) == b"HTTP/1.1 200"
        writer.sendall(f"POST /files?path=stalled/kept HTTP/1.1\r\n{headers}Content-Length: 99999999\r\n\r\n".encode())
        writer.sendall(bytes(10_000_000))
        sandbox.files.write("stalled/other", "passes")
        assert sandbox.files.read("stalled/other") == "passes"
    open_files = "ls -l /proc/*/fd 2>/dev/null | grep /stalled || true"
    wait_until(lambda: not sandbox.commands.run(open_files, user="root").stdout)
    assert sandbox.commands.run("cd stalled; ls -A; cat kept").stdout.split() == ["huge", "kept", "other", "old"]


def test_a_file_may_be_written_anywhere_and_belongs_to_its_user_as_do_its_new_folders(sandbox):
    sandbox.files.write("/app/src/main.py", "print()", metadata={"Author": "ada"})
    sandbox.files.write("/app/by-root", "", user="root")
    listed = [(each.path, each.owner, each.permissions, each.metadata) for each in sandbox.files.list("/app", depth=2)]
    assert listed == [
        ("/app/by-root", "root", "-rw-r--r--", None),
        ("/app/src", "user", "drwxr-xr-x", None),
        ("/app/src/main.py", "user", "-rw-r--r--", {"author": "ada"}),
    ]
    sandbox.files.write("/app/src/main.py", "print(2)")
    assert sandbox.files.get_info("/app/src/main.py").metadata is None


def test_a_link_says_where_it_leads_even_if_that_is_nowhere(sandbox):
    sandbox.commands.run("mkdir links; cd links; ln -s ../../../etc good; ln -s missing broken")
    listed = [(each.type, each.symlink_target) for each in sandbox.files.list("links")]
    assert listed == [(FileType.SYMLINK, "/home/user/links/missing"), (FileType.DIR, "/etc")]


def test_folders_are_made_moved_and_removed(sandbox):
    files = sandbox.files
    assert [files.make_dir("made/deep"), files.make_dir("made/deep")] == [True, False]
    assert files.rename("made", "moved/here").path == "/home/user/moved/here"
    assert [files.exists(each) for each in ("made", "moved/here/deep", "/etc/passwd/below")] == [False, True, False]
    files.remove("moved")
    files.remove("moved")
    for call in (files.read, files.list, files.get_info, files.watch_dir, lambda path: files.rename(path, "new/name")):
        with pytest.raises(FileNotFoundException):
            call("moved")
    assert not files.exists("new")
    for call in (files.read, lambda path: files.write(path, "text")):
        with pytest.raises(InvalidArgumentException, match="Is a directory"):
            call("/etc")


def test_a_watcher_has_every_change_at_once(sandbox):
    sandbox.files.make_dir("watched")
    watcher = sandbox.files.watch_dir("watched", recursive=True)
    sandbox.files.write("watched/a", "text")
    sandbox.files.rename("watched/a", "watched/b")
    sandbox.files.remove("watched/b")
    events = [f"{each.type.value} {each.name}" for each in watcher.get_new_events()]
    assert events == ["create a", "chmod a", "write a", "rename a", "create b", "remove b"]
    assert watcher.get_new_events() == []
    watcher.stop()


def test_a_signed_url_is_good_for_its_own_path_user_and_operation_until_it_expires(served, sandbox):
    http, url = served.http, sandbox.download_url("signed", use_signature_expiration=600)
    assert http.post(sandbox.upload_url("signed"), files={"file": b"by url"}).json()[0]["path"] == "/home/user/signed"
    assert http.get(url).text == "by url"
    expired = sandbox.download_url("signed", use_signature_expiration=-10)
    for other in (url.replace("path=signed", "path=/etc/shadow"), url + "&username=root", url + "0", expired):
        assert http.get(other).status_code == 401
    assert http.post(url, content=b"overwritten").status_code == 401


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        ({"Content-Encoding": "gzip"}, gzip.compress(b"new" * 1000)[:-5]),
        ({"Content-Encoding": "gzip"}, b"not gzip"),
        (
            {"Content-Type": "multipart/form-data; boundary=B"},
            b'--B\r\nContent-Disposition: form-data; name="file"\r\n\r\nnew, but not all',
        ),
    ],
    ids=["cut gzip", "no gzip", "cut form"],
)
def test_a_damaged_upload_is_refused_and_leaves_the_old_file(served, sandbox, headers, body):
    sandbox.files.write("kept", "old")
    assert served.http.post("/files?path=kept", content=body, headers=headers_of(sandbox) | headers).status_code == 400
    assert sandbox.files.read("kept") == "old"


def test_metrics_tell_of_the_machine(sandbox):
    sample = sandbox.get_metrics()[-1]
    assert sample.cpu_count == 1
    assert 0 < sample.mem_used < sample.mem_total < 512 * 2**20
    assert 0 < sample.disk_used < sample.disk_total < 4 * 2**30
    assert 0 <= sample.cpu_used_pct <= 100


def test_the_async_sdk_runs_commands_and_terminals_and_streams_files_and_changes(sandbox):
    async def pieces():
        for _ in range(50):
            yield b"piece" * 2000

    async def use():
        box, changes, screen = await AsyncSandbox.connect(sandbox.sandbox_id), asyncio.Queue(), []
        results = await asyncio.gather(*(box.commands.run(f"echo {number}") for number in range(5)))
        assert [int(each.stdout) for each in results] == list(range(5))

        await box.files.make_dir("streamed")
        watcher = await box.files.watch_dir("streamed", changes.put_nowait, include_entry=True)
        await box.files.write("streamed/file", pieces(), gzip=True)
        change = await changes.get()
        assert (change.type.value, change.entry.path) == ("create", "/home/user/streamed/file")
        await watcher.stop()
        stream = await box.files.read("streamed/file", format="stream")
        assert b"".join([each async for each in stream]) == b"piece" * 100_000

        terminal = await box.pty.create(PtySize(rows=30, cols=100), screen.append)
        await box.pty.send_stdin(terminal.pid, b"stty size; exit\n")
        await terminal.wait()
        assert b"30 100" in b"".join(screen)

    asyncio.run(use())
