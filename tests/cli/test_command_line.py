"""`boxwood run` and `boxwood doctor`, as a user meets them."""

import os
import re
import signal
import sys
from pathlib import Path

import pytest

from boxwood.machines.cache import home

from support import programs
from support.programs import BOXWOOD

HEAD = "from boxwood import *\nclass B(Box):\n    def __init__(self, x=0): ...\n"
WAITING = """
    from boxwood import *

    class Waiter(Box):
        def on_ready(self):
            print("waiting")

        def on_stop(self):
            print("goodbye")

    tree = Supervisor("t", [Child("a", Waiter), Child("b", Waiter)])
"""
vm = pytest.mark.vm


def workspaces_of(processes):
    names = [word for each in processes for word in each.cmdline() if word.startswith("guest=boxwood-")]
    assert names
    return {name.split("-")[1] for name in names}


def leftovers(workspace_ids):
    folders = [home.cache_dir() / "v1/run", Path("/run"), Path("/tmp")]
    return [path for each in workspace_ids for folder in folders for path in folder.glob(f"*{each}*")]


@pytest.mark.parametrize(
    ("source", "target", "complaint"),
    [
        (None, "app.py", "there is no file app.py"),
        (None, "no.such:tree", "there is no file or module named no.such"),
        ("x = 1", "app.py", "app.py has no tree"),
        ("x = 1", "app.py:x", "app.py:x is a int, not a Supervisor"),
        (HEAD + "t = Supervisor('t', [])", "app.py:tee", "nothing named 'tee'; its trees are: t"),
        (HEAD + "a, b = Supervisor('a', []), Supervisor('b', [])", "app.py", "several trees: a, b"),
        ("def broken(:", "app.py", "cannot load app.py: SyntaxError"),
        (HEAD + "tree = Supervisor('t', [Child('a', B), Child('a', B)])", "app.py", "the name 'a' is used twice"),
        (HEAD + "tree = Supervisor('t', [Child('a', B, args=[object()])])", "app.py", "args[0] cannot be encoded"),
        pytest.param(
            HEAD + "import rich\ntree = Supervisor('t', [Child('a', B)])",
            "app.py",
            "has no module 'rich'. Add the package that provides it to the image, "
            'as in Machine(image=Image.debian().pip("rich"))',
            marks=vm,
        ),
    ],
)
def test_bad_input_gets_one_clear_message(tmp_path, source, target, complaint):
    if source:
        (tmp_path / "app.py").write_text(source)
    result = programs.run(*BOXWOOD, "run", target, cwd=tmp_path)
    assert result.returncode == 1
    assert complaint in result.stderr.partition("\n    ")[0]
    files = [line for line in (result.stdout + result.stderr).splitlines() if line.strip().startswith("File ")]
    assert all("app.py" in line for line in files)


def test_starting_a_tree_on_import_is_explained(tmp_path):
    script = programs.write(tmp_path / "app.py", HEAD + "start(Supervisor('t', [Child('a', B)]), isolation='process')")
    assert "Put the call under `if __name__ == '__main__':`" in programs.run(sys.executable, script).stderr


def test_without_qemu_both_run_and_doctor_name_the_package(tmp_path):
    app = programs.write(tmp_path / "app.py", WAITING)
    for command in (["run", app], ["doctor"]):
        result = programs.run(*BOXWOOD, *command, PATH=str(tmp_path))
        assert result.returncode == 1
        assert "apt-get install --no-install-recommends qemu-system-x86" in result.stdout + result.stderr
        assert "Traceback" not in result.stderr


def test_doctor_notes_what_only_a_dockerfile_needs(tmp_path):
    said = " ".join(programs.run(*BOXWOOD, "doctor", PATH=str(tmp_path)).stdout.split())
    assert re.search(r"only Image.dockerfile needs this: (sudo )?apt-get install \S+ buildah skopeo umoci", said), said


