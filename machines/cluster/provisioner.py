"""Gets a node what a machine is made of, unless it has that already."""

import functools
import threading
import weakref
from pathlib import Path
from typing import NamedTuple

from boxwood.actors.errors import SnapshotFailed, StartFailed
from boxwood.actors.host.box.backend import Hardware, Spec
from boxwood.actors.host.reporting.journal import log
from boxwood.machines import requirements
from boxwood.machines.cache import folders
from boxwood.machines.cache.workspace import Workspace
from boxwood.machines.cluster import blocks
from boxwood.machines.cluster.member import Member
from boxwood.machines.images import disks, initramfs
from boxwood.machines.images.disks import Disk
from boxwood.machines.images.interpreter import Python
from boxwood.machines.qemu.template import FILES, Platform, Template
from boxwood.transport.limits import MIB


class MachineParts(NamedTuple):
    """The ids of the cached folders that a machine is made of."""

    disk: str
    kernel: str
    wheel: str
    python: Python


class Provisioner:
    """Every method may raise `StartFailed` or `OSError`."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._disks: dict[Hardware, Disk] = {}
        #: Where a template can be loaded. One that is not here boots, and so goes anywhere.
        self.platforms: weakref.WeakKeyDictionary[Template, Platform] = weakref.WeakKeyDictionary()
        #: The templates whose files are still only on the node that took them.
        self._away: weakref.WeakKeyDictionary[Template, tuple[Member, threading.Lock]] = weakref.WeakKeyDictionary()

    def build(self, hardware: Hardware) -> Disk:
        """On this host, where the files that an image copies are. It takes no QEMU."""
        if hardware not in self._disks:
            requirements.insist(requirements.to_build(), "images cannot be built")
            disk = disks.disk(self._workspace, hardware.image, hardware.disk_mib)
            self._boot_folders(disk)
            self._disks.setdefault(hardware, disk)
        return self._disks[hardware]

    def prepare(self, member: Member, hardware: Hardware) -> None:
        member.once(hardware, lambda: member.call("prepare", hardware, self._send_parts(member, self.build(hardware))))

    def provide(self, member: Member, spec: Spec) -> tuple[str | None, str | None]:
        """Gives the ids of its code and of its origin."""
        code = f"code-{spec.id or folders.digest(spec.load)}" if spec.load else None
        if code:
            member.once(code, lambda: member.call("keep_code", code, spec.load))
        if (template := spec.origin) is None:
            self.prepare(member, spec.hardware)
            return code, None
        assert isinstance(template, Template)
        member.once(template.id, lambda: self._send_template(member, template))
        return code, template.id

    def capture(self, member: Member, machine: int, hardware: Hardware, disk: Disk, level: int) -> Template:
        """Its files stay on the node until they are needed elsewhere."""
        template = Template.temporary(self._workspace, hardware, disk, suspended=True, level=level)
        template.on_removal.append(functools.partial(member.forget, template.id))
        member.once(template.id, lambda: member.call("capture", machine, template.id))
        self.platforms[template] = member.platform
        self._away[template] = (member, threading.Lock())
        return template

    def fetch(self, template: Template) -> None:
        """Make sure that its files are on this host. Raises `SnapshotFailed`."""
        if (away := self._away.get(template)) is None:
            return
        member, lock = away
        try:
            with lock:
                for name in FILES if template in self._away else ():
                    source = functools.partial(member.call, "read", template.id, name)
                    blocks.copy(source, functools.partial(blocks.write, template.folder / name))
                self._away.pop(template, None)
        except (OSError, StartFailed) as error:
            raise SnapshotFailed(f"the copy of the machine cannot be fetched: {error}") from None

    def _boot_folders(self, disk: Disk) -> tuple[Path, Path]:
        return initramfs.kernel(self._workspace), initramfs.msgspec_wheel(self._workspace, disk.python).parent

    def _send_parts(self, member: Member, disk: Disk) -> MachineParts:
        kernel, wheel = self._boot_folders(disk)
        parts = MachineParts(disk.id, folders.identity(kernel), folders.identity(wheel), disk.python)
        for folder, id in ((disk.path.parent, parts.disk), (kernel, parts.kernel), (wheel, parts.wheel)):
            member.once(id, functools.partial(_send_cached, member, folder, id))
        return parts

    def _send_template(self, member: Member, template: Template) -> None:
        self.fetch(template)
        parts = self._send_parts(member, template.disk)
        template.on_removal.append(functools.partial(member.forget, template.id))
        _send(member, template.folder, template.id, "a snapshot")
        member.call("keep_template", template.id, template.hardware, parts, template.suspended, template.level)


def _send_cached(member: Member, folder: Path, id: str) -> None:
    if not member.call("has", folder.parent.name, id):
        _send(member, folder, id, folders.about(folder))
        member.call("keep", folder.parent.name, id, folders.about(folder))


def _send(member: Member, folder: Path, id: str, what: str) -> None:
    moved = sum(
        blocks.copy(functools.partial(blocks.read, file), functools.partial(member.call, "write", id, file.name))
        for file in folder.iterdir()
        if file.name != folders.ABOUT
    )
    log.info("sent %s to the node %s: %.1f MiB", what, member.node.name, moved / MIB, extra={"sent_bytes": moved})
