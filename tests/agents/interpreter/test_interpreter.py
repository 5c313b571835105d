"""Interpreters in real VMs. They share one image and one prepared snapshot, and most share one machine."""

import asyncio
import json
import sys
import threading
import uuid

import pytest

import boxwood
from boxwood import BoxwoodError, Child, Machine, Mount, Network, Snapshots, Supervisor
from boxwood.agents.interpreter import Interpreter, InterpreterBox, context, prepare
from boxwood.agents.interpreter.cell import MAX_OUTPUT_CHARS
from boxwood.agents.interpreter.messages import MAX_RESULTS
from boxwood.agents.models import ToolCall
from boxwood.machines.snapshots.database_process import DatabaseProcess

from support import programs

pytestmark = [pytest.mark.vm, pytest.mark.timeout(600)]

PANIC = "open('/proc/sysrq-trigger', 'w').write('c')"


@pytest.fixture(scope="module")
def shared():
    with Interpreter() as interpreter:
        yield interpreter


@pytest.fixture
def python(shared):
    shared.reset()
    return shared


def value(cell):
    assert cell.error is None, str(cell)
    return cell.value["text/plain"]


def test_variables_last_and_a_cell_gives_its_output_and_its_value(python):
    first = python.run("import sys\nx = 6\nprint('out')\nprint('é', end='', file=sys.stderr)")
    assert (first.stdout, first.stderr, first.results, first.error, first.count) == ("out\n", "é", [], None, 1)
    second = python.run("\ufeffdisplay('shown')\r\nx * 7\r\n")
    assert second.results == [{"text/plain": "'shown'"}, {"text/plain": "42"}]
    assert (second.value, second.stdout, second.count) == (second.results[1], "", 2)
    assert [str(python.run(code)) for code in ("", "x;", "_")] == ["", "", "42"]


def test_await_works_at_the_top_level_and_so_does_asyncio_run(python):
    python.run("import asyncio\ntask = asyncio.create_task(asyncio.sleep(0, 5))\nawait asyncio.sleep(0)")
    assert value(python.run("await task")) == "5"
    assert value(python.run("asyncio.run(asyncio.sleep(0, 6))")) == "6"


def test_what_other_programs_print_is_the_cells_and_files_are_shared_with_commands(python):
    python.box.write("mine.py", "answer = 42")
    cell = python.run("import mine, os, logging\n!echo {mine.answer}\nos.system('echo a >&2')\nlogging.warning('b')")
    assert (cell.stdout, cell.stderr) == ("42\n", "a\nWARNING:root:b\n")
    assert python.run("if not os.fork(): print('child')\nelse: os.wait()").stdout == "child\n"
    assert value(python.run("os.environ['A']", env={"A": "b"})) == "'b'"
    assert value(python.run("'A' in os.environ")) == "False"


def test_output_comes_while_the_cell_is_still_running(python):
    heard = []

    def on_output(name, text):
        heard.append((name, text))
        python.box.write("/tmp/heard", "")

    code = "import os, time\nprint('one')\nwhile not os.path.exists('/tmp/heard'): time.sleep(0.01)\nprint('two')"
    assert python.run(code, on_output=on_output, timeout=60).stdout == "one\ntwo\n"
    assert heard == [("stdout", "one\n"), ("stdout", "two\n")]


def test_a_figure_is_png_and_a_data_frame_is_html_and_text(python):
    cell = python.run("import matplotlib.pyplot as plt\nplt.plot([0, 1]);")
    assert [each["image/png"][:4] for each in cell.results] == [b"\x89PNG"], str(cell)
    frame = python.run("import pandas\npandas.DataFrame({'figs': [12]})")
    assert frame.results == [frame.value]
    assert "<td>12</td>" in frame.value["text/html"]
    assert frame.value["text/plain"].split() == ["figs", "0", "12"]


@pytest.mark.parametrize(
    ("code", "kind", "text"),
    [
        ("def f(): return 1 / 0\nf()", "ZeroDivisionError", "division by zero"),
        ("x x", "SyntaxError", "invalid syntax"),
        ("raise SystemExit(3)", "SystemExit", "3"),
        ("input()", "EOFError", "EOF"),
        ("%nonsense", "UsageError", "%nonsense"),
        ("raise ValueError('\\ud800')", "ValueError", "\\ud800"),
    ],
)
def test_an_exception_is_the_cells_error_and_the_variables_stay(shared, code, kind, text):
    cell = shared.run(f"kept = {kind!r}") and shared.run(code)
    assert (cell.error.type, cell.stdout) == (kind, "")
    assert text in cell.error.text
    assert kind in cell.error.traceback
    assert "\x1b" not in str(cell)
    assert value(shared.run("kept")) == repr(kind)


