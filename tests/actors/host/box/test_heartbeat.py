"""An idle box gets few heartbeats, and a frozen one is still noticed in the stated time."""

import signal
import time

import psutil
import pytest

from boxwood import ActorCrashed
from boxwood.actors.host.box import heartbeat
from boxwood.transport.control import Idle, Ping, Pong

from support.scripted_cell import ScriptedCell, reply


class Watched(ScriptedCell):
    """Its control link is read as soon as there is something to read."""

    def __init__(self, pong):
        super().__init__()
        self.machine.control.pong = pong
        self.started()

    def work(self):
        super().work()
        if not self.cell.exit:
            self.cell.on_receive(self.inbox.watched[self.machine.control])

    def pings_in(self, seconds):
        self.machine.control.sent.clear()
        self.run(seconds)
        return len(self.machine.control.sent)

    def seconds_to_notice(self):
        self.machine.control.answers_pings, began = False, self.clock.now
        while not self.cell.exit:
            self.run(1 / 16)
        assert self.cell.exit.cause == "unresponsive"
        return self.clock.now - began


def test_an_idle_box_is_pinged_every_30_seconds():
    box = Watched(Idle())
    assert (box.pings_in(5), box.pings_in(60)) == (5, 2)


def test_a_guest_that_does_not_say_that_it_is_idle_is_pinged_every_second():
    assert Watched(Pong()).pings_in(60) == 60


def test_a_box_with_a_message_in_hand_is_pinged_every_second_whatever_its_guest_says():
    box = Watched(Idle())
    box.ask()
    assert box.pings_in(60) == 60
    box.say(reply("done"))
    box.run(6)
    assert box.pings_in(60) == 2


@pytest.mark.parametrize("idle_seconds", [0, 4.5, 5, 5.5, 34.5, 35, 35.5])
def test_a_box_that_freezes_while_idle_is_noticed_within_35_seconds(idle_seconds):
    box = Watched(Idle())
    box.run(idle_seconds)
    assert 5 <= box.seconds_to_notice() <= 35


def test_a_frozen_box_is_noticed_5_seconds_after_it_is_given_work():
    box = Watched(Idle())
    box.run(7)
    box.machine.control.answers_pings = False
    answer = box.ask()
    assert (box.seconds_to_notice(), answer.exception(0).exit.cause) == (5, "unresponsive")


def test_only_the_ask_that_ends_a_rest_costs_a_ping():
    box = Watched(Idle())
    box.run(7)
    box.machine.control.sent.clear()
    for _ in range(10):
        box.ask()
        box.say(reply("done"))
    assert list(map(type, box.machine.control.sent)) == [Ping]


def test_work_that_comes_before_the_answer_to_a_ping_keeps_the_box_from_resting():
    box = Watched(Idle())
    box.run(4.5)
    box.machine.control.answers_pings = False
    box.run(0.5)
    box.ask()
    box.say(reply("done"))
    box.machine.control.answers_pings = True
    box.machine.control.arrived.append(Idle())
    assert box.pings_in(4) == 4


@pytest.mark.vm
def test_a_vm_rests_only_while_no_command_runs_and_a_command_finds_out_that_it_is_frozen(vm_stage, monkeypatch):
    def await_rest():
        while not beat.resting:
            time.sleep(0.01)

    def rests_soon():
        deadline = time.monotonic() + 60
        while beat._quiet_beats < 3 and not beat.resting:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return beat.resting

    monkeypatch.setattr(heartbeat, "_QUIET_BEATS", 0)
    monkeypatch.setattr(heartbeat, "_REST_SECONDS", 3600)
    system = vm_stage.start(vm_stage.puppet("a"))
    box, beat = system.ref("a"), system._runtime.router.find("a").cell._heartbeat
    await_rest()
    left_behind = int(box.exec("sleep 1000 >/dev/null 2>&1 & echo $!").stdout)
    assert not rests_soon()
    detached = box.spawn(f"kill {left_behind}; exec sleep 1000")
    detached.detach()
    box.ask("1")
    assert not rests_soon()
    box.exec(f"kill {detached.pid}")
    await_rest()
    psutil.Process(system.status()["a"].pid).send_signal(signal.SIGSTOP)
    with pytest.raises(ActorCrashed) as crash:
        box.exec("true")
    assert crash.value.exit.cause == "unresponsive"
