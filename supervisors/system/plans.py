"""Works out which machine a declared box gets, and how its actor is set going there."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import msgspec

from boxwood.actors.actor import Box
from boxwood.actors.errors import SnapshotFailed, StartFailed
from boxwood.actors.host.box.backend import Hardware, Occupant, Origin, Spec, StoredSnapshots
from boxwood.actors.host.box.box_cell import ActorStart
from boxwood.actors.host.reporting.journal import log
from boxwood.actors.host.reporting.source_map import SourceMap
from boxwood.actors.image import describe, steps_of
from boxwood.actors.machine import Machine
from boxwood.actors.message import encode
from boxwood.machines.cache.folders import digest
from boxwood.machines.code import bytecode, source, stored_names
from boxwood.machines.code.arguments import canonical
from boxwood.machines.services import secrets
from boxwood.machines.services.machine_services import MachineServices
from boxwood.supervisors.declarations import Child, Pool, keeps_machines
from boxwood.transport.frames import Load, Resume, Start

#: A bundle, a digest of all that is in it, and its bytecode.
_Code = tuple[source.Bundle, str, dict[str, bytes]]


@dataclass(frozen=True)
class Plan:
    spec: Spec
    services: MachineServices | None
    #: The actor that the declaration describes, and how to make it.
    declared: Occupant
    load: Load
    qualname: str
    arguments: bytes
    sources: SourceMap
    #: The actor that is already in the machine, if that one carries on.
    carried: Occupant | None = None

    def actor_start(self, name: str) -> ActorStart:
        if self.carried:
            return ActorStart(Resume(name, self.load.env), self.carried, self.services)
        return ActorStart(Start(name, self.qualname, self.arguments), self.declared, self.services)

    def starting_from(self, origin: Origin, occupant: Occupant | None, spec_id: str | None = None) -> Plan:
        """The actor in the machine carries on if it is of the declared class, with the declared arguments."""
        # Older snapshots have a digest of the arguments as they were sent.
        digests = (self.declared.arguments, digest(self.arguments))
        same = occupant and occupant.cls == self.declared.cls and occupant.arguments in digests
        carried = msgspec.structs.replace(occupant, arguments=digests[0]) if occupant and same else None
        load = msgspec.structs.replace(self.load, module=stored_names.in_guest(self.load.module, origin.level))
        spec = Spec(origin.hardware, None if same else load, spec_id and digest(spec_id, bool(same)), origin)
        services = self.services and self.services.sized_for(origin.hardware)
        return dataclasses.replace(self, spec=spec, services=services, carried=carried)

    def warn_if_stale(self, name: str, snapshot_id: str) -> None:
        if self.carried and self.carried.code != self.declared.code:
            text = "%s runs its code as it was in the snapshot %s; the source has changed since"
            log.warning(text, name, snapshot_id, extra={"actor": name})


class Planner:
    def __init__(self, isolation: Literal["vm", "process"], snapshot_store: Callable[[], StoredSnapshots]) -> None:
        self._isolation = isolation
        self._snapshot_store = snapshot_store
        # Source is read once, so a restart runs the same code as the start, whatever was edited since.
        self._latest: dict[object, _Code] = {}
        self._by_class: weakref.WeakKeyDictionary[type, dict[object, _Code]] = weakref.WeakKeyDictionary()

    def declared(self, declaration: Child | Pool) -> Plan:
        """Raises `StartFailed`."""
        name, cls, machine = declaration.name, declaration.cls, machine_of(declaration)
        if self._isolation != "vm" and (machine.mounts or machine.secrets or machine.snapshot):
            raise StartFailed(f"{name} has mounts, secrets or a snapshot, which need a VM, not process isolation")
        if self._isolation != "vm" and keeps_machines(declaration):
            raise StartFailed(f"{name} has keep='machine', which needs a VM, not process isolation")
        bundle, bundle_id, compiled = self._code_of(cls, machine)
        code, data = bundle.load, secrets.without(machine.secrets, bundle.data)
        services = MachineServices(name, machine) if self._isolation == "vm" else None
        env = dict(services.env if services else machine.env or {})
        arguments = encode((declaration.args, declaration.kwargs))
        secrets.check_absent(machine.secrets, {**code.files, "its arguments": arguments, "its env": encode(env)})
        after_start = bool(services and (services.mounts or services.serve_proxy))
        load = msgspec.structs.replace(code, files=code.files | data | compiled, env=env, after_start=after_start)
        files_id = digest(bundle_id, list(data)) if data else bundle_id
        spec = Spec(_hardware(machine), load, digest(_hardware(machine), files_id, env, after_start))
        arguments_id = digest(canonical((declaration.args, declaration.kwargs)))
        module = cls.__module__ if bundle.qualname else stored_names.in_snapshots(code.module)
        occupant = Occupant(f"{module}:{cls.__qualname__}", arguments_id, bundle.code_id)
        plan = Plan(spec, services, occupant, load, bundle.qualname or cls.__qualname__, arguments, bundle.sources)
        return self._from_snapshot(name, plan, machine) if machine.snapshot else plan

    def forget_code(self) -> None:
        """Read the source again for a class that is new. One that has been planned keeps the code that it had."""
        self._latest = {}

    def _code_of(self, cls: type, machine: Machine) -> _Code:
        if source.is_pickled(cls):  # Its globals go as they are now, since a cell may have been run again.
            return _read(cls, machine)
        key, latest, own = (cls.__module__, machine.source), self._latest, self._by_class.setdefault(cls, {})
        if key not in own and key not in latest:
            latest[key] = _read(cls, machine)
        return own.get(key) or own.setdefault(key, latest[key])

    def _from_snapshot(self, name: str, plan: Plan, machine: Machine) -> Plan:
        snapshot_id = str(machine.snapshot)
        try:
            opened = self._snapshot_store().open(snapshot_id)
        except SnapshotFailed as error:
            raise StartFailed(f"{name} cannot start: {error}") from error
        check_fits_snapshot(name, machine, opened.origin.hardware)
        plan = plan.starting_from(opened.origin, opened.occupant, digest(plan.spec.id, snapshot_id))
        plan.warn_if_stale(name, snapshot_id)
        return plan


def _read(cls: type, machine: Machine) -> _Code:
    bundle = source.bundle(cls, machine.source)
    whole = digest(bundle.load, bundle.data) if bundle.data or bundle.qualname else bundle.code_id
    return bundle, whole, bytecode.caches(bundle.load.files)


def machine_of(declaration: Child | Pool) -> Machine:
    assert issubclass(declaration.cls, Box)
    return declaration.machine or declaration.cls.machine


def check_fits_snapshot(name: str, machine: Machine, snapshots: Hardware) -> None:
    settings = (_settings(each) for each in (_hardware(machine), _hardware(Machine()), snapshots))
    for declared, default, stored in zip(*settings, strict=True):
        if declared not in (default, stored):
            raise StartFailed(f"{name} is declared with {declared}, but the snapshot {machine.snapshot} has {stored}")


def _hardware(machine: Machine) -> Hardware:
    return Hardware(steps_of(machine.image), machine.memory_mib, machine.cpus, machine.disk_mib)


def _settings(hardware: Hardware) -> list[str]:
    values = msgspec.structs.asdict(hardware) | {"image": describe(hardware.image)}
    return [f"{key}={value}" for key, value in values.items()]
