"""Keeps machines ready ahead of need, so that a restart waits for neither QEMU nor an import."""

from __future__ import annotations

import os
import queue
import resource
import threading
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Protocol

import zmq

from boxwood.actors.errors import StartFailed
from boxwood.actors.host.box.backend import Hardware, Spec, discard
from boxwood.machines.cache.workspace import Workspace
from boxwood.machines.guest_machine import GuestMachine
from boxwood.machines.preloader import Preloader, can_preload
from boxwood.machines.process_machine import ProcessFactory
from boxwood.machines.qemu.vm import VmFactory
from boxwood.transport.link import start_context

if TYPE_CHECKING:
    from boxwood.machines.snapshots.snapshot_store import SnapshotStore

# So many kinds of box have spares: those most recently launched.
MAX_SPARES = 4
# A pool gets one more spare whenever it finds none ready, up to its size or this.
MAX_POOL_SPARES = 8
# A preloaded template costs about as much as a few starts, so most kinds get one only after this many.
PRELOAD_AFTER_STARTS = 8


class Factory(Protocol):
    def prepare(self, hardware: Hardware) -> None: ...

    def make(self, spec: Spec) -> GuestMachine: ...

    def close(self) -> None: ...


@dataclass
class _Kind:
    """What is kept ready for the specs with one id."""

    spares: deque[Future[Any]] = field(default_factory=deque)
    wanted: int = 1
    #: Not counting those with which the system started.
    starts: int = 0
    preloader: Preloader | None = None
    #: No spares are begun, since they would import the libraries in a race with the preloader.
    awaits_template: bool = False

    def drop(self) -> list[Future[Any]]:
        """Gives the machines to discard."""
        if self.preloader:
            self.preloader.give_up()
        return list(self.spares)


