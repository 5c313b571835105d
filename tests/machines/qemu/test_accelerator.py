"""The choice between KVM and emulation, and the CPUs that a stored machine can move between."""

import runpy
import sys
from contextlib import closing

import pytest

import boxwood
from boxwood import StartFailed
from boxwood.machines.cache import folders, inventory
from boxwood.machines.cache.workspace import Workspace
from boxwood.machines.qemu import accelerator, cpu

from support.programs import BOXWOOD, REPOSITORY, run


@pytest.mark.vm
@pytest.mark.timeout(3600)
def test_the_kvm_tests_pass_on_a_host_with_kvm():
    tests = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "kvm and not slow", "tests/kvm"]
    report = ["sh", "-c", '"$@" && echo passed >&2 && exit 42', "sh", *tests]
    for _ in range(3):  # Only a stall is tried again. It is a fault of the emulator, which docs/kvm.md describes.
        result = run(sys.executable, "scripts/kvm_host.py", *report, cwd=REPOSITORY, timeout=1700)
        print(result.stdout)
        if "scripts/kvm: the emulated host has stalled" not in result.stderr:
            break
    assert (result.returncode, result.stderr.splitlines()[-1:]) == (42, ["passed"]), result.stderr
    assert " passed" in result.stdout


def test_the_emulated_host_gets_only_finished_images_and_keeps_them_when_they_are_pruned(monkeypatch, tmp_path):
    monkeypatch.setenv("BOXWOOD_HOME", str(tmp_path))
    make_home = runpy.run_path(REPOSITORY / "scripts/kvm_host.py")["make_home"]
    with closing(Workspace()) as ours:
        with closing(Workspace()) as other:
            for kind in ("images", "templates"):
                folders.cached(other, kind, "key", kind, lambda folder: (folder / "file").write_text("whole"))
            other.new_folder("draft")
            cache = make_home(ours) / "cache/v1"
        assert len(inventory.prune(0)) == 2
        names = sorted(str(path.relative_to(cache)) for path in cache.rglob("*"))
        assert names == ["images", "images/key", "images/key/about", "images/key/file"]
        assert (cache / "images/key/file").read_text() == "whole"


def test_a_host_without_kvm_refuses_those_who_insist_on_it(monkeypatch, tmp_path):
    monkeypatch.setattr(accelerator, "KVM_DEVICE", tmp_path / "kvm")
    monkeypatch.setenv("BOXWOOD_ACCELERATOR", "auto")
    assert accelerator.choose() == "tcg"
    monkeypatch.setenv("BOXWOOD_ACCELERATOR", "kvm")
    with pytest.raises(StartFailed, match=r"BOXWOOD_ACCELERATOR=kvm, but this host has no usable KVM: the"):
        boxwood.sandbox().__enter__()


def test_doctor_shows_the_setting_and_refuses_one_that_is_misspelt():
    shown = run(*BOXWOOD, "doctor", BOXWOOD_ACCELERATOR="tcg")
    assert (shown.returncode, "the accelerator is tcg (BOXWOOD_ACCELERATOR=tcg)" in shown.stdout) == (0, True)
    refused = run(*BOXWOOD, "doctor", BOXWOOD_ACCELERATOR="kmv")
    assert (refused.returncode, "must be auto, kvm or tcg, not 'kmv'" in refused.stdout) == (1, True)


def described(name="EPYC", flags="fpu avx2 svm", guest="AMD/23/1 f0"):
    return f"model name\t: {name}" + (f" flags\t\t: {flags}" if flags else "") + (f" guest : {guest}" if guest else "")


@pytest.mark.parametrize(
    ("stored", "present", "fits"),
    [
        (described(), described(), True),
        (described(), described(flags="fpu avx2 patched"), True),
        (described(), described(name="EPYC, faster"), True),
        (described(), described(guest="AMD/23/1 f1"), True),
        (described(), described(guest="AMD/23/1 e1"), False),
        (described(), described(guest="AMD/25/1 f0"), False),
        (described(), described(flags="", guest=""), False),
        (described(guest=""), described(flags="fpu avx2 patched"), True),
        (described(guest=""), described(flags="fpu svm"), False),
        (described(guest=""), described(name="Xeon"), False),
        (described(flags="", guest=""), described(flags="", guest=""), True),
        (described(flags="", guest=""), described("Xeon", flags="", guest=""), False),
        (described(flags="", guest=""), described(), False),
    ],
)
def test_a_machine_loads_on_a_cpu_that_still_has_all_that_its_guest_saw(stored, present, fits):
    assert cpu.can_replace(present, stored) is fits
