"""Folders that are built once, named for what went into them, and appear whole or not at all."""

import hashlib
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import filelock
import msgspec

from boxwood.machines import progress
from boxwood.machines.workspace import Workspace, make_open_dir


def digest(*ingredients: object) -> str:
    return hashlib.sha256(msgspec.msgpack.encode(ingredients, order="sorted")).hexdigest()[:20]


def cached(workspace: Workspace, kind: str, key: str, doing: str, build: Callable[[Path], None]) -> Path:
    """The folder for `key`. If nobody has made it yet, `build` fills a new one, while others wait."""
    folder = make_open_dir(workspace.base / kind) / key
    if folder.exists():
        return folder
    with progress.shown(doing), filelock.FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            draft = workspace.new_folder("draft")
            try:
                build(draft)
                for file in draft.iterdir():
                    file.chmod(0o644)
                    with file.open("rb") as opened:
                        os.fsync(opened.fileno())
                draft.rename(folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    return folder
