"""The one thread that uses a tree's database. All the work that is waiting shares a commit."""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Literal, NamedTuple, TypeVar

from boxwood.actors import futures
from boxwood.actors.errors import BoxwoodError, NoSuchActor
from boxwood.actors.host.reporting.journal import log
from boxwood.supervisors.durable.database import Database

T = TypeVar("T")

#: What work does when a commit has failed, as on a full disk:
#: - "wait": it is tried again until it succeeds, and keeps its order among all such work;
#: - "refuse": it fails, as it does while any other work waits;
#: - "try": it is tried once, ahead of work that waits.
IfStuck = Literal["wait", "refuse", "try"]

_RETRY_SECONDS = 1.0
_MAX_WORK_PER_COMMIT = 1000


class _Work(NamedTuple):
    do: Callable[[Database], Any]
    then: Callable[[Any], object]
    if_stuck: IfStuck
    sync: bool
    shrink: bool


class Committer:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._submitted: queue.SimpleQueue[_Work | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._closed = False
        self._stuck: deque[_Work] = deque()
        self._trouble = BoxwoodError()
        self._retry_at = 0.0
        self._thread = threading.Thread(target=self._run, name="boxwood-committer", daemon=True)
        self._thread.start()

    @property
    def is_stuck(self) -> bool:
        return bool(self._stuck)

    def submit(
        self,
        do: Callable[[Database], T],
        then: Callable[[T | BoxwoodError], object],
        if_stuck: IfStuck,
        *,
        sync: bool = False,
        shrink: bool = False,
    ) -> None:
        """`do` may run more than once. After the commit, `then` gets its result, or else the error.

        Both are called on another thread, in the order submitted, and must not block.
        """
        with self._lock:
            if not self._closed:
                self._submitted.put(_Work(do, then, if_stuck, sync, shrink))
                return
        futures.in_background(lambda: then(NoSuchActor("the system has stopped")))

    def call(
        self, do: Callable[[Database], T], if_stuck: IfStuck, *, sync: bool = False, shrink: bool = False
    ) -> Future[T]:
        result: Future[T] = futures.uncancellable()
        self.submit(do, lambda outcome: settle(result, outcome), if_stuck, sync=sync, shrink=shrink)
        return result

    def close(self) -> None:
        """Work that is still stuck fails. The messages that it would have settled are handled in the next run."""
        with self._lock:
            self._closed = True
            self._submitted.put(None)
        self._thread.join()

    def _run(self) -> None:
        ending = False
        while not ending:
            batch, ending = self._collect()
            if self._stuck and (ending or time.monotonic() >= self._retry_at):
                self._retry()
            if batch and (self._stuck or self._commit(batch)):
                for work in batch:
                    self._commit_alone(work)
        for work in self._stuck:
            _conclude(work, self._trouble)

    def _collect(self) -> tuple[list[_Work], bool]:
        batch: list[_Work] = []
        try:
            work = self._submitted.get(timeout=_RETRY_SECONDS if self._stuck else None)
            while work is not None:
                batch.append(work)
                if len(batch) == _MAX_WORK_PER_COMMIT:
                    return batch, False
                work = self._submitted.get_nowait()
        except queue.Empty:
            return batch, False
        return batch, True

    def _commit(self, batch: list[_Work]) -> BoxwoodError | None:
        file = self._database.file
        try:
            with file.transaction(sync=any(work.sync for work in batch)):
                results = [work.do(self._database) for work in batch]
        except Exception as error:
            file.shrink()
            return error if isinstance(error, BoxwoodError) else BoxwoodError(f"{file.path} is damaged: {error!r}")
        if any(work.shrink for work in batch):
            file.shrink()
        for work, result in zip(batch, results, strict=True):
            _conclude(work, result)
        return None

    def _commit_alone(self, work: _Work) -> None:
        error = self._trouble if self._stuck and work.if_stuck != "try" else self._commit([work])
        if error is None:
            return
        if work.if_stuck != "wait":
            _conclude(work, BoxwoodError(str(error)))
            return
        if not self._stuck:
            log.error("%s. Durable actors wait, and refuse new mail, until that is mended", error)
            self._trouble, self._retry_at = error, time.monotonic() + _RETRY_SECONDS
        self._stuck.append(work)

    def _retry(self) -> None:
        while self._stuck:
            if error := self._commit([self._stuck[0]]):
                self._trouble, self._retry_at = error, time.monotonic() + _RETRY_SECONDS
                return
            self._stuck.popleft()
        log.warning("%s can be written again", self._database.file.path)


def settle(future: Future[T], outcome: T | BoxwoodError) -> None:
    if isinstance(outcome, BoxwoodError):
        futures.fail(future, outcome)
    else:
        futures.resolve(future, outcome)


def _conclude(work: _Work, outcome: object) -> None:
    try:
        work.then(outcome)
    except BaseException:  # All the durable actors depend on this thread.
        log.exception("Boxwood failed after a commit")
