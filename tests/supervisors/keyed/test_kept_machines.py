"""Keys with keep="machine", in real VMs."""

import importlib
import sqlite3
import sys
from contextlib import closing, contextmanager

import pytest

import boxwood
from boxwood import ActorCrashed, Child, Keyed, SnapshotFailed, Snapshots, StartFailed, Supervisor
from boxwood.machines.snapshots.snapshot_store import SnapshotStore

from support import programs
from support.puppets import BoxPuppet, HostWitness
from support.stored_state import all_heard, state_file

pytestmark = pytest.mark.vm

REMEMBER = "self.seen.append({0}); print({0}, file=open('/root/notes', 'a'), flush=True)"
RECALL = "[self.seen, list(map(int, open('/root/notes')))]"


@pytest.fixture
def run(tmp_path, probe):
    @contextmanager
    def run(cls=BoxPuppet, **options):
        children = [
            probe.child(),
            Child("witness", HostWitness, durable=True),
            Keyed("k", cls, keep="machine", **options),
        ]
        with boxwood.start(Supervisor("app", children, max_restarts=0), state_dir=tmp_path / "state") as system:
            yield system

    return run


def machines(tmp_path):
    return list(Snapshots(state_file(tmp_path / "state").parent))


def test_a_key_wakes_as_it_was_and_a_crash_goes_back_to_its_last_sleep(run, probe, tmp_path):
    hooks = {hook: f"self.note({hook!r})" for hook in ("on_start", "on_restore", "on_stop")}
    with run(kwargs=hooks, max_active=1) as system:
        ada = system.ref("k/ada")
        ada.exec("sleep 9999 >/dev/null 2>&1 & echo $! > /root/pid")  # A command wakes it too.
        ada.tell(REMEMBER.format(1))
        assert system.ref("k/grace").ask("[self.key, self.seen, os.path.exists('/root/pid')]") == ["grace", [], False]
        assert ada.exec("kill -0 $(cat /root/pid)").exit_code == 0
        with pytest.raises(ActorCrashed):
            ada.ask(REMEMBER.format(2) + "; 1 / 0")
        ada.ask(REMEMBER.format(3))
    assert all_heard(probe) == ["on_start", "on_start", "on_restore", "on_restore"]
    assert sorted(each.box for each in machines(tmp_path)) == ["k/ada", "k/grace"]
    assert list(Snapshots(tmp_path / "state")) == []
    with run(kwargs=hooks, idle=0) as system:
        with system.ref("k/ada").spawn(["cat"]) as command:  # It does not sleep while this runs.
            assert system.ref("k/ada").ask(RECALL) == [[1, 3], [1, 3]]
            system.keyed("k").delete("grace")
            command.stdin.write(b"still here")
            command.stdin.close()
            assert command.stdout.read() == b"still here"
        system.keyed("k").delete("ada")
        assert machines(tmp_path) == []
        assert sum(each.stat().st_size for each in state_file(tmp_path / "state").parent.iterdir()) < 1_000_000


def test_a_durable_keys_machine_is_committed_with_its_messages(run, probe):
    tell = REMEMBER + "; self.ref('witness').tell({0})"
    with run(durable=True) as system:
        system.supervisor("app").stop_child("k")
        ada = system.ref("k/ada")
        for message in [tell.format(1), tell.format(2) + "; 1 / 0", tell.format(3)]:  # They would share a machine.
            ada.tell(message)
        system.supervisor("app").restart_child("k")
        ada.ask("self.timer = self.send_after(5000, 'self.note(0)')")
        ada.kill()
        assert ada.ask("self.timer.cancel(); " + RECALL) == [[1, 3], [1, 3]]
        assert [letter.error for letter in system.dead_letters] == ["ActorCrashed"]
        with closing(sqlite3.connect(state_file(system._runtime.cell_factory._state_dir))) as stored:
            assert stored.execute("SELECT * FROM timers").fetchall() == []
        (fork,) = ada.fork(1)
        assert (fork.name.startswith("k.fork-"), fork.ask(RECALL)) == (True, [[1, 3], [1, 3]])
        ada.ask("self.checkpoint('kept'); self.stop()")
        assert ada.ask("[self.seen, os.path.exists('/root/notes'), self.last_checkpoint()]") == [[], False, "kept"]
        system.keyed("k").delete("ada")
    assert all_heard(probe) == [1, 3]


def test_new_source_starts_among_the_old_files_and_a_damaged_machine_is_reported_by_its_key(run, tmp_path, monkeypatch):
    source = """
        import boxwood

        class Agent(boxwood.Box):
            calls = 0

            def on_receive(self, text):
                self.calls += 1
                with open("/root/notes", "a+") as notes:
                    notes.write(text)
                    notes.seek(0)
                    return [{!r}, self.calls, notes.read()]
    """
    monkeypatch.syspath_prepend(tmp_path)
    for version, notes in (("old", "old"), ("newer", "oldnewer")):
        programs.write(tmp_path / "kept_agent.py", source.format(version))
        agent = importlib.import_module("kept_agent").Agent
        with run(agent) as system:
            assert system.ref("k/ada").ask(version) == [version, 1, notes]
        module = sys.modules.pop("kept_agent")
    monkeypatch.setitem(sys.modules, "kept_agent", module)
    with closing(sqlite3.connect(state_file(tmp_path / "state").with_name("snapshots.sqlite3"))) as stored, stored:
        stored.execute("UPDATE snapshots SET record = x'00'")
    with run(agent) as system:
        for use in (lambda ref: ref.ask("lost"), lambda ref: ref.exec("true")):
            with pytest.raises(StartFailed, match=r"the stored machine of k/ada cannot be woken: .* is damaged"):
                use(system.ref("k/ada"))
        system.keyed("k").delete("ada")
        assert system.ref("k/ada").ask("fresh") == ["newer", 1, "fresh"]
        system.keyed("k").delete("ada")


def test_a_key_whose_machine_cannot_be_stored_stays_awake_and_holds_back_its_reply(run, probe, monkeypatch):
    def refuse(*_):
        probe._unread.put("refused")
        raise SnapshotFailed("the disk is full")

    monkeypatch.setattr("boxwood.supervisors.keyed.machine_cell.RETRY_SECONDS", 0.2)
    monkeypatch.setattr("boxwood.supervisors.keyed.durable_machine_cell.RETRY_SECONDS", 0.2)
    with run(durable=True) as system:
        with monkeypatch.context() as full:
            full.setattr(SnapshotStore, "save", refuse)
            reply = system.ref("k/ada").submit(REMEMBER.format(1), timeout=None)
            assert [probe.next(), probe.next(), reply.done()] == ["refused", "refused", False]
        reply.result()
        with monkeypatch.context() as full:
            full.setattr(SnapshotStore, "save", refuse)
            with pytest.raises(SnapshotFailed, match="k/ada stays awake, since the disk is full"):
                system.keyed("k").sleep("ada")
        assert system.ref("k/ada").exec("cat /root/notes").stdout == b"1\n"
        with monkeypatch.context() as full:
            full.setattr(SnapshotStore, "save", refuse)
            system.ref("k/ada").tell(REMEMBER.format(2))
            system.stop()
    with run(durable=True) as system:  # A stop that could not store the machine has cost the message nothing.
        assert system.ref("k/ada").ask(RECALL, timeout=None) == [[1, 2], [1, 2]]
        system.keyed("k").delete("ada")
