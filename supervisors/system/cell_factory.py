"""Makes the cell for each incarnation of a declared actor or box, and gets a box its machine."""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections import deque
from concurrent.futures import Future
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import msgspec
import zmq

from boxwood.actors.actor import Actor, Box
from boxwood.actors.errors import NoSuchActor, StartFailed
from boxwood.actors.host.box.backend import Backend, RunningMachine, Spec, StoredSnapshots, discard
from boxwood.actors.host.box.copyable_cell import CopyableCell
from boxwood.actors.host.cells import pykka_child
from boxwood.actors.host.cells.cell import Cell
from boxwood.actors.host.cells.thread_cell import ThreadCell
from boxwood.actors.host.cells.worker import Worker, WorkerOptions
from boxwood.actors.host.mail.address import Address
from boxwood.actors.host.mail.router import Router
from boxwood.actors.host.reporting.report import ActorInfo
from boxwood.actors.host.reporting.secrecy import secrets_in
from boxwood.actors.snapshot import Snapshot
from boxwood.machines.local_backend import LocalBackend
from boxwood.supervisors.declarations import (
    Child,
    Declaration,
    Keyed,
    Pool,
    Supervisor,
    keeps_machines,
    keeps_state,
    walk,
)
from boxwood.supervisors.stored_snapshots import Snapshots
from boxwood.supervisors.system.plans import Plan, Planner, machine_of

if TYPE_CHECKING:
    from boxwood.supervisors.system.stored_tree import StoredTree

_REMEMBERED_KINDS = 16


