"""What only a real VM can show."""

import os
import signal
import time

import psutil
import pytest

from boxwood import ActorCrashed, Machine
from boxwood.machines.qemu.template import Template
from boxwood.testing import restart_of

IN_A_VM = "assert b'boxwood.guest.init' in open('/proc/1/cmdline', 'rb').read()\n"
DIRTY = IN_A_VM + "open('/root/dirt', 'w').close(); os.sync()\n"
IS_CLEAN = "not os.path.exists('/root/dirt') and os.system('/usr/bin/env true') == 0"


@pytest.mark.parametrize(
    ("code", "cause", "detail"),
    [
        ("raise ValueError('no')", "exception", "ValueError: no"),
        ("os._exit(9)", "exit", "status 9"),
        ("import ctypes; ctypes.string_at(0)", "signal", "SIGSEGV"),
        ("while True: self.seen.append(b'x' * 2**20)", "out_of_memory", "lack of memory"),
        ("bytearray(2**40)", "out_of_memory", "MemoryError"),
        ("open('/proc/sysrq-trigger', 'wb', 0).write(b'c')", "machine_failed", "panicked: sysrq triggered crash"),
        ("open('/proc/sysrq-trigger', 'wb', 0).write(b'o'); time.sleep(60)", "machine_failed", "vanished"),
        ("os.system('rm -rf /usr'); raise ValueError('wrecked')", "exception", "ValueError: wrecked"),
        ("os.kill(1, 9); os.kill(os.getpid(), 9)", "signal", "SIGKILL"),
    ],
    ids=["exception", "exit", "segfault", "oom", "huge", "panic", "power-off", "rm-usr", "sigkill"],
)
def test_a_box_comes_back_on_a_clean_disk(vm_stage, code, cause, detail):
    a = vm_stage.start(vm_stage.puppet("a")).ref("a")
    with pytest.raises(ActorCrashed) as crash:
        a.ask(DIRTY + code, timeout=100)
    assert crash.value.exit.cause == cause
    assert detail in crash.value.exit.error
    assert cause != "exception" or "puppets.py" in crash.value.exit.traceback
    assert a.ask(IS_CLEAN)


def test_a_box_comes_back_from_an_endless_loop(vm_stage):
    a = vm_stage.start(vm_stage.puppet("a", handler_timeout=5)).ref("a")
    with pytest.raises(ActorCrashed) as crash:
        a.ask(DIRTY + "print('looping')\nwhile True: pass")
    assert (crash.value.exit.cause, crash.value.exit.output) == ("timeout", "looping")
    assert a.ask(IS_CLEAN)


@pytest.mark.parametrize(("number", "cause"), [(signal.SIGKILL, "machine_failed"), (signal.SIGSTOP, "unresponsive")])
def test_a_box_comes_back_after_a_signal_to_its_qemu(vm_stage, number, cause):
    system = vm_stage.start(vm_stage.puppet("a"))
    system.ref("a").ask(DIRTY)
    qemu = psutil.Process(system.status()["a"].pid)
    with restart_of(system, "a"):
        qemu.send_signal(number)
    assert system.status()["a"].exit.cause == cause
    assert system.ref("a").ask(IS_CLEAN)
    qemu.wait(5)


def test_a_box_that_is_only_busy_is_not_restarted(vm_stage):
    system = vm_stage.start(vm_stage.puppet("a"))
    hogs = "import subprocess; hogs = [subprocess.Popen(['sh', '-c', 'while :; do :; done']) for _ in range(8)]\n"
    # The pattern backtracks inside C, holding the interpreter's lock, until the alarm interrupts it.
    hold_the_gil = (
        "import re, signal; signal.signal(signal.SIGALRM, lambda *_: 1 / 0); signal.alarm(8)\n"
        "try: re.match('(a+)+b', 'a' * 80)\nexcept ZeroDivisionError: pass\n'done'"
    )
    assert system.ref("a").ask(hogs + hold_the_gil, timeout=100) == "done"
    assert system.status()["a"].restarts == 0


