"""A frozen machine, as the files that its copies start from."""

from __future__ import annotations

import shutil
import weakref
from dataclasses import dataclass
from pathlib import Path

from boxwood.actors.host.backend import Hardware
from boxwood.machines.disks import Disk
from boxwood.machines.workspace import Workspace

#: All that a copy needs, beside the disk under its overlay.
FILES = ("ram", "state", "disk.qcow2", "kernel-header")


@dataclass(frozen=True, eq=False)
class Template:
    """An `Origin`. One that was frozen as it booted also has `initramfs` and its first overlay, `blank.qcow2`."""

    hardware: Hardware
    disk: Disk
    folder: Path
    #: It was taken from a box at work, whose processes wait for `Proceed`.
    suspended: bool = False

    @classmethod
    def temporary(cls, workspace: Workspace, hardware: Hardware, disk: Disk, *, suspended: bool) -> Template:
        """With an empty folder, which goes when the template does. A running copy no longer needs it."""
        template = cls(hardware, disk, workspace.new_folder("template"), suspended)
        weakref.finalize(template, shutil.rmtree, template.folder, ignore_errors=True).atexit = False
        return template

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
