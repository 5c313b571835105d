"""Folders that are built once, named for what went into them, and appear whole or not at all."""

import hashlib
import os
import secrets
import shutil
import stat
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import filelock
import msgspec

from boxwood.machines.cache import progress
from boxwood.machines.cache.workspace import Workspace, make_open_dir

ABOUT = "about"


def digest(*ingredients: object) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(ingredients, order="sorted")).hexdigest()[:20]


def content_digest(path: Path, only: list[Path] | None = None) -> str:
    """Of a file, or of a folder's names, permissions, links and contents, or `only` these in it. Times do not count."""
    parts: list[object] = []
    for each in [path, *sorted(path.rglob("*"))] if only is None else only:
        status = each.stat() if each is path else each.lstat()
        parts += [os.fsencode(each.relative_to(path)), status.st_mode]
        if stat.S_ISREG(status.st_mode):
            with each.open("rb") as file:
                parts.append(hashlib.file_digest(file, "sha256").digest())
        elif stat.S_ISLNK(status.st_mode):
            parts.append(os.fsencode(each.readlink()))
    return digest(parts)


def cached(workspace: Workspace, kind: str, key: str, what: str, build: Callable[[Path], None]) -> Path:
    """The folder for `key`. If nobody has made it yet, `build` fills a new one, while others wait."""
    folder = make_open_dir(workspace.base / kind) / key
    workspace.use(folder)
    if not folder.exists():
        with progress.shown(f"preparing {what}"), filelock.FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                _build(workspace, folder, what, build)
    os.utime(folder)
    return folder


def identity(folder: Path) -> str:
    """Differs between two builds of one key, whose bytes may differ."""
    return (folder / ABOUT).read_text().partition("\n")[0]


def key_of_copy(build: str) -> str:
    """Under which to keep the files of the build with this identity, when they come from elsewhere."""
    return digest(build)


def find(workspace: Workspace, kind: str, build: str) -> Path | None:
    """The folder with this identity, or a copy of it, if the cache has either."""
    for file in workspace.base.glob(f"{kind}/*/{ABOUT}"):
        with suppress(FileNotFoundError):  # It may be pruned until it is marked as used.
            if file.parent.name == key_of_copy(build) or identity(file.parent) == build:
                workspace.use(file.parent)
                os.utime(file.parent)
                return file.parent
    return None


def about(folder: Path) -> str:
    return (folder / ABOUT).read_text().partition("\n")[2]


def _build(workspace: Workspace, folder: Path, what: str, build: Callable[[Path], None]) -> None:
    draft = workspace.new_folder("draft")
    try:
        build(draft)
        (draft / ABOUT).write_text(f"{secrets.token_hex(8)}\n{what}")
        for file in draft.iterdir():
            file.chmod(0o644)
            with file.open("rb") as opened:
                os.fsync(opened.fileno())
        draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
