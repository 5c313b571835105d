"""A box's side of its mailbox link."""

import itertools
import os
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import msgspec

from boxwood.actors import crash, futures
from boxwood.actors.errors import BoxwoodError, NotAllowed, from_wire
from boxwood.actors.ref import Ref
from boxwood.transport.blocking_link import BlockingLink
from boxwood.transport.frames import (
    Abandon,
    Blame,
    Call,
    Credit,
    Done,
    Finished,
    Handled,
    Held,
    Item,
    Ready,
    Refusal,
    Result,
    Resume,
    ToActor,
)
from boxwood.transport.framing import PLACEHOLDER, Frame
from boxwood.transport.limits import LARGE_BYTES, MAX_OPEN_CALLS
from boxwood.transport.requests import Request, Withdraw


class _Answer(Future[bytes]):
    call_id: int


class GuestContext:
    """Matches results to the calls of any thread.

    Between hooks the main thread reads the link itself, so a delivery costs no thread switch.
    A second thread reads only while a call is open and the main thread is not reading, or while that
    runs an event loop or is `listening`. A crash on another thread goes to `finish`, which must end the process.
    """

    def __init__(self, stream: BlockingLink[ToActor], finish: Callable[[Finished], object]) -> None:
        self._finish = finish
        self._stream = stream
        self._forked = False
        os.register_at_fork(after_in_child=self._note_fork)
        self._ids = itertools.count()
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._calling = threading.RLock()
        self._open: dict[int, Future[bytes]] = {}
        # The open calls that count against the host's limit, and those that wait for their turn.
        self._sent: set[int] = set()
        self._held_back: OrderedDict[int, Call] = OrderedDict()
        self._wake_main: Callable[[], None] | None = None
        self._for_main: deque[ToActor] = deque()
        self._reading = False
        self._helper: threading.Thread | None = None
        self._listening = False
        #: Gets the host's word about a delivery in hand, on whichever thread reads it.
        self.steer: Callable[[Credit | Abandon], None] = lambda _: None

    def next_frame(self) -> ToActor:
        """The next frame that is not a call's result."""
        while True:
            with self._lock:
                while self._reading and not self._for_main:
                    self._changed.wait()
                if self._for_main:
                    return self._for_main.popleft()
                self._reading = True
            if (frame := self._read_one(False)) is not None:
                return frame

    def has_frame(self, wake: Callable[[], None]) -> bool:
        """Would `next_frame` return at once? If not, `wake` is called when it would."""
        with self._lock:
            if self._for_main:
                return True
            self._wake_main = wake
            self._need_helper()
            return False

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Have the link read while the main thread is in a handler."""
        with self._lock:
            self._listening = True
            self._need_helper()
        try:
            yield
        finally:
            self._listening = False

    def hold(self) -> Resume | None:
        """Keep the link silent while the machine is copied. It returns twice: None here, and `Resume` in the copy."""
        with self._calling:
            self._stream.send(Held())
            if not isinstance(frame := self.next_frame(), Resume):
                return None
            with self._changed:
                unanswered, self._open = self._open, {}
                self._sent.clear()
                self._held_back.clear()
                self._changed.notify_all()
        for answer in unanswered.values():
            futures.fail(answer, BoxwoodError("this box is a copy, and the answer went to its original"))
        return frame

    def started(self) -> None:
        self._stream.send(Ready())

    def done(self, done: Done) -> None:
        if self._forked:
            self.leave_if_forked()
        if type(done.outcome) is bytes and len(done.outcome) >= LARGE_BYTES:
            self._stream.send_around(Done(PLACEHOLDER, done.last), done.outcome)
        else:
            self._stream.send(done)

    def item(self, number: int, payload: bytes) -> None:
        self._send_numbered(Item, number, payload)

    def handled(self, number: int, outcome: bytes | Refusal) -> None:
        self._send_numbered(Handled, number, outcome)

    def crashed(self, number: int, finished: Finished) -> None:
        self.leave_if_forked()
        self._stream.send(Blame(number))
        self._finish(finished)

    def _send_numbered(self, kind: Callable[[int, Any], Frame], number: int, outcome: bytes | Refusal) -> None:
        if self._forked:
            self.leave_if_forked()
        if type(outcome) is bytes and len(outcome) >= LARGE_BYTES:
            self._stream.send_around(kind(number, PLACEHOLDER), outcome)
        else:
            self._stream.send(kind(number, outcome))

    def leave_if_forked(self) -> None:
        """A copy made by `os.fork()` that returns from a hook must not answer in the actor's place."""
        if self._forked:
            os._exit(0)

    def call(self, request: Request) -> Future[bytes]:
        if self._forked:
            raise NotAllowed("only the actor's own process may use its refs, not one forked from it")
        answer = _Answer()
        answer.call_id = next(self._ids)
        answer.add_done_callback(self._abandon_if_cancelled)
        call = Call(answer.call_id, request)
        with self._calling:
            with self._lock:
                self._need_helper()
                self._open[call.id] = answer
                if len(self._sent) >= MAX_OPEN_CALLS:
                    self._held_back[call.id] = call
                    return answer
                self._sent.add(call.id)
            self._send(call)
        return answer

    def withdraw(self, answer: Future[bytes]) -> bool:
        if self._forked or answer.done():
            return False
        decision = self._take_back(answer, abandon=False)
        # In a future's callback there may be no other thread to read the decision.
        while threading.current_thread() is self._helper and self._read_while(lambda: decision in self._open.values()):
            pass
        return not decision.exception() and bool(decision.result()) and answer.cancel()

    def wait_for_room(self, answer: Future[bytes]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._held_back)

    def ref(self, name: str) -> Ref:
        return Ref(self, name)

    def end(self, name: str, *, kill: bool) -> Future[None]:
        raise NotAllowed(f"a box cannot {'kill' if kill else 'stop'} {name}; it can only call self.stop()")

    def _abandon_if_cancelled(self, answer: Future[bytes]) -> None:
        if answer.cancelled() and not self._forked:
            self._take_back(answer, abandon=True)

    def _take_back(self, answer: Future[bytes], *, abandon: bool) -> Future[bytes]:
        """Gives the answer to a `Withdraw`."""
        assert isinstance(answer, _Answer)
        call, decision = Call(next(self._ids), Withdraw(answer.call_id, abandon)), Future[bytes]()
        with self._calling:
            with self._lock:
                self._changed.notify_all()
                if self._held_back.pop(answer.call_id, None):
                    del self._open[answer.call_id]
                    return futures.resolved(b"yes")
                if answer.call_id not in self._sent:
                    return futures.resolved(b"")
                self._open[call.id] = decision
            self._stream.send(call)
        return decision

    def _send(self, call: Call) -> None:
        if len(payload := getattr(call.request, "payload", b"")) < LARGE_BYTES:
            self._stream.send(call)
        else:
            hollow = msgspec.structs.replace(call.request, payload=PLACEHOLDER)
            self._stream.send_around(Call(call.id, hollow), payload)

    def _need_helper(self) -> None:
        if self._helper is None:
            helper = threading.Thread(target=self._help, name="boxwood-results", daemon=True)
            helper.start()
            self._helper = helper
        self._changed.notify_all()

    def _help(self) -> None:

        def needed() -> object:
            return self._open or self._wake_main or self._listening

        try:
            while True:
                with self._changed:
                    self._changed.wait_for(needed)
                self._read_while(needed)
        except BaseException as error:
            self._finish(crash.describe(error))

    def _read_while(self, needed: Callable[[], object]) -> bool:
        """As the helper, read one frame, if that is still `needed` when no other thread is reading."""
        with self._changed:
            self._changed.wait_for(lambda: not (self._reading and needed()))
            if not needed():
                return False
            self._reading = True
        self._read_one(True)
        return True

    def _read_one(self, by_helper: bool) -> ToActor | None:
        """Gives the frame only if it is for the main thread, and that is the reader."""
        try:
            frame = self._stream.receive()
        except EOFError:
            os._exit(1)  # The host is gone.
        with self._lock:
            self._reading = False
            if by_helper or self._open:
                self._changed.notify_all()
            if type(frame) is Credit or type(frame) is Abandon:
                self.steer(frame)
                return None
            if type(frame) is not Result:
                if by_helper:
                    self._for_main.append(frame)
                    if wake := self._wake_main:
                        self._wake_main = None
                        wake()
                return None if by_helper else frame
            answer = self._open.pop(frame.id)
            self._sent.discard(frame.id)
            if self._held_back and len(self._sent) < MAX_OPEN_CALLS:
                call_id, call = self._held_back.popitem(last=False)
                self._sent.add(call_id)
                self._send(call)
        if isinstance(frame.outcome, bytes):
            futures.resolve(answer, frame.outcome)
        elif frame.outcome.kind == "CancelledError":
            answer.cancel()
        else:
            futures.fail(answer, from_wire(frame.outcome))
        return None

    def _note_fork(self) -> None:
        self._forked = True