@vm
def test_doctor_passes_here():
    result = programs.run(*BOXWOOD, "doctor", "--boot")
    assert (result.returncode, "missing" in result.stdout, "a box started" in result.stdout) == (0, False, True)


@pytest.mark.parametrize(("hook", "code", "text"), [("self.stop(42)", 42, "a stopped"), ("1 / 0", 1, "t gave up")])
def test_the_exit_code_is_the_significant_childs_or_one(tmp_path, hook, code, text):
    source = (
        f"from boxwood import *\nclass A(Actor):\n    def on_ready(self): {hook}\n"
        "t = Supervisor('t', [Child('a', A, restart='transient', significant=True)], auto_shutdown='any_significant')"
    )
    (tmp_path / "app.py").write_bytes(source.replace("\n", "\r\n").encode("utf-8-sig"))
    result = programs.run(*BOXWOOD, "run", tmp_path / "app.py", PATH=str(tmp_path))  # Host actors need no QEMU.
    assert (result.returncode, text in result.stdout) == (code, True)


@vm
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_after_a_signal_no_qemu_is_left_and_no_file_after_the_next_start(tmp_path, number):
    with programs.running(*BOXWOOD, "run", programs.write(tmp_path / "app.py", WAITING)) as program:
        programs.read_until(program, "t started")
        processes = programs.descendants(program.pid)
        workspace_ids = workspaces_of(processes)
        os.killpg(program.pid, number)  # To the whole group, as a terminal does.
        output = program.communicate()[0]
    assert programs.survivors(processes) == []
    if number == signal.SIGKILL:
        assert programs.run(*BOXWOOD, "doctor", "--boot").returncode == 0
    else:
        assert (program.returncode, output.count("goodbye"), "Traceback" in output) == (128 + number, 2, False)
    assert leftovers(workspace_ids) == []


@vm
def test_qemus_orphaned_by_killing_every_python_go_at_the_next_start(tmp_path):
    with programs.running(*BOXWOOD, "run", programs.write(tmp_path / "app.py", WAITING)) as program:
        programs.read_until(program, "t started")
        processes = programs.descendants(program.pid)
        pythons = [each for each in processes if "boxwood.machines.qemu.keeper_main" in each.cmdline()]
        for action in ("suspend", "kill"):
            for each in pythons:
                getattr(each, action)()
    assert programs.run(*BOXWOOD, "doctor", "--boot").returncode == 0
    assert programs.survivors(processes) == []


@pytest.mark.parametrize("isolation", ["process", pytest.param("vm", marks=vm)])
@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)", "failed start"])
def test_a_program_that_never_calls_stop_leaves_nothing(tmp_path, isolation, ending):
    main = f"""
    class Last(Actor):
        def on_start(self):
            print("look", flush=True)
            assert input() != "failed start"

    if __name__ == "__main__":
        import os
        start(Supervisor("main", [tree, Child("last", Last)]), isolation={isolation!r})
        exec({ending!r})
    """
    with programs.running(sys.executable, programs.write(tmp_path / "app.py", WAITING + main)) as program:
        programs.read_until(program, "look")
        processes = programs.descendants(program.pid)
        output = program.communicate(ending + "\n")[0]
    assert processes
    assert programs.survivors(processes) == []
    assert output.count("| goodbye") == (0 if "kill" in ending else 2)


def test_a_second_interrupt_does_not_wait_for_an_orderly_stop(tmp_path):
    stubborn = WAITING.replace('print("goodbye")', 'print("goodbye"); __import__("time").sleep(999)')
    app = programs.write(tmp_path / "app.py", stubborn.replace("Waiter)", "Waiter, shutdown_timeout=999)"))
    with programs.running(*BOXWOOD, "run", app, "--isolation", "process") as program:
        for cue in ("t started", "goodbye"):
            programs.read_until(program, cue)
            program.send_signal(signal.SIGINT)
        assert program.wait(30) == 130
