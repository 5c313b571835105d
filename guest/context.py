"""A box's side of its mailbox link."""

import itertools
import os
import threading
from collections import deque
from concurrent.futures import Future

from boxwood.actors import futures
from boxwood.actors.errors import BoxwoodError, NotAllowed, from_wire
from boxwood.actors.ref import Ref
from boxwood.transport.frames import Call, Done, Held, Ready, Result, Resume, ToActor
from boxwood.transport.limits import MAX_OPEN_CALLS
from boxwood.transport.requests import Request
from boxwood.transport.stream import Stream


class GuestContext:
    """Matches results to the calls of any thread.

    Between hooks the main thread reads the link itself, so a delivery costs no thread switch.
    A second thread reads only while a call is open and the main thread is not reading.
    """

    def __init__(self, stream: Stream[ToActor]) -> None:
        self._stream = stream
        self._forked = False
        os.register_at_fork(after_in_child=self._note_fork)
        self._ids = itertools.count()
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._calling = threading.RLock()
        self._open: dict[int, Future[bytes]] = {}
        self._held_back: deque[Call] = deque()
        self._for_main: deque[ToActor] = deque()
        self._reading = False
        self._helper: threading.Thread | None = None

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

    def hold(self) -> Resume | None:
        """Keep the link silent while the machine is copied. It returns twice: None here, and `Resume` in the copy."""
        with self._calling:
            self._stream.send(Held())
            if not isinstance(frame := self.next_frame(), Resume):
                return None
            with self._changed:
                unanswered, self._open = self._open, {}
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
        self._stream.send(done)

    def leave_if_forked(self) -> None:
        """A copy made by `os.fork()` that returns from a hook must not answer in the actor's place."""
        if self._forked:
            os._exit(0)

    def call(self, request: Request) -> Future[bytes]:
        if self._forked:
            raise NotAllowed("only the actor's own process may use its refs, not one forked from it")
        call = Call(next(self._ids), request)
        answer: Future[bytes] = Future()
        with self._calling:
            with self._changed:
                self._open[call.id] = answer
                if self._helper is None:
                    self._helper = threading.Thread(target=self._help, name="boxwood-results", daemon=True)
                    self._helper.start()
                self._changed.notify_all()
                if self._held_back or len(self._open) > MAX_OPEN_CALLS:
                    self._held_back.append(call)
                    return answer
            self._stream.send(call)
        return answer

    def wait_for_room(self, answer: Future[bytes]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._held_back)

    def ref(self, name: str) -> Ref:
        return Ref(self, name)

    def end(self, name: str, *, kill: bool) -> Future[None]:
        raise NotAllowed(f"a box cannot {'kill' if kill else 'stop'} {name}; it can only call self.stop()")

    def _help(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._open and not self._reading)
                self._reading = True
            self._read_one(True)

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
            if type(frame) is not Result:
                if by_helper:
                    self._for_main.append(frame)
                return None if by_helper else frame
            answer = self._open.pop(frame.id)
            if self._held_back:
                self._stream.send(self._held_back.popleft())
        if isinstance(frame.outcome, bytes):
            futures.resolve(answer, frame.outcome)
        else:
            futures.fail(answer, from_wire(frame.outcome))
        return None

    def _note_fork(self) -> None:
        self._forked = True
