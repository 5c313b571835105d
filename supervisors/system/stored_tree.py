"""Connects durable actors and keys to the tree's stored state. A tree that has none never imports this."""

from concurrent.futures import Future

import msgspec

from boxwood.actors.host.box.backend import Backend, Opened, RunningMachine, Spec
from boxwood.actors.host.box.box_cell import ActorStart
from boxwood.actors.host.cells.worker import Worker, WorkerOptions
from boxwood.actors.host.mail.address import Address
from boxwood.supervisors.addresses import subtree
from boxwood.supervisors.declarations import Child, Declaration, Keyed, Pool, Supervisor
from boxwood.supervisors.durable.durable_cells import DurableBoxCell, DurableThreadCell
from boxwood.supervisors.durable.tree_state import TreeState
from boxwood.supervisors.keyed.directory import Directory
from boxwood.supervisors.keyed.durable_machine_cell import DurableMachineCell
from boxwood.supervisors.keyed.keyed_cell import KeyedCell
from boxwood.supervisors.keyed.machine_cell import MachineCell
from boxwood.supervisors.system.plans import Plan


class StoredTree(TreeState):
    thread_cell, box_cell, keyed_cell = DurableThreadCell, DurableBoxCell, KeyedCell

    def furnish(self, declaration: Declaration, address: Address) -> None:
        if isinstance(declaration, Supervisor):
            for child, member in zip(declaration.children, address.members, strict=True):
                self.furnish(child, member)
        elif isinstance(declaration, Keyed):
            Directory.install(self._router, self, declaration, address)
        elif declaration.durable:
            for each in subtree(address):
                self.make_durable(each, declaration.mailbox_size, declaration.shutdown_timeout)

    def machine_cell(
        self, keyed: Child | Pool, address: Address, options: WorkerOptions, backend: Backend, plan: Plan, clean: Spec
    ) -> Worker:
        def launch(opened: Opened | None) -> tuple[Future[RunningMachine], ActorStart]:
            if opened is None:
                return backend.launch(clean), plan.actor_start(address.name)
            is_current = opened.occupant and opened.occupant.code == plan.declared.code
            woken = plan.starting_from(opened.origin, opened.occupant if is_current else None)
            spec = msgspec.structs.replace(woken.spec, start_timeout=keyed.start_timeout)
            return backend.launch(spec), woken.actor_start(address.name)

        kind = DurableMachineCell if keyed.durable else MachineCell
        return kind(self._router, address, options, launch, plan.actor_start(address.name))