class CellFactory:
    def __init__(
        self,
        router: Router,
        tree: str,
        isolation: Literal["vm", "process"],
        state_dir: Path,
        system: object,
        cluster: str | None,
    ) -> None:
        self.router = router
        self._tree = tree
        #: Opened for the first declaration that is durable or keyed.
        self.stored: StoredTree | None = None
        self._planner = Planner(isolation, lambda: self.snapshot_store)
        self._declared: weakref.WeakValueDictionary[str, Child | Pool] = weakref.WeakValueDictionary()
        self._isolation = isolation
        self._state_dir = state_dir
        self._system = system
        self._cluster = cluster
        self._successors: weakref.WeakKeyDictionary[Child | Pool, Child | Pool] = weakref.WeakKeyDictionary()
        self._lock = threading.RLock()
        self._closed = False
        self._backend: Backend | None = None  # A tree with no box needs no QEMU.
        self._snapshot_store: StoredSnapshots | None = None
        self._plans: weakref.WeakKeyDictionary[Child | Pool, Plan] = weakref.WeakKeyDictionary()
        # Machines begun for temporary children. The backend keeps the others, along with their spares.
        self._reserved: dict[Child | Pool, list[Future[RunningMachine]]] = {}
        # The specs of the temporary children that ended last.
        self._used_up: deque[str | None] = deque(maxlen=_REMEMBERED_KINDS)

    @property
    def backend(self) -> Backend:
        with self._lock:
            if self._closed:
                raise StartFailed("the system has stopped")
            try:
                self._backend = self._backend or self._make_backend()
            except (OSError, RuntimeError, zmq.ZMQError) as error:
                raise StartFailed(f"cannot start any machine: {error}") from None
            return self._backend

    @property
    def snapshot_store(self) -> StoredSnapshots:
        with self._lock:
            backend = self.backend
            self._snapshot_store = self._snapshot_store or backend.snapshot_store(self._state_dir)
            return self._snapshot_store

    def prepare(self, declaration: Declaration) -> None:
        """Do the slow work for every box in it, on the caller's thread and under no start_timeout."""
        if self._cluster is not None:
            self._check_for_cluster(declaration)
        if any(map(keeps_state, walk(declaration))):
            self._open_state()
        try:
            plans = {each: self._planner.declared(each) for each in _boxes(declaration) if each not in self._plans}
        except OSError as error:
            raise StartFailed(f"{declaration.name} cannot start: {error}") from None
        for each, plan in plans.items():
            machine = machine_of(each)
            self.router.keep_secret([*(secret.value for secret in machine.secrets), *secrets_in(machine.env or {})])
            self.adopt(each, plan)
            if self.stored and keeps_machines(each):
                self.stored.machines.attach(self.backend)

    def is_prepared(self, declaration: Declaration) -> bool:
        has_state = self.stored is not None or not any(map(keeps_state, walk(declaration)))
        return has_state and all(each in self._plans for each in _boxes(declaration))

    def furnish(self, declaration: Declaration, address: Address) -> None:
        if self.stored:
            self.stored.furnish(declaration, address)

    def renew(self, declaration: Child | Pool, cls: type) -> None:
        """From its next start on it is a `cls`, as the source now stands. Slow, like `prepare`."""
        successor = dataclasses.replace(declaration, cls=cls)
        self._planner.forget_code()
        self.prepare(successor)
        self._successors[declaration] = successor

    def latest(self, declaration: Child | Pool) -> Child | Pool:
        """As it stands after any reload."""
        return self._successors.get(declaration, declaration)

    def adopt(self, declaration: Child | Pool, plan: Plan) -> None:
        self.backend.prepare(plan.spec)
        spec = msgspec.structs.replace(plan.spec, start_timeout=declaration.start_timeout)
        if isinstance(declaration, Pool):
            spec = msgspec.structs.replace(spec, members=declaration.size, short_lived=bool(declaration.max_messages))
        self._plans[declaration] = dataclasses.replace(plan, spec=spec)

    def reserve(self, declaration: Declaration) -> None:
        """Begin all of its machines side by side. Their hooks still run in order."""
        specs = []
        for each in _boxes(declaration):
            if isinstance(each, Keyed):
                continue
            spec, count = self._spec_for(each), each.size if isinstance(each, Pool) else 1
            if spec.id is None:
                self._reserved[each] = [self.backend.launch(spec) for _ in range(count)]
            else:
                specs += [spec] * count
        if specs:
            self.backend.reserve(specs)

    def keyed(self, declaration: Keyed, address: Address) -> Cell:
        assert self.stored is not None
        return self.stored.keyed_cell(self, declaration, address)

    def worker(self, declaration: Child | Pool, address: Address) -> Worker:
        declaration = self.latest(declaration)
        cls, router = declaration.cls, self.router
        durable = self.stored if declaration.durable else None
        options = WorkerOptions(
            declaration.start_timeout,
            declaration.shutdown_timeout,
            declaration.handler_timeout,
            declaration.redeliver,
            declaration.max_messages if isinstance(declaration, Pool) else None,
        )
        if issubclass(cls, Box):
            plan, spec, backend = self._plans[declaration], self._spec_for(declaration), self.backend
            self._declared[_declared_name(address)] = declaration
            address.profile = ActorInfo(
                cls.__qualname__, plan.spec.hardware.memory_mib if plan.services else None, plan.sources
            )

            if self.stored and keeps_machines(declaration):
                return self.stored.machine_cell(declaration, address, options, backend, plan, spec)

            def launch() -> Future[RunningMachine]:
                reserved = self._reserved.get(declaration)
                return reserved.pop(0) if reserved else backend.launch(spec)

            box_cell = durable.box_cell if durable else CopyableCell
            cell = box_cell(router, address, options, launch, plan.actor_start(address.name))
            if spec.id is None and (kind := plan.spec.id):
                cell.exited.add_done_callback(lambda _: self._used_up.append(kind))
            return cell
        address.profile = ActorInfo(cls.__qualname__)
        if not issubclass(cls, Actor):
            cls = pykka_child.adapt(cls, router, address)
        thread_cell = durable.thread_cell if durable else ThreadCell
        return thread_cell(router, address, options, cls, declaration.args, declaration.kwargs or {}, self._system)

    def delete_snapshot(self, snapshot: Snapshot) -> None:
        Snapshots(self._state_dir).delete(snapshot)

    def plan_of(self, box: Address) -> tuple[Child | Pool, Plan]:
        if (declaration := self._declared.get(_declared_name(box))) is None:
            raise NoSuchActor(f"{box.name} has finished")
        return declaration, self._plans[declaration]

    def close(self) -> None:
        with self._lock:
            self._closed = True
        while self._reserved:
            for launching in self._reserved.popitem()[1]:
                discard(launching)
        if self.stored:
            self.stored.close()
        if self._snapshot_store:
            self._snapshot_store.close()
        if self._backend:
            self._backend.close()

    def _open_state(self) -> None:
        from boxwood.supervisors.system.stored_tree import StoredTree

        with self._lock:
            if self._closed:
                raise StartFailed("the system has stopped")
            self.stored = self.stored or StoredTree(self.router, self._state_dir, self._tree)

    def _spec_for(self, declaration: Child | Pool) -> Spec:
        """A temporary child is never restarted. It earns a spare only once a program starts one after another."""
        spec = self._plans[declaration].spec
        replaced = isinstance(declaration, Pool) and declaration.max_messages
        if declaration.restart == "temporary" and not replaced and spec.id not in self._used_up:
            return msgspec.structs.replace(spec, id=None)
        return spec

    def _make_backend(self) -> Backend:
        if self._cluster is None:
            return LocalBackend(self._isolation)
        from boxwood.machines.cluster.backend import ClusterBackend

        return ClusterBackend(self._cluster)

    def _check_for_cluster(self, declaration: Declaration) -> None:
        if self._isolation != "vm":
            raise StartFailed("a cluster runs boxes in VMs, and cannot be used with process isolation")
        for box in _boxes(declaration):
            if mounts := machine_of(box).mounts:
                raise StartFailed(
                    f"{box.name} mounts {mounts[0].host_path}, and a box on a cluster cannot mount a folder of this "
                    "host. Put the files in its image with Image.copy, or upload them"
                )
        _ = self.backend  # A wrong address shows now, even if the first box comes later.


def _declared_name(address: Address) -> str:
    return address.parent.name if address.parent and address.is_key else address.name


def _boxes(declaration: Declaration) -> list[Child | Pool]:
    return [each for each in walk(declaration) if not isinstance(each, Supervisor) and issubclass(each.cls, Box)]
