"""A copy holds only what changed, and yet its memory reads back as it was written. tests/kvm has the same under KVM."""

import psutil
import pytest

import boxwood
from boxwood import Child, Machine, Snapshots, Supervisor
from boxwood.machines.qemu import memory, vm
from boxwood.machines.snapshots.database import Database
from boxwood.machines.snapshots.snapshot_store import SnapshotStore

from support.scribbler import Scribbler, checked, copy_in_every_way

pytestmark = pytest.mark.vm


def started(state, snapshot=None):
    return boxwood.start(
        Supervisor("app", [Child("a", Scribbler, machine=Machine(snapshot=snapshot))]), state_dir=state
    )


def base_of(state, snapshot):
    return Database(state).record(snapshot.id).base_id


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A state folder, with snapshots of a machine that had changed little, and of it when it had changed much."""
    state = tmp_path_factory.mktemp("state")
    with started(state) as system:
        box = system.ref("a")
        small = copy_in_every_way(box)
        checked(box, grow_mib=50)
        return state, small, copy_in_every_way(box)


def test_snapshots_share_a_base_until_the_changes_outgrow_it(stored):
    state, small, large = stored
    (booted,), (outgrown,) = ({base_of(state, each) for each in some} for some in (small, large))
    assert booted.startswith(memory.BOOTED)
    assert not outgrown.startswith(memory.BOOTED)


def test_another_program_wakes_them_and_unpacks_no_base_that_the_cache_has(stored):
    state, small, large = stored
    Snapshots(state).delete(small[0], large[0])
    with started(state, small[2]) as system:
        box, workspace = system.ref("a"), system._runtime.cell_factory.backend.workspace
        checked(box)
        (unpacked,) = workspace.path.glob("template-*/ram")
        assert any(unpacked.samefile(each) for each in workspace.base.glob("templates/*/ram"))
        assert box.restore(large[2])
        checked(box)


def test_a_base_that_the_cache_has_lost_comes_from_the_store(stored, monkeypatch):
    state, small, _ = stored
    monkeypatch.setattr(SnapshotStore, "_folders_with_bases", lambda _: [])
    with started(state, small[1]) as system:
        checked(system.ref("a"))


def test_a_guests_kernel_moves_no_memory_of_its_own_accord(vm_stage):
    box = vm_stage.start(vm_stage.puppet("a")).ref("a")
    assert box.exec("cat /proc/sys/vm/compaction_proactiveness").stdout == b"0\n"
    assert b"transparent_hugepage=madvise" in box.exec("cat /proc/cmdline").stdout.split()


def test_many_forks_share_what_their_original_had_changed(vm_stage):
    system = vm_stage.start(vm_stage.puppet("a"))
    a = system.ref("a")
    a.ask("self.data = b'x' * (30 << 20)")
    qemus = [psutil.Process(system.status()[fork.name].pid) for fork in a.fork(5)]
    mappings = [each for qemu in qemus for each in qemu.memory_maps() if "ram" in each.path.rpartition("/")[2]]
    assert len(mappings) == 5
    assert 1 <= sum(each.anonymous > 30 << 20 for each in mappings) <= 3


def test_a_machine_whose_memory_cannot_be_looked_into_is_copied_whole(tmp_path, monkeypatch):
    """As on a host that forbids it, or for a machine that has booted."""
    monkeypatch.setattr(vm._Vm, "_remember", lambda *_: None)
    with started(tmp_path) as system:
        box = system.ref("a")
        snapshot = box.snapshot()
        assert not base_of(tmp_path, snapshot).startswith(memory.BOOTED)
        assert box.restore(snapshot)
        checked(box)
