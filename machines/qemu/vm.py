"""Machines that are QEMU VMs, each a copy-on-write restore of a cached template."""

from __future__ import annotations

import functools
import shutil
import socket
import threading
import weakref
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import zmq

from boxwood.actors.errors import SnapshotFailed, StartFailed
from boxwood.actors.host.box.backend import Hardware, Origin, Spec
from boxwood.actors.host.reporting.journal import log
from boxwood.actors.image import describe
from boxwood.machines import requirements
from boxwood.machines.cache import folders, progress, sparse
from boxwood.machines.cache.free_space import check_room
from boxwood.machines.cache.workspace import Workspace, make_open_dir
from boxwood.machines.guest_machine import GuestMachine
from boxwood.machines.images import disks, initramfs
from boxwood.machines.images.disks import Disk
from boxwood.machines.qemu import accelerator, cpu, hypervisor, memory
from boxwood.machines.qemu.domain import Domain
from boxwood.machines.qemu.keeper import Keeper, hand_to_qemu
from boxwood.machines.qemu.keeper_frames import Capture, Create, Freeze, Thaw
from boxwood.machines.qemu.template import BASE_FILES, Platform, Template, link, name_base
from boxwood.machines.subprocesses import tools
from boxwood.transport.limits import MIB

# QEMU keeps a private copy of the kernel and initramfs that it is given: 17 MiB that a restored
# machine never reads. The kernel's header is enough to give it the same devices.
_KERNEL_HEADER_BYTES = 64 * 1024
_CONNECT_SECONDS = 30
_SHAPING_A_TEMPLATE = ("vm.py", "domain.py", "keeper_main.py")

_tsc_khz = functools.cache(hypervisor.tsc_khz)


class _Vm(GuestMachine):
    def __init__(self, workspace: Workspace, context: zmq.Context[Any], keeper: Keeper, template: Template) -> None:
        super().__init__(workspace, context)
        self.name = f"boxwood-{workspace.id}-{self.folder.name}"
        self.level = template.level
        self._workspace = workspace
        self._keeper = keeper
        # Not the template itself, whose files may go while this machine runs.
        self._hardware, self._disk = template.hardware, template.disk
        # This folder has links to its memory as it was at its start, or at its latest capture.
        self._earlier: Path | None = None
        self._earlier_is_latest = False

    @property
    def alive(self) -> bool:
        return self._keeper.alive and super().alive

    @property
    def lost(self) -> str | None:
        return None if self._keeper.alive else self._keeper.death_notice

    def thaw(self, template: Template, *, with_changes: bool = True) -> None:
        self._remember(template)
        folder = self._workspace.relative(template.folder)
        self._keeper.do(Thaw(self.name, f"{folder}/state", f"{folder}/changes" if with_changes else None))

    def check_room(self) -> None:
        # The guest first writes out its disk, by at most its memory, and must not be refused that.
        try:
            check_room(self.folder, self._hardware.memory_mib * MIB + self._size_bytes())
        except OSError as error:
            raise SnapshotFailed(f"the machine cannot be copied: {error.strerror}") from None

    def capture(self) -> Template:
        try:
            copy = Template.temporary(self._workspace, self._hardware, self._disk, suspended=True, level=self.level)
            try:
                shutil.copyfile(self.folder / "kernel-header", copy.folder / "kernel-header")
                _make_empty_files(copy, "ram", "changes", "state", "disk.qcow2")
                self._fill(copy)
            except BaseException:
                copy.remove()
                raise
        except (OSError, StartFailed) as error:
            raise SnapshotFailed(f"the machine cannot be copied: {error}") from None
        return copy

    def _fill(self, copy: Template) -> None:
        relative, earlier, is_latest = self._workspace.relative, self._earlier, self._earlier_is_latest
        self._earlier_is_latest = False  # If this fails half way, the host may have forgotten what was written.
        overlay, known = relative(self.folder / "disk.qcow2"), relative(earlier) if earlier else None
        if self._keeper.do(Capture(self.name, overlay, relative(copy.folder), known, is_latest), self._size_bytes()):
            name_base(copy.folder)
        else:
            assert earlier is not None
            link(BASE_FILES, earlier, copy.folder)
        if earlier:
            self._remember(copy)
            self._earlier_is_latest = True

    def _remember(self, template: Template) -> None:
        folder = make_open_dir(self.folder / "earlier")
        self._earlier = None
        link((*BASE_FILES, "changes", "state"), template.folder, folder)
        self._earlier = folder

    def _size_bytes(self) -> int:
        return self._hardware.memory_mib * MIB + (self.folder / "disk.qcow2").stat().st_size


