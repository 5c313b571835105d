"""Boxes under KVM. Run these with `scripts/kvm pytest -m kvm`; the ordinary suite runs those that are not `slow`."""

import logging
import os
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

import boxwood
from boxwood import ActorCrashed, Child, Machine, Mount, Network, Supervisor
from boxwood.machines.cache import home
from boxwood.machines.qemu import accelerator, cpu, live_memory, memory
from boxwood.machines.snapshots.database import Database
from boxwood.testing import restart_of

from support import released, stored_app
from support.programs import BOXWOOD, run, write
from support.puppets import BoxPuppet
from support.scribbler import Scribbler, checked, copy_in_every_way
from support.servers import serving

pytestmark = [pytest.mark.kvm, pytest.mark.timeout(900)]
slow = pytest.mark.slow

COUNT = "self.count = getattr(self, 'count', 0) + 1; self.count"
UNDER_KVM = "dmesg | grep -q 'Hypervisor detected: KVM'"
DIRTY = "open('/root/dirt', 'w').close(); os.sync()\n"
IS_CLEAN = "not os.path.exists('/root/dirt')"


def under_kvm(box):
    assert box.exec(UNDER_KVM).exit_code == 0
    return box


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """One system for most tests, since each start is dear on an emulated host."""
    folder = tmp_path_factory.mktemp("kvm")
    write(folder / "shared/files/page", "from the host")
    with serving(folder / "shared") as server:
        address = f"127.0.0.1:{server.server_port}"
        mounts = [Mount(folder / "shared", "/shared", read_only=False)]
        machine = Machine(mounts=mounts, network=Network(allow=[address]))
        tree = Supervisor("root", [Child("a", BoxPuppet, machine=machine, handler_timeout=8)], max_restarts=100)
        with boxwood.start(tree, state_dir=folder / "state") as system:
            yield SimpleNamespace(system=system, shared=folder / "shared", address=address, state=folder / "state")


@pytest.fixture
def box(host):
    return under_kvm(host.system.ref("a"))


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("raise ValueError", "exception"),
        ("os._exit(9)", "exit"),
        ("import ctypes; ctypes.string_at(0)", "signal"),
        ("while True: self.seen.append(b'x' * 2**20)", "out_of_memory"),
        ("time.sleep(100)", "timeout"),
        ("open('/proc/sysrq-trigger', 'wb', 0).write(b'c')", "machine_failed"),
        ("os.write(self._boxwood.context._stream.fd, b'\\xff' * 8); time.sleep(5)", "protocol"),
    ],
    ids=lambda value: value if value.isidentifier() else "",
)
def test_after_a_crash_a_clean_copy_of_the_template_answers(box, caplog, code, cause):
    with pytest.raises(ActorCrashed) as crash:
        box.ask(DIRTY + code)
    assert crash.value.exit.cause == cause
    assert under_kvm(box).ask(IS_CLEAN)
    assert "did not restore" not in caplog.text


@pytest.mark.parametrize("cause", ["killed", "machine_failed", "unresponsive"])
def test_a_box_comes_back_when_its_qemu_is_ended_or_frozen(host, box, cause):
    box.ask(DIRTY)
    qemu = psutil.Process(host.system.status()["a"].pid)
    with restart_of(host.system, "a"):
        box.kill() if cause == "killed" else qemu.send_signal(signal.SIGSTOP if cause[0] == "u" else signal.SIGKILL)
    assert host.system.status()["a"].exit.cause == cause
    assert under_kvm(box).ask(IS_CLEAN)


def test_a_guest_sees_no_nested_virtualisation_and_no_performance_counters(box):
    flags = set(box.exec("grep ^flags /proc/cpuinfo").stdout.decode().split())
    assert "sse2" in flags
    assert not flags & {"vmx", "svm", "npt", "arch_perfmon", "pdcm", "perfctr_core", "perfmon_v2"}
    assert b"cpu" not in box.exec("ls /sys/bus/event_source/devices").stdout.split()


def test_commands_a_mount_and_the_proxy_work(host, box):
    result = box.exec("cat - /shared/files/page | tee /shared/copy; exit 3", stdin="read ")
    assert (result.exit_code, result.stdout) == (3, b"read from the host")
    assert (host.shared / "copy").read_text() == "read from the host"
    assert box.exec("sleep 100", timeout=0.2).timed_out
    fetch = f"import urllib.request; urllib.request.urlopen('http://{host.address}/files/page').read()"
    assert box.ask(fetch) == b"from the host"


def test_forks_carry_on_with_their_own_randomness_and_the_right_time(box):
    count = box.ask(COUNT)
    forks = [under_kvm(fork) for fork in box.fork(2)]
    assert [fork.ask(COUNT) for fork in forks] == [count + 1] * 2
    drawn = [each.ask("import random; os.urandom(8), random.random(), os.uname()[1]") for each in (box, *forks)]
    assert [len(set(column)) for column in zip(*drawn, strict=True)] == [3, 3, 3]
    for each in (box, *forks):
        before, guest, after = time.time(), each.ask("time.sleep(0.1); time.time()"), time.time()
        assert before - 1 < guest < after + 1
    for fork in forks:
        fork.stop()


def test_a_restore_brings_back_memory_processes_and_files(host, box):
    box.spawn(stored_app.TALLY)
    box.exec("until [ -p out ]; do :; done")
    count, snapshot = box.ask(COUNT), box.snapshot()
    assert (box.ask(DIRTY + COUNT), stored_app.tally(box)) == (count + 1, 1)
    assert box.restore(snapshot)
    assert (under_kvm(box).ask(COUNT), stored_app.tally(box), box.ask(IS_CLEAN)) == (count + 1, 1, True)
    assert abs(box.ask("time.time()") - time.time()) < 1


