"""Takes snapshots of a box, restores it, and forks it."""

import dataclasses
import functools
import secrets
from collections.abc import Callable
from concurrent.futures import CancelledError, Future

import msgspec

from boxwood.actors import futures
from boxwood.actors.errors import SnapshotFailed, StartFailed
from boxwood.actors.host.box.backend import Occupant, Origin, RunningMachine, discard
from boxwood.actors.host.box.box_cell import ActorStart
from boxwood.actors.host.box.copyable_cell import CopyableCell
from boxwood.actors.host.mail.address import Address
from boxwood.actors.host.mail.router import Caller
from boxwood.actors.snapshot import Snapshot
from boxwood.supervisors import commands
from boxwood.supervisors.declarations import Child, Pool, WorkerDeclaration
from boxwood.supervisors.supervisor_cell import SupervisorCell
from boxwood.supervisors.system.cell_factory import CellFactory
from boxwood.supervisors.system.plans import Plan


class BoxCopier:
    """A `Copier`. All that is slow is done on the caller's thread, while the box goes on with its messages.

    A call that is cancelled leaves no snapshot and no fork. A restore or a reboot that has had its turn goes on.
    """

    _declaration: Child | Pool
    _plan: Plan

    def __init__(self, cell_factory: CellFactory, context: Caller, box: Address) -> None:
        self._cell_factory = cell_factory
        self._context = context
        self._box = box
        self._waited = 0.0

    def snapshot(self, timeout: float | None) -> Snapshot:
        self._await_box(timeout)
        snapshot_store = self._cell_factory.snapshot_store
        origin, occupant = self._capture(timeout)
        try:
            snapshot = snapshot_store.save(self._box.name, origin, occupant)
        except SnapshotFailed:
            origin.remove()
            raise
        futures.undo_on_cancel(lambda: futures.in_background(lambda: self._cell_factory.delete_snapshot(snapshot)))
        return snapshot

    def restore(self, snapshot_id: str, timeout: float | None) -> bool:
        self._await_box(timeout)
        name, opened = self._box.name, self._cell_factory.snapshot_store.open(snapshot_id)
        plan = self._plan.starting_from(opened.origin, opened.occupant)
        futures.check_cancelled()
        launching, taken = self._launch(plan), False

        def hand_over(cell: CopyableCell, answer: Future[None]) -> None:
            nonlocal taken
            taken = True
            cell.restore(launching, plan.actor_start(name), answer)

        try:
            futures.wait_for(futures.all_of([launching]))
            if error := launching.exception():
                raise SnapshotFailed(f"the snapshot {snapshot_id} cannot be restored: {error}")
            self._context.errand(self._box, hand_over, timeout, self._waited)
        finally:
            if not taken:
                discard(launching)
        plan.warn_if_stale(name, snapshot_id)
        return opened.occupant is not None

    def fork(self, count: int, timeout: float | None) -> list[str]:
        self._await_box(timeout)
        children = [self._sibling() for _ in range(count)]
        names = [child.name for child in children]
        starts: list[Future[None]] = []

        def drop() -> None:
            for start in starts:
                start.cancel()
            self._command(lambda cell: cell.drop_forks(names))

        origin, occupant = self._capture(timeout)
        try:
            plan = self._plan.starting_from(origin, occupant)
            plan = dataclasses.replace(plan, services=plan.services and plan.services.without_ports())
            for child in children:
                self._cell_factory.adopt(child, plan)
            starts += [self._command(functools.partial(SupervisorCell.start_fork, fork=child)) for child in children]
            futures.wait_for(futures.all_of(starts))
            for start in starts:
                start.result()
        except BaseException:
            drop()
            begun = (self._cell_factory.router.addresses.get(name) for name in names)
            futures.all_of(each.cell.exited for each in begun if each and each.cell).result()
            raise
        finally:
            origin.remove()
        futures.undo_on_cancel(drop)
        return names

    def reboot(self, timeout: float | None) -> None:
        self._await_box(timeout)
        name, snapshot_store = self._box.name, self._cell_factory.snapshot_store

        def boot(origin: Origin) -> tuple[Future[RunningMachine], ActorStart]:
            try:
                plan = self._plan.starting_from(snapshot_store.boot_from_disk(origin), None)
                launching = self._launch(plan)
                launching.result()
            except (OSError, StartFailed) as error:
                raise SnapshotFailed(f"{name} cannot boot from its disk, and goes on as it was: {error}") from None
            finally:
                origin.remove()
            return launching, plan.actor_start(name)

        self._context.errand(self._box, lambda cell, answer: cell.reboot(boot, answer), timeout, self._waited)

    def _await_box(self, timeout: float | None) -> None:
        """Waits for the box to be up, and refuses one that has no VM."""
        clock = self._cell_factory.router.timers.running_time
        began = clock()
        self._context.guest(self._box.name, timeout)
        self._waited = clock() - began
        self._declaration, self._plan = self._cell_factory.plan_of(self._box)

    def _launch(self, plan: Plan) -> Future[RunningMachine]:
        spec = msgspec.structs.replace(plan.spec, start_timeout=self._declaration.start_timeout)
        return self._cell_factory.backend.launch(spec)

    def _capture(self, timeout: float | None) -> tuple[Origin, Occupant]:
        origin, occupant = self._context.errand(self._box, CopyableCell.capture, timeout, self._waited)
        try:
            futures.check_cancelled()
        except CancelledError:
            origin.remove()
            raise
        return origin, occupant

    def _sibling(self) -> Child:
        options = {each.name: getattr(self._declaration, each.name) for each in dataclasses.fields(WorkerDeclaration)}
        # A fork of a fork is named after the first original, or names would grow with every generation.
        original = self._declaration.name if self._box.is_key else self._box.name.partition(".fork-")[0]
        name = f"{original[:200]}.fork-{secrets.token_hex(4)}"
        options.update(name=name, restart="temporary", significant=False, durable=False, allow=self._box.allow)
        return Child(**options)

    def _command(self, command: Callable[[SupervisorCell], Future[None]]) -> Future[None]:
        supervisor = self._box.parent
        if supervisor and supervisor.kind != "supervisor":
            supervisor = supervisor.parent
        assert supervisor is not None
        return commands.give(self._cell_factory.router, supervisor, command)
