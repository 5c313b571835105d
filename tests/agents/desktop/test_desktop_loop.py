"""The desktop's loop, controllers and trace, on an environment in memory."""

import base64
import json
import os
import re
import signal
import threading
import zlib
from datetime import UTC, datetime

import pytest

from boxwood import Actor, Child, Image, Machine, Snapshot, Supervisor
from boxwood.agents import prepared
from boxwood.agents.desktop import (
    IMAGE,
    ActorController,
    Click,
    Decision,
    Desktop,
    DesktopError,
    KeyDown,
    MotionController,
    MouseDown,
    MouseMove,
    Press,
    Screenshot,
    Scroll,
    TraceFolder,
    TypeText,
    VisionController,
    Wait,
    loop,
    run_desktop,
)
from boxwood.agents.desktop.desktop import _unpacked
from boxwood.agents.desktop.host import program

from support.model_server import Say, refusal
from support.paper_desktop import RED, WHITE, PaperDesktop, Recorded, picture, raising, scripted


def test_a_run_leaves_its_steps_actions_screenshots_and_logs_in_the_trace(tmp_path):
    run = Recorded(tmp_path, PaperDesktop(), MotionController(), command=["my game", "-v"])
    assert run.steps[-1].reason == "The 10x10 shape of colour #ff0000 moved 7 pixels right, from (20, 10) to (27, 10)."
    assert run.run.pop("started") < run.run.pop("finished")
    assert run.run == {
        "schema_version": 1,
        "id": run.id,
        "task": "win",
        "application": "'my game' -v",
        "agent": "the rule that holds RIGHT",
        "status": "complete",
        "steps": 4,
        "error": None,
    }
    actions = [{"type": "key_down", "key": "RIGHT"}, {"type": "wait", "duration_ms": 1000}]
    actions += [{"type": "key_up", "key": "RIGHT"}]
    assert [step["action"] for step in run.lines("steps.jsonl")] == [*actions, None]
    assert [line["action"] for line in run.lines("actions.jsonl")] == actions
    assert (run.path / "screenshots/0004.png").read_bytes() == picture(27).png()
    assert run.text("stdout.log") == "launched\ngot KeyDown\ngot Wait\ngot KeyUp\n"


@pytest.mark.parametrize("speed", [0, -7])
def test_the_rule_fails_if_the_square_stays_or_goes_the_other_way(tmp_path, speed):
    run = Recorded(tmp_path, PaperDesktop(speed), MotionController())
    assert run.ending == ("failed", "no shape moved right while RIGHT was held for 1000 ms")


def test_the_controller_is_shown_the_task_its_steps_and_the_end_of_the_logs(tmp_path):
    seen = []
    controller = scripted(Wait(1), Wait(2), lambda situation: seen.append(situation) or Wait(3))
    Recorded(tmp_path, PaperDesktop(prints="x" * 10_000), controller)
    assert (seen[0].task, [step.action for step in seen[0].steps]) == ("win", [Wait(1), Wait(2)])
    assert (len(seen[0].logs.stdout), seen[0].logs.stdout.count("got Wait")) == (16_000, 1)


def test_an_action_that_comes_with_done_is_sent(tmp_path):
    run = Recorded(tmp_path, PaperDesktop(), scripted(Decision("last", Press("q"), done=True)))
    assert (run.ending, run.text("stdout.log")) == (("complete", None), "launched\ngot Press\n")


@pytest.mark.parametrize("method", ["start", "launch", "screenshot", "send", "logs", "stop"])
def test_whichever_part_of_the_environment_fails_it_is_stopped_and_the_trace_is_finished(tmp_path, method):
    error = OSError(f"in {method}")
    desktop = PaperDesktop(**{method: raising(error)})
    run = Recorded(tmp_path, desktop, MotionController())
    assert (run.error, run.ending) == (error, ("failed", f"OSError: in {method}"))
    assert desktop.calls[-2:] == ["logs", "stop"]


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (raising(ZeroDivisionError("oops")), "ZeroDivisionError: oops"),
        (raising(KeyboardInterrupt()), "interrupted"),
        (Wait(0), "the task was not done within max_steps (2)"),
        (Decision("hm"), "the controller gave neither an action nor done"),
        ({"type": "jump"}, "unknown action 'jump'; an action's type is one of key_down, key_up, press"),
        ("RIGHT", "unknown action 'RIGHT'"),
        ({"type": "click", "x": 1}, "missing required field `y`"),
        (Click(1.5, 2), "Expected `int`, got `float` - at `$.x`"),
        (MouseDown("thumb"), "'thumb'"),
        (Wait(60_001), "<= 60000"),
        (TypeText("x" * 2001), "length <= 2000"),
        (TypeText("\ud800"), "surrogates not allowed"),
        (Decision(None, done=True), "reason must be text"),
    ],
)
def test_the_first_error_is_the_one_reported_and_the_last_logs_are_saved(tmp_path, answer, error):
    desktop = PaperDesktop(stop=raising(OSError("a later error")))
    run = Recorded(tmp_path, desktop, scripted(Wait(0), answer), max_steps=2)
    assert (run.run["status"], error in run.run["error"]) == ("failed", True), run.run["error"]
    assert not isinstance(run.error, OSError | None)
    assert (desktop.unread, desktop.calls[-1]) == ("", "stop")
    assert (run.path / "screenshots/0002.png").exists()


