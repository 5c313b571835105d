"""An actor for each key, kept by its checkpoint. test_kept_machines.py has keep="machine"."""

import asyncio
import gc
import json
import os
import random
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from textual.widgets import DataTable
from typer.testing import CliRunner

import boxwood
from boxwood import (
    Actor,
    ActorCrashed,
    AlreadyStarted,
    BadMessage,
    Child,
    Keyed,
    Machine,
    MailboxFull,
    Network,
    NoSuchActor,
    StartFailed,
    Supervisor,
)
from boxwood.cli import app
from boxwood.cli.top import Top
from boxwood.supervisors.control import client
from boxwood.supervisors.keyed import directory, keyed_cell

from support.puppets import BoxPuppet, Gate, HostPuppet, HostWitness
from support.stored_state import all_heard, state_file

pytestmark = pytest.mark.timeout(90)
either = pytest.mark.parametrize("durable", [False, True], ids=["plain", "durable"])


class Counter(Actor):
    def on_start(self):
        self.seen = self.last_checkpoint(list, default=[])

    def on_receive(self, message):
        if message is not None:
            self.seen.append(message)
            self.checkpoint(self.seen)
        return self.seen


def keyed(stage, name="k", **options):
    hooks = {key: options.pop(key) for key in list(options) if key.startswith("on_")}
    return Keyed(name, stage.classes.Puppet, kwargs=hooks, **options)


def awake(system):
    return sorted(name for name in system.status() if "/" in name)


def command(*words):
    return CliRunner().invoke(app, [*words, "--system", str(os.getpid())], catch_exceptions=False).output


@either
def test_a_key_starts_at_its_first_message_sleeps_when_idle_and_wakes_with_its_checkpoint(stage, durable):
    system = stage.start(keyed(stage, idle=0.1, durable=durable, on_stop="self.note(self.key)"))
    assert awake(system) == []
    with system.subscribe("system.exited") as exits:
        assert system.ref("k/ada").ask("self.seen.append(1); self.checkpoint(7); [self.name, self.key]") == [
            "k/ada",
            "ada",
        ]
        assert (exits.get(30).data["cause"], stage.heard()) == ("shutdown", "ada")
    assert system.ref("k/ada").ask("[self.seen, self.last_checkpoint()]") == [[], 7]
    assert system.ref("k/grace").ask("self.last_checkpoint()") is None


@either
def test_many_senders_to_many_keys_lose_nothing_keep_their_order_and_stay_within_max_active(start_tree, durable):
    running, most, lock = set(), [0], threading.Lock()

    class Watched(Counter):
        def on_ready(self):
            with lock:
                running.add(self.key)
                most[0] = max(most[0], len(running))

        def on_stop(self):
            running.remove(self.key)

    system = start_tree(Supervisor("app", [Keyed("k", Watched, max_active=3, idle=0, durable=durable)]))

    def send(sender):
        keys = random.Random(sender).choices(range(12), k=60)
        for number, key in enumerate(keys):
            getattr(system.ref(f"k/{key}"), "ask" if number % 7 == 0 else "tell")([sender, number])
        return keys

    with ThreadPoolExecutor(4) as senders:
        sent = list(senders.map(send, range(4)))
    for key in range(12):
        seen = system.ref(f"k/{key}").ask(None)
        for sender, keys in enumerate(sent):
            assert [n for s, n in seen if s == sender] == [n for n, each in enumerate(keys) if each == key]
    assert most[0] <= 3


def test_a_key_that_is_never_idle_gives_up_its_place(host_stage, monkeypatch):
    monkeypatch.setattr(keyed_cell, "TURN_SECONDS", 0.1)
    system = host_stage.start(keyed(host_stage, max_active=1, shutdown_timeout=0.1))
    again = "time.sleep(0.01); self.ref(self.name).tell(self.last_checkpoint())"
    system.ref("k/busy").ask(f"self.checkpoint({again!r}); {again}")
    assert system.ref("k/other").ask("1") == 1
    system.keyed("k").delete("busy")


