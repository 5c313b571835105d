"""Listing, timeouts, pauses, snapshots and forks, and what outlives the server."""

import time
from contextlib import ExitStack

import pytest
from e2b import Sandbox, SandboxException, SandboxNotFoundException, SandboxQuery, SandboxState, TimeoutException

import boxwood

from support.e2b_server import serving, wait_until
from support.programs import BOXWOOD, run
from support.servers import free_port
from support.servers import serving as serving_http

pytestmark = pytest.mark.vm


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The tests share their stored snapshots, since the first of an image is slow."""
    return tmp_path_factory.mktemp("e2b")


@pytest.fixture(scope="module")
def web_port(folder):
    with serving_http(folder) as web:
        yield web.server_port


@pytest.fixture(scope="module")
def served(folder, web_port):
    with serving(folder, "--allow", f"localhost:{web_port}") as served:
        yield served


@pytest.fixture
def create(served):
    with ExitStack() as sandboxes:
        yield lambda *args, **options: sandboxes.enter_context(Sandbox.create(*args, request_timeout=230, **options))


def listed(limit=None, order=None, **query):
    pages, found = Sandbox.list(SandboxQuery(**query), limit=limit, order=order), []
    while pages.has_next:
        found.append([each.sandbox_id for each in pages.next_items()])
    return found


def test_a_paused_sandbox_is_listed_as_such_and_resumes_with_its_commands(create):
    odd = {"a&b=c": "100% + more"}
    first, second = create(metadata=odd | {"n": "1"}), create(metadata=odd)
    ids = [first.sandbox_id, second.sandbox_id]
    command = first.commands.run("read line; echo got $line", background=True, stdin=True, timeout=0)
    assert [first.pause(), first.pause(), first.is_running()] == [True, False, False]
    for call in (command.wait, lambda: first.files.read("/etc/hosts")):
        with pytest.raises(TimeoutException, match="it is paused"):
            call()

    assert listed(metadata=odd, limit=1) == [ids[1:], ids[:1]]
    assert listed(metadata=odd, order="asc") == [ids]
    assert listed(metadata=odd | {"n": "1"}) == listed(state=[SandboxState.PAUSED]) == [ids[:1]]
    assert listed(started_after=second.get_info().started_at, template="base") == [ids[1:]]
    assert listed(template="another") == [[]]

    resumed = Sandbox.connect(first.sandbox_id).commands.connect(command.pid)
    resumed.send_stdin("this\n")
    assert resumed.wait().stdout == "got this\n"


def test_at_its_timeout_a_sandbox_is_killed(create):
    sandbox = create()
    command = sandbox.commands.run("sleep 1000", background=True, timeout=0)
    sandbox.set_timeout(1)
    with pytest.raises(TimeoutException, match="was killed or reached its end of life"):
        command.wait()
    assert [sandbox.is_running(), sandbox.kill()] == [False, False]
    with pytest.raises(SandboxNotFoundException):
        sandbox.connect()


def test_connecting_lengthens_a_timeout_and_never_shortens_it(create):
    sandbox = create(timeout=1000)
    for asked, left in ((10, 1000), (5000, 5000)):
        assert sandbox.connect(timeout=asked).get_info().end_at.timestamp() - time.time() == pytest.approx(
            left, abs=200
        )


def test_a_sandbox_can_pause_at_its_timeout_and_resume_at_the_next_request(create):
    sandbox = create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    sandbox.files.write("/dev/shm/note", "in memory")
    sandbox.set_timeout(0)
    wait_until(lambda: sandbox.get_info().state == SandboxState.PAUSED)
    assert sandbox.files.read("/dev/shm/note") == "in memory"


def test_a_pause_of_the_files_alone_reboots_and_a_retention_deletes(create):
    sandbox = create()
    sandbox.commands.run("touch on-disk /dev/shm/in-memory")
    sandbox.pause(mode="filesystem")
    sandbox.connect()
    assert [sandbox.files.exists(each) for each in ("on-disk", "/dev/shm/in-memory")] == [True, False]
    sandbox.pause()
    sandbox.set_paused_retention(1)
    wait_until(lambda: listed() == [[]])


def test_forks_and_snapshots_are_independent_copies(create):
    original = create(envs={"KEPT": "yes"})
    original.files.write("note", "first")
    command = original.commands.run("cat", background=True, stdin=True, timeout=0)
    snapshot, forks = original.create_snapshot("ready"), original.fork(count=2)
    original.files.write("note", "second")
    with forks[0], forks[1]:
        for copy in (*forks, create("ready")):
            assert copy.commands.run("echo $KEPT $(cat note); rm note").stdout == "yes first\n"
            assert copy.commands.kill(command.pid)
    command.send_stdin("undisturbed")
    command.close_stdin()
    assert command.wait().stdout == "undisturbed"

    assert original.list_snapshots().next_items() == Sandbox.list_snapshots(name="ready").next_items() == [snapshot]
    assert forks[0].list_snapshots().next_items() == []
    assert [Sandbox.delete_snapshot(snapshot.snapshot_id) for _ in range(2)] == [True, False]
    with pytest.raises(SandboxException, match="'ready' was not found"):
        create("ready")


def test_a_client_can_close_the_network_that_the_operator_opened_and_open_it_again(create, web_port):
    fetch = f"curl -s -o /dev/null -w '%{{http_code}}' --noproxy '' http://localhost:{web_port}/ || true"
    sandbox = create(allow_internet_access=False)
    assert sandbox.commands.run(fetch).stdout == "000"
    sandbox.update_network({"deny_out": ["0.0.0.0/0"], "allow_out": ["localhost"]})
    assert sandbox.commands.run(fetch).stdout == "200"


def test_sandboxes_outlive_an_orderly_stop_and_paused_ones_any_end(served, folder):
    served.stop()  # This is the last test, and takes its folder over.
    port = free_port()
    with serving(folder, port=port) as first:
        sandbox = Sandbox.create(metadata={"kept": "too"}, request_timeout=230)
        sandbox.files.write("/dev/shm/note", "in memory")
        refused = run(*BOXWOOD, "serve", "--port", 0, "--state-dir", folder / "state")
        assert "a server named e2b already uses" in refused.stderr
        assert run(*BOXWOOD, "stop").returncode == 0
        assert first.process.wait(120) == 0
    with serving(folder, port=port):  # It ends by SIGKILL.
        assert listed(state=[SandboxState.PAUSED], metadata={"kept": "too"}) == [[sandbox.sandbox_id]]
    with serving(folder, port=port) as last:
        assert sandbox.connect().files.read("/dev/shm/note") == "in memory"
        sandbox.kill()
        last.stop()
    assert list(boxwood.Snapshots(folder / "state")) == []
