"""Turns templates into stored snapshots, and back."""

import re
import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from boxwood.actors.errors import SnapshotFailed, StartFailed
from boxwood.actors.host.box.backend import Occupant, Opened, Origin
from boxwood.actors.host.reporting.journal import log
from boxwood.actors.image import describe
from boxwood.actors.snapshot import Snapshot
from boxwood.machines.cache import folders
from boxwood.machines.cache.free_space import check_room
from boxwood.machines.cache.workspace import Workspace
from boxwood.machines.images.disks import Disk
from boxwood.machines.qemu import cpu, hypervisor
from boxwood.machines.qemu.keeper import hand_to_qemu
from boxwood.machines.qemu.template import BASE_ID, FILES, OTHER_FILES, Platform, Template, base_name, link
from boxwood.machines.qemu.vm import VmFactory
from boxwood.machines.snapshots.database import BASE_DISK, BASE_MEMORY, CHANGES, Database, Record
from boxwood.machines.snapshots.database_process import DatabaseProcess
from boxwood.machines.snapshots.pages import Baseline
from boxwood.transport.levels import LEVEL

OTHER_CPU = "it was taken on another kind of CPU, or with another accelerator"
_NEWER_GUEST = "it was taken by a newer Boxwood"
# The snapshots of boxes so named hold nothing of the user's. Every program starts from them, so the cache keeps them.
_KEPT_UNPACKED = re.compile(r"prepared-.+(-[0-9a-f]{10}){2}")