@pytest.mark.parametrize("code", ["while True: pass", "import asyncio\nawait asyncio.sleep(99)", "!sleep 99"])
def test_a_timeout_stops_the_cell_and_keeps_the_variables(python, code):
    python.run("import asyncio")  # A process's first cell is slow, and would use up the time.
    cell = python.run(f"x = 1\nprint('before')\n{code}\nx = 2", timeout=2)
    assert (cell.error.type, cell.stdout) == ("TimeoutError", "before\n")
    assert "after 2 s" in str(cell)
    assert value(python.run("import asyncio\nawait asyncio.sleep(0)\nx, len(asyncio.all_tasks())")) == "(1, 1)"


def test_interrupt_stops_the_running_cell_and_no_later_one(python):
    printed = threading.Event()
    thread = threading.Thread(target=lambda: printed.wait(60) and python.interrupt())
    thread.start()
    cell = python.run("import time\nx = 1\nprint()\ntime.sleep(99)", on_output=lambda *_: printed.set())
    thread.join()
    assert cell.error.type == "KeyboardInterrupt"
    python.interrupt()
    assert value(python.run("time.sleep(0.3)\nx")) == "1"


def test_an_error_in_on_output_stops_the_cell(python):
    with pytest.raises(ZeroDivisionError):
        python.run("x = 1\nwhile True: print(x)", on_output=lambda *_: 1 / 0)
    assert str(python.run("x")) == "1"


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import signal\nsignal.signal(2, signal.SIG_IGN)\nprint()\nwhile True: pass", "after it was interrupted"),
        ("import ctypes\nctypes.string_at(0)", "Segmentation fault"),
        ("import os\nos._exit(3)", "status 3"),
        ("hoard = []\nwhile True: hoard.append(b'x' * 20_000_000)", "memory runs out"),
    ],
)
def test_a_cell_that_ends_its_process_loses_the_variables_but_not_the_files(python, monkeypatch, code, cause):
    monkeypatch.setattr(context, "INTERRUPT_SECONDS", 0.5)
    python.run("x = open('/tmp/kept', 'w').close()")
    error = python.run(code, on_output=lambda *_: python.interrupt()).error
    assert error.type == "VariablesLost"
    assert cause in error.text
    assert str(python.run("import os\n'x' in dir(), os.remove('/tmp/kept')")) == "(False, None)"


def test_a_loss_between_two_cells_is_told_with_the_second(python):
    pid = value(python.run("import os\nos.getpid()"))
    python.box.exec(f"kill -9 {pid}; until grep -q zombie /proc/{pid}/status; do :; done", timeout=60)
    cell = python.run("os")
    assert cell.error.type == "NameError"
    assert "variables were lost" in cell.stderr


def test_output_and_results_are_bounded(python):
    cell = python.run("print('first', 'x' * 3_000_000, 'last')")
    assert (cell.stdout[:5], cell.stdout[-5:], cell.truncated) == ("first", "last\n", True)
    assert "[2,000,012 characters left out]" in cell.stdout
    assert len(cell.stdout) < MAX_OUTPUT_CHARS + 100
    show = "get_ipython().display_pub.publish"
    cell = python.run(f"{show}({{'text/plain': 'x' * 17_000_000}})\nfor n in range(1001): {show}({{'text/plain': ''}})")
    assert (len(cell.results), cell.truncated) == (MAX_RESULTS, True)
    assert cell.stderr == "[Results left out, as too many or too large: 2]\n"


def test_forks_have_the_variables_and_then_go_their_own_ways(python):
    python.run("import random\nseen = [1]\nrandom.random()")
    first, second = python.fork(2)
    with first, second:
        assert value(first.run("seen.append(2)\nseen")) == "[1, 2]"
        assert [value(each.run("seen")) for each in (second, python)] == ["[1]", "[1]"]
        assert len({value(each.run("random.random()")) for each in (first, second, python)}) == 3
    with pytest.raises(BoxwoodError, match="not running"):
        first.run("seen")


def test_a_copy_that_was_made_in_the_middle_of_a_cell_stops_that_cell(python):
    copies = []

    def copy(*_):
        copies.extend(copies or python.box.fork())
        python.interrupt()

    python.run("import time\nx = 1\nprint()\ntime.sleep(99)", on_output=copy)
    assert str(Interpreter.on(copies[0]).run("x")) == "1"
    copies[0].stop()


def test_contexts_share_a_machine_and_each_has_its_own_variables_user_and_folder(python):
    python.run("x = 1")
    with Interpreter.on(python.box, "other", user="nobody", cwd="/tmp") as other:
        assert value(other.run("import os\n'x' in dir(), os.getuid(), os.getcwd()")) == "(False, 65534, '/tmp')"
    assert value(python.run("x")) == "1"
    with pytest.raises(BoxwoodError, match=r"cannot start: .*/nowhere"):
        Interpreter.on(python.box, "other", cwd="/nowhere").run("1")


