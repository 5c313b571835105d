"""Durable actors within one program, across crashes and orderly stops. test_program_death.py kills the program."""

import asyncio
import os
import sqlite3
import threading
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pykka
import pytest

import boxwood
from boxwood import (
    Actor,
    ActorCrashed,
    AskTimeout,
    BadMessage,
    BoxwoodError,
    Child,
    MailboxFull,
    NoSuchActor,
    NotAllowed,
    Pool,
    Rejected,
    StartFailed,
    Supervisor,
    exposed,
)
from boxwood.supervisors.durable import database, durable_context

from support import programs
from support.puppets import BoxPuppet, HostPuppet, HostTyped, HostWitness, Point
from support.stored_state import all_heard, state_file

pytestmark = pytest.mark.timeout(90)


class Till(Actor):
    def on_start(self):
        self.total = self.last_checkpoint(int, default=0)

    @exposed(raises=(ValueError,))
    def add(self, amount: int) -> int:
        if amount < 0:
            raise ValueError("negative")
        self.total += amount
        self.checkpoint(self.total)
        return self.total

    @exposed
    def count(self, end: int):
        yield from range(end)


@pytest.fixture
def run(tmp_path, probe):
    @contextmanager
    def run(*children):
        with boxwood.start(
            Supervisor("app", [probe.child(), *children], max_restarts=100), state_dir=tmp_path
        ) as system:
            yield system

    return run


def test_a_crash_undoes_the_checkpoint_timers_and_durable_tells_of_its_message_and_nothing_else(stage):
    system = stage.start(Child("b", HostWitness, durable=True), stage.puppet("a", durable=True))
    a, effects = system.ref("a"), "self.checkpoint({0}); self.ref('b').tell({0}); self.send_after(0, 'self.note(-{0})')"
    with pytest.raises(ActorCrashed):
        a.ask(effects.format(1) + "; self.note('at once'); 1 / 0")
    assert a.ask("self.last_checkpoint()") is None
    assert a.ask(effects.format(2) + "; self.last_checkpoint()") == 2
    assert stage.heard() == "at once"
    assert {stage.heard(), stage.heard()} == {2, -2}
    a.kill()
    assert a.ask("self.last_checkpoint()") == 2
    assert len(stage.all_heard()) == 3


def test_a_tell_between_durable_actors_leaves_only_when_its_handler_has_returned(stage):
    system = stage.start(Child("b", HostWitness, durable=True), stage.puppet("a", durable=True))
    held = system.ref("a").submit("[self.ref('b').tell(n) for n in range(3)]; self.hold()")
    assert stage.heard() == "holding"
    system.ref("b").ask("first")
    stage.gate.set()
    held.result()
    assert [stage.heard() for _ in range(4)] == ["first", 0, 1, 2]


@pytest.mark.also_in_vm
def test_a_key_is_handled_once_and_each_repeat_gets_the_stored_reply(stage):
    system = stage.start(stage.puppet("a", durable=True), stage.puppet("plain"))
    a, count = system.ref("a"), "self.seen.append(1); len(self.seen)"
    held = stage.hold(a)
    a.tell(count, key="one")
    repeats = [a.submit(count, key="one") for _ in range(3)]
    a.tell(count, key="one")
    assert not repeats[0].cancel()
    stage.gate.set()
    assert [held.result(), *(each.result() for each in repeats)] == [None, 1, 1, 1]
    assert a.ask(count, key="two") == 2
    a.kill()
    assert asyncio.run(a.aio.ask(count, key="two")) == 2
    assert system.ref("plain").ask(f"self.ref('a').ask({count!r}, key='one')") == 1
    assert a.ask("self.seen") == []
    with pytest.raises(BadMessage, match="a has already had another message with the key 'one'"):
        a.tell("2", key="one")
    with pytest.raises(BadMessage, match="plain is not durable"):
        system.ref("plain").ask("1", key="one")


def test_a_key_in_a_transaction_is_checked_at_once_and_taken_only_by_its_commit(stage):
    system = stage.start(Child("b", HostWitness, durable=True), stage.puppet("a", durable=True))
    a = system.ref("a")
    with pytest.raises(ActorCrashed):
        a.ask("self.ref('b').tell('undone', key='k'); 1 / 0")
    a.ask("[self.ref('b').tell('once', key='k') for _ in range(2)]")
    with pytest.raises(ActorCrashed, match="another message with the key"):
        a.ask("self.ref('b').tell('other', key='k')")
    system.ref("b").ask("last")
    assert [stage.heard(), stage.heard()] == ["once", "last"]


