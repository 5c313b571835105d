"""A box's VM, described for libvirt."""

from typing import Literal
from xml.etree.ElementTree import Element, SubElement, tostring

import msgspec

_QEMU_NAMESPACE = "http://libvirt.org/schemas/domain/qemu/1.0"
# The kernel's tracing filesystem would pin 9 MiB in every guest, mounted or not.
# Left to itself, it would also move memory about to make huge pages, and each move is a change for a snapshot to store.
_KERNEL_ARGUMENTS = (
    "console=ttyS0 quiet loglevel=1 panic=-1 reboot=t initcall_blacklist=tracer_init_tracefs"
    " transparent_hugepage=madvise"
)
# Emulation has no speculation to guard against and is no security boundary, and each of these guards is dear there.
_EMULATED_ARGUMENTS = (
    "nokaslr mitigations=off init_on_alloc=0 hardened_usercopy=off randomize_kstack_offset=off cryptomgr.notests"
    " psi=0 audit=0 lsm=capability tsc=reliable"
)


class Domain(msgspec.Struct, frozen=True, kw_only=True):
    """Its paths are relative to the cache."""

    name: str
    #: Holds its overlay, `disk.qcow2`, and the sockets on which the host waits for it.
    folder: str
    base_disk: str
    kernel: str
    initramfs: str | None
    memory_mib: int
    cpus: int
    emulator: str
    emulated: bool
    #: The rate of the host's time-stamp counter, for an emulated machine that boots.
    tsc_khz: int | None
    #: To become a template, it boots with its memory in the file `ram`. A copy maps that file privately.
    mode: Literal["cold", "template", "copy"]
    ram: str = ""


def xml(domain: Domain, base: str, *, skip_cpu_queries: bool) -> str:
    emulated = domain.emulated
    root = Element("domain", {"type": "qemu" if emulated else "kvm", "xmlns:qemu": _QEMU_NAMESPACE})
    _add(root, "name", domain.name)
    _add(root, "memory", str(domain.memory_mib), unit="MiB")
    _add(root, "vcpu", str(domain.cpus))
    boot = _add(root, "os")
    _add(boot, "type", "hvm", arch="x86_64", machine="microvm")
    _add(boot, "kernel", f"{base}/{domain.kernel}")
    if domain.initramfs:
        _add(boot, "initrd", f"{base}/{domain.initramfs}")
    _add(
        boot,
        "cmdline",
        _KERNEL_ARGUMENTS + (f" {_EMULATED_ARGUMENTS} tsc_early_khz={domain.tsc_khz}" if domain.tsc_khz else ""),
    )
    features = _add(root, "features")
    _add(features, "acpi")
    if emulated:
        _add(_add(features, "tcg"), "tb-cache", "64", unit="MiB")  # The default commits 1 GiB a VM.
        cpu = _add(root, "cpu", mode="custom", check="none")
        _add(cpu, "model", "qemu64")
        # Without arat an idle guest ticks at 250 Hz, and without rdrand a boot waits 2 s for entropy.
        # The rest make x86-64-v2, which wheels now assume.
        for feature in ("arat", "rdrand", "popcnt", "ssse3", "sse4.1", "sse4.2"):
            _add(cpu, "feature", policy="require", name=feature)
    else:
        # Nested virtualisation and performance counters are large parts of the host's KVM, and no box needs them.
        _add(features, "pmu", state="off")
        cpu = _add(root, "cpu", mode="host-passthrough", check="none")
        for feature in ("vmx", "svm", "perfctr_core"):
            _add(cpu, "feature", policy="disable", name=feature)
    _add(root, "on_reboot", "destroy")  # With panic=-1, a panic closes the links.
    _add_devices(_add(root, "devices"), domain, base)

    # In every mode the block has one name, so that any machine's state loads into a copy.
    memory = f"id=ram,size={domain.memory_mib}M"
    if domain.mode == "cold":
        memory = f"memory-backend-ram,{memory}"
    else:
        share = "on" if domain.mode == "template" else "off"
        memory = f"memory-backend-file,{memory},mem-path={base}/{domain.ram},share={share}"
    # A page that the host has merged with another forgets that it was written to, and tells one guest about another.
    memory += ",merge=off"
    arguments = ["-object", memory, "-machine", "memory-backend=ram"]
    line = _add(root, "qemu:commandline")
    for argument in arguments + (["-incoming", "defer"] if domain.mode == "copy" else []):
        _add(line, "qemu:arg", value=argument)
    if skip_cpu_queries:  # libvirt would spend half a second asking QEMU about some 400 CPU properties.
        _add(_add(root, "qemu:capabilities"), "qemu:del", capability="cpu-unavailable-features")
    return tostring(root, encoding="unicode")


def _add_devices(devices: Element, domain: Domain, base: str) -> None:
    folder = f"{base}/{domain.folder}"
    _add(devices, "emulator", domain.emulator)

    disk = _add(devices, "disk", type="file", device="disk")
    # The overlay is thrown away with the box, so it need never be flushed.
    _add(disk, "driver", name="qemu", type="qcow2", cache="unsafe", error_policy="report")
    _add(disk, "source", file=f"{folder}/disk.qcow2")
    backing = _add(disk, "backingStore", type="file")
    _add(backing, "format", type="raw")
    _add(backing, "source", file=f"{base}/{domain.base_disk}")
    _add(backing, "backingStore")
    _add(disk, "target", dev="vda", bus="virtio")
    _add(disk, "address", type="virtio-mmio")

    _add(_add(devices, "controller", type="virtio-serial", index="0", ports="4"), "address", type="virtio-mmio")
    for port in ("mailbox", "control", "bulk"):
        channel = _add(devices, "channel", type="unix")
        _add(channel, "source", mode="connect", path=f"{folder}/{port}")
        _add(channel, "target", type="virtio", name=port)
    _add(_add(devices, "serial", type="unix"), "source", mode="connect", path=f"{folder}/console")
    _add(devices, "controller", type="usb", model="none")
    _add(devices, "memballoon", model="none")


def _add(parent: Element, tag: str, text: str | None = None, /, **attributes: str) -> Element:
    element = SubElement(parent, tag, attributes)
    element.text = text
    return element
