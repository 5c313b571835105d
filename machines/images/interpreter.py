"""Finds an image's Python by its files, without running anything in it."""

import posixpath
import re
import tarfile
from pathlib import Path

import msgspec

from boxwood.machines.images import rootfs

#: In an image's folder: the variables that an OCI image sets.
ENVIRONMENT = "environment.json"

_DEFAULTS = {
    "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "HOME": "/root",
    "LANG": "C.UTF-8",
    "USER": "root",
}
_OLDEST_MINOR = 11
_GLIBC_LOADER = "/lib64/ld-linux-x86-64.so.2"
_MAX_LINKS = 40


class Python(msgspec.Struct, frozen=True, omit_defaults=True):
    """The interpreter that runs Boxwood in a machine, and what it is started with."""

    path: str
    version: str
    musl: bool
    env: dict[str, str]
    #: For guest/image_defaults.py.
    defaults: dict[str, str] = {}


def environment(image: Path) -> dict[str, str]:
    file = image / ENVIRONMENT
    return _DEFAULTS | (msgspec.json.decode(file.read_bytes(), type=dict[str, str]) if file.exists() else {})


def find(image: Path) -> Python | None:
    """The first on its PATH that is fit to run Boxwood."""
    with tarfile.open(image / rootfs.ARCHIVE) as archive:
        paths = links(archive)
    env = environment(image)
    for folder in f"{env['PATH']}:{_DEFAULTS['PATH']}".split(":"):
        if (real := resolve(path := f"{folder}/python3", paths)) in paths:
            prefix = posixpath.dirname(posixpath.dirname(real)).rstrip("/")
            library = re.compile(re.escape(prefix) + r"/lib(?:64)?/python3\.(\d+)/os\.pyc?")
            found = re.search(r"python3\.(\d+)$", real) or next(filter(None, map(library.fullmatch, paths)), None)
            if found and int(found[1]) >= _OLDEST_MINOR and not _is_minimal(f"{prefix}/lib/python3.{found[1]}", paths):
                return Python(path, f"3.{found[1]}", resolve(_GLIBC_LOADER, paths) not in paths, env)
    return None


def members(archive: tarfile.TarFile) -> dict[str, tarfile.TarInfo]:
    return {posixpath.normpath(f"/{each.name}"): each for each in archive}


def links(archive: tarfile.TarFile) -> dict[str, str | None]:
    """Every path, with its target if it is a symbolic link."""
    return {path: each.linkname if each.issym() else None for path, each in members(archive).items()}


def _is_minimal(library: str, paths: dict[str, str | None]) -> bool:
    """Debian's python3-minimal, which other packages bring along, has only part of the standard library."""
    return f"{library}/os.py" in paths and f"{library}/ctypes" not in paths


def resolve(path: str, paths: dict[str, str | None]) -> str:
    done, left = "/", path.split("/")
    for _ in range(_MAX_LINKS):
        while left:
            step = posixpath.normpath(posixpath.join(done, left.pop(0)))
            if target := paths.get(step):
                done, left = "/" if target.startswith("/") else done, [*target.split("/"), *left]
                break
            done = step
        else:
            return done
    return ""