def test_methods_take_keys_and_their_errors_are_stored_too(run):
    with run(Child("till", Till, durable=True)) as system:
        ref = system.ref("till")
        ref.proxy(Till, key="a").add.tell(5)
        assert list(ref.proxy(Till).count(3)) == [0, 1, 2]
        with pytest.raises(Rejected, match="negative"):
            ref.proxy(Till, key="b").add(-1)
        with pytest.raises(BadMessage, match="a stream is not stored"):
            ref.proxy(Till, key="c").count(3)
    with run(Child("till", Till, durable=True)) as system, boxwood.connect(str(os.getpid())) as connection:
        ref = connection.ref("till")
        assert [ref.proxy(Till, key="a").add(5), ref.proxy(Till).add.submit(1).result()] == [5, 6]
        with pytest.raises(Rejected, match="ValueError: negative"):
            ref.proxy(Till, key="b").add(-1)
        assert list(system.dead_letters) == []


def test_a_stored_reply_expires_and_its_row_goes(run, probe, monkeypatch, tmp_path):
    monkeypatch.setattr(database, "REPLY_SECONDS", 0)
    with run(Child("till", Till, durable=True)) as system:
        assert [system.ref("till").proxy(Till, key="a").add(5) for _ in range(2)] == [5, 10]
    with run(Child("a", HostPuppet, durable=True)) as system:
        system.ref("a").tell("self.send_after(0, 'self.note(1)')")
        probe.next()
    with closing(sqlite3.connect(state_file(tmp_path))) as stored:
        assert stored.execute("SELECT * FROM replies").fetchall() == []


def test_timers_outlive_crashes_and_runs_and_a_cancelled_one_never_fires(run, probe, monkeypatch):
    with run(Child("a", HostPuppet, durable=True)) as system:
        a = system.ref("a")
        a.ask("self.timer = self.send_after(3000, 'self.note(0)')")
        a.ask("for n in (2, 1): self.send_after(3600 + n, f'self.note({n})')")
        a.ask("self.timer.cancel(); self.timer = self.send_after(0.2, 'self.note(0)')")
        a.ask("self.timer.cancel(); time.sleep(0.4)")  # It comes due while its cancellation is uncommitted.
        a.kill()
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + 4000)
    with run(Child("a", HostPuppet, durable=True)):
        assert [probe.next().data, probe.next().data] == [1, 2]
    with run(Child("a", HostPuppet, durable=True)):
        pass
    assert all_heard(probe) == [1, 2]


def test_a_timer_that_is_cancelled_before_its_own_commit_never_fires(host_stage):
    a = host_stage.start(host_stage.puppet("a", durable=True)).ref("a")
    host_stage.hold(a, "self.timer = self.send_after(0.2, 'self.seen.append(1)')")
    cancelling = a.submit("self.timer.cancel(); time.sleep(0.4)")
    host_stage.gate.set()
    cancelling.result()
    assert a.ask("self.seen") == []


def test_what_is_stored_for_a_name_that_has_left_the_tree_is_named_at_the_start(run, caplog):
    keyed = boxwood.Keyed("k", HostPuppet, durable=True)
    with run(Pool("pool", HostPuppet, 2, durable=True), keyed) as system:
        for name in ("pool.1", "pool.2", "k/a"):
            system.ref(name).ask("self.timer = self.send_after(999, 1)")
    with run(Pool("pool", HostPuppet, 1, durable=True), keyed):
        pass
    assert caplog.messages == ["stored mail or timers wait until the tree has a durable actor named pool.2"]


def test_stored_timers_count_against_the_quota(run, monkeypatch):
    monkeypatch.setattr(durable_context, "MAX_HANDLES", 3)
    with run(Child("a", HostPuppet, durable=True)) as system:
        system.ref("a").ask("[self.send_after(999, 1) and 0 for _ in range(2)]")
        with pytest.raises(ActorCrashed, match=f"{NotAllowed.__name__}: a may have 3 timers"):
            system.ref("a").ask("[self.send_after(999, 1) and 0 for _ in range(2)]")


