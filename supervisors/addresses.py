"""Turns declarations into addresses."""

from collections.abc import Iterator

from boxwood.actors.actor import Box
from boxwood.actors.allow import ANY_ORDINARY, ONLY_REPLY, Allow
from boxwood.actors.host.mail.address import Address
from boxwood.supervisors.declarations import Child, Declaration, Keyed, Pool, Supervisor, member_names

MAX_WAITING_COMMANDS = 100_000


def address_for(declaration: Declaration, parent: Address | None) -> Address:
    """A new address, with those of all that is declared below it."""
    if isinstance(declaration, Supervisor):
        address = Address(declaration.name, "supervisor", MAX_WAITING_COMMANDS, parent)
        address.members = [address_for(child, address) for child in declaration.children]
    elif isinstance(declaration, Keyed):
        address = Address(declaration.name, "keyed", MAX_WAITING_COMMANDS, parent)
    elif isinstance(declaration, Pool):
        address = Address(declaration.name, "pool", declaration.mailbox_size, parent)
        address.members = [
            _worker_address(name, declaration, address, ONLY_REPLY) for name in member_names(declaration)
        ]
    else:
        address = _worker_address(declaration.name, declaration, parent, ANY_ORDINARY)
    return address


def _worker_address(name: str, declaration: Child | Pool, parent: Address | None, default: Allow) -> Address:
    if issubclass(declaration.cls, Box):
        address = Address(name, "box", declaration.mailbox_size, parent, declaration.allow or default)
    else:
        address = Address(name, "actor", declaration.mailbox_size, parent)
    address.concurrency = declaration.concurrency
    return address


def subtree(address: Address) -> Iterator[Address]:
    yield address
    for member in address.members:
        yield from subtree(member)
