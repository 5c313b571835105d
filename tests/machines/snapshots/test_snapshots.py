"""Snapshots, restores and forks, in real VMs."""

import asyncio
import logging
import os
import resource
import socket
import sqlite3
import sys
from contextlib import closing

import psutil
import pytest

import boxwood
from boxwood import (
    ActorCrashed,
    Allow,
    AskTimeout,
    Child,
    Deadlock,
    Machine,
    Mount,
    Network,
    NoSuchActor,
    NotAllowed,
    Pool,
    SnapshotFailed,
    Snapshots,
    StartFailed,
    Supervisor,
)
from boxwood.actors import futures
from boxwood.machines.cache import folders, free_space
from boxwood.machines.snapshots import snapshot_store
from boxwood.machines.snapshots.database_process import DatabaseProcess
from boxwood.transport.control import Transfer

from support.folders import on_a_small_disk
from support.programs import BOXWOOD, EXAMPLES, run, write
from support.puppets import BoxEcho, BoxPuppet, HostPuppet

pytestmark = pytest.mark.vm

# A process that counts, in its own memory, the lines that it is sent.
TALLY = "mkfifo in out; n=0; while read _ <in; do n=$((n + 1)); echo $n >out; echo noise; done"
COUNT = "self.count += 1; self.count"
SET_UP = {"on_start": "self.count = 0; open('/root/starts', 'a').write('x')"}


def start_tally(box):
    box.spawn(TALLY)
    box.exec("until [ -p out ]; do :; done")


