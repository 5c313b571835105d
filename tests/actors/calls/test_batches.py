"""Concurrent messages that are waiting go to a box together, and each is still treated as if it had gone alone."""

from contextlib import contextmanager

import pytest

from boxwood import ActorCrashed
from boxwood.actors.message import encode
from boxwood.transport.frames import Assign, Batch, Handled

from support.scripted_cell import ScriptedCell

pytestmark = pytest.mark.shared_system


@contextmanager
def one_batch(boxes):
    """The cell takes nothing until the block ends."""
    with boxes.system._runtime.router.find("a").cell.lock:
        yield


def numbers_sent(scripted):
    frames = [frame for frame in scripted.machine.mailbox.sent if isinstance(frame, Assign | Batch)]
    return [[order.number for order in getattr(frame, "orders", [frame])] for frame in frames]


@pytest.mark.parametrize(("level", "expected"), [(3, [[0, 1, 2], [3, 4]]), (2, [[0], [1], [2], [3], [4]])])
def test_a_batch_fills_the_free_slots_and_an_older_guest_gets_none(level, expected):
    scripted = ScriptedCell(3).started()
    scripted.machine.level = level
    asked = [scripted.ref.submit(n) for n in range(6)]
    scripted.work()
    scripted.say(Handled(2, encode("c")), Handled(0, encode("a")))
    assert numbers_sent(scripted) == expected
    assert [each.done() and each.result() for each in asked] == ["a", False, "c", False, False, False]


@pytest.mark.parametrize(("answers", "seconds", "expected"), [(15, 0, []), (16, 0, [8]), (3, 0.004, [3])])
def test_a_busy_box_is_sent_more_when_there_is_room_for_a_batch_or_after_3_ms(answers, seconds, expected):
    scripted = ScriptedCell(32).started()
    scripted.machine.level = 3
    for _ in range(40):
        scripted.ask()
    scripted.machine.mailbox.sent.clear()
    for number in range(answers):
        scripted.say(Handled(number, encode("done")))
    scripted.clock.pause(seconds)
    scripted.work()
    assert [len(numbers) for numbers in numbers_sent(scripted)] == expected


def test_a_large_message_goes_alone_and_keeps_its_place():
    scripted = ScriptedCell(8).started()
    scripted.machine.level = 3
    for size in (1, 1, 100_000, 1, 1):
        scripted.ref.tell(bytes(size))
    scripted.work()
    assert numbers_sent(scripted) == [[0, 1], [2], [3, 4]]


def test_an_answer_is_not_held_behind_a_handler_that_keeps_the_interpreter_to_itself(boxes):
    a = boxes.start(concurrency=4, shutdown_timeout=0)
    assert [a.look_up("one") for _ in range(20)] == [1] * 20  # Cold, it would be slow enough to be overtaken.
    with one_batch(boxes):
        quick, slow = [a.look_up.submit("one") for _ in range(2)], a.keep_the_interpreter.submit()
    assert ([each.result(20) for each in quick], slow.done()) == ([1, 1], False)


@pytest.mark.parametrize("slow", ["hang", "hang_async", "spin"])
def test_a_slow_handler_holds_up_no_other_in_its_batch_and_takes_the_blame(boxes, slow):
    a = boxes.start(concurrency=4, handler_timeout=3)
    with one_batch(boxes):
        before = a.look_up.submit("one")
        overdue = getattr(a, slow).submit(*[0, 1000] * (slow == "spin"))
        after = [a.look_up.submit("one"), a.add.submit(0)]
    assert [each.result() for each in [before, *after]] == [1, 1, 1]
    assert f"in {slow}\n" in overdue.exception().exit.traceback


@pytest.mark.parametrize("how", ["crash", "end_the_process"])
def test_a_crash_takes_no_answer_that_was_ready(boxes, how):
    a = boxes.start(concurrency=4)
    with one_batch(boxes):
        quick, fatal = [a.look_up.submit("one"), a.add.submit("no number")], getattr(a, how).submit()
    assert (quick[0].result(), type(quick[1].exception()).__name__) == (1, "BadMessage")
    assert isinstance(fatal.exception(), ActorCrashed)


def test_handlers_begin_in_order_though_their_batch_takes_many_time_slices(boxes):
    a = boxes.start(concurrency=1000)
    with one_batch(boxes):
        calls = [a.spin.submit(n, 0.02 if n % 250 == 0 else 0) for n in range(1000)]
    assert [each.result() for each in calls] == [None] * 1000
    assert a.logged() == [str(n) for n in range(1000)]


@pytest.mark.also_in_vm
def test_answers_of_every_size_and_streams_share_a_batch(boxes):
    a, sizes = boxes.start(concurrency=16), [1, 20_000, 20_000, 1, 40_000, 1, 2_000_000, 1]
    with one_batch(boxes):
        calls, stream = [a.count.submit(1, size) for size in sizes], a.count(600)
    assert ([each.result() for each in calls], list(stream)) == ([[bytes(size)] for size in sizes], [*range(600)])
