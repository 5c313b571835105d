"""Machines that are QEMU VMs, each a copy-on-write restore of a cached template."""

import functools
import shutil
import socket
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import zmq

from boxwood.actors.errors import StartFailed
from boxwood.actors.host.backend import Hardware, Spec
from boxwood.actors.host.journal import log
from boxwood.actors.image import describe
from boxwood.machines import (
    cache,
    disks,
    domain,
    hypervisor,
    initramfs,
    progress,
    requirements,
    tools,
)
from boxwood.machines.domain import Domain
from boxwood.machines.guest_machine import GuestMachine
from boxwood.machines.keeper import Keeper, hand_to_qemu
from boxwood.machines.keeper_frames import Create, Freeze, Thaw
from boxwood.machines.workspace import Workspace
from boxwood.transport.limits import MIB

# QEMU keeps a private copy of the kernel and initramfs that it is given: 17 MiB that a restored
# machine never reads. The kernel's header is enough to give it the same devices.
_KERNEL_HEADER_BYTES = 64 * 1024
_CONNECT_SECONDS = 30

_tsc_khz = functools.cache(hypervisor.tsc_khz)


@dataclass(frozen=True)
class _Template:
    """`folder` holds `initramfs`, `kernel-header`, the overlays `blank.qcow2` and `disk.qcow2`, `ram` and `state`."""

    hardware: Hardware
    kernel: Path
    base_disk: Path
    folder: Path


@functools.cache
def _mention_emulation() -> None:
    progress.say(hypervisor.TCG_NOTICE)


class VmFactory:
    def __init__(self, workspace: Workspace, context: zmq.Context[Any]) -> None:
        requirements.insist(requirements.to_run() + requirements.to_build())
        self._workspace = workspace
        self._context = context
        self._emulated = hypervisor.why_not_kvm() is not None
        if self._emulated:
            _mention_emulation()
        self._emulator = hypervisor.qemu_path() or hypervisor.QEMU
        self._templates: dict[Hardware, _Template] = {}
        self._lock = threading.Lock()
        self._keeper: Keeper | None = Keeper(workspace)

    def prepare(self, hardware: Hardware) -> None:
        if hardware in self._templates:
            return
        workspace = self._workspace
        base_disk, python = disks.disk(workspace, hardware.image, hardware.disk_mib)
        kernel = initramfs.kernel(workspace)
        wheel = initramfs.msgspec_wheel(workspace, python)
        runtime = initramfs.runtime_files(python)

        def build(folder: Path) -> None:
            initramfs.write(folder / "initramfs", kernel, wheel, runtime)
            blank = [
                "qemu-img",
                "create",
                "-q",
                "-f",
                "qcow2",
                str(folder / "blank.qcow2"),
                f"{hardware.disk_mib}M",
            ]
            tools.run("making an overlay", blank)
            with (kernel / "vmlinuz").open("rb") as whole:
                (folder / "kernel-header").write_bytes(whole.read(_KERNEL_HEADER_BYTES))
            (folder / "initramfs").chmod(0o644)
            self._freeze(_Template(hardware, kernel / "vmlinuz", base_disk, folder))

        sources = [Path(file).read_bytes() for file in (__file__, domain.__file__)]
        ingredients = (cache.identity(base_disk.parent), cache.identity(kernel), wheel.name, runtime, sources)
        key = cache.digest(hardware.memory_mib, hardware.cpus, hypervisor.fingerprint(), *ingredients)
        what = f"a template with memory_mib={hardware.memory_mib}, cpus={hardware.cpus} of {describe(hardware.image)}"
        folder = cache.cached(workspace, "templates", key, what, build)
        self._templates[hardware] = _Template(hardware, kernel / "vmlinuz", base_disk, folder)

    def make(self, spec: Spec, *, cold: bool = False) -> GuestMachine:
        template = self._templates[spec.hardware]
        if cold:
            machine = self._start(template, "cold")
        else:
            keeper = self._live_keeper()
            try:
                machine = self._start(template, "copy")
            except StartFailed as error:
                if not keeper.alive:
                    return self._begun(self._start(template, "copy"), spec)
                # Restoring rests on features that QEMU calls unstable.
                log.warning("the template in %s did not restore, so this box boots: %s", template.folder, error)
                machine = self._start(template, "cold")
        return self._begun(machine, spec)

    def close(self) -> None:
        with self._lock:
            keeper, self._keeper = self._keeper, None
        if keeper:
            keeper.close()

    def _begun(self, machine: GuestMachine, spec: Spec) -> GuestMachine:
        machine.begin(spec.load)
        return machine

    def _freeze(self, template: _Template) -> None:
        for name, size in [("ram", template.hardware.memory_mib * MIB), ("state", 0)]:
            with (template.folder / name).open("wb") as file:
                file.truncate(size)
            hand_to_qemu(template.folder / name)  # QEMU opens `ram` for writing even to map it privately.
        machine = self._start(template, "template")
        try:
            state = self._workspace.relative(template.folder / "state")
            self._live_keeper().do(Freeze(self._name(machine), state))
            machine.kill(wait=True)
            shutil.copyfile(machine.folder / "disk.qcow2", template.folder / "disk.qcow2")
        finally:
            machine.close()

    def _start(self, template: _Template, mode: Literal["cold", "template", "copy"]) -> GuestMachine:
        keeper, relative = self._live_keeper(), self._workspace.relative
        machine = GuestMachine(self._workspace, self._context)
        try:
            overlay = template.folder / ("disk.qcow2" if mode == "copy" else "blank.qcow2")
            shutil.copyfile(overlay, machine.folder / "disk.qcow2")
            described = Domain(
                name=self._name(machine),
                folder=relative(machine.folder),
                base_disk=relative(template.base_disk),
                kernel=relative(template.folder / "kernel-header" if mode == "copy" else template.kernel),
                initramfs=None if mode == "copy" else relative(template.folder / "initramfs"),
                memory_mib=template.hardware.memory_mib,
                cpus=template.hardware.cpus,
                emulator=self._emulator,
                tsc_khz=_tsc_khz() if self._emulated else None,
                mode=mode,
                ram=relative(template.folder / "ram"),
            )
            with self._listen(machine, "console") as console, self._listen(machine, "bulk") as bulk:
                for file in machine.folder.iterdir():
                    hand_to_qemu(file)
                machine.adopt(keeper.do(Create(described)))
                # With the host connected before the state loads, the guest sees no break in its ports.
                machine.connect(console.accept()[0])
                machine.connect_bulk(bulk.accept()[0])
            if mode == "copy":
                keeper.do(Thaw(described.name, relative(template.folder / "state")))
            else:
                machine.await_boot(f"with memory_mib={template.hardware.memory_mib}")
        except BaseException:
            machine.close()
            raise
        return machine

    def _listen(self, machine: GuestMachine, name: str) -> socket.socket:
        listener = socket.create_server(self._workspace.short(machine.folder / name), family=socket.AF_UNIX)
        listener.settimeout(_CONNECT_SECONDS)
        return listener

    def _name(self, machine: GuestMachine) -> str:
        return f"boxwood-{self._workspace.id}-{machine.folder.name}"

    def _live_keeper(self) -> Keeper:
        with self._lock:
            if self._keeper is None:
                raise StartFailed("the system has stopped")
            if not self._keeper.alive:
                log.warning("the keeper process ended, and its VMs with it; starting another")
                self._keeper.close()
                self._keeper = Keeper(self._workspace)
            return self._keeper
