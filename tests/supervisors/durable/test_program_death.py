"""What durable actors promise when their program is killed, the power is cut or the disk is full."""

import re
import signal
import sys

import pytest

import boxwood
from boxwood import Child, StartFailed, Supervisor

from support import bank, folders, programs
from support.puppets import HostPuppet
from support.stored_state import all_heard

PROGRAM = """
    import os, signal, sys, threading, time, boxwood
    from boxwood import *
    from support.puppets import HostPuppet

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def say(text):
        os.write(1, f"{text}\\n".encode())

    tree = Supervisor("app", [Child(name, HostPuppet, durable=True) for name in "ab"])
"""
ADD = "self.checkpoint(self.last_checkpoint(default=0) + 1)"


def run_program(tmp_path, body, before=()):
    script = programs.write(tmp_path / "program.py", PROGRAM + body)
    return programs.run(
        *before, sys.executable, script, tmp_path, PYTHONPATH=programs.python_path(programs.REPOSITORY / "tests")
    )


def next_run(tmp_path, probe):
    children = [probe.child(), *(Child(name, HostPuppet, durable=True) for name in "ab")]
    return boxwood.start(Supervisor("app", children), state_dir=tmp_path)


def test_the_banks_books_are_right_after_its_program_and_its_boxes_are_killed_at_random(tmp_path):
    tally = bank.trial("checkpoint", 12, tmp_path, "process")
    assert min(tally["transfers"], tally["repeats"]) > 0


@pytest.mark.vm
def test_the_books_are_right_too_when_each_account_is_only_a_machine(tmp_path):
    assert bank.trial("machine", 3, tmp_path)["transfers"] > 0


@pytest.mark.parametrize("step", ["accept", "apply"])
@pytest.mark.parametrize("point", ["before it writes", "after it writes", "after its commit"])
def test_a_kill_at_any_point_round_a_commit_leaves_all_of_a_message_or_none(tmp_path, probe, step, point):
    message = f"{ADD}; self.ref('b').tell({ADD!r}); self.send_after(0, {ADD + '; self.note(1)'!r}); 'the reply'"
    killed = run_program(
        tmp_path,
        f"""
    from boxwood.supervisors.durable.database import Database

    def instead(database, *args, step=Database.{step}):
        {point == "before it writes"} and die()
        result, commit = step(database, *args), database.file.commit
        {point == "after it writes"} and die()
        database.file.commit = lambda: (commit(), die())
        return result

    Database.{step} = instead
    say(start(tree, state_dir=sys.argv[1]).ref("a").ask({message!r}, key="k"))
    """,
    )
    assert (killed.returncode, killed.stdout) == (-signal.SIGKILL, ""), killed.stderr
    with next_run(tmp_path, probe) as system:
        assert system.ref("a").ask(message, key="k") == "the reply"
        probe.next()
        assert [system.ref(name).ask("self.last_checkpoint()") for name in "ab"] == [2, 1]
    assert all_heard(probe) == [1]


def test_all_that_was_accepted_before_kill_9_is_handled_in_the_next_run_in_order(tmp_path, probe):
    body = """
    system = start(tree, state_dir=sys.argv[1])
    system.ref("a").tell(f"os.getpid() == {os.getpid()} and threading.Event().wait(); self.note(0)")
    for number in range(1, 20):
        getattr(system.ref("a"), "tell" if number % 2 else "submit")(f"self.note({number})")
    die()
    """
    assert run_program(tmp_path, body).returncode == -signal.SIGKILL
    with next_run(tmp_path, probe):
        assert [probe.next().data for _ in range(20)] == list(range(20))


def test_a_message_may_kill_the_program_five_times_and_the_sixth_makes_it_a_dead_letter(tmp_path, probe):
    body = """
    system = start(tree, state_dir=sys.argv[1])
    system.ref("a").ask("os.kill(os.getpid(), 9)", key="fatal")
    """
    runs = [run_program(tmp_path, body) for _ in range(7)]
    assert [run.returncode for run in runs] == [-signal.SIGKILL] * 6 + [1]
    assert "the program died 6 times while a was handling this message" in runs[-1].stderr
    with next_run(tmp_path, probe) as system:
        assert [letter.key for letter in system.dead_letters] == ["fatal"]


def test_a_second_program_is_refused_by_name_until_the_first_has_died(tmp_path, probe):
    script = programs.write(
        tmp_path / "program.py", PROGRAM + "    start(tree, state_dir=sys.argv[1]); say('up'); input()"
    )
    path = programs.python_path(programs.REPOSITORY / "tests")
    with programs.running(sys.executable, script, tmp_path, PYTHONPATH=path) as first:
        programs.read_until(first, "up")
        with pytest.raises(StartFailed, match=f"the tree 'app' in {tmp_path} is in use by the process {first.pid}"):
            next_run(tmp_path, probe)
    next_run(tmp_path, probe).stop()


