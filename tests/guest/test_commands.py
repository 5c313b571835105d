"""Commands in a box."""

import asyncio
import hashlib
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import boxwood
from boxwood import (
    ActorCrashed,
    AskTimeout,
    BoxRef,
    Child,
    ExecResult,
    Machine,
    NoSuchActor,
    NotAllowed,
    Secret,
    Supervisor,
)
from boxwood.machines.services import secrets

from support import programs
from support.programs import BOXWOOD, on_a_terminal
from support.puppets import BoxPuppet, HostPuppet
from support.sources import Failing

pytestmark = pytest.mark.vm


def test_two_hundred_short_commands_lose_no_output(box):
    for n in range(200):
        assert box.exec(f"echo {n}; echo e{n} >&2; exit {n}") == ExecResult(n, b"%d\n" % n, b"e%d\n" % n, False, False)


def test_fifty_megabytes_on_both_streams_arrive_intact(box):
    block = os.urandom(1_000_000)
    box.write("block", block)
    result = box.exec("many() { for n in $(seq 25); do cat block; done; }; many >&2 & many; wait")
    assert not result.truncated
    assert len({hashlib.sha256(each).digest() for each in (result.stdout, result.stderr, block * 25)}) == 1


def test_all_byte_values_survive_both_ways(box):
    data = bytes(range(256)) * 10_000
    assert box.exec(["cat"], stdin=data).stdout == data


def test_thirty_two_commands_run_at_once_on_one_cpu(box):
    processes = [box.spawn("echo up; read word; echo $word") for _ in range(32)]
    assert [process.stdout.readline() for process in processes] == [b"up\n"] * 32
    for n, process in enumerate(processes):
        process.stdin.write(b"%d\n" % n)
    with ThreadPoolExecutor(32) as threads:
        assert [int(result.stdout) for result in threads.map(boxwood.Process.wait, processes)] == list(range(32))


def test_input_that_is_not_given_or_not_read_holds_up_nothing(box):
    assert box.exec("cat") == ExecResult(0, b"", b"", False, False)
    assert box.exec("head -c 1", stdin="x" * 20_000_000).stdout == b"x"


def test_a_list_is_not_seen_by_a_shell(box):
    assert box.exec(["echo", "$HOME; `id` é", ""]).stdout.decode() == "$HOME; `id` é \n"


def test_env_cwd_and_user(box):
    result = box.exec("echo $A $PWD $(id -un) > /dev/stdout", env={"A": "1"}, cwd="/tmp", user="nobody")
    assert result.stdout == b"1 /tmp nobody\n"
    assert box.exec("pwd; yes | head -1").stdout == b"/root\ny\n"


@pytest.mark.parametrize(
    ("options", "code", "complaint"),
    [
        ({"command": ["no-such-program"]}, 127, b"no-such-program: No such file"),
        ({"command": "true", "cwd": "/nowhere"}, 126, b"the folder /nowhere: No such file"),
        ({"command": "true", "user": "stranger"}, 126, b"the user stranger: No such user"),
        ({"command": "kill -SEGV $$"}, 139, b""),
    ],
)
def test_a_command_that_cannot_run_says_why(box, options, code, complaint):
    result = box.exec(**options)
    assert (result.exit_code, result.stderr[: len(complaint)]) == (code, complaint)


def test_bad_arguments_are_refused_on_the_host(box):
    for options in [{"command": []}, {"command": "a\0b"}, {"command": "x" * 2**21}, {"command": "ls", "timeout": 0}]:
        with pytest.raises(ValueError, match=r"empty|NUL|1\.5 MiB|timeout"):
            box.exec(**options)
    assert box.exec("true").exit_code == 0


