"""Runs a command on a host with KVM. scripts/kvm calls this, and docs/kvm.md explains it.

Without KVM here, QEMU emulates an AMD computer in which Linux's own KVM works. That computer's root is this one's, seen
through 9p under a throw-away overlay. So it has the same checkout, Python and QEMU, and changes none of them.

An overlay goes wrong if the files under it change. So that computer never uses the folders in which other programs
here come and go: it has its own cache, state and temporary files.
"""

import compileall
import getpass
import os
import shlex
import shutil
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path
from typing import BinaryIO

import boxwood
from boxwood import BoxwoodError, Image, Machine
from boxwood.actors.image import steps_of
from boxwood.machines import requirements
from boxwood.machines.cache import folders
from boxwood.machines.cache.workspace import Workspace
from boxwood.machines.images import debian, disks, initramfs
from boxwood.machines.qemu import accelerator, hypervisor
from boxwood.machines.subprocesses import tools
from boxwood.machines.subprocesses.reaper import under_reaper

MEMORY_MIB = 8192
DISK_GIB = 40
#: As `env` and `timeout` report a failure of their own.
HOST_FAILED = 125
#: A second on the emulated host takes about ten here, and several minutes once a guest has deadlocked.
STALL_SECONDS = 100

# The kernel that boxes boot has no 9p, so this host gets Debian's general one.
_PACKAGES = "busybox-static,linux-image-amd64"
_DRIVERS = ("virtio_pci", "virtio_blk", "virtio_console", "9pnet_virtio", "9p", "crc32c_generic", "ext4", "overlay")
_DRIVERS += ("kvm_amd",)
# What takes the network, or too long, to make there. The rest of the cache suits only this machine's CPU.
_SHARED_KINDS = ("images", "disks", "kernels", "wheels", "pythons")
# kvm_host_init.sh makes these.
_OWN_FOLDERS = {"BOXWOOD_HOME": "/run/host/home", "TMPDIR": "/run/host/tmp"}


def main(command: list[str]) -> int:
    os.environ[accelerator.VARIABLE] = "kvm"
    if accelerator.why_not_kvm() is None:
        os.execvp(command[0], command)
    requirements.insist(requirements.to_run() + requirements.to_build())
    with closing(Workspace()) as workspace:
        # Building an image in there would be far too slow.
        default = disks.disk(workspace, steps_of(Image.debian()), Machine().disk_mib)
        initramfs.kernel(workspace)
        initramfs.msgspec_wheel(workspace, default.python)
        return _run(workspace, _kernel(workspace), command)


def _kernel(workspace: Workspace) -> Path:
    def build(folder: Path) -> None:
        command = ["mmdebstrap", "--verbose", "--variant=extract", f"--include={_PACKAGES}", "--format=tar"]
        with (folder / "packages.tar").open("w+b") as archive:
            environment = workspace.build_environment()
            tools.run("fetching a kernel", [*command, debian.release(), "-"], stdout=archive, env=environment)
            archive.seek(0)
            initramfs.unpack_kernel(initramfs.files_in_tar(archive), _DRIVERS, folder)
        (folder / "packages.tar").unlink()

    key = folders.digest(debian.release(), _PACKAGES, _DRIVERS)
    return folders.cached(workspace, "kernels", key, "the kernel of the emulated KVM host", build)


def make_home(workspace: Workspace) -> Path:
    """A `BOXWOOD_HOME` with hard links to the finished images, which no build or pruning here can then disturb."""
    home = workspace.path / "home"
    with workspace.locked():
        for kind in _SHARED_KINDS:
            for about in workspace.base.glob(f"{kind}/*/{folders.ABOUT}"):
                target = home / "cache" / about.parent.relative_to(workspace.base.parent)
                shutil.copytree(about.parent, target, copy_function=os.link)
    return home


def _compile_checkout() -> None:
    """So that no other Python here has cause to replace a file of bytecode while the emulated host reads it."""
    package = Path(boxwood.__file__).resolve().parent
    for folder in (package, *filter(Path.is_symlink, package.iterdir()), package.parent / "tests/support"):
        compileall.compile_dir(folder, quiet=2)


