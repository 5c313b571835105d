"""The supervisor above the user's root, which also keeps the broker running."""

from __future__ import annotations

import sys
from collections.abc import Iterable

from boxwood.actors.broker import BROKER, Broker
from boxwood.actors.host.address import Address
from boxwood.actors.host.cell import Cell
from boxwood.supervisors import policy
from boxwood.supervisors.declarations import Child, Supervisor
from boxwood.supervisors.nursery import Nursery, address_for, subtree
from boxwood.supervisors.parent_cell import ParentCell, Slot
from boxwood.supervisors.supervisor_cell import SupervisorCell
from boxwood.transport.exit import Exit

TOP = "system.top"

_BROKER_MAILBOX_SIZE = 100_000


class TopCell(ParentCell):
    def __init__(self, nursery: Nursery, tree: Supervisor) -> None:
        self._tree = tree
        self._broker = Child(
            "broker",
            Broker,
            args=[nursery.office.fan_out],
            mailbox_size=_BROKER_MAILBOX_SIZE,
            redeliver=sys.maxsize,
        )
        object.__setattr__(self._broker, "name", BROKER)  # A name that users may not declare.
        address = Address(TOP, "supervisor", 1)
        address.members = [address_for(self._broker, address), address_for(tree, address)]
        nursery.office.register(subtree(address))
        self._root = Slot(tree, address.members[1])
        slots = [Slot(self._broker, address.members[0]), self._root]
        # The broker runs none of the user's code. It ends only when killed, and always comes back.
        super().__init__(nursery, address, slots, "temporary", policy.Budget(sys.maxsize, 0))

    def make_cell(self, slot: Slot) -> Cell:
        if slot is self._root:
            return SupervisorCell(self.nursery, self._tree, slot.address)
        return self.nursery.worker(self._broker, slot.address)

    def start_groups(self) -> Iterable[list[Slot]]:
        return [[slot] for slot in self.slots.values()]

    def stop_groups(self) -> Iterable[list[Slot]]:
        return [[slot] for slot in reversed(self.slots.values())]

    def restart_due(self, slot: Slot, cell: Cell) -> bool:
        return slot is not self._root

    def ends_with(self, slot: Slot) -> bool:
        return True

    def stop_tree(self) -> None:
        """The tree stops first, so that the broker is still supervised while mail drains."""

        def stop() -> None:
            if self._root.cell:
                self._root.cell.shut_down(drain=True)
            else:
                self.wind_down(Exit("shutdown"), drain=True, final=True)

        self.office.stopping = True
        self.post(stop)
