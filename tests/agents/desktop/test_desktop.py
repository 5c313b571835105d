"""Desktops in real VMs. They share one image and one prepared snapshot."""

import json
import shutil
import signal
import sqlite3
import sys
from contextlib import closing

import psutil
import pytest

from boxwood import Machine, Snapshots
from boxwood.agents.desktop import (
    Click,
    Desktop,
    DesktopError,
    KeyDown,
    KeyUp,
    MouseDown,
    MouseMove,
    MouseUp,
    Press,
    Scroll,
    TypeText,
    Wait,
)
from boxwood.machines.cache import folders, home
from boxwood.machines.qemu import hypervisor, template

from support import programs
from support.paper_desktop import Recorded, raising, scripted
from support.programs import BOXWOOD, EXAMPLES, REPOSITORY

# Whichever runs first builds the image.
pytestmark = [pytest.mark.vm, pytest.mark.timeout(600)]

NOTEPAD = REPOSITORY / "tests/support/notepad.py"
COMMAND = ["python3", "notepad.py"]
# It comes with the X server, and opens a window much sooner than Tk.
LIGHT = ["sh", "-c", "echo ready; exec xkbwatch"]


@pytest.fixture(scope="module", autouse=True)
def _own_state_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("desktop-home")
    home.cache_dir().mkdir(parents=True, exist_ok=True)
    (folder / "cache").symlink_to(home.cache_dir())
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BOXWOOD_HOME", str(folder))
        yield


class TestInput:
    @pytest.fixture(scope="class")
    @staticmethod
    def desktop():
        with Desktop(uploads=[NOTEPAD], machine=Machine(env={"WORD": "hello"})) as desktop:
            desktop.launch(COMMAND)
            yield desktop

    @staticmethod
    def after(desktop, *actions):
        for action in [*actions, Press("F1")]:
            desktop.send(action)
        printed = ""
        while not printed.endswith("}\n"):  # It comes by another way than the answer to the action.
            desktop.screenshot()
            printed += desktop.logs().stdout
        return json.loads(printed.splitlines()[-1])

    def test_typed_text_arrives_exactly(self, desktop):
        ascii_text = "".join(map(chr, range(32, 127)))
        text = f"{ascii_text}\n\tÉé ßẞ İı Ωω Яя €¡ ¦ 日本語 שלום e\u0301 \u00a0 🌳 aa"
        assert self.after(desktop, TypeText(text))["text"] == text

    def test_more_characters_than_spare_keys_arrive_exactly_in_a_program_that_falls_behind(self, desktop):
        text = "§" + "".join(map(chr, range(0x4E00, 0x4E00 + 150)))
        assert self.after(desktop, TypeText(text))["text"] == text

    def test_a_held_modifier_changes_a_press_but_not_typed_text(self, desktop):
        actions = [KeyDown("shift"), TypeText("a1"), Press("b"), KeyUp("Shift"), Press("C"), Press("space")]
        assert self.after(desktop, *actions)["text"] == "a1Bc "

    def test_combinations_clicks_drags_and_the_wheel_arrive(self, desktop):
        drag = [MouseMove(5, 6), MouseDown("right"), MouseMove(700, 8), MouseUp("right")]
        report = self.after(desktop, Press("ctrl+shift+s"), Click(30, 40, count=2), *drag, Scroll(9, 9, down=2))
        clicks = ["down 1 at 30,40", "double", "down 3 at 5,6", "up 3 at 700,8"]
        assert report["events"] == ["save as", *clicks, "down 5 at 9,9", "down 5 at 9,9"]

    def test_keys_go_to_the_window_that_was_last_opened_or_clicked(self, desktop):
        desktop.send(Press("F4"))
        while desktop.screenshot().find((0, 255, 0)) != (600, 500, 100, 50):
            pass
        report = self.after(desktop, Press("x"), Click(20, 20), Press("y"))
        assert report == {"text": "y", "events": ["dialog x", "down 1 at 20,20"]}

    def test_a_program_that_quits_is_no_error_and_one_that_fails_to_start_is_named(self, desktop):
        desktop.send(Press("F3"))
        while not desktop.logs().exited:
            desktop.screenshot()
        with pytest.raises(DesktopError, match="nonesuch exited with status 127: nonesuch: No such file"):
            desktop.launch(["nonesuch"])
        with pytest.raises(DesktopError, match="the program true exited without opening a window"):
            desktop.launch(["true"])

    def test_each_start_gives_a_clean_machine_with_the_uploads_and_variables(self, desktop):
        desktop.box.write("/app/litter", "")
        desktop.start()
        assert desktop.box.exec("echo $WORD /app/*").stdout == b"hello /app/notepad.py\n"
        desktop.box.kill()
        desktop.start()
        assert desktop.screenshot().find((0, 0, 0)) == (0, 0, 800, 600)


