"""Whole evaluations, each in a program of its own, since Inspect takes over its process's logging."""

import json
import re
import signal
import sys

import pytest

from support import container_images, programs
from support.programs import EXAMPLES, REPOSITORY

pytestmark = pytest.mark.vm

OFFLINE = [sys.executable, REPOSITORY / "tests/support/offline.py"]
IMPORTS = """
import json, psutil
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import ModelOutput, ModelUsage, get_model
from inspect_ai.solver import solver
from inspect_ai.util import sandbox
from boxwood import Machine, Secret
from boxwood.inspect import MachineConfig

@solver
def shell():
    async def solve(state, generate):
        state.metadata["printed"] = (await sandbox().exec(["/bin/sh", "-c", state.input_text])).stdout
        return state
    return solve

def vms():
    return sum("qemu" in each.name() and each.status() != "zombie" for each in psutil.Process().children(True))
"""


@pytest.fixture(autouse=True)
def inspects_own_files(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path_factory.mktemp("d")))


def program(folder, text):
    return [*OFFLINE, programs.write(folder / "evaluate.py", IMPORTS + text)]


def last_line(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def test_the_example_counts_the_errors_of_each_sample_alone(tmp_path):
    result = programs.run(*OFFLINE, EXAMPLES / "inspect_eval.py", cwd=tmp_path)
    answers = re.findall(r"answered (.*), expected (.*)", result.stdout)
    assert (result.returncode, answers) == (0, [("1", "1"), ("2", "2"), ("0", "0")]), result.stdout + result.stderr


def test_the_task_in_the_manual_is_solved(tmp_path):
    section = (REPOSITORY / "docs/other-tools.md").read_text().partition("\n## Inspect\n")[2]
    task = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
    solve = """
def scripted(messages, *_):
    call = ModelOutput.for_tool_call("mockllm", "bash", {"command": "uname"})
    output = ModelOutput.from_content("mockllm", messages[-1].text) if messages[-1].role == "tool" else call
    return output.model_copy(update={"usage": ModelUsage()})

(log,) = eval(kernel(), model=get_model("mockllm/model", custom_outputs=scripted), display="none")
print(json.dumps(log.samples[0].scores["includes"].value))
"""
    assert last_line(programs.run(*program(tmp_path, task + solve), cwd=tmp_path)) == "C"


def test_each_kind_of_configuration_gives_every_sample_a_pristine_vm_and_leaves_none(tmp_path):
    files = container_images.add_busybox(tmp_path / "files", "bin/sh")
    container_images.make_layout(tmp_path / "layout", files, "--config.workingdir=/image")
    programs.write(tmp_path / "Dockerfile", "FROM scratch\nCOPY files /\nWORKDIR /built\nENV KEY=dockerfile")
    text = """
script = 'test -e mark || echo $PWD ${KEY:+keyed}; echo > mark'
secret = Machine(secrets=[Secret("KEY", "31415926535", ["example.com"])])
configs = [None, "./layout", MachineConfig(Machine(user="coder")), secret]
tasks = [Task([Sample(script)], solver=shell(), sandbox=("boxwood", each), epochs=2) for each in configs]
logs = eval(tasks, model="mockllm/model", display="none", max_samples=1, sandbox_cleanup=False)
logs = [read_eval_log(log.location) for log in logs]
assert not any("31415926535" in log.model_dump_json() for log in logs)
printed = [log.error.message if log.error else [each.metadata["printed"] for each in log.samples] for log in logs]
print(json.dumps([printed, vms()]))
"""
    printed, vms = last_line(programs.run(*program(tmp_path, text), cwd=tmp_path))
    assert printed == [[f"{each}\n"] * 2 for each in ("/built keyed", "/image", "/home/coder", "/root keyed")]
    assert vms == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill"])
def test_an_interrupted_evaluation_leaves_no_vm(tmp_path, number):
    text = """
@solver
def endless():
    async def solve(state, generate):
        await sandbox().exec(["true"])
        print("a sample is running", flush=True)
        await sandbox().exec(["sleep", "1000"])
    return solve

task = Task([Sample("one"), Sample("two")], solver=endless(), sandbox=("boxwood", Machine()))
eval(task, model="mockllm/model", display="none", max_sandboxes=2)
print("VMs left:", vms(), flush=True)
"""
    with programs.running(*program(tmp_path, text), cwd=tmp_path) as process:
        for _ in range(2):
            programs.read_until(process, "a sample is running")
        started = programs.descendants(process.pid)
        assert sum("qemu" in each.name() for each in started) >= 2
        process.send_signal(number)
        if number == signal.SIGINT:  # They end with the evaluation, though the program goes on.
            assert programs.read_until(process, "VMs left") == "VMs left: 0\n"
        process.wait(60)
        assert programs.survivors(started) == []
