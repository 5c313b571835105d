"""Carries out a client's request, on the client's own thread."""

from __future__ import annotations

import concurrent.futures
import difflib
from collections.abc import Callable
from contextlib import ExitStack
from typing import assert_never

from boxwood.actors import checks, futures
from boxwood.actors.box_ref import BoxRef, start_command
from boxwood.actors.errors import BoxwoodError, NoSuchActor, StartFailed
from boxwood.actors.host.mail.address import Address
from boxwood.actors.job import Job
from boxwood.actors.message import encode
from boxwood.supervisors.control import calling, protocol, rows
from boxwood.supervisors.control.peer import GLANCE_SECONDS, Peer
from boxwood.supervisors.handle import RunningTree, SupervisorHandle
from boxwood.supervisors.subscription import Subscription
from boxwood.supervisors.top_cell import TOP, TopCell
from boxwood.transport import control, requests
from boxwood.transport.exit import is_clean


class Operations:
    def __init__(
        self,
        runtime: RunningTree,
        top: TopCell,
        serve_connection: Callable[[protocol.Connect, Peer], None],
        class_of: Callable[[Address], type | None],
        manage_state: Callable[[protocol.Keys | protocol.DeadLetters, Peer], None],
    ) -> None:
        self._manage_state = manage_state
        self._serve_connection = serve_connection
        self._class_of = class_of
        self._runtime = runtime
        self._router = runtime.router
        self._top = top

    def carry_out(self, request: protocol.Request, peer: Peer) -> None:
        match request:
            case protocol.Status():
                peer.give(rows.of(self._router, with_usage=request.usage))
            case protocol.Logs():
                self._logs(request, peer)
            case protocol.Crash():
                peer.give(self._find(request.name).journal.crash_report)
            case protocol.Ask():
                self._ask(request, peer)
            case protocol.Call():
                cls = self._class_of(self._find(request.name))
                if not calling.relay(self._router, request, cls, peer):
                    self._ask(protocol.Ask(request.name, request.message, request.timeout), peer)
            case protocol.Connect():
                self._serve_connection(request, peer)
            case protocol.Publish():
                event = requests.Publish(checks.name("topic", request.topic), encode(request.data, "the event"))
                peer.wait_for(self._runtime.context.call(event))
            case protocol.Events():
                self._events(request, peer)
            case protocol.Restart():
                self._restart(self._find(request.name), peer)
            case protocol.Stop():
                self._top.stop_tree()
                while not peer.tree_ended.wait(GLANCE_SECONDS):
                    peer.pause(0)
            case protocol.Keys() | protocol.DeadLetters():
                self._manage_state(request, peer)
            case protocol.Exec():
                self._exec(request, peer)
            case protocol.Resize() | protocol.Kill():
                raise BoxwoodError("no command is running on this connection")
            case _:
                assert_never(request)

    def _find(self, name: str) -> Address:
        try:
            if checks.name("an actor's name", name) != TOP:
                return self._router.find(name)
        except NoSuchActor:
            pass
        nearest = difflib.get_close_matches(name, [each for each in list(self._router.addresses) if each != TOP], 1)
        raise NoSuchActor(f"no actor is named {name!r}" + "".join(f"; did you mean {each!r}?" for each in nearest))

    def _logs(self, request: protocol.Logs, peer: Peer) -> None:
        journal, seen = self._find(request.name).journal, checks.count("after", request.after, minimum=0)
        entries = journal.after(seen)
        seen = entries[-1].number if entries else seen
        if request.last is not None:
            entries = entries[max(0, len(entries) - checks.count("last", request.last, minimum=0)) :]
        peer.give(*(entry._asdict() for entry in entries))
        ended = not request.follow
        while not ended:
            peer.pause()
            ended = peer.tree_ended.is_set()
            if (successor := self._router.addresses.get(request.name)) and successor.journal is not journal:
                journal, seen = successor.journal, 0  # The name has been given to a new child.
            if entries := journal.after(seen):
                seen = entries[-1].number
                peer.give(*(entry._asdict() for entry in entries))

    def _ask(self, request: protocol.Ask, peer: Peer) -> None:
        ref = self._runtime.context.ref(self._find(request.name).name)
        answer = ref.submit(request.message, timeout=request.timeout)
        try:
            peer.give(peer.wait_for(answer))
        finally:
            answer.cancel()  # If the client has gone, its message leaves the mailbox.

    def _events(self, request: protocol.Events, peer: Peer) -> None:
        with Subscription(self._router, checks.name("pattern", request.pattern)) as events:
            peer.give(None)
            while not events._is_overrun:
                try:
                    event = events.get(GLANCE_SECONDS)
                except TimeoutError:
                    peer.pause(0)
                except NoSuchActor:
                    return
                else:
                    peer.give(vars(event))
        raise BoxwoodError("events came faster than they were read, and some are lost")

    def _restart(self, address: Address, peer: Peer) -> None:
        assert address.parent is not None
        name, cell = address.name, address.cell
        if self._router.stopping:
            raise BoxwoodError("the system is stopping")
        if address.kind == "supervisor" and address.parent.name == TOP:
            raise BoxwoodError(f"{name} is the root, which has no supervisor to restart it; restart its children")
        if address.is_key and cell is None:
            raise BoxwoodError(f"{name} is asleep, so there is nothing to restart")
        if address.mailbox.closed:
            if address.parent.kind != "supervisor" or self._router.addresses.get(name) is not address:
                raise NoSuchActor(f"{name} has finished, and no supervisor holds a place for it")
            handle = SupervisorHandle(self._runtime, address.parent.name)
            peer.wait_for(futures.in_background(lambda: handle.restart_child(name)))
            return
        if cell and cell.started_at and not cell.exit:  # Otherwise a new incarnation is already on its way.
            cell.replace()
            peer.wait_for(cell.exited)
        started = self._router.running(address)
        while not concurrent.futures.wait([started], GLANCE_SECONDS).done:
            peer.pause(0)
            if (tried := address.cell) and tried is not cell and tried.exit and not tried.started_at:
                raise StartFailed(f"{name} failed to start: {tried.exit}")
        if started.exception() and (exit := address.last_exit) and not is_clean(exit):
            raise StartFailed(f"{name} failed to start: {exit}")
        started.result()

    def _exec(self, request: protocol.Exec, peer: Peer) -> None:
        address = self._find(request.name)
        if address.kind == "box" and request.timeout is None:  # With one, `start_command` does the waiting.
            running = self._router.running(address)
            try:
                peer.wait_for(running)
            finally:
                running.cancel()
        job = start_command(
            BoxRef(self._runtime.context, address.name),
            request.command,
            env=request.env,
            cwd=request.cwd,
            user=request.user,
            timeout=request.timeout,
            terminal=request.terminal and _size(*request.terminal),
        )
        try:
            with ExitStack() as ours:  # The bytes go between the client and the box's cell, and not through here.
                peer.hand_over([ours.enter_context(each) for each in job.sockets])
            _attend(job, peer)
        finally:
            job.kill()


def _attend(job: Job, peer: Peer) -> None:
    while not concurrent.futures.wait([job.ended], GLANCE_SECONDS).done:
        while peer.has_request(0):
            match peer.request():
                case protocol.Resize(rows, columns):
                    job.steer(control.Resize(0, _size(rows, columns)))
                case protocol.Kill():
                    job.kill()
                case _:
                    raise BoxwoodError("only resize and kill may follow exec")
    peer.give({"status": job.ended.result(), "timed_out": job.timed_out, "truncated": job.truncated})


def _size(rows: int, columns: int) -> tuple[int, int]:
    return (
        checks.count("rows", rows, minimum=0, maximum=checks.MAX_TERMINAL_SIDE),
        checks.count("columns", columns, minimum=0, maximum=checks.MAX_TERMINAL_SIDE),
    )
