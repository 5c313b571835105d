"""The snapshots that clients have taken, and the deleting of those that nobody wants."""

import asyncio

import boxwood
from boxwood.e2b.errors import Refusal, log
from boxwood.e2b.sandboxes.records import SnapshotRecord, Store, Unwanted
from boxwood.e2b.sandboxes.threads import in_thread

DEFAULT_TAG = "default"
# An image's last snapshot takes the image with it, and the next must store that again. So deleting waits a while.
_SWEEP_SECONDS = 60


def full_name(name: str) -> str:
    """As `NAME:TAG`. E2B puts a team's name and a slash first, which means nothing here."""
    name = name.rpartition("/")[2]
    return name if ":" in name else f"{name}:{DEFAULT_TAG}"


class Snapshots:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._changing = asyncio.Lock()
        self.by_id = {each.id: each for each in store.load(SnapshotRecord)}

    async def put(self, record: SnapshotRecord) -> None:
        """It replaces any of the same name."""
        async with self._changing:
            old = self.by_id.get(record.id)
            await in_thread(lambda: self._store.change([record, *_unwanted([old] if old else [])], []))
            self.by_id[record.id] = record

    async def delete(self, name: str) -> None:
        """A name with no tag stands for all of its tags."""
        async with self._changing:
            found = self.named(name)
            if not found:
                raise Refusal(404, f"There is no snapshot {name!r}")
            await in_thread(lambda: self._store.change([*_unwanted(found)], [*found]))
            for each in found:
                del self.by_id[each.id]

    def named(self, name: str) -> list[SnapshotRecord]:
        name = name.rpartition("/")[2]
        return [each for each in self.by_id.values() if name in (each.id, each.id.partition(":")[0])]

    async def keep_sweeping(self) -> None:
        while True:
            unwanted = await in_thread(lambda: self._store.load(Unwanted))
            await asyncio.sleep(_SWEEP_SECONDS)
            await self.sweep(unwanted)

    async def sweep(self, unwanted: list[Unwanted]) -> None:
        def delete() -> None:
            stored, ids = boxwood.Snapshots(self._store.state_dir), {each.id for each in unwanted}
            stored.delete(*(each for each in stored if each.id in ids))
            self._store.change([], [*unwanted])

        try:
            if unwanted:
                await in_thread(delete)
        except Exception as error:
            log.warning("snapshots that are no longer wanted cannot be deleted yet: %s", error)


def _unwanted(records: list[SnapshotRecord]) -> list[Unwanted]:
    return [Unwanted(each.contents.snapshot) for each in records if each.contents.snapshot]
