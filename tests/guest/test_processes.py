"""Terminals, signals, and commands that outlive their handles."""

import asyncio
import contextlib
import errno
import hashlib
import signal

import pytest

import boxwood
from boxwood import ActorCrashed, BoxwoodError, ExecResult, ProcessInfo

pytestmark = pytest.mark.vm

MIB = 1024 * 1024
FULL_SCREEN = """
import curses, locale
def main(screen):
    key = "none"
    while True:
        screen.clear()
        rows, columns = screen.getmaxyx()
        screen.addstr(rows - 1, 0, f"{columns}x{rows}:{key}")
        key = screen.getkey()
curses.wrapper(main)
"""


def read_until(process, wanted):
    seen = b""
    for _, data in process:
        if wanted in (seen := seen + data):
            return seen
    raise AssertionError(f"it ended with {seen!r}, and no {wanted!r}")


def await_file(box, path):
    assert box.exec(f"until [ -e {path} ]; do sleep 0.05; done", timeout=120).exit_code == 0


def await_asleep(box, process):
    """curses and Python miss a signal that comes just before they block, as no person's would."""
    assert box.exec(f"until grep -q '^State:.S' /proc/{process.pid}/status; do :; done", timeout=60).exit_code == 0


def test_a_full_screen_program_is_drawn_resized_and_interrupted(box):
    with box.spawn(["python", "-c", FULL_SCREEN], terminal=(100, 30), timeout=120) as process:
        assert b"\x1b[?1049h" in read_until(process, b"\x1b[30d100x30:none")  # The other screen, and its last row.
        process.stdin.write(b"\x1bOA")
        read_until(process, b"100x30:KEY_UP")
        await_asleep(box, process)
        process.resize(60, 20)
        read_until(process, b"\x1b[20d60x20:KEY_RESIZE")
        await_asleep(box, process)
        process.stdin.write(b"\x03")
        result = process.wait(60)
    assert (result.exit_code, result.stderr) == (130, b"")
    assert b"\x1b[?1049l" in result.stdout


def test_pythons_repl_is_resized_and_goes_on_after_ctrl_c(box):
    with box.spawn(["python", "-q"], terminal=(80, 24), user="nobody", timeout=120) as repl:
        read_until(repl, b">>> ")
        repl.resize(132, 43)
        repl.stdin.write(b"import os, time; print(*os.get_terminal_size(), sep='x'); time.sleep(1000)\r")
        read_until(repl, b"132x43")
        await_asleep(box, repl)
        repl.stdin.write(b"\x03")
        if b">>> " not in read_until(repl, b"KeyboardInterrupt").partition(b"KeyboardInterrupt")[2]:
            read_until(repl, b">>> ")
        repl.stdin.write(b"exit(6 * 7)\r")
        assert repl.wait(120).exit_code == 42


def test_pid_poll_and_signals(box):
    script = "trap 'echo caught' USR1; while :; do sh -c 'echo $PPID; exec sleep 1000'; done 2>/dev/null"
    with box.spawn(script, timeout=120) as process:
        assert (int(process.stdout.readline()), process.poll()) == (process.pid, None)
        process.send_signal(signal.SIGUSR1)
        assert process.stdout.readline() == b"caught\n"  # The trap runs only once the child has ended of it too.
        process.send_signal(signal.SIGTERM)
        assert process.wait(60).exit_code == process.poll() == 143
        process.send_signal(signal.SIGTERM)
    with box.spawn(["sleep", "1000"]) as process:
        process.send_signal(signal.SIGINT)  # Before it has even become `sleep`.
        assert process.wait(60).exit_code == 130


def test_bad_arguments_name_their_cause(box):
    for size, complaint in [((0, 24), "columns"), ((80, 2**16), "rows"), ((80,), "columns, rows"), (True, "tuple")]:
        with pytest.raises((TypeError, ValueError), match=complaint):
            box.spawn("true", terminal=size)
    with box.spawn("cat") as process:
        ended = process.pid
        with pytest.raises(ValueError, match="signal"):
            process.send_signal(99)
        with pytest.raises(OSError, match="no terminal") as caught:
            process.resize(80, 24)
    assert caught.value.errno == errno.ENOTTY
    for pid in (1, ended):
        with pytest.raises(ProcessLookupError, match=str(pid)):
            box.attach(pid)


