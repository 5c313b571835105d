"""All that one tree has stored, owned by this program for as long as it runs."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from pathlib import Path
from typing import Protocol

from boxwood.actors import futures
from boxwood.actors.errors import BoxwoodError, StartFailed
from boxwood.actors.host.mail.address import Address, Figures
from boxwood.actors.host.mail.router import Router
from boxwood.actors.host.reporting.journal import log
from boxwood.machines.cache.ownership import own_folder
from boxwood.supervisors.durable.alarm import Alarm
from boxwood.supervisors.durable.committer import Committer, settle
from boxwood.supervisors.durable.database import MAX_DEATHS, Database, Names, keys_under
from boxwood.supervisors.durable.durable_mailbox import DurableMailbox
from boxwood.supervisors.durable.in_hand import InHand
from boxwood.supervisors.durable.machines import Machines
from boxwood.supervisors.durable.records import Changes, StoredMail, TimerId
from boxwood.supervisors.durable.sqlite_file import SqliteFile

_MAX_NAMED = 10


class Keys(Protocol):
    """The keys of one `Keyed`."""

    are_durable: bool

    def note_stored_mail(self) -> None:
        """One that is not in memory has mail."""

    def count_awake(self) -> int: ...


class TreeState:
    """The `Store` of its durable actors and its keys."""

    def __init__(self, router: Router, state_dir: Path, tree: str) -> None:
        """Raises `StartFailed`."""
        self._router = router
        #: Never two for one name, so that each stored message has one letter.
        self.mailboxes: weakref.WeakValueDictionary[str, DurableMailbox] = weakref.WeakValueDictionary()
        self.keyed: weakref.WeakValueDictionary[str, Keys] = weakref.WeakValueDictionary()
        self._lock = threading.Lock()
        with ExitStack() as stack:
            folder = stack.enter_context(own_folder(state_dir / "trees", "tree", tree))
            file = SqliteFile(folder / "state.sqlite3")
            stack.callback(file.close)
            try:
                self.in_hand = InHand(folder / "in-hand")
                stack.callback(self.in_hand.close)
                self.committer = Committer(Database(file))
            except (OSError, RuntimeError) as error:
                raise StartFailed(f"the state of {tree} in {folder} cannot be opened: {error}") from None
            stack.callback(router.timers.run_due)  # The last replies.
            stack.callback(self.committer.close)
            self.machines = Machines(folder, self.committer, router.timers)
            stack.callback(self.machines.close)
            self.alarm = Alarm(router.timers, self.committer, self._timer_must_wait, self.deliver)
            stack.callback(self.alarm.close)
            self.close: Callable[[], None] = stack.pop_all().close
        self.committer.submit(lambda database: database.recover(self.in_hand.left), self._recovered, "wait", sync=True)

    def make_durable(self, address: Address, mailbox_size: int, shutdown_timeout: float) -> None:
        drain_seconds = shutdown_timeout / 2
        with self._lock:
            self.keyed.pop(address.name, None)  # One that has left the tree may not have been collected yet.
            if (mailbox := self.mailboxes.get(address.name)) is not None:
                mailbox.redeclare(address, mailbox_size, drain_seconds)
            else:
                mailbox = DurableMailbox(self._router, self.committer, address, mailbox_size, drain_seconds)
                self.open(mailbox)
        address.mailbox, address.store = mailbox, self

    def add_keys(self, name: str, keys: Keys) -> None:
        """They take the place of any that had the name before."""
        self.keyed[name] = keys
        for mailbox in self._mailboxes_in(keys_under(name)):
            self.mailboxes.pop(mailbox.name, None)

    def open(self, mailbox: DurableMailbox) -> None:
        """In this order, so that it misses no mail that is stored meanwhile."""
        self.mailboxes[mailbox.name] = mailbox
        mailbox.read_backlog()

    def deliver(self, stored: StoredMail) -> None:
        """On the committer's thread: pass on mail that has just been stored. If nobody has the name, it stays there."""
        if (mailbox := self.mailboxes.get(stored.mail.name)) is not None:
            mailbox.adopt(stored)
        elif (keys := self.keyed.get(stored.mail.name.partition("/")[0])) is not None:
            keys.note_stored_mail()

    def save(self, name: str, payload: bytes, *, fork: bool) -> Future[bytes]:
        saving = self.committer.call(lambda each: each.apply(name, Changes(checkpoint=payload)), "refuse", sync=True)
        return futures.forward(saving, futures.uncancellable(), lambda _: b"")

    def load(self, name: str, *, fork: bool) -> Future[bytes]:
        """An actor that has just been made durable begins with the checkpoint that it had."""
        loaded = futures.uncancellable()

        def conclude(value: bytes | BoxwoodError | None) -> None:
            if value is None:
                futures.forward(self._router.checkpoints.load(name), loaded, lambda earlier: earlier)
            else:
                settle(loaded, value)

        self.committer.submit(lambda database: database.checkpoint(name), conclude, "wait")
        return loaded

    def delete(self, name: str, *, fork: bool = False) -> Future[bytes]:
        """The name of a `Keyed` stands for all of its keys."""
        names = self._names(name)
        ordinary, erased = self._router.checkpoints.delete(name), futures.uncancellable()

        def conclude(machines: int | BoxwoodError) -> None:
            if isinstance(machines, BoxwoodError):
                futures.fail(erased, machines)
                return
            for mailbox in self._mailboxes_in(names):
                mailbox.erase()
            freed = self.machines.sweep_now() if machines else futures.resolved(None)
            futures.forward(futures.all_of([ordinary, freed]), erased, lambda _: ordinary.result())

        def free(machines: int | BoxwoodError) -> None:
            if machines:
                self.machines.sweep_now()

        if self.committer.is_stuck:  # This may make the room that is needed. What waits may then store more of it.
            self.committer.submit(lambda database: database.erase(names), free, "try", sync=True, shrink=True)
        self.committer.submit(lambda database: database.erase(names), conclude, "wait", sync=True, shrink=True)
        return erased

    def warn_of_unclaimed(self) -> None:
        """Once the declared tree is furnished: name what has mail or timers that nobody will take."""

        def find(database: Database) -> list[str]:
            names, after = list[str](), ""
            while len(names) < _MAX_NAMED and (name := database.next_name_with_work(after)):
                head, slash, _ = name.partition("/")
                if slash and (keys := self.keyed.get(head)) is not None and keys.are_durable:
                    after = keys_under(head)[1]
                else:
                    names, after = names if name in self.mailboxes else [*names, name], name
            return names

        def warn(names: list[str] | BoxwoodError) -> None:
            if isinstance(names, list) and names:
                log.warning("stored mail or timers wait until the tree has a durable actor named %s", ", ".join(names))

        self.committer.submit(find, warn, "try")

    def figures(self, address: Address) -> Future[Figures]:
        names, keys = self._names(address.name), self.keyed.get(address.name)
        counted: Future[Figures] = Future()

        def count(database: Database) -> Figures:
            oldest = database.oldest_mail(names)
            found: Figures = {
                "stored": database.count("mail", names),
                "stored_age_seconds": oldest and round(max(0, time.time() - oldest), 3),
                "stored_dead_letters": database.count("dead_letters", names),
            }
            if keys is not None:
                awake = keys.count_awake()
                found |= {"keys_awake": awake, "keys_asleep": max(0, database.count("keys", names) - awake)}
            return found

        def conclude(found: Figures | BoxwoodError) -> None:
            futures.resolve(counted, {} if isinstance(found, BoxwoodError) else found)

        self.committer.submit(count, conclude, "try")
        return counted

    def _names(self, name: str) -> Names:
        return keys_under(name) if name in self.keyed else (name, name)

    def _mailboxes_in(self, names: Names) -> list[DurableMailbox]:
        first, last = names
        found = [self.mailboxes.get(first)] if first == last else [ref() for ref in self.mailboxes.valuerefs()]
        return [mailbox for mailbox in found if mailbox is not None and first <= mailbox.name <= last]

    def _timer_must_wait(self, name: str, timer: TimerId) -> bool:
        mailbox = self.mailboxes.get(name)
        return mailbox is not None and (mailbox.is_full or timer in mailbox.cancelled_timers)

    def _recovered(self, losers: list[str] | BoxwoodError) -> None:
        if not isinstance(losers, BoxwoodError):
            self.in_hand.clear()
            for name in losers:
                text = "a message for %s is now a dead letter: the program has died %d times while it was in hand"
                log.error(text, name, MAX_DEATHS + 1, extra={"actor": name})
            self.alarm.ring_by(0)