def test_a_message_that_is_given_up_is_a_stored_dead_letter_and_can_be_sent_again(run, probe, tmp_path):
    fails = f"self.note('tried'); open({str(tmp_path / 'flag')!r}).close(); 7"
    with run(Child("a", HostPuppet, durable=True, redeliver=1)) as system, system.subscribe("system.dead*") as events:
        system.ref("a").tell(fails, key="k")
        system.ref("a").tell("raise Rejected('no')")
        assert [events.get(30).data["error"] for _ in range(2)] == ["ActorCrashed", "Rejected"]
        with pytest.raises(ActorCrashed, match="FileNotFoundError"):
            system.ref("a").ask(fails, key="k")
        with pytest.raises(Rejected):  # Its asker hears, so it is no dead letter.
            system.ref("a").ask("raise Rejected('no')")
    (tmp_path / "flag").touch()
    with run(Child("a", HostPuppet, durable=True)) as system:
        crashed, rejected = system.dead_letters
        assert (crashed.name, crashed.message, crashed.key, rejected.reason) == ("a", fails, "k", "no")
        system.dead_letters.resend(crashed)
        system.dead_letters.delete(rejected.id)
        assert system.ref("a").ask(fails, key="k") == 7
        assert list(system.dead_letters) == []
        with pytest.raises(BoxwoodError, match=f"there is no dead letter {crashed.id}"):
            system.dead_letters.resend(crashed)
    assert all_heard(probe) == ["tried"] * 3


def test_mail_that_new_code_cannot_decode_becomes_a_stored_dead_letter(run):
    with run(Child("a", HostPuppet, durable=True)) as system:
        system.supervisor("app").stop_child("a")
        system.ref("a").tell("an old kind")
        system.ref("a").tell(Point(3, 4))
    with run(Child("a", HostTyped, args=[Point(1, 1)], durable=True)) as system:
        assert system.ref("a").ask(Point(1, 2), reply=Point) == Point(0, 1)
        (letter,) = system.dead_letters
        assert (letter.error, letter.message) == ("BadMessage", "an old kind")


def test_a_backlog_of_many_pages_is_handled_in_order_and_before_new_mail(run, probe, monkeypatch):
    monkeypatch.setattr(database, "PAGE_ROWS", 7)
    with run(Child("a", HostWitness, durable=True)) as system:
        system.supervisor("app").stop_child("a")
        for number in range(50):
            system.ref("a").tell(number, key=str(number))
        with pytest.raises(NoSuchActor):
            system.ref("a").ask("never")
        assert system.status()["a"].queued == 50
    with run(Child("a", HostWitness, durable=True)) as system:
        repeat = system.ref("a").submit(49, key="49")
        system.ref("a").tell(50)
        assert repeat.result() == 49
    assert all_heard(probe) == list(range(51))


def test_a_stop_that_has_no_time_for_its_mail_leaves_it_stored_at_no_cost(run, probe):
    gate = threading.Event()

    class Slow(HostWitness):
        def on_receive(self, message):
            super().on_receive(message)
            gate.wait()

    with run(Child("a", Slow, durable=True, shutdown_timeout=0.2)) as system:
        asks = [system.ref("a").submit(number) for number in range(3)]
        assert probe.next().data == 0
    gate.set()
    for ask in asks:
        with pytest.raises(NoSuchActor, match="The message is stored"):
            ask.result(30)
    with pytest.raises(NoSuchActor, match="the system has stopped"):
        system.ref("a").tell("too late")
    with run(Child("a", Slow, durable=True)) as system:
        system.ref("a").ask(3)
        assert list(system.dead_letters) == []
    assert all_heard(probe) == [0, 0, 1, 2, 3]


def test_a_handler_that_stops_its_own_actor_and_then_overruns_is_charged_for_it(stage):
    system = stage.start(stage.pool("pool", 1, durable=True, shutdown_timeout=0.1))
    with pytest.raises(ActorCrashed, match="shutdown_timeout"):
        system.ref("pool").ask("threading.Thread(target=self.stop).start(); self.hold()")


def test_an_ask_that_expires_in_the_queue_never_runs_unless_it_has_a_key(host_stage):
    a = host_stage.start(host_stage.puppet("a", durable=True)).ref("a")
    host_stage.hold(a)
    for key in (None, "k"):
        with pytest.raises(AskTimeout):
            a.ask(f"self.seen.append({key!r}); 5", timeout=0.05, key=key)
    assert a.submit("self.seen.append('cancelled')").cancel()
    host_stage.gate.set()
    assert [a.ask("self.seen.append('k'); 5", key="k"), a.ask("self.seen")] == [5, ["k"]]


def test_a_full_durable_mailbox_refuses_tells_from_outside_and_from_transactions(host_stage, monkeypatch):
    monkeypatch.setattr("boxwood.actors.host.mail.router.WAIT_FOR_ROOM_SECONDS", 0.05)
    stage = host_stage
    system = stage.start(stage.puppet("b", durable=True, mailbox_size=2), stage.puppet("a", durable=True))
    stage.hold(system.ref("b"))
    with pytest.raises(ActorCrashed, match="MailboxFull"):
        system.ref("a").ask("[self.ref('b').tell('self.seen.append(0)') for _ in range(3)]")
    for number in (1, 2):  # The crash has given back the room that it held.
        system.ref("b").tell(f"self.seen.append({number})")
    with pytest.raises(MailboxFull):
        system.ref("b").tell("self.seen.append(3)")
    stage.gate.set()
    monkeypatch.undo()
    assert system.ref("b").ask("self.seen") == [1, 2]