def test_a_detached_command_is_listed_and_loses_neither_output_nor_input(box):
    script = "echo read; echo unread; echo error >&2; touch /tmp/said; cat; exit 3"
    with box.spawn(script, cwd="/tmp", env={"A": "1"}, user="nobody") as process:
        assert process.stdout.readline() == b"read\n"
        await_file(box, "/tmp/said")
        process.stdin.write(b"before\n")
        assert box._guest().in_use
        process.detach()
    assert not box._guest().in_use
    for call in (process.wait, process.poll, process.kill, lambda: process.send_signal(9)):
        with pytest.raises(BoxwoodError, match="detached"):
            call()
    assert box.processes() == [ProcessInfo(process.pid, script, "/tmp", {"A": "1"}, "nobody", False, True)]
    again = box.attach(process.pid)
    assert [each.detached for each in box.processes()] == [False]
    again.stdin.write(b"after\n")
    assert again.wait(60) == ExecResult(3, b"unread\nbefore\nafter\n", b"error\n", False, False)
    assert box.processes() == []


def test_input_stays_in_order_when_its_writers_take_turns(box):
    parts = [bytes([number]) * 600_000 for number in range(3)]  # Each is more than its lane sends unasked.
    process = box.spawn("until [ -e /tmp/go ]; do sleep 0.1; done; md5sum")
    for part in parts:
        process.stdin.write(part)
        process.detach()
        process = box.attach(process.pid)
    box.write("/tmp/go", "")
    assert process.wait(60).stdout.split()[0].decode() == hashlib.md5(b"".join(parts)).hexdigest()


def test_a_detached_command_never_waits_and_keeps_its_last_mebibyte_after_its_end(box):
    process = box.spawn("seq 500000; touch /tmp/counted")
    process.detach()
    await_file(box, "/tmp/counted")
    result = box.attach(process.pid).wait(60)
    whole = "".join(f"{number}\n" for number in range(1, 500_001)).encode()
    assert (result.exit_code, result.truncated, len(result.stdout), whole.endswith(result.stdout)) == (
        0,
        True,
        MIB,
        True,
    )


def test_a_command_that_ended_before_it_was_detached_can_still_be_attached_once(box):
    process = box.spawn("echo quick; exit 5")
    while process.poll() is None:
        box.stat("/")
    process.detach()
    assert box.attach(process.pid).wait(60) == ExecResult(5, b"quick\n", b"", False, False)
    with pytest.raises(ProcessLookupError):
        box.attach(process.pid)


def test_a_timeout_still_holds_after_detaching(box):
    process = box.spawn(["sleep", "1000"], timeout=2)
    process.detach()
    assert box.attach(process.pid).wait(60) == ExecResult(137, b"", b"", True, False)


def test_attaching_takes_a_terminal_from_the_process_that_had_it(box):
    with box.spawn(["sh"], terminal=(80, 24)) as first:
        second = box.attach(first.pid)
        with pytest.raises(BoxwoodError, match="detached"):
            first.wait(60)
    second.resize(90, 33)
    second.stdin.write(b"stty size; exit\r")
    assert b"33 90" in second.wait(60).stdout


def test_a_process_is_used_from_an_event_loop_without_blocking_it(box):
    async def main():
        data = bytes(range(256)) * 12_000  # More than fits on the way there and back, so writing must let reading run.
        async with await box.aio.spawn(["cat"]) as process:

            async def feed():
                await process.aio.write(data)
                process.stdin.close()

            async def collect():
                return b"".join([chunk async for _, chunk in process])

            assert (await asyncio.gather(feed(), collect()))[1] == data
            assert (await process.aio.wait()).exit_code == 0

        process = await box.aio.spawn("echo kept; cat")
        with pytest.raises(TimeoutError, match="still running"):
            await process.aio.wait(0.2, close_stdin=False)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(process.aio.wait(close_stdin=False), 0.2)
        await process.aio.detach()
        assert [each.pid for each in await box.aio.processes()] == [process.pid]
        async with await box.aio.attach(process.pid) as again:
            assert await anext(aiter(again)) == ("stdout", b"kept\n")
        assert (again.poll(), await box.aio.processes()) == (137, [])

    asyncio.run(main())


@pytest.mark.timeout(900)
def test_commands_are_attached_in_a_copy_and_undisturbed_in_the_original(tmp_path):
    with boxwood.sandbox(state_dir=tmp_path) as box:
        detached, held = box.spawn("echo early; touch /tmp/said; cat"), box.spawn(["cat"])
        await_file(box, "/tmp/said")
        detached.detach()
        watch = box.watch("/tmp")
        snapshot = box.snapshot(timeout=None)
        held.stdin.write(b"original")
        assert held.wait(60).stdout == b"original"
        box.restore(snapshot, timeout=None)
        with pytest.raises(ActorCrashed), watch:
            watch.get(60)
        assert [(each.pid, each.detached) for each in box.processes()] == [(detached.pid, True), (held.pid, True)]
        for pid, earlier in [(detached.pid, b"early\n"), (held.pid, b"")]:
            process = box.attach(pid)
            process.stdin.write(b"copy")
            assert process.wait(60) == ExecResult(0, earlier + b"copy", b"", False, False)
        assert box.stat("/tmp/said").kind == "file"
