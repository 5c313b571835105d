"""The host keeps no more copies of a large message than it must, and treats it as it does any other."""

import threading

import pytest

from boxwood import ActorCrashed, Child, MailboxFull, NoSuchActor
from boxwood.actors.host.mail import router
from boxwood.actors.host.mail.mailbox import Letter, StandIn
from boxwood.actors.message import encode
from boxwood.transport.frames import Deliver
from boxwood.transport.limits import MIB

from support.puppets import HostPuppet

pytestmark = pytest.mark.shared_system

PADDING = 9 * MIB
TELL = f"self.ref('full').tell('self.seen.append(\"large\") #' + 'x' * {PADDING})"


def start_with_a_full_mailbox(stage):
    system = stage.start(Child("full", HostPuppet, mailbox_size=1), stage.puppet("a"))
    stage.hold(system.ref("full"))
    system.ref("full").tell("self.seen.append('first')")
    return system


def await_stand_in(system):
    parked = system._runtime.router.find("full").mailbox._parked
    while not parked:
        threading.Event().wait(0.001)
    assert [type(each) for each in parked] == [StandIn]


def test_a_large_tell_waits_for_room_in_its_box(box_stage):
    system = start_with_a_full_mailbox(box_stage)
    telling = system.ref("a").submit(TELL)
    await_stand_in(system)
    box_stage.gate.set()
    assert (telling.result(), system.ref("full").ask("self.seen")) == (None, ["first", "large"])


def test_the_room_that_a_large_tell_has_waited_for_goes_to_no_later_one(box_stage):
    system = start_with_a_full_mailbox(box_stage)
    telling, full = system.ref("a").submit(TELL), system._runtime.router.find("full")
    await_stand_in(system)
    later = system._runtime.router.send(full, Letter(Deliver(None, encode("self.seen.append('later')"), False), 30))
    box_stage.gate.set()
    assert (telling.result(), later.result()) == (None, b"")
    assert (system.ref("full").ask("self.seen"), full.mailbox.stand_ins) == (["first", "large", "later"], ())


def test_room_is_not_kept_for_ever_for_a_tell_that_never_arrives(host_stage, monkeypatch):
    system = start_with_a_full_mailbox(host_stage)
    full = system._runtime.router.find("full")
    room = system._runtime.router.send(full, StandIn("a", PADDING))
    monkeypatch.setattr(router, "WAIT_FOR_ROOM_SECONDS", 0.05)
    host_stage.gate.set()
    assert room.result() == b""
    while full.mailbox.stand_ins:
        threading.Event().wait(0.001)
    assert system.ref("full").ask("self.seen") == ["first"]


def test_one_that_finds_none_is_refused_and_the_box_goes_on(box_stage, monkeypatch):
    monkeypatch.setattr(router, "WAIT_FOR_ROOM_SECONDS", 0.05)
    system = start_with_a_full_mailbox(box_stage)
    attempt = "try:\n {}\nexcept BoxwoodError as error:\n name = type(error).__name__\nname"
    assert system.ref("a").ask(attempt.format(TELL)) == MailboxFull.__name__
    assert system.ref("a").ask(attempt.format(TELL.replace("full", "nobody"))) == NoSuchActor.__name__
    monkeypatch.undo()
    box_stage.gate.set()
    system.ref("a").ask(TELL)
    assert system.ref("full").ask("self.seen") == ["first", "large"]


def test_one_whose_receiver_finishes_meanwhile_is_one_dead_letter(box_stage):
    system = start_with_a_full_mailbox(box_stage)
    telling, full = system.ref("a").submit(TELL), system._runtime.router.find("full")
    await_stand_in(system)
    system._runtime.router.close(full)
    assert (telling.result(), full.dead_letters) == (None, 2)  # The first tell is the other.
    box_stage.gate.set()


def test_a_crash_report_shows_a_large_message_that_was_not_kept(host_stage, caplog):
    a = host_stage.start(host_stage.puppet("a")).ref("a")
    with pytest.raises(ActorCrashed):
        a.ask("1 / 0 #" + "x" * PADDING)
    a.ask("0")
    assert "'1 / 0 #xxx" in caplog.text
    assert f"({PADDING + 7:,} bytes)" in caplog.text


def test_a_large_message_is_whole_when_it_is_redelivered(host_stage):
    a = host_stage.start(host_stage.puppet("a", redeliver=1)).ref("a")
    code = "if not self.last_checkpoint(): self.checkpoint(1); 1 / 0\n'again' #"
    assert a.ask(code + "x" * PADDING) == "again"


def test_each_subscriber_gets_the_whole_of_a_large_event(host_stage):
    hooks = {"on_start": "self.subscribe('large')", "on_event": "self.note(len(data))"}
    system = host_stage.start(*(host_stage.puppet(name, **hooks) for name in "ab"))
    system.publish("large", bytes(PADDING))
    assert [host_stage.heard(), host_stage.heard()] == [PADDING] * 2