def test_one_keys_crashes_end_neither_the_tree_nor_another_key(stage):
    system = stage.start(keyed(stage), max_restarts=0)
    system.ref("k/good").ask("self.seen.append(1)")
    for _ in range(5):
        with pytest.raises(ActorCrashed, match="k/bad crashed"):
            system.ref("k/bad").ask("1 / 0")
    system.ref("k/bad").ask("self.stop()")
    assert [system.ref("k/bad").ask("2"), system.ref("k/good").ask("self.seen")] == [2, [1]]


@either
@pytest.mark.parametrize("hook", ["on_start", "on_ready"])
def test_a_key_that_cannot_start_fails_its_askers_and_keeps_its_stored_tells(host_stage, tmp_path, durable, hook):
    flag = tmp_path / "flag"
    system = host_stage.start(keyed(host_stage, durable=durable, **{hook: f"os.stat({str(flag)!r})"}), max_restarts=0)
    system.ref("k/a").tell("self.seen.append(1)")
    with pytest.raises(StartFailed, match=r"k/a.*FileNotFoundError"):
        system.ref("k/a").ask("self.seen.append(2)")
    flag.touch()
    assert system.ref("k/a").ask("self.seen") == [1] * durable


def test_a_key_that_has_recovered_takes_mail_after_its_retry_was_due(host_stage, tmp_path, monkeypatch):
    monkeypatch.setattr(keyed_cell, "_BACKOFF", boxwood.Backoff(0.3, 0.3))
    flag = tmp_path / "flag"
    system = host_stage.start(keyed(host_stage, durable=True, on_start=f"os.stat({str(flag)!r})"))
    system.ref("k/a").tell("1")
    with pytest.raises(StartFailed):
        system.ref("k/a").ask("2")
    flag.touch()
    system.ref("k/a").ask("3")
    system.ref("k/b").tell("self.send_after(0.4, 'self.note(4)')")
    assert (host_stage.heard(), system.ref("k/a").ask("5")) == (4, 5)


def test_a_key_with_concurrency_takes_a_second_message_beside_its_first(stage):
    key = stage.start(keyed(stage, concurrency=2)).ref("k/a")
    stage.hold(key)
    assert key.ask("1") == 1
    stage.gate.set()


def test_a_durable_timer_wakes_a_key_that_has_left_memory(host_stage, monkeypatch):
    monkeypatch.setattr(directory, "_REMEMBERED_KEYS", 0)
    system = host_stage.start(keyed(host_stage, durable=True))
    system.ref("k/a").ask("self.send_after(1.5, 'self.note([self.key, self.sender])'); None")
    system.keyed("k").sleep("a")
    assert awake(system) == []
    gc.collect()
    assert host_stage.heard() == ["a", "k/a"]


def test_a_sleeping_key_costs_no_thread_and_no_object(start_tree, monkeypatch):
    monkeypatch.setattr(directory, "_REMEMBERED_KEYS", 0)
    system = start_tree(Supervisor("app", [Keyed("costless", Counter, max_active=2, durable=True)]))
    for key in range(40):
        system.ref(f"costless/{key}").ask(key)
    for key in system.keyed("costless").keys():  # noqa: SIM118
        system.keyed("costless").sleep(key)
    for thread in threading.enumerate():
        if thread.name.startswith("boxwood:costless/"):
            thread.join()
    gc.collect()
    left = [each for each in gc.get_objects() if type(each) is directory.Key and each.name.startswith("costless/")]
    assert len(left) <= 2  # A thread may still refer to what it dealt with last.


def test_stored_mail_wakes_its_keys_in_the_next_run(tmp_path, probe, monkeypatch):
    for module in ("keyed.directory", "durable.database"):
        monkeypatch.setattr(f"boxwood.supervisors.{module}.PAGE_ROWS", 4)
    tree = Supervisor("app", [probe.child(), Keyed("k", HostWitness, max_active=2, durable=True)])
    with boxwood.start(tree, state_dir=tmp_path) as system:
        system.supervisor("app").stop_child("k")
        for number in range(40):
            system.ref(f"k/{number % 20}").tell(number)
        with pytest.raises(NoSuchActor):
            system.ref("k/1").ask("never")
    with boxwood.start(tree, state_dir=tmp_path) as system:
        assert sorted(probe.next().data for _ in range(40)) == list(range(40))
        system.supervisor("app").stop_child("k")
        system.ref("k/late").tell(40)
        system.supervisor("app").restart_child("k")
        assert probe.next().data == 40


