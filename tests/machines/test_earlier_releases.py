"""What an earlier release has stored opens, and its machines go on working."""

import os
import socket
from functools import partial
from types import SimpleNamespace

import pytest

import boxwood
from boxwood import ActorCrashed, Child, Machine, Mount, Network, NotAllowed, StartFailed, Supervisor
from boxwood.agents.history import History
from boxwood.machines.snapshots.database import Database
from boxwood.transport.levels import FIRST_LEVEL, LEVEL

from support import released
from support.folders import contents
from support.programs import BOXWOOD, run, write
from support.puppets import BoxEcho
from support.servers import serving
from support.services import BoxService
from support.stored_app import tally, tree

pytestmark = [pytest.mark.vm, pytest.mark.timeout(900)]

GREET = "import socket; s = socket.create_server(('127.0.0.1', 8000)); print(flush=True); s.accept()[0].send(b'hello')"


@pytest.fixture(scope="module", params=released.RELEASES)
def old(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    ids = released.store_with(released.install(request.param, folder), folder, "snapshot", "history", "trace")
    return SimpleNamespace(folder=folder, state=folder / "state", **ids)


def level_of(old, snapshot):
    return Database(old.state).record(str(snapshot)).level


def test_a_checkpoint_and_a_live_box_carry_on_and_can_be_copied_again(old):
    with boxwood.start(tree(Machine(snapshot=old.snapshot)), state_dir=old.state) as system:
        assert system.ref("ledger").ask(5) == 255
        box = system.ref("counter")
        assert (box.ask("count"), tally(box), box.read("note")) == (12, 2, b"kept\n")
        assert box.ask("self.ref('ledger').ask(0), self.checkpoint(7), self.last_checkpoint()") == [255, None, 7]
        (fork,) = box.fork()
        assert (fork.ask("count"), tally(fork), tally(box)) == (14, 3, 3)
        again = fork.snapshot()
        assert box.restore(again)
        assert (box.ask("count"), tally(box)) == (15, 4)
        with pytest.raises(ActorCrashed, match="ZeroDivisionError"):
            box.ask("1 / 0")
        assert (box.ask("count"), tally(box)) == (12, 2)
    assert (level_of(old, old.snapshot), level_of(old, again)) == (FIRST_LEVEL, FIRST_LEVEL)


def test_an_old_machine_takes_another_class_files_a_mount_and_the_network(old, tmp_path):
    write(tmp_path / "shared/files/page", "served")
    (tmp_path / "shared/big").write_bytes(os.urandom(100_000) + bytes(3_000_000))
    with serving(tmp_path / "shared") as server:
        address = f"127.0.0.1:{server.server_port}"
        mounts, network = [Mount(tmp_path / "shared", "/shared", read_only=False)], Network(allow=[address])
        machine = Machine(snapshot=old.snapshot, mounts=mounts, network=network)
        child = Child("echo", BoxEcho, machine=machine, concurrency=2)
        with boxwood.start(Supervisor("other", [child]), state_dir=old.state) as system:
            box = system.ref("echo")
            assert (box.ask("hello"), tally(box)) == ("hello", 2)
            fetch = f"import urllib.request as r; print(r.urlopen('http://{address}/files/page').read())"
            assert box.exec(["python", "-c", fetch], timeout=120).stdout == b"b'served'\n"
            with box.spawn(["python", "-c", GREET]) as greeter:
                greeter.stdout.readline()
                with socket.create_connection(("127.0.0.1", box.expose(8000))) as connection:
                    assert connection.recv(5) == b"hello"
            box.write("/shared/written", "by the guest")
            box.upload(tmp_path / "shared", "copy")
            box.download("copy", tmp_path / "back")
    assert contents(tmp_path / "back") == contents(tmp_path / "shared")
    assert (tmp_path / "back/written").read_text() == "by the guest"


def test_an_old_guest_refuses_what_it_does_not_know_until_it_is_rebooted_with_its_files(old):
    with boxwood.start(tree(Machine(snapshot=old.snapshot)), state_dir=old.state) as system:
        box = system.ref("counter")
        for call in (lambda: box.stream("count"), box.proxy(BoxService).logged):
            with pytest.raises(NotAllowed, match=r"counter cannot .* older Boxwood\. Call reboot\(\)"):
                call()
        service = Child("service", BoxService, machine=Machine(snapshot=old.snapshot))
        with pytest.raises(StartFailed, match=r"cannot import name 'exposed'.* Call reboot\(\)"):
            system.supervisor("app").start_child(service)
        assert (box.ask("count"), tally(box)) == (12, 2)
        box.write("unsynced", "just now")
        box.reboot()
        assert list(box.stream("count")) == [11]
        assert box.exec("cat note unsynced; pgrep -f [m]kfifo").stdout == b"kept\njust now"
        assert (level_of(old, box.snapshot()), system.status()["counter"].restarts) == (LEVEL, 0)


def test_an_old_guest_has_a_terminal_and_says_why_it_has_no_file_calls_users_or_pids(old):
    machine = Machine(snapshot=old.snapshot, user="coder")
    with boxwood.start(tree(machine), state_dir=old.state) as system:
        box = system.ref("counter")
        process = box.spawn("read line; stty size", user="root", terminal=(80, 24))
        calls = [box.processes, process.detach, lambda: process.pid, lambda: process.send_signal(2)]
        calls += [lambda: box.attach(1), lambda: box.rename("note", "moved"), lambda: box.write("note", "")]
        calls += [partial(each, "/root") for each in (box.stat, box.listdir, box.mkdir, box.remove, box.watch)]
        for call in [*calls, lambda: box.exec("id"), lambda: box.exec("id", user="1:1")]:
            with pytest.raises(NotAllowed, match=r"counter cannot .* older Boxwood\. Call reboot\(\)"):
                call()
        process.resize(100, 30)
        assert box.exec("cat note", user="root").stdout == b"kept\n"  # By now the terminal has its new size.
        process.stdin.write(b"\r")
        assert process.wait(60).stdout == b"\r\n30 100\r\n"
        assert system.status()["counter"].restarts == 0


def test_a_history_goes_on_from_any_node(old):
    first, second = old.history
    with History(old.folder / "history") as history:
        assert (history.head, [change.path for change in history.show(second)]) == (second, ["root/second"])
        history.checkout(first, keep_spawned=True)
        assert [each.args for each in history.ps()] == ["sleep 100000"]
        step = history.exec("ls; echo third >third")
        assert (step.stdout, [change.path for change in history.show(step.node)]) == (b"first\n", ["root/third"])
        assert history.tournament({"only": "touch won"}, "test -e won -a -e third").winner == "only"
        history.gc()
        history.checkout(second)
        assert history.exec("ls").stdout == b"first\nsecond\n"


def test_a_trace_is_read(old):
    result = run(*BOXWOOD, "desktop", "inspect", old.trace, "--output", old.folder / "page.html")
    for expected in ("press a key", "complete", "it waits", "it is won"):
        assert expected in result.stdout, result.stderr
    assert "line 2" in (old.folder / "page.html").read_text()