class SnapshotStore:
    def __init__(self, store: Database, workspace: Workspace, factory: VmFactory | None) -> None:
        """With no `factory` the machines run elsewhere, and a subclass says where."""
        self._store = store
        self._workspace = workspace
        self._factory = factory
        self._process = DatabaseProcess()
        self._lock = threading.Lock()
        self._templates: weakref.WeakValueDictionary[str, Template] = weakref.WeakValueDictionary()
        # Kept, since the next snapshot to be opened is likely to be this one, or much like it.
        self._latest: tuple[Record, Template] | None = None

    def save(self, box: str, template: Origin, occupant: Occupant) -> Snapshot:
        assert isinstance(template, Template)
        platform = self._gather(template)
        record = Record(
            box=box,
            created=datetime.now(UTC),
            hardware=template.hardware,
            occupant=occupant,
            disk_id=template.disk.id,
            python=template.disk.python,
            qemu=platform.qemu,
            cpu=platform.cpu,
            level=template.level,
            base_id=base_name(template.folder),
        )
        files = {BASE_DISK: template.disk.path} | _stored_files(template.folder)
        latest = self._latest  # Held, so that its files stay.
        snapshot_id = self._process.run(self._store.save, record, files, _like(latest))
        self._latest = (self._store.record(snapshot_id), template)
        self._templates[snapshot_id] = template
        return record.as_snapshot(snapshot_id)

    def open(self, snapshot_id: str) -> Opened:
        """Raises `SnapshotFailed`."""
        record = self._store.record(snapshot_id)
        try:
            with self._lock:
                template = self._templates.get(snapshot_id) or self._unpack(snapshot_id, record)
                self._templates[snapshot_id] = template
        except (OSError, StartFailed) as error:
            raise SnapshotFailed(f"the snapshot {snapshot_id} cannot be restored: {error}") from None
        return Opened(template, record.occupant if template.suspended else None)

    def boot_from_disk(self, template: Origin) -> Origin:
        """A machine that has just booted from the disk of `template`, which it takes over."""
        assert isinstance(template, Template)
        self._gather(template)
        return self._boot(template)

    def close(self) -> None:
        self._process.close()

    def _unpack(self, snapshot_id: str, record: Record) -> Template:
        disk = self._disk(snapshot_id, record)
        loads = self._factory and record.level == LEVEL and not needs_trial(record, self._factory.platform)
        if loads and _KEPT_UNPACKED.fullmatch(record.box):
            return Template(record.hardware, disk, self._cached(snapshot_id, record, disk), suspended=True)
        template = self._extract(snapshot_id, record, disk)
        if obstacle := _NEWER_GUEST if record.level > LEVEL else self._obstacle(record, template):
            log.warning("the snapshot %s gives back its files, but not its memory, since %s", snapshot_id, obstacle)
            return self._boot(template)
        self._latest = (record, template)
        return template

    def _extract(self, snapshot_id: str, record: Record, disk: Disk) -> Template:
        """A base that is already unpacked is shared, so that only the changes are read."""
        template = Template.temporary(self._workspace, record.hardware, disk, suspended=True, level=record.level)
        folder, latest, base = template.folder, self._latest, record.base_id or snapshot_id
        files = _stored_files(folder)
        if self._link_base(base, folder):
            del files[BASE_MEMORY]
        check_room(folder, sum(record.files[name].size for name in files if name != CHANGES))
        (folder / BASE_ID).write_text(base)
        self._process.run(self._store.extract, snapshot_id, files, _like(latest))
        for name in FILES:
            hand_to_qemu(folder / name)
        return template

    def _link_base(self, name: str, target: Path) -> bool:
        for folder in self._folders_with_bases():
            with suppress(FileNotFoundError):  # It may go at any time.
                if base_name(folder) == name:
                    link((BASE_MEMORY,), folder, target)
                    return True
        return False

    def _folders_with_bases(self) -> Iterator[Path]:
        if latest := self._latest:
            yield latest[1].folder
        yield from (file.parent for file in self._workspace.base.glob(f"templates/*/{BASE_ID}"))
        yield from (template.folder for template in list(self._templates.values()))

    def _cached(self, snapshot_id: str, record: Record, disk: Disk) -> Path:
        def build(folder: Path) -> None:
            template = self._extract(snapshot_id, record, disk)
            template.copy_into(folder)

        what = f"a prepared machine of {describe(record.hardware.image)}"
        key = folders.digest(snapshot_id, hypervisor.qemu_account(), FILES)
        return folders.cached(self._workspace, "templates", key, what, build)

    def _boot(self, template: Template) -> Template:
        booted = Template.temporary(self._workspace, template.hardware, template.disk, suspended=False, level=LEVEL)
        (template.folder / "disk.qcow2").rename(booted.folder / "blank.qcow2")
        if self._factory:
            self._factory.boot_into(booted)
        return booted

    def _gather(self, template: Template) -> Platform:
        """See that its files are on this host, and say on what it was taken."""
        assert self._factory is not None
        return self._factory.platform

    def _obstacle(self, record: Record, template: Template) -> str | None:
        """Why its memory cannot be loaded."""
        assert self._factory is not None
        platform = self._factory.platform
        if not cpu.can_replace(platform.cpu, record.cpu):
            return OTHER_CPU
        if needs_trial(record, platform) and (failure := self._factory.why_unloadable(template)):
            changed = "QEMU" if record.qemu != platform.qemu else "the CPU"
            return f"{changed} has changed, and does not load it ({failure})"
        return None

    def _disk(self, snapshot_id: str, record: Record) -> Disk:
        def build(folder: Path) -> None:
            self._process.run(self._store.extract, snapshot_id, {BASE_DISK: folder / BASE_DISK}, {})

        folder = folders.find(self._workspace, "disks", record.disk_id)
        if folder is None:
            what = f"the disk of a snapshot of {describe(record.hardware.image)}"
            folder = folders.cached(self._workspace, "disks", folders.key_of_copy(record.disk_id), what, build)
        return Disk(folder / BASE_DISK, record.disk_id, record.python)


def needs_trial(record: Record, platform: Platform) -> bool:
    """Another build of the same QEMU loads a machine, as does a CPU with more features, but only a trial can tell."""
    return (record.qemu, record.cpu) != platform


def _stored_files(folder: Path) -> dict[str, Path]:
    return {name: folder / name for name in (BASE_MEMORY, CHANGES, *OTHER_FILES)}


def _like(latest: tuple[Record, Template] | None) -> dict[str, Baseline]:
    if latest is None:
        return {}
    trees, files = latest[0].files, _stored_files(latest[1].folder)
    return {name: (trees[name], path) for name, path in files.items() if name in trees}  # Format 1 has no changes.