def test_an_orderly_stop_gives_each_key_with_mail_its_turn_and_a_restart_loses_none(host_stage):
    system = host_stage.start(keyed(host_stage, max_active=1))
    held = host_stage.hold(system.ref("k/first"))
    for number in range(10):
        system.ref(f"k/{number}").tell(f"self.note({number})")
    assert system.status()["k"].queued == 10
    system.ref("k").kill()
    assert isinstance(held.exception(), ActorCrashed)
    host_stage.gate.set()
    system.stop()
    assert sorted(host_stage.all_heard()[1:]) == list(range(10))


@either
def test_the_keys_together_hold_only_so_much_mail(host_stage, monkeypatch, durable):
    system = host_stage.start(keyed(host_stage, max_active=1, mailbox_size=2, durable=durable))
    host_stage.hold(system.ref("k/first"))
    for number in range(7):
        system.ref(f"k/{number}").tell(f"self.note({number})")
    with monkeypatch.context() as hasty, pytest.raises(MailboxFull):  # noqa: PT012
        hasty.setattr("boxwood.actors.host.mail.router.WAIT_FOR_ROOM_SECONDS", 0.05)
        system.ref("k/7").tell("self.note('refused')")

    async def tell_when_there_is_room():
        telling = asyncio.create_task(system.ref("k/7").aio.tell("self.note(7)"))
        await asyncio.sleep(0)
        host_stage.gate.set()
        await telling

    asyncio.run(tell_when_there_is_room())
    assert [host_stage.heard() for _ in range(8)] == list(range(8))


@either
def test_any_printable_text_is_a_key_and_deleting_one_frees_its_disk(tmp_path, probe, durable):
    keys = sorted(["../../x", "a/b", "/", " ", "%_*[", "'; DROP TABLE mail; --", "☕", "\U0002a6d6", "x" * 253])
    gate, keyeds = threading.Event(), [Keyed("k", HostPuppet, durable=durable), Keyed("k2", Counter)]
    tree = Supervisor("app", [probe.child(), Child("gate", Gate, args=[gate]), *keyeds])

    async def manage(handle):
        await handle.aio.sleep("/")
        await handle.aio.delete("/")
        return await handle.aio.keys()

    with boxwood.start(tree, state_dir=tmp_path) as system:
        handle = system.keyed("k")
        system.ref("k2/a").ask(1)
        assert [system.ref(f"k/{key}").ask("self.checkpoint(os.urandom(500_000)); self.key") for key in keys] == keys
        assert handle.keys() == keys
        assert asyncio.run(manage(handle)) == [key for key in keys if key != "/"]
        held = system.ref("k/☕").submit("self.ref('k/nobody').ask('self.hold()'); self.note(2)")
        probe.next()
        queued = system.ref("k/☕").submit("self.note(3)")
        handle.delete("☕")
        gate.set()
        assert [type(held.exception()), type(queued.exception())] == [ActorCrashed, NoSuchActor]
        for key in keys:
            handle.delete(key)
        assert sum(each.stat().st_size for each in state_file(tmp_path).parent.iterdir()) < 200_000
        assert (handle.keys(), system.ref("k/☕").ask("self.last_checkpoint()")) == (["nobody"], None)
        assert system.ref("k2/a").ask(None) == [1]
        system.ref("k/own").ask("self.system.keyed('k').sleep(self.key)")
    assert all_heard(probe) == ["holding"]
    assert {each.name for each in tmp_path.iterdir()} == {"trees"}


def test_deleting_a_keyed_deletes_all_its_keys(start_tree):
    declared = Keyed("k", Counter, durable=True)
    system = start_tree(Supervisor("app", []))
    app = system.supervisor("app")
    app.start_child(declared)
    system.ref("k/a").ask(1)
    with pytest.raises(AlreadyStarted, match="that of a key of k"):
        app.start_child(Child("k/b", Counter))
    app.stop_child("k")
    system.ref("k/a").tell(2)
    app.delete_child("k")
    app.start_child(declared)
    assert (system.keyed("k").keys(), system.ref("k/a").ask(None)) == ([], [])


