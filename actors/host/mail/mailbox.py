"""The bounded queue behind a name. It outlives the incarnations that take from it."""

from __future__ import annotations

import enum
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from boxwood.actors import futures
from boxwood.actors.host.mail.spans import MessageTrace
from boxwood.actors.host.mail.stream_buffer import StreamBuffer
from boxwood.actors.host.reporting.excerpt import Excerpt
from boxwood.transport.frames import Delivery
from boxwood.transport.limits import MAX_PAYLOAD_BYTES

MAX_QUEUED_BYTES = MAX_PAYLOAD_BYTES

Wake = Callable[[], object]

_SYNCED = futures.resolved(None)


class Letter:
    """A delivery, with what the host must remember until it settles."""

    __slots__ = (
        "answer",
        "attempts",
        "delivery",
        "excerpt",
        "from_box",
        "holder",
        "key",
        "serial",
        "size",
        "stream",
        "trace",
    )

    def __init__(
        self,
        delivery: Delivery | Callable[[Any], Any],
        size: int = 0,
        answer: Future[Any] | None = None,
        from_box: bool = False,
        trace: MessageTrace | None = None,
        key: str | None = None,
    ) -> None:
        self.delivery = delivery
        self.size = size
        self.answer = answer
        self.from_box = from_box
        self.trace = trace
        #: A durable actor handles one letter for each key.
        self.key = key
        #: Where its items go, if its sender reads them as they come.
        self.stream: StreamBuffer | None = None
        #: For a crash report, once a large payload has been given up.
        self.excerpt: Excerpt | None = None
        self.attempts = 0
        self.serial = 0
        self.holder: Any = None  # The address of whoever has it in hand.


class StandIn(Letter):
    """Waits for room in place of a letter that has yet to be read. The room that it gets is kept for that."""

    __slots__ = ("sender",)

    def __init__(self, sender: str | None, size: int) -> None:
        super().__init__(lambda _: None, size)
        self.sender = sender

    def is_for(self, letter: Letter) -> bool:
        return (getattr(letter.delivery, "sender", None), letter.size) == (self.sender, self.size)


class Posted(enum.Enum):
    QUEUED = enum.auto()
    FULL = enum.auto()
    CLOSED = enum.auto()
    #: Its sender took it back while it waited for room.
    WITHDRAWN = enum.auto()


class Storing(Future[bytes]):
    """The letter has room, and is accepted once it is on disk. If that fails, its asker is told too."""