def test_a_durable_pool_and_a_subscribers_events_outlive_the_run(run, probe):
    listener = Child(
        "a", HostPuppet, kwargs={"on_start": "self.subscribe('t')", "on_event": "self.note(data)"}, durable=True
    )
    with run(Pool("pool", HostWitness, 3, durable=True), listener) as system:
        system.supervisor("app").stop_child("pool")
        for number in range(300):
            system.ref("pool").tell(number)
        system.publish("t", 300)
    with run(Pool("pool", HostWitness, 3, durable=True), listener):
        assert sorted(probe.next().data for _ in range(301)) == list(range(301))


def test_a_child_added_later_finds_its_mail_and_deleting_it_erases_all(run, probe):
    child = Child("a", HostPuppet, durable=True)
    with run() as system:
        system.supervisor("app").start_child(child).ask("self.checkpoint(1)")
        system.supervisor("app").stop_child("a")
        system.ref("a").tell("self.note(self.last_checkpoint())")
    with run() as system:
        app = system.supervisor("app")
        app.start_child(child)
        assert probe.next().data == 1
        app.stop_child("a")
        system.ref("a").tell("self.note('deleted')")
        app.delete_child("a")
        assert app.start_child(child).ask("self.last_checkpoint()") is None
    assert all_heard(probe) == [1]


def test_an_actor_that_is_made_durable_keeps_its_checkpoint_and_a_plain_tree_has_no_store(run, tmp_path):
    with run(Child("till", Till)) as system:
        system.ref("till").proxy(Till).add(5)
        assert list(system.dead_letters) == []
    assert not (tmp_path / "trees").exists()
    with run(Child("till", Till, durable=True)) as system:
        assert system.ref("till").proxy(Till).add(1) == 6


def test_a_futures_callback_may_tell_a_durable_actor(run, probe):
    with run(Child("a", HostWitness, durable=True)) as system:
        system.ref("a").submit(1).add_done_callback(lambda _: system.ref("a").tell(2))
        assert [probe.next().data, probe.next().data] == [1, 2]


def test_one_program_owns_a_trees_state(run, tmp_path):
    with run(Child("a", HostPuppet, durable=True)):
        with (
            pytest.raises(StartFailed, match=r"the tree 'app' in .* is in use by the process \d+"),
            run(Child("b", Till, durable=True)),
        ):
            pass
        boxwood.start(Supervisor("another", [Child("a", Till, durable=True)]), state_dir=tmp_path).stop()


def test_format_1_opens_whole_and_a_newer_or_damaged_file_is_refused_unchanged(run, probe, tmp_path):
    children = [Child("a", HostPuppet, durable=True), boxwood.Keyed("tills", Till, durable=True)]
    with run(*children):
        path = state_file(tmp_path)
    path.unlink()
    with closing(sqlite3.connect(path)) as stored:
        stored.executescript((programs.REPOSITORY / "tests/formats/state-1.sql").read_text())
    with run(*children) as system:
        assert [probe.next().data, probe.next().data] == ["mail", "timer"]
        assert system.keyed("tills").keys() == ["ada"]
        assert system.ref("tills/ada").proxy(Till, key="paid").add(5) == 5
        assert system.ref("tills/ada").proxy(Till).add(1) == 6
        assert [(each.error, each.message) for each in system.dead_letters] == [("ActorCrashed", "1 / 0")]
    with closing(sqlite3.connect(path)) as stored:
        stored.execute("PRAGMA user_version = 2")
    for complaint in ("is in state format 2", "cannot be opened as a tree's state"):
        before = Path(path).read_bytes()
        with pytest.raises(StartFailed, match=complaint), run(*children):
            pass
        assert path.read_bytes() == before
        path.write_bytes(b"junk" * 2000)


@pytest.mark.parametrize(
    ("cls", "options", "reason"),
    [
        (BoxPuppet, {"concurrency": 2}, "share the actor's state"),
        (HostPuppet, {"restart": "temporary"}, "would have no reader"),
        (pykka.ThreadingActor, {}, "not for a pykka actor"),
    ],
)
def test_what_cannot_be_durable_is_refused_with_the_reason(cls, options, reason):
    with pytest.raises(ValueError, match=reason):
        Child("a", cls, durable=True, **options)