class LocalBackend:
    """A `Backend` on this host."""

    def __init__(self, isolation: Literal["vm", "process"] | Callable[[Workspace, zmq.Context[Any]], Factory]) -> None:
        # A box takes eight descriptors, and the usual soft limit is 1,024.
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
        self._lock = threading.Lock()
        self._closed = False
        self._reserved: dict[str | None, deque[Future[Any]]] = {}
        self._spares: OrderedDict[str | None, _Kind] = OrderedDict()
        self._preloading: list[threading.Thread] = []
        self._orders: queue.SimpleQueue[tuple[Spec, Future[Any]] | None] = queue.SimpleQueue()
        self._makers: list[threading.Thread] = []
        with ExitStack() as resources:
            self.workspace = Workspace()
            resources.callback(self.workspace.close)
            context = start_context()
            resources.callback(context.term)  # Waits until every cell has closed its links.
            resources.callback(self._dismiss_makers)
            for _ in range(min(8, max(2, len(os.sched_getaffinity(0))))):
                maker = threading.Thread(target=self._make, name="boxwood-launcher", daemon=True)
                maker.start()
                self._makers.append(maker)
            kind = isolation if callable(isolation) else VmFactory if isolation == "vm" else ProcessFactory
            self.factory: Factory = kind(self.workspace, context)
            self._resources = resources.pop_all()

    def prepare(self, spec: Spec) -> None:
        try:
            if spec.origin is None:
                self.factory.prepare(spec.hardware)
        except (OSError, RuntimeError, zmq.ZMQError) as error:
            raise StartFailed(f"cannot prepare a machine: {error}") from None

    def reserve(self, specs: list[Spec]) -> None:
        with self._lock:
            for spec in specs:
                self._reserved.setdefault(spec.id, deque()).append(self._order(spec))
            for spec in list({spec.id: spec for spec in specs}.values())[:MAX_SPARES]:
                self._top_up(spec)

    def launch(self, spec: Spec) -> Future[Any]:
        with self._lock:
            if spec.id is None:
                return self._order(spec)
            reserved = self._reserved.get(spec.id)
            machine = reserved.popleft() if reserved else self._take_spare(spec)
            unwanted = []
            if machine and machine.done() and (machine.exception() or not machine.result().alive):
                unwanted, machine = [machine], None
            machine = machine or self._order(spec)
            if not reserved:
                self._reserved.pop(spec.id, None)
                if MAX_SPARES:
                    self._top_up(spec)
            while len(self._spares) > MAX_SPARES:
                unwanted += self._spares.popitem(last=False)[1].drop()
        for each in unwanted:
            discard(each)
        return machine

    def snapshot_store(self, state_dir: Path) -> SnapshotStore:
        """Imported late, since few programs use snapshots."""
        from boxwood.machines.snapshots.database import Database
        from boxwood.machines.snapshots.snapshot_store import SnapshotStore

        assert isinstance(self.factory, VmFactory)
        return SnapshotStore(Database(state_dir), self.workspace, self.factory)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            unwanted = [each for kind in self._spares.values() for each in kind.drop()]
            unwanted += [each for some in self._reserved.values() for each in some]
            self._spares.clear()
            self._reserved.clear()
        for each in unwanted:
            discard(each)
        with self._resources:
            self.factory.close()

    def _dismiss_makers(self) -> None:
        for _ in self._makers:
            self._orders.put(None)
        for thread in (*self._makers, *self._preloading):
            thread.join()

    def _take_spare(self, spec: Spec) -> Future[Any] | None:
        if (kind := self._spares.get(spec.id)) is None:
            return None
        self._spares.move_to_end(spec.id)
        kind.starts += 1
        if kind.preloader is None and (spec.short_lived or kind.starts >= PRELOAD_AFTER_STARTS):
            self._preload(spec, kind)
        spare = next(filter(Future.done, kind.spares), None)
        if spare is None:
            spare = next(iter(kind.spares), None)
            kind.wanted = max(kind.wanted, min(kind.wanted + 1, spec.members, MAX_POOL_SPARES))
        if spare:
            kind.spares.remove(spare)
        return spare

    def _top_up(self, spec: Spec) -> None:
        kind = self._spares.setdefault(spec.id, _Kind())
        while len(kind.spares) < kind.wanted and not kind.awaits_template:
            kind.spares.append(self._order(spec))

    def _preload(self, spec: Spec, kind: _Kind) -> None:
        def go_on() -> None:
            with self._lock:
                kind.awaits_template = False
                if self._spares.get(spec.id) is kind:
                    self._top_up(spec)

        if isinstance(self.factory, VmFactory) and can_preload(spec) and not self._closed:
            preloader = Preloader(self.factory, spec, go_on)
            with suppress(RuntimeError):  # The process is out of threads.
                preloader.thread.start()
                kind.preloader, kind.awaits_template = preloader, spec.short_lived
                self._preloading = [*filter(threading.Thread.is_alive, self._preloading), preloader.thread]

    def _maker_of(self, spec: Spec) -> Factory | Preloader:
        with self._lock:
            kind = self._spares.get(spec.id)
            return kind.preloader if kind and kind.preloader else self.factory

    def _order(self, spec: Spec) -> Future[Any]:
        machine: Future[Any] = Future()
        if self._closed:
            machine.set_exception(StartFailed("the system has stopped"))
        else:
            self._orders.put((spec, machine))
        return machine

    def _make(self) -> None:
        while order := self._orders.get():
            spec, machine = order
            if machine.set_running_or_notify_cancel():
                try:
                    machine.set_result(self._maker_of(spec).make(spec))
                except Exception as error:
                    machine.set_exception(_as_start_failure(error))
            del order, spec, machine  # Or an idle thread would keep a snapshot's files.


def _as_start_failure(error: Exception) -> Exception:
    lack = isinstance(error, OSError | RuntimeError | zmq.ZMQError)  # Of descriptors, disk or threads.
    return StartFailed(f"the machine cannot be made: {error}") if lack else error