@pytest.mark.parametrize("grow_mib", [0, pytest.param(50, marks=slow)])
def test_memory_reads_back_as_it_was_written_under_load(host, grow_mib):
    root = host.system.supervisor("root")
    box = under_kvm(root.start_child(Child("scribbler", Scribbler, restart="temporary")))
    assert live_memory.has_soft_dirty(), "no other test covers a kernel that has CONFIG_MEM_SOFT_DIRTY"
    checked(box, grow_mib)
    (base,) = {Database(host.state).record(each.id).base_id for each in copy_in_every_way(box)}
    assert base.startswith(memory.BOOTED) == (not grow_mib)
    root.stop_child("scribbler")


@slow
def test_a_stored_machine_outlives_a_change_of_flags_that_guests_never_see(tmp_path, monkeypatch):
    with boxwood.sandbox(state_dir=tmp_path) as box:
        under_kvm(box).spawn("sleep 100000")
        snapshot = box.snapshot()
    described = cpu.describe("kvm")
    with boxwood.sandbox(state_dir=tmp_path) as box:
        monkeypatch.setattr(cpu, "describe", lambda _: described.replace(" svm ", " patched "))
        assert cpu.describe("kvm") != described
        assert box.restore(snapshot)
        assert under_kvm(box).exec("pgrep sleep").exit_code == 0


@slow
@pytest.mark.parametrize(("cpus", "memory_mib"), [(2, 2048), (1, 4608)], ids=["two-cpus", "memory-above-4-gib"])
def test_a_large_machine_is_copied_whole(start_tree, cpus, memory_mib):
    machine = Machine(cpus=cpus, memory_mib=memory_mib)
    box = under_kvm(start_tree(Supervisor("root", [Child("a", BoxPuppet, machine=machine)])).ref("a"))
    size = "os.cpu_count(), os.sysconf('SC_PHYS_PAGES') // 256"
    assert box.ask(size) == [cpus, pytest.approx(memory_mib, rel=0.1)]
    digest = "import zlib; zlib.crc32(self.data)"
    written = box.ask(f"self.data = os.urandom(2**20) * 64; {digest}", timeout=300)
    (fork,) = box.fork()
    assert box.restore(box.snapshot())
    for each in (box, fork):
        assert under_kvm(each).ask(digest, timeout=300) == written
        assert [each.exec(f"taskset -c {number} echo on").stdout for number in range(cpus)] == [b"on\n"] * cpus


@slow
def test_an_ordinary_user_in_the_group_kvm_runs_and_copies_a_box():
    program = f"""if True:
        import boxwood, grp, os
        assert os.geteuid() and grp.getgrnam("kvm").gr_gid in os.getgroups()
        with boxwood.sandbox() as box:
            box.write("note", "kept")
            assert box.restore(box.snapshot())
            print(box.fork()[0].exec("{UNDER_KVM} && cat note").stdout.decode())
    """
    command = [sys.executable, "-c", program]
    if os.geteuid() == 0:
        command = as_user(os.environ["KVM_TEST_USER"], command)
    result = run(*command, cwd="/", timeout=800)
    assert result.stdout == "kept\n", result.stderr


def as_user(user, command):
    """In a mount namespace, where the user has a new home whose cache has links to the images in root's."""
    script = """
        mount -t tmpfs -o mode=755,size=4g home /mnt
        mkdir /mnt/shared /mnt/home
        mount --bind "$1" /mnt/shared
        cd /mnt/shared
        for folder in images/*/ disks/*/ kernels/*/ wheels/*/; do
            mkdir -p "/mnt/home/cache/v1/$folder"
            ln -s "$PWD/$folder"* "/mnt/home/cache/v1/$folder"
        done
        chown -hR "$0" /mnt/home
        shift
        exec setpriv --reuid "$0" --regid "$0" --init-groups env HOME=/mnt/home BOXWOOD_HOME=/mnt/home LOGNAME="$0" "$@"
    """
    return ["unshare", "--mount", "sh", "-ec", script, user, home.cache_dir() / "v1", *command]


@slow
@pytest.mark.parametrize("release", released.RELEASES)
def test_a_machine_that_an_earlier_release_stored_under_kvm_carries_on(tmp_path, caplog, release):
    caplog.set_level(logging.WARNING, "boxwood")
    stored = released.store_with(released.check_out(release, tmp_path / "source"), tmp_path, "snapshot")
    with boxwood.start(stored_app.tree(Machine(snapshot=stored["snapshot"])), state_dir=tmp_path / "state") as system:
        box = system.ref("counter")
        assert (under_kvm(box).ask("count"), stored_app.tally(box)) == (12, 2), caplog.text
        assert under_kvm(box.fork()[0]).ask("count") == 13


def test_kvm_that_looks_usable_and_fails_is_an_error_that_names_the_setting(monkeypatch):
    assert accelerator.choose() == "kvm"
    monkeypatch.setenv("BOXWOOD_ACCELERATOR", "auto")
    monkeypatch.setattr(accelerator, "KVM_DEVICE", Path("/dev/null"))  # It opens, and cannot create a VM.
    with pytest.raises(boxwood.StartFailed, match=r"cannot create a VM: .*BOXWOOD_ACCELERATOR=tcg"):
        boxwood.sandbox().__enter__()


@slow
def test_emulation_can_be_chosen_though_there_is_kvm():
    assert "the accelerator is kvm (BOXWOOD_ACCELERATOR=auto)" in run(*BOXWOOD, "doctor", BOXWOOD_ACCELERATOR="").stdout
    assert "BOXWOOD_ACCELERATOR=tcg, so boxes run" in run(*BOXWOOD, "doctor", BOXWOOD_ACCELERATOR="tcg").stdout
