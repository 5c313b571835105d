"""A running `Keyed`, as a program manages it."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future

from boxwood.actors import checks, futures
from boxwood.actors.errors import NoSuchActor
from boxwood.supervisors import commands
from boxwood.supervisors.durable.database import keys_under
from boxwood.supervisors.handle import RunningTree
from boxwood.supervisors.keyed.directory import Directory, Key
from boxwood.supervisors.keyed.keyed_cell import KeyedCell


class KeyedHandle:
    """Good across restarts. Each method returns when its work is done."""

    def __init__(self, runtime: RunningTree, name: str) -> None:
        self._runtime = runtime
        self.name = checks.name("name", name)
        self._directory()

    def __repr__(self) -> str:
        return f"<keyed {self.name}>"

    @property
    def aio(self) -> AsyncKeyedHandle:
        """The methods, as coroutines."""
        return AsyncKeyedHandle(self)

    def keys(self) -> list[str]:
        """All that have woken or have stored mail, and have not been deleted, in sorted order."""
        names = keys_under(self.name)
        found = self._directory().state.committer.call(lambda database: database.keys(names), "try").result()
        return sorted(name.removeprefix(names[0]) for name in found)

    def sleep(self, key: str) -> None:
        """Put it to sleep once it has handled the mail that it has. Raises `SnapshotFailed` if it cannot be stored.

        A key that calls this for itself does not wait, and sleeps after the message in hand.
        """
        address, committer = self._find(key), self._directory().state.committer
        if self._runtime.context.is_of(address):
            commands.give(self._runtime.router, self._directory().address, lambda cell: cell.sleep(address))
            return
        handled = futures.forward(address.mailbox.flushed(), Future[None](), lambda _: None)
        address.waiters.append(handled)
        try:
            if not address.mailbox.closed:
                futures.wait_for(handled)
        finally:
            address.waiters.remove(handled)
        self._command(lambda cell: cell.sleep(address))
        futures.wait_for(committer.call(lambda _: None, "wait", sync=True))

    def delete(self, key: str) -> None:
        """End it at once, and delete its mail, timers, checkpoint, stored replies, dead letters and machine."""
        address = self._find(key)
        self._command(lambda cell: cell.delete(address))

    def _directory(self) -> Directory:
        if not isinstance(mailbox := self._runtime.router.find(self.name).mailbox, Directory):
            raise NoSuchActor(f"{self.name} is not a Keyed in this tree")
        return mailbox

    def _find(self, key: str) -> Key:
        self._runtime.context.check_alive()
        return self._directory().find(checks.name("the name of a key", f"{self.name}/{checks.name('key', key)}"))

    def _command(self, command: Callable[[KeyedCell], Future[None]]) -> None:
        answer = commands.give(self._runtime.router, self._directory().address, command)
        try:
            futures.wait_for(answer)
        finally:
            answer.cancel()


class AsyncKeyedHandle:
    def __init__(self, handle: KeyedHandle) -> None:
        self._handle = handle

    async def keys(self) -> list[str]:
        return await futures.off_the_loop(self._handle.keys)

    async def sleep(self, key: str) -> None:
        await futures.off_the_loop(lambda: self._handle.sleep(key))

    async def delete(self, key: str) -> None:
        await futures.off_the_loop(lambda: self._handle.delete(key))
