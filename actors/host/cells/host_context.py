"""Carries out what any code on the host may ask for: sending, stopping, and reaching into boxes."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

from boxwood.actors import checks, futures
from boxwood.actors.allow import RESERVED_PREFIX, Allow, Verb, permits
from boxwood.actors.box_ref import BoxRef, Copier
from boxwood.actors.errors import AskTimeout, BadMessage, BoxwoodError, Deadlock, NotAllowed, too_old_for_calls
from boxwood.actors.hook_loop import hook_blocks
from boxwood.actors.host.mail import deadlocks
from boxwood.actors.host.mail.address import Address, Wait
from boxwood.actors.host.mail.answer import Answer
from boxwood.actors.host.mail.incarnation import Incarnation
from boxwood.actors.host.mail.mailbox import Letter, StandIn
from boxwood.actors.host.mail.open_streams import OpenStreams
from boxwood.actors.host.mail.router import ACCEPTED, Router
from boxwood.actors.host.mail.spans import MessageTrace, Tracer
from boxwood.actors.job import Guest
from boxwood.actors.message import encode
from boxwood.actors.ref import Ref
from boxwood.transport import requests
from boxwood.transport.exit import Exit
from boxwood.transport.frames import Deliver, Invoke, Published

T = TypeVar("T")


class HostContext:
    """The `Context` of the program outside the tree. Each actor has an `ActorContext`, which builds on this."""

    #: The address that it sends from, and that one's cell.
    _me: Address | None = None
    _cell: Incarnation | None = None
    _name: str | None = None
    #: None for trusted code.
    _allow: Allow | None = None

    def __init__(self, router: Router) -> None:
        self.router = router
        self.streams = OpenStreams(router, of_box=self._allow is not None)

    def call(self, request: requests.Request) -> Future[bytes]:
        tracer = self.router.tracer
        return self._trace(tracer, request) if tracer else self._carry_out(request)

    def is_of(self, address: Address) -> bool:
        return self._me is address

    def check_alive(self) -> None:
        """Raises `NoSuchActor` if its owner has ended."""

    def ref(self, name: str) -> Ref:
        address = self.router.addresses.get(checks.name("an actor's name", name))
        return Ref(self, name) if address and address.kind != "box" else BoxRef(self, name)

    def guest(self, name: str, timeout: float | None = None) -> Guest:
        """Waits for a box that is down, and raises `AskTimeout` if that takes longer than `timeout`."""
        box = self._box(name)
        running = self.router.running(box)
        cell = self._in_time(running, running.cancel, timeout, box)
        with cell.lock:
            guest = cell.guest
        if guest is None:
            raise NotAllowed(f"{name} runs under process isolation, which is no sandbox: it has no machine of its own")
        return guest

    def copier(self, name: str) -> Copier:
        return self.router.copier(self, self._box(name))

    def errand(
        self, box: Address, work: Callable[[Any, Future[Any]], None], timeout: float | None, waited: float = 0
    ) -> Any:
        """Have the box's cell do `work` between two messages, and wait until that has settled its future.

        `waited` seconds of `timeout` are already spent. Once the cell has begun, nothing stops it.
        """
        answer: Future[Any] = Future()
        letter = Letter(lambda cell: work(cell, answer), answer=answer)

        def give_up() -> None:
            if answer.cancel():
                box.mailbox.withdraw(letter)

        futures.check_cancelled()
        if hook_blocks():
            self._wait_in_hook(Wait(box, letter, answer))
        self.router.send(box, letter)
        return self._in_time(answer, give_up, timeout, box, waited)

    def _in_time(
        self, future: Future[T], give_up: Callable[[], object], timeout: float | None, box: Address, waited: float = 0
    ) -> T:
        """Wait for a future. `give_up` cancels it if it can, when time is up or the caller is interrupted."""
        timer = None if timeout is None or future.done() else self.router.timers.deadline(timeout - waited, give_up)
        try:
            with futures.on_cancel(give_up):
                return future.result()
        except CancelledError:
            futures.check_cancelled()
            is_up = box.cell and box.cell.started_at and not box.cell.exit
            raise AskTimeout(
                f"{box.name} was {'busy with other messages' if is_up else 'down'} for {timeout:g} s"
            ) from None
        finally:
            if timer:
                timer.cancel()
            give_up()

    def withdraw(self, answer: Future[bytes]) -> bool:
        return isinstance(answer, Answer) and answer.withdraw()

    def acceptance(self, answer: Future[bytes]) -> Future[bytes]:
        """Settles when the request behind `answer` no longer waits for room."""
        return answer.accepted if isinstance(answer, Answer) else answer

    def receipt(self, answer: Future[bytes]) -> Future[Any]:
        """Like `acceptance`, for telling a sender so: a durable mailbox has then synced the message."""
        if isinstance(answer, Answer) and (posted := answer.posted) and posted[0].is_durable:
            return answer.receipt()
        return self.acceptance(answer)

    def wait_for_room(self, answer: Future[bytes]) -> None:
        if (receipt := self.receipt(answer)) is not ACCEPTED:
            receipt.exception()

    def room_for(self, name: str, size: int) -> Future[bytes]:
        """Wait in line as a tell of this size would. Any error but `MailboxFull` is left for the tell to meet."""
        try:
            return self.router.send(self._recipient(name), StandIn(self._name, size))
        except BoxwoodError:
            return ACCEPTED

    def end(self, name: str, *, kill: bool) -> Future[None]:
        self.check_alive()
        address = self.router.find(name)
        cells = [worker.cell for worker in address.workers if worker.cell]
        for cell in cells:
            if kill:
                cell.kill(Exit("killed", 1))
            else:
                cell.shut_down(drain=True)
        # An actor that waited for its own stop would wait until it was killed.
        return futures.all_of(cell.exited for cell in cells if cell is not self._cell)

    def _trace(self, tracer: Tracer, request: requests.Request) -> Future[bytes]:
        sender, within = self._me, self._cell.handling if self._cell else None
        match request:
            case requests.Ask(to, payload) | requests.AskMethod(to, payload) | requests.OpenStream(to, payload):
                trace = tracer.send("ask", to, payload, sender, within)
            case requests.Tell(to, payload) | requests.TellMethod(to, payload):
                trace = tracer.send("tell", to, payload, sender, within)
            case requests.SendOnce(to, payload):
                trace = tracer.send("ask" if request.asks else "tell", to, payload, sender, within)
            case requests.Publish(topic, payload):
                trace = tracer.send("publish", topic, payload, sender, within)
            case _:
                return self._carry_out(request)
        try:
            outcome = self._carry_out(request, trace)
        except BoxwoodError as error:
            trace.follow(futures.failed(error))
            raise
        if not isinstance(request, requests.OpenStream):
            trace.follow(outcome)
        return outcome

    def _carry_out(self, request: requests.Request, trace: MessageTrace | None = None) -> Future[bytes]:
        match request:
            case requests.Ask():
                return self._ask(request, Deliver(self._name, request.payload, True), trace)
            case requests.AskMethod():
                delivery = Invoke(self._name, request.payload, request.method, "reply", request.cancellable)
                return self._ask(request, delivery, trace)
            case requests.ReadStream():
                return self._read_stream(request)
            case requests.Tell(to, payload):
                letter = Letter(Deliver(self._name, payload, False), len(payload), None, False, trace)
                return self._tell(self._recipient(to), letter)
            case requests.TellMethod(to, payload, method):
                letter = Letter(Invoke(self._name, payload, method, "nothing", False), len(payload), None, False, trace)
                return self._tell(self._callee(to), letter)
            case requests.SendOnce():
                return self._send_once(request, trace)
            case requests.OpenStream():
                return self._open_stream(request, trace)
            case requests.CloseStream(handle):
                self.streams.close(handle)
                return ACCEPTED
            case requests.CountWorkers(name):
                return futures.resolved(encode(sum(each.concurrency for each in self._recipient(name).workers) or 1))
            case requests.Publish(topic, payload):
                if topic.startswith(RESERVED_PREFIX):
                    raise NotAllowed(f"only Boxwood itself publishes topics like {topic!r}")
                self._check("publish", topic)
                return self.router.publish(Published(self._name, payload, topic), wait=True, trace=trace)
        return self._call_for_actor(request) or ACCEPTED

    def _call_for_actor(self, request: requests.Request) -> Future[bytes] | None:
        raise NotAllowed(f"only an actor may ask for {type(request).__name__}")

    def _tell(self, target: Address, letter: Letter) -> Future[bytes]:
        return self.router.send(target, letter)

    def _send_once(self, request: requests.SendOnce, trace: MessageTrace | None) -> Future[bytes]:
        """Even a tell is handled as an ask, since its repeat may be one."""
        payload, method = request.payload, request.method
        target = self._callee(request.to) if method else self._recipient(request.to)
        if not target.mailbox.is_durable:
            raise BadMessage(f"{target.name} is not durable, so it takes no key; declare it with durable=True")
        delivery = Invoke(self._name, payload, method, "reply", False) if method else Deliver(self._name, payload, True)
        if request.asks:
            return self._ask(request, delivery, trace, request.key)
        return self._tell(target, Letter(delivery, len(payload), None, False, trace, request.key))

    def _ask(
        self,
        request: requests.Ask | requests.AskMethod | requests.SendOnce,
        delivery: Deliver | Invoke,
        trace: MessageTrace | None,
        key: str | None = None,
    ) -> Future[bytes]:
        target = self._recipient(request.to) if type(delivery) is Deliver else self._callee(request.to)
        answer = Answer()
        letter = Letter(delivery, len(request.payload), answer, self._allow is not None, trace, key)
        if request.blocks_hook:
            self._wait_in_hook(Wait(target, letter, answer))
        answer.post(self.router, target, letter, request.timeout)
        return answer

    def _open_stream(self, request: requests.OpenStream, trace: MessageTrace | None) -> Future[bytes]:
        target, answer = self._callee(request.to), Answer()
        delivery = Invoke(self._name, request.payload, request.method, "items", True)
        letter = Letter(delivery, len(request.payload), answer, self._allow is not None, trace)
        self.streams.open(request.handle, target, letter, answer)
        if trace:
            trace.follow(answer)
        return answer.accepted

    def _read_stream(self, request: requests.ReadStream) -> Future[bytes]:
        target, letter, _ = self.streams.find(request.handle)
        reading = self.streams.read(request.handle, request.timeout)
        if request.blocks_hook and not reading.done():
            try:
                self._wait_in_hook(Wait(target, letter, reading))
            except Deadlock as deadlock:
                futures.fail(reading, deadlock)
        return reading

    def _wait_in_hook(self, wait: Wait) -> None:
        if me := self._me:
            with self.router.waiting:
                if not wait.answer.done() and (cycle := deadlocks.cycle_if_asked(me, wait.target, wait.letter.holder)):
                    raise Deadlock(f"these hooks would wait for each other: {' -> '.join(cycle)}")
                still_open = [each for each in me.blocked_on if not each.answer.done()]
                me.blocked_on = [*still_open, wait][-me.concurrency :]

    def _callee(self, name: str) -> Address:
        """The recipient of a method's call or a stream."""
        address = self._recipient(name)
        if (cell := address.cell) and (guest := cell.guest) and guest.level < Invoke.level and not cell.exit:
            raise too_old_for_calls(name)
        return address

    def _box(self, name: str) -> Address:
        self.check_alive()
        address = self.router.find(name)
        if address.kind != "box":
            hints = {"pool": f"; name one of its members, as in {name}.1", "keyed": f"; name a key, as in {name}/KEY"}
            raise NotAllowed(f"{name} is not a box, so it has no machine{hints.get(address.kind, '')}")
        return address

    def _recipient(self, name: str) -> Address:
        address = (self._allow is None and self.router.addresses.get(name)) or self._watchable(name)
        if address.kind == "supervisor":
            raise BadMessage(f"{name} is a supervisor, which takes no messages")
        if address.kind == "keyed":
            raise BadMessage(f"{name} has an actor for each key, so name one, as in {name}/KEY")
        return address

    def _watchable(self, name: str) -> Address:
        self._check("send", name)
        return self.router.find(name)

    def _check(self, verb: Verb, name: str) -> None:
        if self._allow is not None and not permits(self._allow, verb, name):
            raise NotAllowed(f"{self._name} may not use {name!r}: its Allow({verb}=...) does not cover that")
