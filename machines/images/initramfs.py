"""What a box boots: Debian's kernel, and an initramfs that holds the drivers and Boxwood's runtime."""

import importlib.metadata
import lzma
import re
import stat
import subprocess
import sys
import tarfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO

import msgspec

from boxwood.actors.errors import StartFailed
from boxwood.machines.cache import folders
from boxwood.machines.cache.workspace import Workspace
from boxwood.machines.code import bytecode
from boxwood.machines.images import debian
from boxwood.machines.images.interpreter import Python
from boxwood.machines.subprocesses import tools

_PACKAGE = Path(__file__).parents[2]
# All of these go into a guest, except for the folders in them that are named `host`.
_RUNTIME_FOLDERS = ("actors", "agents", "guest", "supervisors", "transport")
# Left out, like every folder named "host". A guest keeps the rest in its memory.
_FOR_THE_HOST = {f"supervisors/{name}" for name in ("control", "declaring", "durable", "keyed", "observing")}
_DRIVERS = ("virtio_mmio", "virtio_blk", "virtio_console", "ext4", "fuse")


def kernel(workspace: Workspace) -> Path:
    """A folder with `vmlinuz`, `busybox`, and the drivers, numbered in the order to load them."""
    base = debian.base(workspace)

    def build(folder: Path) -> None:
        unpack_kernel((each for package in base.glob("*.deb") for each in _files_in(package)), _DRIVERS, folder)

    return folders.cached(workspace, "kernels", folders.digest(base.name, _DRIVERS), "the kernel", build)


def unpack_kernel(files: Iterable[tuple[PurePosixPath, bytes]], drivers: Iterable[str], folder: Path) -> None:
    """From the files of Debian's packages, keep the kernel, busybox, and the drivers with all that they need."""
    modules: dict[str, tuple[str, bytes]] = {}
    for path, content in files:
        if path.name.startswith("vmlinuz"):
            (folder / "vmlinuz").write_bytes(content)
        elif path.match("bin/busybox"):
            (folder / "busybox").write_bytes(content)
        elif ".ko" in path.suffixes:
            modules[path.name.partition(".")[0].replace("-", "_")] = (path.suffix, content)
    ordered: dict[str, bytes] = {}

    def add(name: str) -> None:
        if name in modules and name not in ordered:  # One that is missing is built in.
            suffix, content = modules[name]
            content = lzma.decompress(content) if suffix == ".xz" else content
            needs = re.search(rb"\0depends=([^\0]*)", content)
            for needed in needs[1].decode().replace("-", "_").split(",") if needs else ():
                add(needed)
            ordered[name] = content

    for name in drivers:
        add(name)
    for number, (name, content) in enumerate(ordered.items()):
        (folder / f"{number:02}-{name}.ko").write_bytes(content)


def msgspec_wheel(workspace: Workspace, python: Python) -> Path:
    """The host's version of msgspec, built for the guest's Python."""
    version, dotted = importlib.metadata.version("msgspec"), python.version

    def build(folder: Path) -> None:
        tags = ("musllinux_1_1", "musllinux_1_2") if python.musl else ("manylinux2014", "manylinux_2_28")
        platforms = [f"--platform={tag}_x86_64" for tag in tags]
        command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", *platforms]
        command += [f"--python-version={dotted}", f"--dest={folder}", f"msgspec=={version}"]
        tools.run(f"fetching msgspec {version} for Python {dotted}", command)

    key = folders.digest(version, dotted, python.musl)
    return next(folders.cached(workspace, "wheels", key, f"msgspec for Python {dotted}", build).glob("*.whl"))


def runtime_files(python: Python) -> dict[str, bytes]:
    paths = [*_PACKAGE.glob("*.py"), *(path for name in _RUNTIME_FOLDERS for path in (_PACKAGE / name).rglob("*.py"))]
    names = sorted(path.relative_to(_PACKAGE) for path in paths)
    names = [name for name in names if "host" not in name.parts and str(name.parent) not in _FOR_THE_HOST]
    files = {f"runtime/boxwood/{name}": (_PACKAGE / name).read_bytes() for name in names}
    if python.defaults:
        files["runtime/image-defaults.json"] = msgspec.json.encode(python.defaults)
    return files | {
        "init": (_PACKAGE / "guest" / "initramfs.sh").read_bytes(),
        "python": python.path.encode(),
        "runtime/environment.json": msgspec.json.encode(python.env),
    }


def write(target: Path, kernel_folder: Path, wheel: Path, runtime: dict[str, bytes]) -> None:
    with zipfile.ZipFile(wheel) as archive:
        files = runtime | {f"runtime/{name}": archive.read(name) for name in archive.namelist() if name[-1] != "/"}
    pack(target, kernel_folder, files | bytecode.caches(files))


def pack(target: Path, kernel_folder: Path, files: dict[str, bytes]) -> None:
    """Write an initramfs that holds `files`, busybox and the drivers."""
    files = files | {"bin/busybox": (kernel_folder / "busybox").read_bytes()}
    files |= {f"modules/{module.name}": module.read_bytes() for module in kernel_folder.glob("*.ko")}
    folders = {str(parent) for name in files for parent in PurePosixPath(name).parents[:-1]} | {"dev", "root"}
    entries = [(name, stat.S_IFDIR, b"") for name in sorted(folders)]
    entries += [(name, stat.S_IFREG, content) for name, content in files.items()]
    with target.open("wb") as cpio:
        for inode, (name, kind, content) in enumerate([*entries, ("TRAILER!!!", 0, b"")], 1):
            # cpio's "newc" header: inode, mode, uid, gid, links, mtime, size, 4 device numbers, name size, check.
            fields = (inode, kind | 0o755, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(name.encode()) + 1, 0)
            header = b"070701" + b"".join(b"%08X" % field for field in fields) + name.encode() + b"\0"
            for part in (header, content):
                cpio.write(part + b"\0" * (-len(part) % 4))


def files_in_tar(stream: IO[bytes]) -> Iterator[tuple[PurePosixPath, bytes]]:
    with tarfile.open(fileobj=stream, mode="r|") as archive:
        for member in archive:
            if member.isfile() and (file := archive.extractfile(member)):
                yield PurePosixPath(member.name), file.read()


def _files_in(package: Path) -> Iterator[tuple[PurePosixPath, bytes]]:
    with subprocess.Popen(["dpkg-deb", "--fsys-tarfile", package], stdout=subprocess.PIPE) as unpacker:
        assert unpacker.stdout is not None
        yield from files_in_tar(unpacker.stdout)
        unpacker.stdout.read()
    if unpacker.returncode:
        raise StartFailed(f"cannot unpack {package}; delete its folder to have it fetched again")