@pytest.fixture
def failed_run(tmp_path):
    """Gives the trace's error, having checked that the logs were saved and that no process is left."""

    def run(desktop, controller, printed="ready\n", **options):
        before = set(psutil.Process().children(recursive=True))
        recorded = Recorded(tmp_path, desktop, controller, **{"command": LIGHT, **options})
        desktop.stop()  # Again.
        assert programs.survivors(set(psutil.Process().children(recursive=True)) - before) == []
        assert (recorded.run["status"], recorded.text("stdout.log")) == ("failed", printed)
        return recorded

    return run


def test_a_crash_of_the_program_ends_the_run_with_its_last_words(failed_run):
    def crash(_):
        desktop.box.exec("echo last words >/proc/$(pgrep xkbwatch)/fd/2; pkill -SEGV xkbwatch")
        return Wait(0)

    desktop = Desktop()
    run = failed_run(desktop, scripted(crash, *[Wait(100)] * 500), max_steps=500)
    assert run.run["error"] == "the program sh -c 'echo ready; exec xkbwatch' was killed by SIGSEGV: last words"
    assert run.text("stderr.log") == "last words\n"


def test_a_killed_vm_ends_the_run_and_its_logs_outlive_it(failed_run):
    def kill_qemu(_):
        psutil.Process(desktop._system.status()["desktop"].pid).kill()
        return Press("a")

    desktop = Desktop()
    run = failed_run(desktop, scripted(kill_qemu))
    assert run.run["error"] == "the desktop is gone: machine_failed (its machine vanished)"


def test_a_program_that_opens_no_window_is_named(failed_run):
    run = failed_run(Desktop(window_timeout=0.1), scripted(), "", command=["sleep", "1000"])
    assert run.run["error"] == "the program sleep 1000 opened no window within 0.1 s"


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        (raising(LookupError("lost")), "LookupError: lost"),
        (Wait(0), "the task was not done within max_steps (1)"),
    ],
    ids=["raises", "runs out of steps"],
)
def test_a_controller_that_fails_leaves_no_vm(failed_run, answer, error):
    assert failed_run(Desktop(), scripted(answer), max_steps=1).run["error"] == error


def test_ctrl_c_finishes_the_trace_and_leaves_no_vm(tmp_path):
    controller = "from boxwood.agents.desktop import *\nidle = lambda _: Decision('idling', Wait(60_000))"
    file = programs.write(tmp_path / "controller.py", controller)
    options = ["--task", "Wait.", "--dir", tmp_path, "--controller", f"{file}:idle"]
    with programs.running(*BOXWOOD, "desktop", "run", file, "--command", LIGHT[-1], *options) as process:
        programs.read_until(process, "idling")
        started = programs.descendants(process.pid)
        assert any("qemu" in each.name() for each in started)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    assert programs.survivors(started) == []
    (record,) = tmp_path.glob("*/run.json")
    assert [json.loads(record.read_text())[key] for key in ("status", "error")] == ["failed", "interrupted"]
    assert record.with_name("stdout.log").read_text() == "ready\n"


def test_the_command_holds_right_and_sees_the_square_move():
    result = programs.run(*BOXWOOD, "desktop", "run", EXAMPLES / "ice_game.py", "--task", "Move right.")
    assert (result.returncode, "shape of colour #e4572e moved" in result.stdout) == (0, True), result
    run_id = result.stdout.split()[-1]
    assert f"{run_id}  " in programs.run(*BOXWOOD, "desktop", "runs").stdout
    assert "move 1: right to" in (home.state_dir() / "desktop-runs" / run_id / "stdout.log").read_text()


def test_the_examples_player_wins_the_game_from_a_box_of_its_own(tmp_path):
    result = programs.run(sys.executable, EXAMPLES / "ice_player.py", tmp_path)
    assert (result.returncode, "the game is won" in result.stdout) == (0, True), result
    assert next(tmp_path.glob("*/stdout.log")).read_text().endswith("won in 6 moves\n")


def test_the_snapshot_is_shared_by_every_run_and_made_again_when_it_is_damaged():
    if not list(Snapshots()):
        with Desktop():
            pass
    (old,) = Snapshots()
    with closing(sqlite3.connect(home.state_dir() / "snapshots.sqlite3")) as database, database:
        database.execute("UPDATE pages SET content = x'00' WHERE rowid > (SELECT max(rowid) - 20 FROM pages)")
    # As after a prune. While the cache has its unpacked copy, the damaged pages are not read.
    unpacked = folders.digest(old.id, hypervisor.qemu_account(), template.FILES)
    for folder in home.cache_dir().glob(f"v*/templates/{unpacked}"):
        shutil.rmtree(folder)
    with Desktop() as desktop:
        assert desktop.screenshot().find((0, 0, 0)) == (0, 0, 800, 600)
    (new,) = Snapshots()
    assert (new.box, new.id != old.id) == (old.box, True)
