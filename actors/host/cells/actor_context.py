"""Carries out what only an actor may ask for: subscriptions, timers, monitors, links and checkpoints."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future

import msgspec

from boxwood.actors.allow import ONLY_REPLY
from boxwood.actors.errors import NoSuchActor, NotAllowed
from boxwood.actors.host.cells.host_context import HostContext
from boxwood.actors.host.mail.address import Address
from boxwood.actors.host.mail.incarnation import Incarnation
from boxwood.actors.host.mail.mailbox import Letter
from boxwood.actors.host.mail.router import ACCEPTED, Router
from boxwood.transport import requests
from boxwood.transport.exit import Exit
from boxwood.transport.frames import Deliver, Down
from boxwood.transport.limits import MIB

MAX_HANDLES = 10_000
MAX_TIMER_BYTES = 16 * MIB


class ActorContext(HostContext):
    """The `Context` of one incarnation. A box's cell passes its guest's requests to one."""

    _me: Address
    _cell: Incarnation

    def __init__(self, router: Router, address: Address, cell: Incarnation) -> None:
        self._me, self._cell, self._name, self._allow = address, cell, address.name, address.allow
        super().__init__(router)
        self._revoked = False
        self._lock = threading.RLock()
        # Timers and monitors by number, and links by name: how to undo each, and the bytes it holds.
        self._handles: dict[int | str, tuple[Callable[[], object], int]] = {}
        self._held_bytes = 0

    def call(self, request: requests.Request) -> Future[bytes]:
        # A killed actor's thread runs on. Without the lock, it could pass the check, and then send
        # after its successor has, or set a timer after `revoke` has cleared them.
        with self._lock:
            self.check_alive()
            return super().call(request)

    def check_alive(self) -> None:
        if self._revoked:
            raise NoSuchActor(f"this incarnation of {self._name} has ended, and can send nothing more")

    def revoke(self) -> None:
        """The incarnation is over: its timers, monitors, links and streams go, and it can ask for nothing more."""
        with self._lock:
            self._revoked = True
            for handle in list(self._handles):
                self._cancel(handle)
        self.streams.close_all()

    def release(self, handle: int | str) -> Callable[[], object] | None:
        with self._lock:
            undo, size = self._handles.pop(handle, (None, 0))
            self._held_bytes -= size
            return undo

    def _call_for_actor(self, request: requests.Request) -> Future[bytes] | None:
        me, cell = self._me, self._cell
        match request:
            case requests.Subscribe(pattern):
                self._check("subscribe", pattern)
                self.router.topics.subscribe(me, pattern)
            case requests.Unsubscribe(pattern):
                self.router.topics.unsubscribe(me, pattern)
            case requests.SetTimer():
                return self._set_timer(request)
            case requests.Monitor(handle, name):
                self._monitor(me, handle, self._watchable(name))
            case requests.LinkTo(name):
                self._link(cell, self._watchable(name))
            case requests.Cancel(handle):
                return self._cancel_on_request(handle)
            case requests.SaveCheckpoint() | requests.LoadCheckpoint() if self._allow is ONLY_REPLY:
                raise NotAllowed(f"{me.name} may only reply; give its pool an Allow to let it keep checkpoints")
            case requests.SaveCheckpoint(payload):
                return self._save_checkpoint(payload)
            case requests.LoadCheckpoint():
                return self._load_checkpoint()
            case requests.StopSelf():
                cell.shut_down(drain=False)
            case _:
                raise AssertionError(request)
        return None

    def _save_checkpoint(self, payload: bytes) -> Future[bytes]:
        return (self._me.store or self.router.checkpoints).save(self._me.name, payload, fork=self._me.is_fork)

    def _load_checkpoint(self) -> Future[bytes]:
        return (self._me.store or self.router.checkpoints).load(self._me.name, fork=self._me.is_fork)

    def _cancel_on_request(self, handle: int) -> Future[bytes]:
        self._cancel(handle)
        return ACCEPTED

    def _set_timer(self, request: requests.SetTimer) -> Future[bytes]:
        me, payload, tracer = self._me, request.payload, self.router.tracer
        trace = tracer.timer(me, payload, self._cell.handling) if tracer else None

        def fire() -> None:
            with self._lock:
                if self.release(request.handle):
                    if trace:
                        trace.follow(ACCEPTED)
                    self.router.offer(me, Letter(Deliver(me.name, payload, False), len(payload), trace=trace))

        self._hold(request.handle, lambda: timer.cancel(), len(request.payload))
        timer = self.router.timers.after(request.seconds, fire)
        return ACCEPTED

    def _monitor(self, me: Address, handle: int, watched: Address) -> None:
        notices: list[Letter] = []

        def notify(exit: Exit) -> None:
            with self._lock:
                if handle in self._handles:
                    seen = exit_as_seen(exit, of=watched, by_box=self._allow is not None)
                    notices.append(Letter(Down(handle, watched.name, seen)))
                    me.mailbox.put(notices[0], force=True)

        def undo() -> None:
            self.router.unwatch(watched, notify)
            for notice in notices:
                me.mailbox.withdraw(notice)

        self._hold(handle, undo)
        self.router.watch(watched, notify)

    def _link(self, cell: Incarnation, watched: Address) -> None:
        def follow(exit: Exit) -> None:
            if not self.release(watched.name) or exit.cause == "normal":
                return
            if exit.cause != "shutdown":
                cell.kill(Exit(exit.cause, exit.code, f"it is linked to {watched.name}, which ended: {exit}"))
            elif not self.router.stopping:  # Otherwise its own turn is coming, with its mail.
                cell.shut_down(drain=False)

        def notify(exit: Exit) -> None:
            self.router.timers.after(0, lambda: follow(exit))  # A long chain of links must not recurse.

        if watched.name not in self._handles and watched is not self._me:
            self._hold(watched.name, lambda: self.router.unwatch(watched, notify))
            self.router.watch(watched, notify)

    def _hold(self, handle: int | str, undo: Callable[[], object], size: int = 0) -> None:
        self._cancel(handle)
        if len(self._handles) >= MAX_HANDLES or self._held_bytes + size > MAX_TIMER_BYTES:
            raise NotAllowed(
                f"{self._name} may have {MAX_HANDLES} timers, monitors and links, "
                f"holding {MAX_TIMER_BYTES // MIB} MiB of messages"
            )
        self._handles[handle] = (undo, size)
        self._held_bytes += size

    def _cancel(self, handle: int | str) -> None:
        if undo := self.release(handle):
            undo()


def exit_as_seen(exit: Exit, *, of: Address, by_box: bool) -> Exit:
    """The host's tracebacks never enter a guest."""
    return msgspec.structs.replace(exit, traceback=None) if by_box and of.kind != "box" else exit
