"""The snapshots that a server's clients have taken. They can reach no others."""

import itertools

from boxwood import BoxRef, Snapshot, Snapshots
from boxwood.agents.blocking import on_a_thread
from boxwood.mcp.tool import ToolError

MAX_SNAPSHOTS = 10


class KeptSnapshots:
    def __init__(self, store: Snapshots) -> None:
        self._store = store
        self._numbers = itertools.count(1)
        self._kept: dict[int, Snapshot] = {}

    def __str__(self) -> str:
        numbers = ", ".join(map(str, self._kept.copy()))
        return f"Snapshots that can be restored: {numbers}." if numbers else "There are no snapshots."

    def find(self, number: int) -> Snapshot:
        if number not in self._kept:
            raise ToolError(f"There is no snapshot {number}. {self}")
        return self._kept[number]

    async def take(self, box: BoxRef) -> int:
        """If that makes too many, the oldest is deleted."""

        def take() -> int:  # All on a thread, so that the snapshot of a cancelled call is still counted.
            snapshot, number = box.snapshot(), next(self._numbers)
            self._kept[number] = snapshot
            if oldest := self._kept.pop(number - MAX_SNAPSHOTS, None):
                self._delete(oldest)
            return number

        return await on_a_thread(take)

    def close(self) -> None:
        if self._kept:
            self._delete(*self._kept.values())

    def _delete(self, *snapshots: Snapshot) -> None:
        stored = {each.id for each in self._store}  # Someone may have deleted one already.
        self._store.delete(*[each for each in snapshots if each.id in stored])
