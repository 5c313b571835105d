"""The keys of one `Keyed` that are in memory, and the queue of those that want to wake."""

from __future__ import annotations

import threading
import time
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from boxwood.actors import futures
from boxwood.actors.actor import Box
from boxwood.actors.allow import ANY_ORDINARY
from boxwood.actors.errors import BoxwoodError, NoSuchActor
from boxwood.actors.host.mail.address import Address
from boxwood.actors.host.mail.mailbox import Letter, Mailbox
from boxwood.actors.host.mail.router import Router
from boxwood.supervisors.addresses import MAX_WAITING_COMMANDS
from boxwood.supervisors.declarations import Keyed
from boxwood.supervisors.durable.database import PAGE_ROWS, keys_under
from boxwood.supervisors.durable.tree_state import TreeState
from boxwood.supervisors.keyed.mailboxes import DurableKeyMailbox, KeyMailbox, SharedRoom

# The keys that went to sleep last stay in memory, for the sake of their logs.
_REMEMBERED_KEYS = 100


class Key(Address):
    """It exists while anything refers to it. Then it is only rows on disk, until it is next named."""

    def __init__(self, directory: Directory, name: str) -> None:
        keyed = directory.keyed
        is_box = issubclass(keyed.cls, Box)
        allow = (keyed.allow or ANY_ORDINARY) if is_box else None
        super().__init__(name, "box" if is_box else "actor", keyed.mailbox_size, directory.address, allow)
        self.concurrency = keyed.concurrency
        self._directory = directory
        #: When someone last waited for it to run, as a command does.
        self.summoned_at = 0.0
        #: How many times in a row it has ended with nothing done.
        self.failures = 0
        #: Those who wait for its mail to be handled. They fail if it cannot wake.
        self.waiters: list[Future[None]] = []

    @property
    def has_work(self) -> bool:
        return len(self.mailbox) > 0 or any(not each.done() for each in self.awaited)

    def summon(self) -> None:
        self.summoned_at = time.monotonic()
        self._directory.want(self)

    def turn_away(self, router: Router, error: BoxwoodError) -> None:
        """Fail all who wait for it. Stored tells stay."""
        for letter in self.mailbox.letters():
            if self.mailbox.withdraw(letter) or letter.answer:
                router.refuse(self, letter, error)
        waiting: list[Future[Any]] = [*self.awaited, *self.waiters]
        for future in waiting:
            futures.fail(future, error)