def test_operators_see_keys_stored_mail_and_dead_letters_and_can_act_on_them(tmp_path, probe, caplog):
    caplog.set_level("INFO", "boxwood")
    gate, flag = threading.Event(), tmp_path / "flag"
    tree = Supervisor("app", [probe.child(), Keyed("k", HostPuppet, durable=True), Child("gate", Gate, args=[gate])])

    async def top():
        screen = Top(client.choose(str(os.getpid())), 0.1)
        async with screen.run_test(size=(120, 30)) as pilot:
            while not screen.query_one(DataTable).row_count:
                await pilot.pause(0.05)
            return str(screen.query_one("#summary").render()), str(screen.query_one(DataTable).get_cell("k", "STORED"))

    with boxwood.start(tree, state_dir=tmp_path, metrics="0") as system:
        system.ref("k/\u00e9").tell(f"os.stat({str(flag)!r}); self.note('resent')")
        assert command("ask", "k/\u00e9", '"1 + 1"') == "2\n"
        command("keys", "k", "--sleep", "\u00e9")
        for _ in range(2):
            system.ref("k/busy").tell("self.hold()")
        probe.next()
        row = next(row for row in json.loads(command("ps", "--json")) if row["name"] == "k")
        assert [row[field] for field in ("keys_awake", "keys_asleep", "stored", "stored_dead_letters")] == [1, 1, 2, 1]
        assert row["stored_age_seconds"] > 0
        assert "1 awake, 1 asleep" in command("ps")
        summary, stored = asyncio.run(top())
        assert ("keys: 1 awake, 1 asleep" in summary, stored) == (True, "2")
        url = next(record.getMessage().split()[-1] for record in caplog.records if "metrics are at" in record.msg)
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
            metrics = response.read().decode()
        for name, value in {"keys_asleep": 1, "stored_messages": 2, "stored_dead_letters": 1}.items():
            assert f'boxwood_{name}{{actor="k",kind="keyed",tree="app"}} {value}.0' in metrics
        assert "k/busy" not in metrics
        assert command("keys", "k").split() == ["KEY", "STATE", "busy", "awake", "\u00e9", "asleep"]
        assert "FileNotFoundError" in command("dead-letters")
        flag.touch()
        command("dead-letters", "--resend", str(json.loads(command("dead-letters", "--json"))[0]["id"]))
        assert (probe.next().data, command("dead-letters")) == ("resent", "there are no stored dead letters\n")
        command("keys", "k", "--delete", "busy")
        gate.set()
        with pytest.raises(boxwood.BoxwoodError, match="k has no key 'busy'"):
            command("keys", "k", "--delete", "busy")


def test_what_cannot_work_is_refused_with_the_reason(start_tree):
    for reason, declare in {
        "cannot contain '/'": lambda: Keyed("a/b", HostPuppet),
        "keep='machine' is for a Box": lambda: Keyed("k", HostPuppet, keep="machine"),
        "never finishes": lambda: Keyed("k", HostPuppet, restart="transient", significant=True),
        "max_active must be from 1": lambda: Keyed("k", HostPuppet, max_active=0),
        "cannot all publish": lambda: Keyed("k", BoxPuppet, machine=Machine(network=Network(ports={80: 8080}))),
        "that of a key of k": lambda: Supervisor("app", [Keyed("k", HostPuppet), Child("k/a", HostPuppet)]),
    }.items():
        with pytest.raises(ValueError, match=reason):
            declare()
    with pytest.raises(StartFailed, match="needs a VM"):
        start_tree(Supervisor("app", [Keyed("k", BoxPuppet, keep="machine")]), "process")
    system = start_tree(Supervisor("app", [Keyed("k", HostPuppet), Child("a", HostPuppet)]))
    with pytest.raises(BadMessage, match="name one, as in k/KEY"):
        system.ref("k").tell(1)
    with pytest.raises(NoSuchActor, match="a is not a Keyed"):
        system.keyed("a")
    assert system.ref("a").ask("[hasattr(self, 'key'), setattr(self, 'key', 5), self.key]") == [False, None, 5]