def test_copies_of_one_template_have_their_own_randomness_and_hostname_and_the_right_time(vm_stage):
    system = vm_stage.start(*(vm_stage.puppet(f"b{n}") for n in range(4)))
    refs = [system.ref(f"b{n}") for n in range(4)]
    sources = ["os.urandom(8)", "random.random()", "ssl.RAND_bytes(8)", "os.uname().nodename"]
    values = [ref.ask(f"import random, ssl; {', '.join(sources)}") for ref in refs]
    assert [len(set(column)) for column in zip(*values, strict=True)] == [len(refs)] * len(sources)
    for ref in refs:
        before, guest, after = time.time(), ref.ask("time.time()"), time.time()
        assert before - 1 < guest < after + 1


def test_a_box_is_root_in_a_machine_with_no_network_and_nothing_of_the_hosts(vm_stage, monkeypatch):
    monkeypatch.setenv("HOST_SECRET", "x")
    a = vm_stage.start(vm_stage.puppet("a")).ref("a")
    assert a.ask("os.getuid(), os.listdir('/sys/class/net'), os.getenv('HOST_SECRET')") == [0, ["lo"], None]
    assert not a.ask(f"os.path.exists({__file__!r})")
    assert a.ask("import socket; socket.gethostbyname(socket.gethostname())") == "127.0.0.1"


def test_qemu_runs_unprivileged_under_seccomp(vm_stage):
    qemu = psutil.Process(vm_stage.start(vm_stage.puppet("a")).status()["a"].pid)
    assert qemu.name().startswith("qemu")
    assert 0 not in (*qemu.uids(), *qemu.gids())
    with open(f"/proc/{qemu.pid}/status") as status:
        assert {"Seccomp:\t2\n", "CapEff:\t0000000000000000\n"} <= set(status)


def test_a_machine_has_the_size_that_was_declared(vm_stage):
    machine = Machine(memory_mib=384, cpus=2, disk_mib=512)  # As in test_files.py, so that one template serves both.
    a = vm_stage.start(vm_stage.puppet("a", machine=machine)).ref("a")
    cpus, memory, disk = a.ask("import shutil; os.cpu_count(), os.sysconf('SC_PHYS_PAGES'), shutil.disk_usage('/')[0]")
    assert (cpus, 300 < memory / 256 <= 384, 400 < disk / 2**20 <= 512) == (2, True, True)


def test_a_killed_keeper_costs_its_boxes_one_restart_in_all(vm_stage):
    system = vm_stage.start(*map(vm_stage.puppet, "abc"), max_restarts=1)
    keeper = psutil.Process(system.status()["a"].pid).parent()
    with restart_of(system, "a"), restart_of(system, "b"), restart_of(system, "c"):
        os.kill(keeper.pid, signal.SIGKILL)
    assert [system.ref(name).ask("'back'") for name in "abc"] == ["back"] * 3
    assert system.status()["tested"].restarts == 0
    assert "the keeper process" in system.status()["a"].exit.error
    assert len(list(system._runtime.cell_factory.backend.workspace.path.glob("libvirt-*"))) == 1


@pytest.mark.without_spares("a spare would come from the template before it is damaged")
def test_a_box_boots_when_its_template_does_not_restore(vm_stage, caplog):
    system = vm_stage.start(vm_stage.puppet("a"))
    machines = system._runtime.cell_factory.backend
    ((hardware, template),) = machines.factory._templates.items()
    damaged = machines.workspace.new_folder("damaged")
    for file in template.folder.iterdir():
        if file.name != "state":
            os.link(file, damaged / file.name)
    (damaged / "state").write_bytes((template.folder / "state").read_bytes()[:1000])
    machines.factory._templates[hardware] = Template(hardware, template.disk, damaged)
    system.ref("a").kill()
    assert system.ref("a").ask(IS_CLEAN, timeout=200)
    assert "did not restore, so this box boots" in caplog.text