def tally(box):
    return int(box.exec("echo >in; cat out", timeout=60).stdout)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A state folder, and in it a snapshot from a program that has ended: its count is 1, as is its tally."""
    state = tmp_path_factory.mktemp("state")
    with boxwood.start(Supervisor("first", [Child("a", BoxPuppet, kwargs=SET_UP)]), state_dir=state) as system:
        a = system.ref("a")
        start_tally(a)
        assert tally(a) == 1
        a.tell(COUNT)  # The snapshot waits its turn behind this.
        return state, a.snapshot()


def from_snapshot(snapshot, **machine):
    return Supervisor("later", [Child("b", BoxPuppet, kwargs=SET_UP, machine=Machine(snapshot=snapshot, **machine))])


def test_memory_and_processes_carry_on_in_forks_that_share_nothing(vm_stage):
    system = vm_stage.start(vm_stage.puppet("a", **SET_UP))
    a = system.ref("a")
    start_tally(a)
    assert (a.ask(COUNT), tally(a)) == (1, 1)
    # It draws numbers without a pause, so it would be the first to get any that the copies had in common.
    drawer = "import os\nwhile not os.path.exists('enough'): print(os.uname()[1], os.urandom(8).hex(), flush=True)"
    a.write("draw.py", drawer)
    a.exec("python draw.py >drawn & until [ -s drawn ]; do :; done")
    forks = a.fork(3)
    original = a.ask("open('enough', 'w').close(); os.uname()[1].encode()")
    drawn = [box.exec("touch enough; cat drawn").stdout.splitlines() for box in forks]
    assert len({sum(line.startswith(original) for line in lines) for lines in drawn}) == 1
    since = [line[-16:] for lines in drawn for line in lines if not line.startswith(original)]
    assert len(set(since)) == len(since) > 0

    for number, fork in enumerate(forks):
        assert [(fork.ask(COUNT), tally(fork)) for _ in range(number + 1)][-1] == (number + 2, number + 2)
        fork.write(f"mine/{number}", "")
    assert [fork.exec("ls mine").stdout for fork in forks] == [b"0\n", b"1\n", b"2\n"]
    assert (a.ask(COUNT), tally(a), a.exec("ls mine").exit_code) == (2, 2, 2)
    seen = [box.ask("import random; self.name, os.uname()[1], os.urandom(8), random.random()") for box in (a, *forks)]
    assert [len(set(column)) for column in zip(*seen, strict=True)] == [4, 4, 4, 4]
    assert [row[0] for row in seen] == [box.name for box in (a, *forks)]

    (grandchild,) = forks[2].fork()
    assert (grandchild.ask(COUNT), tally(grandchild), grandchild.read("starts")) == (5, 5, b"x")


def test_a_fork_is_a_temporary_sibling_with_the_same_allow_and_no_mail_timers_or_subscriptions(vm_stage):
    allow = Allow(send=["probe", "gate"], subscribe=["news"])
    system = vm_stage.start(vm_stage.puppet("a", allow=allow, on_start="self.subscribe('news')"))
    a = system.ref("a")
    a.ask("self.timer = self.send_after(3600, 'self.note(1)'); self.asked = self.ref('gate').submit(0, timeout=None)")
    (fork,) = a.fork()
    assert system.status()[fork.name].parent == "tested"
    assert not system._runtime.router.find(fork.name).cell.context._handles
    assert "copy" in fork.ask("str(self.asked.exception())")
    vm_stage.gate.set()
    assert a.ask("self.asked.result()") is None

    with system.subscribe("news") as news:
        system.publish("news", 1)
        news.get(30)
    assert (a.ask("len(self.seen)"), fork.ask("len(self.seen)")) == (1, 0)
    fork.ask("self.note('hello')")
    assert vm_stage.probe.next().sender == fork.name
    with pytest.raises(ActorCrashed, match="NotAllowed"):
        fork.ask("self.ref('a').tell('1')")
    with pytest.raises(NoSuchActor):
        fork.ask("1")
    assert system.status()["a"].restarts == 0


def test_a_copy_waits_for_the_message_in_hand_but_not_for_ever(vm_stage):
    system = vm_stage.start(vm_stage.puppet("a"))
    a = system.ref("a")
    held = vm_stage.hold(a, "self.finished = True")
    with pytest.raises(AskTimeout, match=r"a was busy with other messages for 0\.1 s"):
        a.fork(timeout=0.1)
    vm_stage.gate.set()
    (fork,) = asyncio.run(a.aio.fork())
    assert held.done()
    assert fork.ask("self.finished")
    assert [each.name for each in system.supervisor("tested").children()] == ["a", fork.name]


def test_a_host_actor_that_copies_the_box_which_is_asking_it_is_told_of_the_deadlock(vm_stage):

    system = vm_stage.start(vm_stage.puppet("a"), Child("boss", HostPuppet))
    with pytest.raises(ActorCrashed, match=Deadlock.__name__):
        system.ref("a").ask("self.ref('boss').ask('self.ref(\"a\").fork()')")


def test_a_restore_rewinds_memory_processes_and_disk_and_is_no_crash(stored):
    state, snapshot = stored
    tree = Supervisor("later", [Child("b", BoxPuppet, kwargs=SET_UP)], max_restarts=0)
    with boxwood.start(tree, state_dir=state) as system, system.subscribe("system.*") as events:
        b = system.ref("b")
        b.ask("self.subscribe('news')")
        for _ in range(2):
            b.write("dirt", "")
            running, restored = b.spawn("sleep 1000"), futures.in_background(lambda: b.restore(snapshot))
            with pytest.raises(ActorCrashed, match="restored"):
                running.wait()
            assert (b.exec("ls dirt").exit_code, restored.result()) == (2, True)
            assert (b.ask(COUNT), tally(b), b.ask("self.name, os.path.exists('dirt')")) == (2, 2, ["b", False])
        later = b.snapshot()
        b.ask(COUNT)
        b.restore(later.id)
        assert (b.ask(COUNT), tally(b)) == (3, 3)
        with system.subscribe("news") as news:
            system.publish("news", 1)
            news.get(30)
        assert b.ask("len(self.seen)") == 1
        with pytest.raises(TimeoutError):
            events.get(0.01)

        assert [each.id for each in Snapshots(state)] == [snapshot.id, later.id]
        assert later.id in run(*BOXWOOD, "snapshots", "--state-dir", state).stdout
        assert run(*BOXWOOD, "snapshots", "delete", later.id, "--state-dir", state).returncode == 0
        with pytest.raises(SnapshotFailed, match=f"there is no snapshot {later.id}"):
            b.restore(later)
        assert b.ask(COUNT) == 4


def test_a_box_declared_with_a_snapshot_restarts_from_it_though_the_cache_has_lost_its_disk(stored, monkeypatch):
    state, snapshot = stored
    monkeypatch.setattr(folders, "find", lambda *_: None)
    with boxwood.start(from_snapshot(snapshot, env={"NEW": "yes"}), state_dir=state) as system:
        b = system.ref("b")
        for _ in range(2):
            assert (b.ask(COUNT), tally(b), b.read("starts"), b.ask("os.environ['NEW']")) == (2, 2, b"x", "yes")
            assert b.exec("sha256sum /usr/bin/perl").exit_code == 0
            with pytest.raises(ActorCrashed):
                b.ask("os.system('rm -rf /root'); 1 / 0")


def test_another_class_starts_afresh_among_the_snapshots_processes_and_files(stored):
    state, snapshot = stored
    pool = Pool("echoes", BoxEcho, 1, max_messages=1, machine=Machine(snapshot=snapshot.id))
    with boxwood.start(Supervisor("later", [pool]), state_dir=state) as system:
        assert [system.ref("echoes").ask(n) for n in range(2)] == [0, 1]
        with system.subscribe("system.started") as started:
            system.ref("echoes").ask(2)
            started.get(60)
        (fork,) = system.ref("echoes.1").fork()
        assert (fork.ask("hello"), tally(fork), system.status()[fork.name].parent) == ("hello", 2, "later")


def test_on_restore_runs_in_each_copy_and_old_code_is_pointed_out(stored, tmp_path):
    program = """
        import logging, sys, boxwood

        class Clock(boxwood.Box):
            def on_restore(self):
                self.send_after(0, "tick")

            def on_receive(self, message):
                self.publish("ticks", ["first", self.name])

        if __name__ == "__main__":
            logging.basicConfig()
            tree = boxwood.Supervisor("app", [boxwood.Child("clock", Clock)])
            with boxwood.start(tree, state_dir=sys.argv[1]) as system, system.subscribe("ticks") as ticks:
                snapshot = sys.argv[2:] or [system.ref("clock").snapshot()]
                system.ref("clock").restore(*snapshot)
                print(*snapshot, *ticks.get(60).data)
    """
    snapshot, *said = run(sys.executable, write(tmp_path / "app.py", program), stored[0]).stdout.split()
    assert said == ["first", "clock"]
    again = run(sys.executable, write(tmp_path / "app.py", program.replace("first", "edited")), stored[0], snapshot)
    Snapshots(stored[0]).delete(snapshot)
    assert again.stdout.split()[1:] == said
    assert "the source has changed since" in again.stderr


def test_mounts_ports_and_transfers_work_in_copies(vm_stage, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    write(tmp_path / "shared/note", "from the host")
    (tmp_path / "big").write_bytes(os.urandom(3_000_000))
    network = Network(allow=["allowed.invalid"], ports={8000: port})
    machine = Machine(mounts=[Mount(tmp_path / "shared", "/shared")], network=network)
    a = vm_stage.start(vm_stage.puppet("a", machine=machine)).ref("a")
    a.ask("import socket; self.server = socket.create_server(('127.0.0.1', 8000)); self.file = open('/shared/note')")
    # An upload that is stuck half way, with bytes left in the port.
    job = a._guest().begin(Transfer(0, "upload", "/root/never"))
    job.sockets[0].sendall(b"\0\0")
    (fork,) = a.fork()
    job.kill()
    for each in job.sockets:
        each.close()
    refused = (
        "import socket; c = socket.create_connection(('127.0.0.1', 3128))\n"
        "c.sendall(b'CONNECT other.invalid:1 HTTP/1.1\\r\\nHost: x\\r\\n\\r\\n'); c.recv(12)"
    )
    for box in (fork, a):
        assert box.read("/shared/note") == b"from the host"
        assert box.ask(refused) == b"HTTP/1.1 403"
        box.upload(tmp_path / "big", "big")
        assert box.exec("wc -c <big").stdout == b"3000000\n"
    assert a.ask("self.file.read()") == "from the host"
    with socket.create_connection(("127.0.0.1", port)) as connection:
        a.ask("self.server.accept()[0].sendall(b'original')")
        assert connection.recv(100) == b"original"


def test_a_damaged_snapshot_is_refused_by_name_and_the_box_goes_on(stored, tmp_path):
    state, snapshot = stored
    with boxwood.sandbox(state_dir=state) as box:
        box.write("file", os.urandom(100_000))
        damaged = box.snapshot()
    with closing(sqlite3.connect(state / "snapshots.sqlite3")) as database, database:
        database.execute("UPDATE pages SET content = x'00' WHERE rowid = (SELECT max(rowid) FROM pages)")
    with boxwood.sandbox(state_dir=state) as box:
        box.write("file", "kept")
        with pytest.raises(SnapshotFailed, match=f"the snapshot {damaged.id} in .* is damaged"):
            box.restore(damaged)
        assert box.read("file") == b"kept"
    with pytest.raises(StartFailed, match=f"b cannot start: the snapshot {damaged.id} in .* is damaged"):
        boxwood.start(from_snapshot(damaged), state_dir=state)
    Snapshots(state).delete(damaged)
    with pytest.raises(StartFailed, match=f"memory_mib=512, but the snapshot {snapshot.id} has memory_mib=256"):
        boxwood.start(from_snapshot(snapshot, memory_mib=512), state_dir=state)


def test_when_qemu_has_changed_memory_is_tried_and_the_files_come_back_in_any_case(stored, monkeypatch, caplog):
    (state, snapshot), platform = stored, snapshot_store.VmFactory.platform.fget
    monkeypatch.setattr(
        snapshot_store.VmFactory, "platform", property(lambda self: platform(self)._replace(qemu="another"))
    )
    with boxwood.start(from_snapshot(snapshot), state_dir=state) as system:
        assert system.ref("b").ask(COUNT) == 2
    with boxwood.start(Supervisor("later", [Child("b", BoxPuppet, kwargs=SET_UP)]), state_dir=state) as system:
        b = system.ref("b")
        real_run = DatabaseProcess.run

        def run_with_state_from_another_version(database_process, work, snapshot_id, files, like):
            real_run(database_process, work, snapshot_id, files, like)
            files["state"].write_bytes(files["state"].read_bytes().replace(b"microvm", b"unknown"))

        with monkeypatch.context() as patch, caplog.at_level(logging.WARNING, "boxwood"):
            patch.setattr(DatabaseProcess, "run", run_with_state_from_another_version)
            assert b.restore(snapshot) is False
        assert "QEMU has changed" in caplog.text
        assert (b.ask(COUNT), b.read("starts"), b.exec("pgrep -f [m]kfifo").exit_code) == (1, b"xx", 1)
        assert b.fork()[0].ask(COUNT) == 2


def test_a_reboot_that_fails_leaves_the_box_as_it_was(vm_stage):
    a = vm_stage.start(vm_stage.puppet("a", **SET_UP)).ref("a")
    assert a.ask(f"os.remove('/usr/bin/python3'); {COUNT}") == 1
    with pytest.raises(SnapshotFailed, match="a cannot boot from its disk, and goes on as it was"):
        a.reboot()
    assert (a.ask(COUNT), a.read("starts")) == (2, b"x")


def test_a_full_disk_fails_the_snapshot_and_leaves_the_box_running(tmp_path):
    program = """
        import os, sys, boxwood

        with boxwood.sandbox(state_dir=sys.argv[1]) as box:
            box.write("file", "kept")
            try:
                box.snapshot()
            except boxwood.SnapshotFailed as error:
                print(error)
            print(box.read("file"), list(boxwood.Snapshots(sys.argv[1])), os.path.getsize(sys.argv[2]) < 100_000)
    """
    small = tmp_path / "small"
    small.mkdir()
    app = write(tmp_path / "app.py", program)
    result = run(*on_a_small_disk(small, 70), sys.executable, app, small, small / "snapshots.sqlite3")
    assert "is too full" in result.stdout, result.stderr
    assert result.stdout.endswith("b'kept' [] True\n")


def test_a_copy_that_cannot_be_written_leaves_the_box_running(vm_stage, monkeypatch):
    system = vm_stage.start(vm_stage.puppet("a", **SET_UP))
    a = system.ref("a")
    with monkeypatch.context() as patch:
        patch.setattr(free_space, "RESERVE_BYTES", 1 << 60)
        with pytest.raises(SnapshotFailed, match="is too full"):
            a.fork()
    keeper = psutil.Process(system.status()["a"].pid).parent()
    as_keeper = ["setpriv", f"--reuid={keeper.uids().real}", f"--regid={keeper.gids().real}", "--keep-groups"]
    limit = [*as_keeper, "prlimit", f"--pid={keeper.pid}"]
    assert run(*limit, f"--fsize={2**20}:").returncode == 0  # Writing fails with the machine paused, half read.
    with pytest.raises(SnapshotFailed, match="too large"):
        a.fork()
    assert run(*limit, f"--fsize={resource.RLIM_INFINITY}:").returncode == 0
    a.write("file", "written")
    assert (a.ask(COUNT), a.exec("sync; cat file").stdout, a.fork()[0].ask(COUNT)) == (1, b"written", 2)


def test_what_cannot_be_copied_says_why(start_tree):
    system = start_tree(Supervisor("plain", [Child("a", BoxEcho)]), "process")
    with pytest.raises(NotAllowed, match="process isolation"):
        system.ref("a").snapshot()
    with pytest.raises(ValueError, match="n must be from 1 to 256, not 0"):
        system.ref("a").fork(0)
    with pytest.raises(ValueError, match="16 hexadecimal digits, not 'latest'"):
        Machine(snapshot="latest")
    with pytest.raises(StartFailed, match="need a VM"):
        start_tree(from_snapshot("0" * 16), "process")
    with pytest.raises(StartFailed, match="there is no snapshot 0000000000000000"):
        start_tree(from_snapshot("0" * 16), "vm")


def test_the_example_keeps_the_best_idea_and_survives_the_worst():
    result = run(sys.executable, EXAMPLES / "best_of_n.py")
    for expected in ("delete old rows: gives a wrong answer", "crashed its fork", "kept: index both", "untouched"):
        assert expected in result.stdout, result.stderr
