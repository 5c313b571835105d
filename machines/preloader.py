"""Makes the machines of one kind of box from a template that already holds its source and its libraries."""

import threading
from collections.abc import Callable

import zmq

from boxwood.actors.errors import BoxwoodError, StartFailed
from boxwood.actors.host.box.backend import Origin, Spec
from boxwood.actors.host.reporting.journal import log
from boxwood.machines.code.leading_imports import preload_for
from boxwood.machines.guest_machine import GuestMachine
from boxwood.machines.qemu.vm import VmFactory
from boxwood.transport.control import Booted, Output
from boxwood.transport.framing import ProtocolError

_KNOCK_SECONDS = 0.02


def can_preload(spec: Spec) -> bool:
    """Not if a library may use mounts, the network or its certificates as it is imported."""
    return bool(spec.load and spec.load.files and not spec.load.after_start and spec.origin is None)


class Preloader:
    """Until the template is there, or if it cannot be made, machines come from the ordinary one."""

    def __init__(self, factory: VmFactory, spec: Spec, on_end: Callable[[], None] = lambda: None) -> None:
        self._factory, self._spec, self._on_end = factory, spec, on_end
        #: Its files go when it is forgotten.
        self.template: Origin | None = None
        self._unwanted = False
        self.thread = threading.Thread(target=self._preload, name="boxwood-preloader", daemon=True)

    def make(self, spec: Spec) -> GuestMachine:
        if template := self.template:
            try:
                return self._factory.make_preloaded(template)
            except StartFailed as error:
                log.debug("a preloaded template did not restore: %s", error)
        return self._factory.make(spec)

    def give_up(self) -> None:
        """Its thread soon ends."""
        self._unwanted = True

    def _preload(self) -> None:
        try:
            machine = self._factory.make(Spec(self._spec.hardware, None, None))
            try:
                self._import_libraries(machine)
                machine.check_room()
                self.template = machine.capture()
            finally:
                machine.close()
        except (BoxwoodError, ProtocolError, OSError, RuntimeError, zmq.ZMQError) as error:
            assert self._spec.load
            log.debug("the libraries of %s are not preloaded: %s", self._spec.load.module, error)
        finally:
            self._on_end()

    def _import_libraries(self, machine: GuestMachine) -> None:
        assert self._spec.load
        machine.mailbox.send(preload_for(self._spec.load))
        for _ in range(int(self._spec.start_timeout / _KNOCK_SECONDS)):
            machine.mailbox.flush()
            match machine.control.wait(_KNOCK_SECONDS):
                case [] if not (self._unwanted or machine.control.peer_gone):
                    pass
                case [Booted()]:
                    return
                case [Output(data), *_]:  # In a template it would be printed once, and not by each box.
                    raise StartFailed(f"importing them printed {data[:200]!r}")
                case _:
                    break
        raise StartFailed("importing them did not finish")