def _make_empty_files(template: Template, *names: str) -> None:
    for name in names:
        with (template.folder / name).open("wb") as file:
            file.truncate(template.hardware.memory_mib * MIB if name == "ram" else 0)
        hand_to_qemu(template.folder / name)  # QEMU opens `ram` for writing even to map it privately.


@functools.cache
def _mention_emulation() -> None:
    progress.say(accelerator.emulation_notice())


class VmFactory:
    def __init__(self, workspace: Workspace, context: zmq.Context[Any]) -> None:
        requirements.insist(self._needs())
        self._workspace = workspace
        self._context = context
        self._accelerator = accelerator.choose()
        self.emulated = self._accelerator == "tcg"
        if self.emulated:
            _mention_emulation()
        self._emulator = hypervisor.qemu_path()
        self._templates: dict[Hardware, Template] = {}
        self._copies: weakref.WeakKeyDictionary[Template, int] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()
        self._keeper: Keeper | None = Keeper(workspace)

    @property
    def platform(self) -> Platform:
        return Platform(hypervisor.qemu_identity(), cpu.describe(self._accelerator))

    def prepare(self, hardware: Hardware) -> None:
        if hardware in self._templates:
            return
        workspace = self._workspace
        disk = self._disk(hardware)

        def build(folder: Path) -> None:
            size = str(disk.path.stat().st_size)
            blank = ["qemu-img", "create", "-q", "-f", "qcow2", str(folder / "blank.qcow2"), size]
            tools.run("making an overlay", blank)
            self.boot_into(Template(hardware, disk, folder))

        kernel, wheel, runtime = self._boot_files(disk)
        sources = [Path(__file__).with_name(name).read_bytes() for name in _SHAPING_A_TEMPLATE]
        ingredients = (disk.id, folders.identity(kernel), wheel.name, runtime, sources)
        key = folders.digest(hardware.memory_mib, hardware.cpus, self.platform, hypervisor.qemu_account(), *ingredients)
        what = f"a template with memory_mib={hardware.memory_mib}, cpus={hardware.cpus} of {describe(hardware.image)}"
        self._templates[hardware] = Template(hardware, disk, folders.cached(workspace, "templates", key, what, build))

    def boot_into(self, template: Template) -> None:
        """Boot from the overlay `blank.qcow2` in the template's folder, and make the rest of its files."""
        kernel, wheel, runtime = self._boot_files(template.disk)
        initramfs.write(template.folder / "initramfs", kernel, wheel, runtime)
        (template.folder / "initramfs").chmod(0o644)
        with (kernel / "vmlinuz").open("rb") as whole:
            (template.folder / "kernel-header").write_bytes(whole.read(_KERNEL_HEADER_BYTES))
        _make_empty_files(template, "ram", "changes", "state")
        name_base(template.folder, memory.BOOTED)
        try:
            machine = self._start(template, "template")
        except StartFailed as error:
            if self.emulated:
                raise
            raise StartFailed(f"under KVM, {error}\n{accelerator.IF_KVM_FAILS}") from None
        try:
            self._live_keeper().do(Freeze(machine.name, self._workspace.relative(template.folder / "state")))
            machine.kill(wait=True)
            shutil.copyfile(machine.folder / "disk.qcow2", template.folder / "disk.qcow2")
        finally:
            machine.close()

    def make(self, spec: Spec, *, cold: bool = False) -> GuestMachine:
        template = spec.origin or self._templates[spec.hardware]
        assert isinstance(template, Template)
        machine = self._start(template, "cold") if cold else self._copy(template)
        try:
            machine.begin(spec.load, suspended=template.suspended)
        except BaseException:
            machine.close()
            raise
        return machine

    def make_preloaded(self, template: Origin) -> GuestMachine:
        """A copy of a machine that was captured after `Preload`. Nothing in it is suspended, and it has its `Load`."""
        assert isinstance(template, Template)
        machine = self._start(template, "copy")
        try:
            machine.begin(None)
        except BaseException:
            machine.close()
            raise
        return machine

    def why_unloadable(self, template: Template) -> str | None:
        """Find out by trying."""
        try:
            self.make(Spec(template.hardware, None, None, template)).close()
        except StartFailed as error:
            return str(error)
        return None

    def close(self) -> None:
        with self._lock:
            keeper, self._keeper = self._keeper, None
        if keeper:
            keeper.close()

    def _needs(self) -> list[requirements.Requirement]:
        return requirements.to_run() + requirements.to_build()

    def _disk(self, hardware: Hardware) -> Disk:
        return disks.disk(self._workspace, hardware.image, hardware.disk_mib)

    def _kernel(self) -> Path:
        return initramfs.kernel(self._workspace)

    def _wheel(self, disk: Disk) -> Path:
        return initramfs.msgspec_wheel(self._workspace, disk.python)

    def _boot_files(self, disk: Disk) -> tuple[Path, Path, dict[str, bytes]]:
        return self._kernel(), self._wheel(disk), initramfs.runtime_files(disk.python)

    def _copy(self, template: Template) -> _Vm:
        keeper = self._live_keeper()
        try:
            return self._start(template, "copy")
        except StartFailed as error:
            if not keeper.alive:
                return self._start(template, "copy")
            if template.suspended:
                raise
            # Restoring rests on features that QEMU calls unstable.
            log.warning("the template in %s did not restore, so this box boots: %s", template.folder, error)
            return self._start(template, "cold")

    def _start(self, template: Template, mode: Literal["cold", "template", "copy"]) -> _Vm:
        whole = self._whole_memory(template) if mode == "copy" else None
        machine = self._create(template, mode, whole)
        try:
            if mode == "copy":
                machine.thaw(template, with_changes=whole is None)
            else:
                machine.await_boot(f"with memory_mib={template.hardware.memory_mib}")
        except BaseException:
            machine.close()
            raise
        return machine

    def _whole_memory(self, template: Template) -> Path | None:
        """A copy starts soonest from the base, with the changes loaded on top.

        Once that has cost as much time and memory as a file of the whole would, later copies share such a file.
        """
        with self._lock:
            self._copies[template] = copies = self._copies.get(template, 0) + 1
        changes, base = (template.folder / name for name in ("changes", "ram"))
        if copies > 1 and copies * changes.stat().st_size > sparse.used_bytes(base):
            with suppress(OSError):  # The disk is full.
                return template.whole_memory()
        return None

    def _create(self, template: Template, mode: Literal["cold", "template", "copy"], ram: Path | None = None) -> _Vm:
        keeper, relative = self._live_keeper(), self._workspace.relative
        machine = _Vm(self._workspace, self._context, keeper, template)
        try:
            overlay = template.folder / ("disk.qcow2" if mode == "copy" else "blank.qcow2")
            sparse.copy(overlay, machine.folder / "disk.qcow2")
            kernel = shutil.copyfile(template.folder / "kernel-header", machine.folder / "kernel-header")
            described = Domain(
                name=machine.name,
                folder=relative(machine.folder),
                base_disk=relative(template.disk.path),
                kernel=relative(kernel if mode == "copy" else self._kernel() / "vmlinuz"),
                initramfs=None if mode == "copy" else relative(template.folder / "initramfs"),
                memory_mib=template.hardware.memory_mib,
                cpus=template.hardware.cpus,
                emulator=self._emulator,
                emulated=self.emulated,
                tsc_khz=_tsc_khz() if self.emulated and mode != "copy" else None,
                mode=mode,
                ram=relative(ram or template.folder / "ram"),
            )
            with self._listen(machine, "console") as console, self._listen(machine, "bulk") as bulk:
                for file in machine.folder.iterdir():
                    hand_to_qemu(file)
                machine.adopt(keeper.do(Create(described)))
                # With the host connected before the state loads, the guest sees no break in its ports.
                machine.connect(console.accept()[0])
                machine.connect_bulk(bulk.accept()[0])
        except BaseException:
            machine.close()
            raise
        return machine

    def _listen(self, machine: GuestMachine, name: str) -> socket.socket:
        listener = socket.create_server(self._workspace.short(machine.folder / name), family=socket.AF_UNIX)
        listener.settimeout(_CONNECT_SECONDS)
        return listener

    def _live_keeper(self) -> Keeper:
        with self._lock:
            if self._keeper is None:
                raise StartFailed("the system has stopped")
            if not self._keeper.alive:
                log.warning("the keeper process ended, and its VMs with it; starting another")
                self._keeper.close()
                self._keeper = Keeper(self._workspace)
            return self._keeper