class Mailbox:
    """Futures are settled and readers are woken outside the lock, since both run others' code."""

    is_durable = False

    def __init__(self, max_letters: int) -> None:
        self.closed = False
        self._max_letters = max_letters
        self._lock = threading.Lock()
        self._queued: OrderedDict[Letter, None] = OrderedDict()
        self._bytes = 0
        self._serial = 0
        self._in_hand: set[Letter] = set()
        self._parked: OrderedDict[Letter, Future[Posted]] = OrderedDict()
        #: Each of these takes up room until it is released.
        self.stand_ins: tuple[StandIn, ...] = ()
        self._idle: OrderedDict[Wake, None] = OrderedDict()
        self._flushes: list[tuple[int, Future[None]]] = []

    def __len__(self) -> int:
        return len(self._queued)

    def put(self, letter: Letter, *, park: bool = False, force: bool = False) -> Posted | Storing | Future[Posted]:
        """Queue a letter. With `park`, one that does not fit waits its turn, behind the future given."""
        with self._lock:
            if self.closed:
                return Posted.CLOSED
            if not force and (self._parked or not self._fits(letter)):
                if not park:
                    return Posted.FULL
                self._parked[letter] = room = Future[Posted]()
                return room
            self._append(letter)
            wake = self._idle.popitem()[0] if self._idle else None
        if wake:
            wake()
        return Posted.QUEUED

    def park(self, stand_in: StandIn) -> Posted | Future[Posted]:
        """Like `put` with `park`. Being closed is left for the real letter to find."""
        with self._lock:
            if self.closed or (not self._parked and self._fits(stand_in)):
                return Posted.QUEUED
            self._parked[stand_in] = room = Future[Posted]()
            return room

    def release(self, stand_in: StandIn) -> None:
        with self._lock:
            if stand_in not in self.stand_ins:
                return
            self.stand_ins = tuple(each for each in self.stand_ins if each is not stand_in)
            self._bytes -= stand_in.size
            after = self._catch_up()
        run_all(after)

    def take(self, wake: Wake, *, busy: bool = False) -> Letter | None:
        """The next letter, which must later be settled. If there is none, `wake` is called when one comes.

        A reader that is `busy` with other letters is woken only if no other waits.
        """
        with self._lock:
            if not self._queued:
                self._idle[wake] = None
                if busy:
                    self._idle.move_to_end(wake, last=False)
                return None
            letter, _ = self._queued.popitem(last=False)
            self._bytes -= letter.size
            self._in_hand.add(letter)
            self._idle.pop(wake, None)
            if not self._parked:
                return letter
            after = self._catch_up()
        run_all(after)
        return letter

    def letters(self) -> list[Letter]:
        """Those that wait for a reader."""
        with self._lock:
            return list(self._queued)

    def leave(self, wake: Wake) -> None:
        """Stop waiting for a letter. If this reader had just been woken, another is woken in its place."""
        with self._lock:
            self._idle.pop(wake, None)
            after = self._catch_up()
        run_all(after)

    def admit_parked(self) -> None:
        """For a kind of mailbox whose room can come free elsewhere."""
        with self._lock:
            after = self._catch_up()
        run_all(after)

    def settle(self, letter: Letter) -> None:
        with self._lock:
            self._in_hand.discard(letter)
            if not self._flushes:
                return
            after = self._catch_up()
        run_all(after)

    def put_back(self, letter: Letter) -> bool:
        """Return a letter in hand to the head of the queue. False if the mailbox has closed."""
        with self._lock:
            if self.closed:
                return False
            self._return(letter)
            after = self._catch_up()
        run_all(after)
        return True

    def withdraw(self, letter: Letter, *, parked_only: bool = False, outcome: Posted = Posted.WITHDRAWN) -> bool:
        """Take a letter out. False if it is not here, as when a reader has it. A parked one gets `outcome`."""
        with self._lock:
            room = self._parked.pop(letter, None)
            if queued := letter in self._queued and not parked_only:
                del self._queued[letter]
                self._bytes -= letter.size
            after = self._catch_up()
        if room:
            futures.resolve(room, outcome)
        run_all(after)
        return queued or room is not None

    def synced(self) -> Future[Any]:
        """Resolves when all that it has accepted is as safe as this kind of mailbox makes it."""
        return _SYNCED

    def drained(self) -> Future[None]:
        """Resolves when a reader that is told to stop may do so."""
        return self.flushed()

    def flushed(self) -> Future[None]:
        """Resolves when every letter that is here now has settled."""
        future: Future[None] = Future()
        with self._lock:
            self._flushes.append((self._serial, future))
            after = self._catch_up()
        run_all(after)
        return future

    def close(self) -> list[Letter]:
        """Refuse all further letters, and give up those that are queued."""
        with self._lock:
            self.closed = True
            letters, rooms, idle = list(self._queued), list(self._parked.values()), list(self._idle)
            self._queued.clear()
            self._parked.clear()
            self._idle.clear()
            self._bytes = sum(each.size for each in self.stand_ins)
            after = self._catch_up()
        for room in rooms:
            futures.resolve(room, Posted.CLOSED)
        run_all([*after, *idle])
        return letters

    def seal(self) -> None:
        """Refuse all further letters, but leave those that are queued to be read."""
        with self._lock:
            self.closed = True
            idle, self._idle = list(self._idle), OrderedDict()
        run_all(idle)

    def reopen(self) -> None:
        self.closed = False

    @property
    def _places(self) -> int:
        """How many letters it may hold beside its stand-ins."""
        return self._max_letters - len(self.stand_ins)

    def _fits(self, letter: Letter) -> bool:
        return len(self._queued) < self._places and self._bytes + letter.size <= MAX_QUEUED_BYTES

    def _append(self, letter: Letter) -> None:
        self._serial = letter.serial = self._serial + 1
        self._queued[letter] = None
        self._bytes += letter.size

    def _return(self, letter: Letter) -> None:
        self._in_hand.discard(letter)
        self._queued[letter] = None
        self._queued.move_to_end(letter, last=False)
        self._bytes += letter.size

    def _catch_up(self) -> list[Wake]:
        """Admit parked letters that now fit. Gives what is to be done once the lock is released."""
        after: list[Wake] = []
        while self._parked and self._fits(next(iter(self._parked))):
            letter, room = self._parked.popitem(last=False)
            if type(letter) is StandIn:
                self.stand_ins += (letter,)
                self._bytes += letter.size
            else:
                self._append(letter)
            after.append(_resolver(room, Posted.QUEUED))
        after += [self._idle.popitem()[0] for _ in range(min(len(self._idle), len(self._queued)))]
        if self._flushes:
            unsettled = [letter.serial for letter in (*self._in_hand, next(iter(self._queued), None)) if letter]
            oldest = min(unsettled, default=self._serial + 1)
            after += [_resolver(future, None) for serial, future in self._flushes if serial < oldest]
            self._flushes = [flush for flush in self._flushes if flush[0] >= oldest]
        return after


def _resolver(future: Future[Any], value: object) -> Wake:
    return lambda: futures.resolve(future, value)


def run_all(actions: list[Wake]) -> None:
    for action in actions:
        action()