def test_a_command_of_the_full_size_runs_as_a_short_one_would(box):
    start, end = "echo $0 $#; cat; wc -c <<'END'\n", "\nEND\nexit 3"
    size = 1536 * 1024 - len(start + end)
    body = ("é'\"$1\\" * (size // 7)).encode().ljust(size, b"x").decode()
    for _ in range(2):
        result = box.exec(start + body + end, stdin="input\n")
        assert result == ExecResult(3, b"/bin/sh 0\ninput\n%d\n" % (size + 1), b"", False, False)
    with pytest.raises(ValueError, match=r"at most 1\.5 MiB, and this one is 1,572,865 bytes"):
        box.exec(start + body + end + " ")


def test_a_word_or_a_variable_may_be_as_long_as_linux_allows(box):
    word = "x" * (128 * 1024 - 1)
    assert box.exec(["echo", word]).stdout.decode() == word + "\n"
    assert box.exec("echo ${#A}", env={"A": word[2:]}).stdout == b"131069\n"
    with pytest.raises(ValueError, match=r"command\[1\] is 131,072 bytes"):
        box.exec(["echo", word + "x"])
    with pytest.raises(ValueError, match="the variable A is 131,072 bytes"):
        box.exec("true", env={"A": word[1:]})


def test_any_user_may_open_more_files_than_a_small_kernel_would_allow(box):
    program = "import os; print(len([os.open('/dev/null', 0) for _ in range(30_000)]))"
    assert box.exec(["python", "-c", program], user="nobody").stdout == b"30000\n"
    assert box.exec("ulimit -Sn").stdout == b"65536\n"


def test_a_command_may_have_two_tasks_for_each_mib_that_the_machine_was_given(box):
    assert box.exec("cat /sys/fs/cgroup/$(cut -d: -f3 /proc/self/cgroup)/pids.max").stdout == b"512\n"


def test_a_command_whose_input_fails_does_not_take_the_part_for_the_whole(box):
    with pytest.raises(ConnectionResetError):
        box.exec("cat > /dev/null; touch took-it", stdin=Failing(ConnectionResetError()))
    assert box.exec("test -e took-it").exit_code == 1


def test_a_command_that_ends_while_the_program_is_paused_was_in_time(tmp_path):
    program = """
        import os, signal, threading, time, boxwood

        def pause():
            print("pausing", flush=True)
            os.kill(os.getpid(), signal.SIGSTOP)

        with boxwood.sandbox() as box:
            process = box.spawn("echo up; sleep 1; echo done", timeout=4)
            process.stdout.readline()
            threading.Timer(0.2, pause).start()
            print(process.wait(3), flush=True)
    """
    with programs.running(sys.executable, programs.write(tmp_path / "paused.py", program)) as running:
        programs.read_until(running, "pausing")
        time.sleep(5)  # The pause itself, which outlasts both deadlines.
        running.send_signal(signal.SIGCONT)
        assert str(ExecResult(0, b"done\n", b"", False, False)) in running.stdout.read()


def test_a_call_that_gives_up_while_the_box_is_down_never_runs(vm_stage):
    hook = "self.hold() if self.last_checkpoint() else self.checkpoint(True)"
    a = vm_stage.start(vm_stage.puppet("a", on_start=hook)).ref("a")
    assert a.ask("import resource; resource.getrlimit(resource.RLIMIT_NOFILE)[0]") == 65_536
    a.kill()
    with pytest.raises(AskTimeout, match=r"a was down for 0\.2 s, so the command was not run"):
        a.exec("touch /ran-1", timeout=0.2)

    async def give_up():
        calls = [a.aio.exec("touch /ran-2"), a.aio.spawn("touch /ran-3"), a.aio.write("/ran-4", "")]
        return await asyncio.gather(*(asyncio.wait_for(call, 0.2) for call in calls), return_exceptions=True)

    assert [type(each) for each in asyncio.run(give_up())] == [TimeoutError] * 3
    vm_stage.gate.set()
    assert a.exec("sleep 1; echo /ran-*").stdout == b"/ran-*\n"


def test_the_proxys_authority_is_still_trusted_after_the_store_is_rebuilt():
    with boxwood.sandbox(Machine(secrets=[Secret("TOKEN", "a-long-secret", hosts=["unused.invalid"])])) as box:
        # Without the system's own certificates, which take minutes to hash under emulation.
        assert box.exec(": > /etc/ca-certificates.conf; rm /etc/ssl/certs/*; update-ca-certificates").exit_code == 0
        assert box.exec("cat $SSL_CERT_FILE").stdout.strip() == secrets.authority().cert_pem.bytes().strip()


def test_output_beyond_max_output_is_dropped(box):
    result = box.exec("head -c 3000000 /dev/zero; exit 4", max_output=1000)
    assert result == ExecResult(4, bytes(1000), b"", False, True)


def test_a_timeout_leaves_no_descendant(box):
    script = "setsid sleep 901 & (nohup sleep 902 >/dev/null 2>&1 &); trap '' TERM; echo begun; sleep 903"
    assert box.exec(script, timeout=3) == ExecResult(137, b"begun\n", b"", True, False)
    assert box.exec(["pgrep", "-f", "sleep 90"]).exit_code == 1


def test_a_background_process_neither_holds_up_exec_nor_dies_for_printing(box):
    assert box.exec("mkfifo go done; (cat go; seq 100000; echo ok > done) & echo left").stdout == b"left\n"
    assert box.exec("echo > go; cat done", timeout=60).stdout == b"ok\n"


def test_a_process_streams_and_can_be_killed(box):
    process = box.spawn("echo one; echo two; read x; echo three >&2; sleep 904")
    assert process.stdout.readline() == b"one\n"
    chunks = iter(process)
    assert next(chunks) == ("stdout", b"two\n")
    process.stdin.write(b"\n")
    assert next(chunks) == ("stderr", b"three\n")
    with pytest.raises(TimeoutError):
        process.wait(0.01)
    process.kill()
    assert process.wait().exit_code == 137


def test_output_that_nobody_reads_holds_up_no_other_command(box):
    with box.spawn("yes"):
        assert box.exec("seq 200000 | tail -1").stdout == b"200000\n"


@pytest.mark.parametrize("hog", ["tail /dev/zero", "bash -c 'f() { f | f & }; f; sleep 905'"], ids=["memory", "forks"])
def test_a_hog_dies_and_the_box_lives(hog):
    with boxwood.sandbox() as box:
        assert box.exec(hog).exit_code != 0
        assert (
            box.exec("while [ $(pgrep -c bash) != 0 ]; do sleep 0.2; done 2>/dev/null; echo alive").stdout == b"alive\n"
        )


def test_a_sandbox_is_not_restarted():
    with boxwood.sandbox() as box:
        waiting = box.spawn("sleep 906")
        with pytest.raises(ActorCrashed, match="panicked"):
            box.exec("echo c > /proc/sysrq-trigger")
        with pytest.raises(ActorCrashed):
            waiting.wait()
        with pytest.raises(NoSuchActor, match="panicked"):
            box.read("/etc/passwd")


def test_commands_run_beside_a_busy_handler_and_wait_for_a_restart(vm_stage):
    system = vm_stage.start(vm_stage.puppet("a", machine=Machine(env={"A": "1"})), Child("host", HostPuppet))
    a = system.ref("a")
    a.ask("open('/root/note', 'w').write('from the actor')")
    vm_stage.hold(a)
    assert a.exec("echo $A; cat note").stdout == b"1\nfrom the actor"
    a.kill()
    assert system.ref("host").ask("self.ref('a').exec('test -e note').exit_code") == 1
    assert (isinstance(a, BoxRef), isinstance(system.ref("host"), BoxRef)) == (True, False)
    assert not a.ask("hasattr(self.ref('a'), 'exec')")


def test_process_isolation_refuses_commands_and_files(start_tree):
    a = start_tree(Supervisor("t", [Child("a", BoxPuppet)]), "process").ref("a")
    for call in (lambda: a.exec("true"), lambda: a.read("/etc/passwd")):
        with pytest.raises(NotAllowed, match="no sandbox"):
            call()


def test_aio_has_commands_and_files_and_cancelling_kills():
    async def main():
        async with boxwood.sandbox() as box:
            await box.aio.exec("mkfifo up")
            task = asyncio.create_task(box.aio.exec("echo $$ > up; exec sleep 907"))
            await box.aio.exec("cat up > pid")
            pid = int(await box.aio.read("pid"))
            task.cancel()
            return await box.aio.exec(f"while kill -0 {pid}; do sleep 0.1; done", timeout=60)

    assert not asyncio.run(main()).timed_out


def test_boxwood_exec_passes_on_bytes_and_status(tmp_path):
    command = [*BOXWOOD, "exec", "--env", "A=b", "--mount", f"{tmp_path}:/out:rw", "--"]
    script = "cat; echo $A > /out/file; exit 7"
    result = subprocess.run([*command, "sh", "-c", script], input=b"\x1b\xff", capture_output=True)
    assert (result.returncode, result.stdout, (tmp_path / "file").read_text()) == (7, b"\x1b\xff", "b\n")
    assert programs.run(*BOXWOOD, "exec", "--timeout", "0.5", "--", "sleep", "99").returncode == 124


def test_boxwood_exec_shows_a_terminal_plain_text():
    assert on_a_terminal(["exec", "--", "printf", r"\033[2Jhello"], (rb"\x1b[2Jhello", b"")) == 0


def test_boxwood_shell_is_interactive():
    """No cue can occur in the prompt, which holds a random hostname."""
    interrupt = [(b"/dev/pts/", b"tr a-z A-Z\nbusy\n"), (b"BUSY", b"\x03")]
    assert on_a_terminal(["shell"], (b"# ", b"tty\n"), *interrupt, (b"# ", b"exit 5\n")) == 5