@pytest.mark.parametrize("own", [{}, {"user": "nobody"}, {"env": {"PYTHONPATH": "/shown"}}], ids=str)
def test_cells_have_the_user_folder_and_variables_that_commands_have(shared, tmp_path, own):
    tmp_path.chmod(0o755)
    machine = Machine(memory_mib=512, mounts=[Mount(tmp_path, "/shown")], network=Network(allow=["a.invalid"]), **own)
    code = "import os, sys\nprint(os.getuid(), os.getcwd(), os.path.ismount('/shown'), '/shown' in sys.path)\n"
    code += "print([os.environ.get(name) for name in ('HOME', 'PATH', 'https_proxy')])"
    with Interpreter(machine) as python:
        assert python.run(code).stdout == python.box.exec(["python3", "-c", code]).stdout.decode() != ""


def test_a_prepared_snapshot_is_unpacked_only_once(shared, monkeypatch):
    prepare()
    prepare()  # The first may have had to take it.
    monkeypatch.setattr(DatabaseProcess, "run", lambda *_: pytest.fail("it was unpacked again"))
    with Interpreter() as python:
        assert value(python.run("1")) == "1"


def test_a_coroutine_hears_the_output_and_cancelling_it_interrupts_the_cell(python):
    async def main():
        heard = asyncio.Queue()
        task = asyncio.create_task(python.aio.run("x = 1\nwhile True: print(x)", on_output=lambda *a: heard.put(a)))
        name, text = await heard.get()
        task.cancel()
        cells = await asyncio.gather(*(python.aio.run(f"x + {n}") for n in range(3)))
        return name, text[0], [str(cell) for cell in cells]

    assert asyncio.run(main()) == ("stdout", "1", ["1", "2", "3"])


def test_it_is_a_tool(python):
    tool = python.tool()
    answers = [tool.answer(ToolCall("1", "python", json.dumps({"code": code}))) for code in ("x = 2", "x * 3", "y")]
    assert (tool.spec.name, tool.spec.parameters["required"]) == ("python", ["code"])
    assert [each.content for each in answers[:2]] == ["(no output)", "6"]
    assert answers[2].content.endswith("NameError: name 'y' is not defined")


@pytest.mark.parametrize(
    ("code", "cause"), [(PANIC, "crashed"), ("import os\nos.kill(os.getppid(), 19)", "did not answer")]
)
def test_a_cell_that_wrecks_the_machine_says_what_was_lost_and_the_next_has_a_clean_one(
    python, monkeypatch, code, cause
):
    python.run("x = open('/tmp/lost', 'w').close()")
    with monkeypatch.context() as patch:
        patch.setattr(context, "ANSWER_SECONDS", 30 if code == PANIC else 2)
        error = python.run(code).error
    assert error.type == "VariablesLost"
    assert cause in error.text
    assert "the variables and the files were lost" in error.text
    assert str(python.run("import os\n'x' in dir(), os.path.exists('/tmp/lost')")) == "(False, False)"


def test_a_named_interpreter_outlives_its_program_and_a_crash_goes_back_to_what_was_stored(shared):
    name = f"test-{uuid.uuid4().hex}"
    program = f"from boxwood.agents.interpreter import *\nwith Interpreter(name={name!r}) as it: it.run('x = 41')"

    async def carry_on():
        async with Interpreter(name=name) as python:
            return [await python.aio.run(code) for code in ("x += 1\nx", PANIC, "x")]

    try:
        first = programs.run(sys.executable, "-c", program)
        assert first.returncode == 0, first.stderr
        resumed, crashed, after = asyncio.run(carry_on())
    finally:
        Snapshots().delete(*[each for each in Snapshots() if name in each.box])
    assert (str(resumed), crashed.error.type, value(after)) == ("42", "VariablesLost", "41")
    assert "as it was when it was last stored" in after.stderr


def test_a_box_whose_image_lacks_ipython_says_so_and_goes_on():
    with boxwood.start(Supervisor("plain", [Child("box", InterpreterBox)])) as system:
        with pytest.raises(BoxwoodError, match="an image with Python and IPython"):
            Interpreter.on(system.ref("box")).run("1")
        assert system.ref("box").exec("echo here").stdout == b"here\n"


def test_bad_arguments_are_refused(shared):
    for options in ({"timeout": 0}, {"env": {"A=": "b"}}, {"on_output": 1}):
        with pytest.raises((TypeError, ValueError), match=next(iter(options))):
            shared.run("1", **options)
    with pytest.raises(TypeError, match="must be a Machine"):
        Interpreter("debian")
    with pytest.raises(BoxwoodError, match="`with` block"):
        Interpreter(Machine()).run("1")