def test_a_controller_that_forgets_to_answer_is_told_so(tmp_path):
    run = Recorded(tmp_path, PaperDesktop(), lambda _: None)
    assert run.ending == ("failed", "a controller must answer with a Decision, not None")


def test_an_environment_that_hangs_at_the_end_does_not_keep_the_trace_open(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CLOSING_SECONDS", 1)
    release = threading.Event()
    run = Recorded(tmp_path, PaperDesktop(stop=release.wait), scripted())
    release.set()
    assert run.ending == ("failed", "stopping the environment took more than its share of 1 s")


def test_a_second_ctrl_c_does_not_cut_the_closing_short(tmp_path):
    heard = threading.Event()

    def interrupt(*_):
        heard.set()
        raise KeyboardInterrupt

    def stop():
        os.kill(os.getpid(), signal.SIGINT)
        heard.wait()

    previous = signal.signal(signal.SIGINT, interrupt)
    try:
        run = Recorded(tmp_path, PaperDesktop(stop=stop), raising(ValueError("first")))
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (heard.is_set(), run.ending) == (True, ("failed", "ValueError: first"))


def test_a_trace_that_cannot_be_written_stops_the_run_before_it_starts(tmp_path):
    (tmp_path / "file").touch()
    desktop = PaperDesktop()
    with pytest.raises(DesktopError, match=r"cannot be written in .*file.*: Not a directory"):
        run_desktop(desktop, scripted(), TraceFolder(tmp_path / "file"), command=["game"], task="win")
    assert desktop.calls == []


def test_a_trace_folder_is_not_written_over_by_a_second_run(tmp_path):
    trace = TraceFolder(tmp_path)
    run_desktop(PaperDesktop(), scripted(), trace, command=["game"], task="first")
    with pytest.raises(DesktopError, match="already holds a run"):
        run_desktop(PaperDesktop(), scripted(), trace, command=["game"], task="second")
    assert json.loads((trace.path / "run.json").read_text())["task"] == "first"


@pytest.mark.parametrize(("option", "value"), [("command", "game"), ("command", []), ("task", " "), ("max_steps", 0)])
def test_a_bad_option_is_refused_by_name(tmp_path, option, value):
    with pytest.raises(ValueError, match=f"{option} cannot be"):
        run_desktop(PaperDesktop(), scripted(), TraceFolder(tmp_path), **{"command": ["a"], "task": "b", option: value})


@pytest.mark.parametrize(
    ("action", "error"),
    [
        (KeyDown("HYPERSPACE"), "unknown key 'HYPERSPACE'; the keys are LEFT, UP"),
        (Press("ctrl+banana"), "unknown key 'banana'"),
        (Press("ctrl+"), r"unknown key 'ctrl\+'"),
        (MouseMove(800, 0), r"the point \(800, 0\) is off the screen, which ends at \(799, 599\)"),
        (Click(0, -1), r"the point \(0, -1\) is off"),
        (Scroll(0, 600, 1), r"the point \(0, 600\) is off"),
        (TypeText("a\x1bb"), "the control character .*x1b"),
        (Press("A"), "the desktop is not running"),
    ],
)
def test_what_a_desktop_cannot_do_is_named_in_the_trace_and_never_sent(tmp_path, action, error):
    desktop = PaperDesktop()
    desktop.send = Desktop().send
    run = Recorded(tmp_path, desktop, scripted(action))
    assert re.match(error, run.run["error"])
    assert (len(run.lines("steps.jsonl")), run.lines("actions.jsonl")) == (1, [])


def test_a_screenshot_finds_a_colour_and_encodes_its_pixels():
    shot = picture(20)
    assert (shot.find(RED), shot.find(WHITE), shot.find((0, 0, 255))) == ((20, 10, 10, 10), (0, 0, 64, 48), None)
    assert (shot.pixel(20, 10), shot.pixel(19, 10)) == (RED, WHITE)
    with pytest.raises(IndexError, match=r"\(64, 0\)"):
        shot.pixel(64, 0)
    png = Screenshot(1, 2, b"abcdef").png()
    assert zlib.decompressobj().decompress(png.partition(b"IDAT")[2]) == b"\0abc\0def"


@pytest.mark.parametrize("size", [None, 0, 15, 17, 10**7])
def test_pixels_from_a_guest_are_refused_unless_they_fill_the_screen_exactly(size):
    with pytest.raises(DesktopError, match="not a screenshot of 2x2"):
        _unpacked(b"garbage" if size is None else zlib.compress(bytes(size)), 2, 2)


def test_a_flood_of_output_keeps_its_end_and_says_how_much_is_missing():
    stream = program._Stream()
    for data in (b"x" * program.MAX_UNREAD_CHARS, b"y" * 999 + "é".encode()[:1], "é".encode()[1:]):
        stream.feed(data)
    text = stream.read()
    assert (text[:31], text[-2:], stream.read()) == ("\n[1,000 characters left out]\nxx", "yé", "")


@pytest.mark.parametrize(("path", "context"), [("app", None), ("app/Dockerfile", None), ("Dockerfile", "app")])
def test_the_prepared_snapshot_is_named_for_the_context_of_its_dockerfile(tmp_path, path, context):
    (tmp_path / "app").mkdir()
    machine = Machine(image=Image.dockerfile(tmp_path / path, context=context and tmp_path / context))
    before = prepared.name_for("desktop", machine, (800, 600))
    assert prepared.name_for("desktop", machine, (800, 600)) == before
    (tmp_path / "app/data").write_text("new")
    assert prepared.name_for("desktop", machine, (800, 600)) != before


def test_the_prepared_snapshot_is_named_for_its_image_size_files_and_code(tmp_path, monkeypatch):
    (tmp_path / "data").write_text("old")
    copying = Machine(image=IMAGE.copy(tmp_path, "/opt"))
    plain, size = Machine(image=IMAGE), (800, 600)
    names = [prepared.name_for("desktop", *each) for each in [(plain, size), (plain, (640, 480)), (copying, size)]]
    assert prepared.name_for("desktop", Machine(image=IMAGE, env={"A": "b"}), size) == names[0]
    (tmp_path / "data").write_text("newer")
    names.append(prepared.name_for("desktop", copying, size))
    monkeypatch.setattr(prepared, "_code", lambda: ["another Boxwood"])
    names.append(prepared.name_for("desktop", plain, size))
    assert len(set(names)) == 5


def test_a_new_prepared_snapshot_displaces_its_stale_versions_and_the_oldest_but_none_of_the_users():
    names = ["sandbox", "prepared-interpreter-e-1"]
    names += [f"prepared-desktop-{each}" for each in ("a-1", "b-1", "c-1", "d-1", "e-1", "e-2")]
    others = [Snapshot(name, name, datetime.now(UTC), "", 256) for name in names]
    assert [each.box[-3:] for each in prepared.displaced(others, "prepared-desktop-e-2")] == ["a-1", "b-1", "e-1"]


class Jumper(Actor):
    def on_receive(self, situation):
        return {"reason": f"I see {situation['screenshot']['width']}", "action": {"type": "jump"}}


def test_an_unknown_action_from_an_actor_is_named(tmp_path, start_tree):
    system = start_tree(Supervisor("app", [Child("jumper", Jumper)]))
    run = Recorded(tmp_path, PaperDesktop(), ActorController(system.ref("jumper")))
    assert (run.run["agent"], run.run["error"][:21]) == ("the actor jumper", "unknown action 'jump'")


@pytest.fixture
def with_vision(tmp_path, start_tree, server):
    def run(api, *script):
        server.script(*script)
        system = start_tree(Supervisor("app", [server.model(api).child()]))
        return Recorded(tmp_path, PaperDesktop(), VisionController(system.ref("model")), task="Click the square.")

    return run


def deciding(**arguments):
    return Say(calls=[("decide", {"reason": "because", **arguments})])


@pytest.mark.parametrize("api", ["anthropic", "openai"])
def test_a_vision_model_is_shown_the_screenshot_and_its_steps_and_is_obeyed(with_vision, server, api):
    as_text = '```json\n{"reason": "clicked", "done": true}\n```'
    run = with_vision(api, deciding(action={"type": "click", "x": 25, "y": 15}), as_text)
    assert run.steps == [Decision("because", Click(25, 15)), Decision("clicked", done=True)]
    body = json.dumps(server.requests[1].body)
    assert body.count(base64.b64encode(picture(20).png()).decode()) == 1
    assert all(each in body for each in ("Click the square.", "64x48", "because", "got Click", "type_text"))


def test_a_vision_model_is_told_what_was_wrong_and_tries_again(with_vision, server):
    off_screen = deciding(action={"type": "click", "x": 64, "y": 0})
    run = with_vision("openai", "I would click.", off_screen, deciding(done=True))
    assert run.ending == ("complete", None)
    assert "the point (64, 0) is off the screen" in json.dumps(server.requests[2].body)


@pytest.mark.parametrize(
    ("script", "error"),
    [
        ([deciding(), Say("{", cut_off=True), deciding(action={"type": "fly"})], "The last: unknown action 'fly'"),
        ([Say("no", refused=True)], "the model refused"),
        ([refusal(400, "this model takes no images")], "this model takes no images"),
    ],
)
def test_a_vision_model_that_cannot_decide_fails_the_run(with_vision, script, error):
    run = with_vision("openai", *script)
    assert (run.run["status"], error in run.run["error"]) == ("failed", True), run.run["error"]