def _run(workspace: Workspace, kernel: Path, command: list[str]) -> int:
    folder = workspace.path
    make_home(workspace)
    _compile_checkout()
    variables = {**os.environ, **_OWN_FOLDERS, "PATH": f"/run/host/bin:{os.environ['PATH']}"}
    variables.pop("BOXWOOD_CONTROL_DIR", None)
    environment = [f"{name}={value}" for name, value in variables.items()]
    settings = {"checkout": os.getcwd(), "caller": getpass.getuser(), "qemu": hypervisor.qemu_path()}
    job = [f"{name}={shlex.quote(value)}" for name, value in settings.items()]
    job.append(shlex.join(["set", "--", *environment, *command]))
    init = Path(__file__).with_name("kvm_host_init.sh").read_bytes()
    initramfs.pack(folder / "initramfs", kernel, {"init": init, "job": os.fsencode("\n".join(job))})
    tools.run("making a disk", ["mke2fs", "-qF", "-t", "ext4", "-O", "^has_journal", f"{folder}/disk", f"{DISK_GIB}G"])

    pipes = {stream: os.pipe() for stream in (sys.stdout.buffer, sys.stderr.buffer)}
    write_ends = [write for _, write in pipes.values()]
    copiers = [threading.Thread(target=_copy, args=[read, stream], daemon=True) for stream, (read, _) in pipes.items()]
    for copier in copiers:
        copier.start()
    with (folder / "console").open("wb") as console:
        host = subprocess.Popen(
            under_reaper(_qemu(kernel, [*(f"/dev/fd/{fd}" for fd in write_ends), "status", "clock"])),
            stdin=subprocess.DEVNULL,
            stdout=console,
            stderr=console,
            cwd=folder,
            pass_fds=write_ends,
            start_new_session=True,
        )
    _wait(host, folder / "clock")
    for fd, copier in zip(write_ends, copiers, strict=True):
        os.close(fd)
        copier.join()
    if (folder / "status").exists() and (status := (folder / "status").read_text()):
        return int(status)
    last_lines = (folder / "console").read_text(errors="replace").splitlines()[-30:]
    raise BoxwoodError("\n".join(["the emulated host ended before the command did:", *last_lines]))


def _wait(host: "subprocess.Popen[bytes]", clock: Path) -> None:
    seconds = 0
    while True:
        try:
            host.wait(STALL_SECONDS)
            return
        except subprocess.TimeoutExpired:
            before, seconds = seconds, clock.stat().st_size
            if seconds == before:  # The reaper ends QEMU when this program has gone.
                raise BoxwoodError(f"the emulated host has stalled, {seconds} s after its start. Try again.") from None


def _qemu(kernel: Path, port_files: list[str]) -> list[str]:
    # With -icount, its clock counts instructions, one a nanosecond. By the real clock every timeout would expire.
    words = f"""
        -machine q35 -accel tcg,tb-size=512 -icount shift=0 -cpu EPYC,+svm,+npt -smp 1 -m {MEMORY_MIB}
        -nodefaults -display none -serial stdio -no-reboot -initrd initramfs
        -drive file=disk,format=raw,if=virtio,cache=unsafe -device virtio-serial-pci
        -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap
        -virtfs local,path=home,mount_tag=home,security_model=none,readonly=on
    """.split()
    for number, path in enumerate(port_files, 1):
        words += ["-chardev", f"file,id=port{number},path={path}"]
        words += ["-device", f"virtserialport,chardev=port{number},nr={number}"]
    arguments = "console=ttyS0 quiet panic=-1 mitigations=off cryptomgr.notests"
    return [hypervisor.qemu_path(), *words, "-kernel", str(kernel / "vmlinuz"), "-append", arguments]


def _copy(fd: int, target: BinaryIO) -> None:
    with open(fd, "rb", 0) as source:
        while data := source.read(65536):
            target.write(data)
            target.flush()


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except BoxwoodError as error:
        print(f"scripts/kvm: {error}", file=sys.stderr)
        sys.exit(HOST_FAILED)
    except KeyboardInterrupt:
        sys.exit(130)