def test_nothing_is_acknowledged_before_its_sync(tmp_path):
    body = """
    with start(tree, state_dir=sys.argv[1]) as system:
        system.supervisor("app").stop_child("b")
        a, b, holding, gate = system.ref("a"), system.ref("b"), threading.Event(), threading.Event()
        sys.holding, sys.gate = holding, gate
        for number in range(5):
            b.tell(f"'TOLD{number}'")
            say(f"acknowledged TOLD{number}")
            a.ask(f"self.checkpoint('SAVED' + '{number}')")
            say(f"acknowledged SAVED{number}")
        a.tell("sys.holding.set(); sys.gate.wait()")
        holding.wait()
        for number in range(5):
            a.submit(f"'SUBMITTED{number}'")
            say(f"acknowledged SUBMITTED{number}")
            try:
                a.ask(f"'REPEATED{number}'", key=str(number), timeout=0.01)
            except AskTimeout:
                a.tell(f"'REPEATED{number}'", key=str(number))
                say(f"acknowledged REPEATED{number}")
        gate.set()
    """
    calls = tmp_path / "calls"
    strace = ["strace", "-f", "-y", "-s", "5000", "-e", "trace=write,pwrite64,fsync,fdatasync", "-o", calls]
    traced = run_program(tmp_path, body, strace)
    assert traced.returncode == 0, traced.stderr
    written, synced, acknowledged, syncing = set(), set(), [], False
    for line in calls.read_text(errors="replace").splitlines():
        if words := re.findall(r"write\(1<.*acknowledged (\w+)", line):
            assert words[0] in synced
            acknowledged += words
        elif re.search(r"pwrite64\(\d+<[^>]*sqlite3-wal>", line):
            written.update(re.findall(r"(?:TOLD|SAVED|SUBMITTED|REPEATED)\d", line))
        elif re.search(r"sync\(\d+<[^>]*sqlite3-wal>", line) or (syncing and "sync resumed" in line):
            syncing = "unfinished" in line
            synced |= set() if syncing else written
    assert len(acknowledged) == 20


def test_a_full_disk_refuses_the_tell_that_does_not_fit_and_loses_nothing(tmp_path):
    body = """
    import logging
    stuck = threading.Event()
    logging.getLogger("boxwood").addFilter(lambda record: "until that is mended" in record.msg and stuck.set())
    note = "self.checkpoint([*self.last_checkpoint(default=[]), {}]) # " + "x" * 20_000

    with start(tree, state_dir="state") as system:
        system.supervisor("app").stop_child("a")
        try:
            for told in range(1000):
                system.ref("a").tell(note.format(told))
        except MailboxFull as error:
            say(error)
    assert told > 100, told
    with start(tree, state_dir="state") as system:
        a = system.ref("a")
        system.supervisor("app").stop_child("a")  # It works through its mail first.
        system.supervisor("app").restart_child("a")
        while a.ask("len(self.last_checkpoint())") < told:
            pass
        assert a.ask("self.last_checkpoint()") == list(range(told))

        sys.gate = threading.Event()
        settling = a.submit("sys.gate.wait(); self.checkpoint(bytes(1_000_000)); 'settled'")
        with open("filler", "wb", buffering=0) as filler:
            filler.write(bytes(9_000_000))
        sys.gate.set()
        stuck.wait()
        try:
            system.ref("b").tell("1")
        except MailboxFull as error:
            say(error)
        assert not settling.done()
        os.remove("filler")
        say(settling.result())
    """
    (tmp_path / "disk").mkdir()
    ran = run_program(tmp_path, body, folders.on_a_small_disk(tmp_path / "disk", 8))
    assert ran.returncode == 0, ran.stderr
    refused, refused_while_stuck, settled = ran.stdout.splitlines()
    assert re.fullmatch("the message for a cannot be stored: the disk of .* is full", refused)
    assert ("disk is full" in refused_while_stuck, settled) == (True, "settled")


def test_deleting_a_key_makes_room_on_a_full_disk(tmp_path):
    body = """
    import logging
    stuck, sys.gate = threading.Event(), threading.Event()
    logging.getLogger("boxwood").addFilter(lambda record: "until that is mended" in record.msg and stuck.set())

    with start(Supervisor("app", [Keyed("k", HostPuppet, durable=True)]), state_dir="state") as system:
        system.ref("k/large").ask("self.checkpoint(bytes(2_000_000))")
        system.keyed("k").delete("nobody")  # Empties SQLite's log.
        settling = system.ref("k/small").submit("sys.gate.wait(); self.checkpoint(bytes(500_000)); 'settled'")
        disk = os.statvfs(".")
        with open("filler", "wb") as filler:
            filler.write(bytes(disk.f_bavail * disk.f_frsize - 200_000))
        sys.gate.set()
        stuck.wait()
        system.keyed("k").delete("large")
        say(settling.result())
    """
    (tmp_path / "disk").mkdir()
    ran = run_program(tmp_path, body, folders.on_a_small_disk(tmp_path / "disk", 8))
    assert ran.stdout == "settled\n", ran.stderr
