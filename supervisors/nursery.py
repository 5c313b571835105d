"""Turns declarations into addresses, and makes the cell for each incarnation of a worker."""

import threading
import weakref
from collections.abc import Iterator
from typing import Literal

import msgspec

from boxwood.actors.actor import Actor, Box
from boxwood.actors.allow import ANY_ORDINARY, ONLY_REPLY, Allow
from boxwood.actors.errors import StartFailed
from boxwood.actors.host import pykka_child, source
from boxwood.actors.host.address import Address
from boxwood.actors.host.backend import Backend, Hardware, Spec
from boxwood.actors.host.box_cell import BoxCell
from boxwood.actors.host.office import Office
from boxwood.actors.host.thread_cell import ThreadCell
from boxwood.actors.host.worker import Terms, Worker
from boxwood.actors.image import steps_of
from boxwood.actors.message import encode
from boxwood.machines.backend import LocalBackend
from boxwood.machines.cache import digest
from boxwood.machines.services import secrets
from boxwood.machines.services.offer import Offer
from boxwood.supervisors.declarations import Child, Declaration, Pool, Supervisor, member_names, walk
from boxwood.transport.frames import Load, Start

_MAX_WAITING_COMMANDS = 100_000


def address_for(declaration: Declaration, parent: Address | None) -> Address:
    """A new address, with those of all that is declared below it."""
    if isinstance(declaration, Supervisor):
        address = Address(declaration.name, "supervisor", _MAX_WAITING_COMMANDS, parent)
        address.members = [address_for(child, address) for child in declaration.children]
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
        return Address(name, "box", declaration.mailbox_size, parent, declaration.allow or default)
    return Address(name, "actor", declaration.mailbox_size, parent)


def subtree(address: Address) -> Iterator[Address]:
    yield address
    for member in address.members:
        yield from subtree(member)


class Nursery:
    def __init__(self, office: Office, isolation: Literal["vm", "process"], system: object) -> None:
        self.office = office
        self._isolation = isolation
        self._system = system
        self._lock = threading.Lock()
        self._closed = False
        self._backend: Backend | None = None  # A tree with no box needs no QEMU.
        # Source is read once, so a restart runs the same code as the start, whatever was edited since.
        self._code: dict[object, tuple[Load, str]] = {}
        self._specs: weakref.WeakKeyDictionary[Child | Pool, tuple[Spec, Offer | None]] = weakref.WeakKeyDictionary()

    def prepare(self, declaration: Declaration) -> None:
        """Do the slow work for every box in it, on the caller's thread and under no start_timeout."""
        specs = {each: self._spec(each, each.cls) for each in _boxes(declaration) if each not in self._specs}
        for each, (spec, offer) in specs.items():
            self._open_backend().prepare(spec)
            self._specs[each] = (spec, offer)

    def reserve(self, declaration: Declaration) -> None:
        """Begin all of its machines side by side. Their hooks still run in order."""
        counts = [(each, each.size if isinstance(each, Pool) else 1) for each in _boxes(declaration)]
        if counts:
            self._open_backend().reserve([self._specs[each][0] for each, count in counts for _ in range(count)])

    def worker(self, declaration: Child | Pool, address: Address) -> Worker:
        cls, office = declaration.cls, self.office
        terms = Terms(
            declaration.start_timeout,
            declaration.shutdown_timeout,
            declaration.handler_timeout,
            declaration.redeliver,
            declaration.max_messages if isinstance(declaration, Pool) else None,
        )
        if issubclass(cls, Box):
            (spec, offer), backend = self._specs[declaration], self._open_backend()
            start = Start(address.name, cls.__qualname__, encode((declaration.args, declaration.kwargs)))
            return BoxCell(office, address, terms, lambda: backend.launch(spec), start, offer)
        if not issubclass(cls, Actor):
            cls = pykka_child.adapt(cls, office, address)
        return ThreadCell(office, address, terms, cls, declaration.args, declaration.kwargs or {}, self._system)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        if self._backend:
            self._backend.close()

    def _open_backend(self) -> Backend:
        with self._lock:
            if self._closed:
                raise StartFailed("the system has stopped")
            self._backend = self._backend or LocalBackend(self._isolation)
            return self._backend

    def _spec(self, declaration: Child | Pool, cls: type[Box]) -> tuple[Spec, Offer | None]:
        machine = declaration.machine or cls.machine
        key = (cls.__module__, machine.source)
        if key not in self._code:
            code = source.bundle(cls, machine.source)
            self._code[key] = (code, digest(code))
        code, code_id = self._code[key]
        hardware = Hardware(steps_of(machine.image), machine.memory_mib, machine.cpus, machine.disk_mib)
        offer = Offer(declaration.name, machine) if self._isolation == "vm" else None
        if offer is None and (machine.mounts or machine.secrets):
            raise StartFailed(f"{declaration.name} has mounts or secrets, which need a VM, not process isolation")
        env = dict(offer.env if offer else machine.env or {})
        arguments = encode((declaration.args, declaration.kwargs))
        secrets.check_absent(machine.secrets, {**code.files, "its arguments": arguments, "its env": encode(env)})
        after_start = bool(offer and (offer.mounts or offer.serve_proxy))
        load = msgspec.structs.replace(code, env=env, after_start=after_start)
        return Spec(hardware, load, digest(hardware, code_id, env, after_start)), offer


def _boxes(declaration: Declaration) -> list[Child | Pool]:
    return [each for each in walk(declaration) if not isinstance(each, Supervisor) and issubclass(each.cls, Box)]
