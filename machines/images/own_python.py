"""Boxwood's own Python, for an image that has none that is fit: Debian's, with the libraries that it needs.

It is a second partition of the image's disk. So it is none of the image's files, takes no memory until it is read, and
goes wherever the disk does: into a snapshot, or to a node.
"""

import io
import os
import re
import shutil
import struct
import tarfile
from collections.abc import Iterator
from pathlib import Path

from boxwood.machines.cache import folders
from boxwood.machines.cache.workspace import Workspace
from boxwood.machines.images import debian, initramfs, interpreter, rootfs
from boxwood.machines.images.interpreter import Python
from boxwood.transport.limits import MIB

# Where guest/initramfs.sh mounts the partition.
EXECUTABLE = "/run/boxwood-python/bin/python3"
# A partition table counts sectors in 32 bits.
MAX_DISK_MIB = 2_000_000

_LAUNCHER = Path(__file__).parents[2] / "guest" / "own_python.sh"
_FILESYSTEM = "python.raw"
_VERSION = "version"
_LIBRARIES = "/usr/lib/x86_64-linux-gnu"
# The loader, what wheels such as msgspec's link with, and what an image's nsswitch.conf may have the C library load.
_ALWAYS_NEEDED = ("ld-linux-x86-64.so.2", "libpthread.so.0", "libdl.so.2", "librt.so.1", "libnss_compat.so.2")
_LIBRARY_NAME = re.compile(rb"\0(lib[\w+-]+\.so[.\d]+)(?=\0)")
_SPARE_MIB = 16
_SECTOR_BYTES = 512


def add_to(workspace: Workspace, disk: Path, env: dict[str, str]) -> Python:
    """Append it to a disk that so far is one ext4 filesystem."""
    source = _filesystem(workspace)
    with disk.open("r+b") as output, (source / _FILESYSTEM).open("rb") as filesystem:
        start = output.seek(0, os.SEEK_END)
        shutil.copyfileobj(filesystem, output)
        partitions = [(0, start), (start, output.tell() - start)]
        # An MBR, in the first sector, which ext4 leaves free. An entry has Linux's type, a start and a length.
        entries = (struct.pack("<4xB3xII", 0x83, *(size // _SECTOR_BYTES for size in each)) for each in partitions)
        output.seek(446)
        output.write(b"".join(entries).ljust(64, b"\0") + b"\x55\xaa")
    return Python(EXECUTABLE, (source / _VERSION).read_text(), False, env)


def _filesystem(workspace: Workspace) -> Path:
    base, busybox = debian.base(workspace), initramfs.kernel(workspace) / "busybox"

    def build(folder: Path) -> None:
        python, packed = interpreter.find(base), folder / rootfs.ARCHIVE
        assert python is not None
        (folder / _VERSION).write_text(python.version)
        with tarfile.open(base / rootfs.ARCHIVE) as source, tarfile.open(packed, "w") as target:
            files = [("bin/python3", _LAUNCHER.read_bytes(), 0), ("bin/sh", busybox.read_bytes(), 0)]
            files += _debians_files(source, python)
            for parent in sorted({parent for name, *_ in files for parent in Path(name).parents}):
                member = tarfile.TarInfo(str(parent))
                member.type, member.mode = tarfile.DIRTYPE, 0o755  # Whatever the host's umask.
                target.addfile(member)
            for name, content, mtime in files:
                member = tarfile.TarInfo(name)
                member.size, member.mode, member.mtime = len(content), 0o755, mtime  # A .pyc names its source's time.
                target.addfile(member, io.BytesIO(content))
        size_mib = packed.stat().st_size // MIB + _SPARE_MIB
        rootfs.make_filesystem(workspace, packed, folder / _FILESYSTEM, size_mib)
        packed.unlink()

    key = folders.digest(base.name, _LAUNCHER.read_bytes(), _ALWAYS_NEEDED)
    return folders.cached(workspace, "pythons", key, "Boxwood's own Python, for images that have none", build)


def _debians_files(archive: tarfile.TarFile, python: Python) -> Iterator[tuple[str, bytes, int]]:
    """Each file's new name, content and time."""
    members, links = interpreter.members(archive), interpreter.links(archive)
    standard = re.compile(rf"/usr/(lib/python{python.version}/(?!config-|sitecustomize).*)")
    wanted = [
        (python.path, "lib/python"),
        ("/etc/ssl/certs/ca-certificates.crt", "certificates.pem"),
        *((path, found[1]) for path in members if (found := standard.fullmatch(path))),
        *((f"{_LIBRARIES}/{name}", f"lib/{name}") for name in _ALWAYS_NEEDED),
    ]
    seen = set(_ALWAYS_NEEDED)
    for path, name in wanted:  # It grows by the libraries that each program or library names.
        member = members.get(interpreter.resolve(path, links))
        if member and (file := archive.extractfile(member)):
            content = file.read()
            yield name, content, int(member.mtime)
            if content.startswith(b"\x7fELF"):
                fresh = {each.decode() for each in _LIBRARY_NAME.findall(content)} - seen
                seen |= fresh
                wanted += [(f"{_LIBRARIES}/{each}", f"lib/{each}") for each in sorted(fresh)]
