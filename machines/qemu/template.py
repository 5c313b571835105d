"""A frozen machine, as the files that its copies start from."""

from __future__ import annotations

import os
import secrets
import shutil
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from boxwood.actors.host.box.backend import Hardware
from boxwood.machines.cache import sparse
from boxwood.machines.cache.free_space import check_room
from boxwood.machines.cache.workspace import Workspace
from boxwood.machines.images.disks import Disk
from boxwood.machines.qemu import memory
from boxwood.machines.qemu.keeper import hand_to_qemu
from boxwood.transport.levels import LEVEL

BASE_ID = "ram-id"
#: The base of its memory, and a random name for that. Templates share them by hard links.
BASE_FILES = ("ram", BASE_ID)
#: Its memory apart, what a copy needs beside the disk under its overlay.
OTHER_FILES = ("state", "disk.qcow2", "kernel-header")
FILES = (*BASE_FILES, "changes", *OTHER_FILES)
# Its base with its changes in it, once somebody has asked for that.
_WHOLE_MEMORY = "whole-ram"


class Platform(NamedTuple):
    """What a frozen machine's memory is sure to load into."""

    qemu: str
    cpu: str


@dataclass(frozen=True, eq=False)
class Template:
    """An `Origin`. One that was frozen as it booted also has `initramfs` and its first overlay, `blank.qcow2`."""

    hardware: Hardware
    disk: Disk
    folder: Path
    #: It was taken from a box at work, whose processes wait for `Proceed`.
    suspended: bool = False
    #: Its guest's protocol level.
    level: int = LEVEL
    #: Called when a temporary one goes, perhaps by the garbage collector.
    on_removal: list[Callable[[], None]] = field(default_factory=list)
    _lock: threading.Lock = field(default_factory=threading.Lock, repr=False)

    @property
    def id(self) -> str:
        """Names these very files, which never change."""
        return self.folder.name

    @classmethod
    def temporary(
        cls, workspace: Workspace, hardware: Hardware, disk: Disk, *, suspended: bool, level: int
    ) -> Template:
        """With an empty folder, which goes when the template does. A running copy no longer needs it."""
        template = cls(hardware, disk, workspace.new_folder("template"), suspended, level)
        weakref.finalize(template, _remove, template.folder, template.on_removal).atexit = False
        return template

    def whole_memory(self) -> Path:
        """Copies that map this share the changes too."""
        with self._lock:
            whole, draft = self.folder / _WHOLE_MEMORY, self.folder / f"{_WHOLE_MEMORY}.draft"
            if not whole.exists():
                try:
                    self._write_memory(draft)
                    draft.rename(whole)
                finally:
                    draft.unlink(missing_ok=True)
        return whole

    def copy_into(self, folder: Path) -> None:
        """As files that share nothing with these, and have no changes."""
        self._write_memory(folder / "ram")
        name_base(folder)
        (folder / "changes").touch()
        for name in OTHER_FILES:
            shutil.copyfile(self.folder / name, folder / name)

    def remove(self) -> None:
        _remove(self.folder, self.on_removal)

    def _write_memory(self, path: Path) -> None:
        base = self.folder / "ram"
        check_room(path.parent, sparse.used_bytes(base))
        sparse.copy(base, path)
        memory.apply(memory.read_changes(self.folder / "changes"), path)
        hand_to_qemu(path)


def name_base(folder: Path, prefix: str = "") -> None:
    (folder / BASE_ID).write_text(prefix + secrets.token_hex(8))


def base_name(folder: Path) -> str:
    return (folder / BASE_ID).read_text()


def link(names: tuple[str, ...], source: Path, target: Path) -> None:
    for name in names:
        (target / name).unlink(missing_ok=True)
        os.link(source / name, target / name)


def _remove(folder: Path, callbacks: list[Callable[[], None]]) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    while callbacks:
        callbacks.pop()()
