"""One sample's sandbox keeps Inspect's contract, as Inspect's own checks and a few of ours see it."""

import asyncio
import sys
from contextlib import contextmanager

import pytest
from inspect_ai.util import (
    OutputLimitExceededError,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    override_sandbox_output_limit,
)
from inspect_ai.util._sandbox import self_check

from boxwood import Image, Machine
from boxwood.inspect import BoxwoodSandbox

pytestmark = pytest.mark.vm
run = asyncio.run

# The checks call adduser, which Debian's later releases leave out.
IMAGE = Image.debian() if sys.version_info < (3, 12) else Image.debian().apt("adduser")


@contextmanager
def sample(machine):
    sandboxes = run(BoxwoodSandbox.sample_init("task", machine, {}))
    try:
        yield sandboxes["default"]
    finally:
        run(BoxwoodSandbox.sample_cleanup("task", machine, sandboxes, False))


@pytest.fixture(scope="module")
def sandbox():
    """Not as root, since three of the checks expect a file's permissions to stop its owner."""
    with sample(Machine(image=IMAGE, user="coder")) as sandbox:
        yield sandbox


@pytest.mark.parametrize("check", self_check.__all__)
def test_inspects_own_check_passes(sandbox, check):
    run(getattr(self_check, check)(sandbox))


def test_a_relative_path_starts_in_one_folder_for_every_user(sandbox):
    run(sandbox.write_file("notes/one", "a\r\nb", user="root"))
    assert run(sandbox.read_file("/home/coder/notes/one")) == "a\r\nb"
    assert run(sandbox.exec(["pwd"], user="root")).stdout == "/home/coder\n"
    assert run(sandbox.exec(["pwd"], user="root", cwd="notes")).stdout == "/home/coder/notes\n"


def test_a_file_call_for_a_missing_user_says_so(sandbox):
    for call in (sandbox.read_file("/etc/passwd", user="absent"), sandbox.write_file("x", "", user="absent")):
        with pytest.raises(SandboxUserUnsupportedError, match="absent"):
            run(call)


@pytest.mark.parametrize("script", ["yes | head -c 1025", "yes | head -c 100000 >&2"])
def test_output_beyond_inspects_limit_is_an_error_that_has_its_start(sandbox, script):
    with override_sandbox_output_limit(1024):
        with pytest.raises(OutputLimitExceededError) as raised:
            run(sandbox.exec(["sh", "-c", script]))
        both = run(sandbox.exec(["sh", "-c", "yes | head -c 1024; yes | head -c 1024 >&2"]))
    assert raised.value.truncated_output == both.stdout == both.stderr == "y\n" * 512


def test_a_timeout_has_the_output_so_far(sandbox):
    with pytest.raises(SandboxTimeoutError) as raised:
        run(sandbox.exec(["sh", "-c", "echo begun; sleep 100"], timeout=3))
    assert (raised.value.reason, raised.value.truncated_output) == ("command", "begun\n")


@pytest.mark.parametrize(
    ("command", "code", "complaint"),
    [
        (["no-such-program"], 127, "No such file"),
        (["sh", "-c", "/etc/passwd"], 126, "Permission denied"),
        (["echo", "a\0b"], 126, "NUL"),
        (["echo", "x" * 200_000], 126, "128 KiB"),
        (["sh", "-c", r"printf 'caf\351' >&2; exit 1"], 1, "caf\ufffd"),
    ],
    ids=["missing", "forbidden", "nul", "long", "latin-1"],
)
def test_a_models_bad_command_is_a_failed_result(sandbox, command, code, complaint):
    result = run(sandbox.exec(command))
    assert (result.success, result.returncode, complaint in result.stderr) == (False, code, True), result


def test_a_name_with_a_nul_is_not_found(sandbox):
    with pytest.raises(FileNotFoundError, match="NUL"):
        run(sandbox.read_file("a\0b"))


def test_another_user_can_run_commands_when_the_samples_folder_is_roots():
    with sample(Machine()) as sandbox:
        assert run(sandbox.exec(["pwd"])).stdout == "/root\n"
        assert run(sandbox.exec(["whoami"], user="nobody")).stdout == "nobody\n"


def test_after_a_crash_the_sandbox_is_unavailable():
    with sample(Machine()) as sandbox:
        panic = sandbox.exec(["sh", "-c", "echo c > /proc/sysrq-trigger"])
        for call in (panic, sandbox.exec(["true"]), sandbox.read_file("x"), sandbox.write_file("x", "")):
            with pytest.raises(SandboxUnavailableError, match="its files are lost"):
                run(call)