class Directory(Mailbox):
    """Also the mailbox of the `Keyed` itself, which holds its commands. Closing it closes that of every key."""

    def __init__(self, router: Router, state: TreeState, keyed: Keyed, address: Address) -> None:
        super().__init__(MAX_WAITING_COMMANDS)
        self.keyed, self.address, self.state = keyed, address, state
        self.are_durable = keyed.durable
        self._router = router
        self._room = SharedRoom(router.timers, keyed.mailbox_size)
        self._guard = threading.RLock()
        self._keys: weakref.WeakValueDictionary[str, Key] = weakref.WeakValueDictionary()
        self._remembered: deque[Key] = deque(maxlen=_REMEMBERED_KEYS)
        #: Those that have a place, though they may still be starting.
        self.awake: set[Key] = set()
        # Since when each has waited for one.
        self._wanting: OrderedDict[Key, float] = OrderedDict()
        self._on_want: Callable[[], object] | None = None
        # The search for stored mail of keys that are not in memory: how far it has got, and whether there may be more.
        self._searched, self._may_be_more, self._searching = 0, False, False

    @classmethod
    def install(cls, router: Router, state: TreeState, keyed: Keyed, address: Address) -> None:
        directory = cls(router, state, keyed, address)
        state.add_keys(address.name, directory)
        address.mailbox, address.store, address.find_key = directory, state, directory.find

    def __len__(self) -> int:
        with self._guard:
            return sum(len(key.mailbox) for key in (*self.awake, *self._wanting))

    @property
    def waiting(self) -> int:
        return len(self._wanting)

    def longest_wait(self) -> float:
        with self._guard:
            return time.monotonic() - next(iter(self._wanting.values()), time.monotonic())

    def count_awake(self) -> int:
        return len(self.awake)

    def find(self, name: str) -> Key:
        with self._guard:
            if (key := self._keys.get(name)) is None:
                key = self._keys[name] = self._make(name)
            return key

    def attach(self, on_want: Callable[[], object] | None) -> None:
        """A new cell begins to wake the keys, or with None, the last has ended."""
        with self._guard:
            self._on_want = on_want
            if on_want is None:
                return
            keys, self._searched = list(self._keys.values()), 0
        for key in keys:
            self._want_if_it_has_work(key)
        self.note_stored_mail()

    def _want_if_it_has_work(self, key: Key) -> None:
        if key.has_work:
            self.want(key)

    def want(self, key: Key) -> None:
        with self._guard:
            if key in self.awake or key in self._wanting or self.closed:
                return
            self._wanting[key] = time.monotonic()
            if self._on_want:
                self._on_want()

    def next_to_wake(self) -> Key | None:
        """The one that has waited longest, which now has a place."""
        with self._guard:
            self._search()
            while self._wanting:
                key, _ = self._wanting.popitem(last=False)
                if key.has_work:  # An ask may have expired meanwhile.
                    self.awake.add(key)
                    return key
        return None

    def take_out(self, key: Key) -> None:
        """It does not wake until `put_to_sleep` is called."""
        with self._guard:
            self._wanting.pop(key, None)
            self.awake.add(key)

    def put_to_sleep(self, key: Key, *, retry_seconds: float = 0) -> None:
        """With `retry_seconds`, only new work wakes it sooner than that."""
        self._router.unregister(key)
        total = self.address
        total.handled, total.dead_letters = total.handled + key.handled, total.dead_letters + key.dead_letters
        for cause, count in key.crashes.items():
            total.crashes[cause] = total.crashes.get(cause, 0) + count
        key.handled, key.dead_letters, key.crashes, key.cell, key.down_since = 0, 0, {}, None, None
        with self._guard:
            self.awake.discard(key)
            self._remembered.append(key)
        if retry_seconds:
            self._router.timers.after(retry_seconds, lambda: self._want_if_it_has_work(key))
        else:
            self._want_if_it_has_work(key)

    def note_stored_mail(self) -> None:
        with self._guard:
            self._may_be_more = self.keyed.durable
            self._search()

    def close(self) -> list[Letter]:
        commands = super().close()
        with self._guard:
            keys = list(self._keys.values())
            self._wanting.clear()
        for key in keys:
            self._router.close(key)
            for waiter in key.waiters:
                futures.fail(waiter, NoSuchActor(f"{self.address.name} has finished"))
        return commands

    def reopen(self) -> None:
        if self.closed:
            super().reopen()
            for each in self._keys.valuerefs():
                if key := each():
                    key.mailbox.reopen()

    def _make(self, name: str) -> Key:
        key, keyed = Key(self, name), self.keyed
        mailbox: KeyMailbox | DurableKeyMailbox
        if keyed.durable:
            size, drain_seconds = keyed.mailbox_size, keyed.shutdown_timeout / 2
            mailbox = DurableKeyMailbox(self._router, self.state.committer, key, size, drain_seconds)
        else:
            mailbox = KeyMailbox(keyed.mailbox_size)
        mailbox.room, mailbox.on_mail, mailbox.closed = self._room, lambda: self.want(key), self.closed
        key.mailbox, key.store = mailbox, self.state
        if isinstance(mailbox, DurableKeyMailbox):
            self.state.open(mailbox)
        return key

    def _search(self) -> None:
        """Brings more keys into memory only when few are waiting."""
        if self._may_be_more and self._on_want and not self._searching and len(self._wanting) < PAGE_ROWS:
            self._may_be_more, self._searching = False, True
            names, after = keys_under(self.address.name), self._searched
            self.state.committer.submit(lambda database: database.names_with_mail(names, after), self._found, "wait")

    def _found(self, mail: list[tuple[int, str]] | BoxwoodError) -> None:
        if isinstance(mail, BoxwoodError):
            return
        for name in dict.fromkeys(name for _, name in mail):
            self.find(name)
        with self._guard:
            self._searched = mail[-1][0] if mail else self._searched
            self._may_be_more |= len(mail) == PAGE_ROWS
        # Only after the keys have read their mail, and so are counted as waiting.
        self.state.committer.submit(lambda _: None, self._end_search, "wait")

    def _end_search(self, _: object) -> None:
        with self._guard:
            self._searching = False
            self._search()
