"""Looking at, moving and watching files: the service `filesystem.Filesystem`."""

import posixpath
import stat
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from starlette.routing import Route

from boxwood import Change, FileInfo, Watch
from boxwood.e2b.errors import Refusal
from boxwood.e2b.http.connect import Call
from boxwood.e2b.limits import MAX_LISTED_ENTRIES, MAX_WATCHERS_PER_SANDBOX
from boxwood.e2b.routes.gate import Gate, Visit
from boxwood.e2b.sandboxes.records import new_id
from boxwood.e2b.sandboxes.run import ROOT, Run

#: A file's metadata is kept in its extended attributes, under this prefix.
METADATA_PREFIX = "user.e2b."

_TYPES = {"file": "FILE_TYPE_FILE", "folder": "FILE_TYPE_DIRECTORY", "link": "FILE_TYPE_SYMLINK"}
_LETTERS = {"file": "-", "folder": "d", "link": "L"}
_EVENTS = {"created": "CREATE", "modified": "WRITE", "removed": "REMOVE", "renamed": "CREATE", "attributes": "CHMOD"}


class _Request(msgspec.Struct, rename="camel"):
    """The fields of all of this service's requests."""

    path: str = ""
    depth: Annotated[int, msgspec.Meta(ge=0)] = 0
    source: str = ""
    destination: str = ""
    recursive: bool = False
    include_entry: bool = False
    watcher_id: str = ""


def routes(gate: Gate) -> list[Route]:
    calls = {
        "Stat": _stat,
        "ListDir": _list,
        "MakeDir": _make_folder,
        "Move": _move,
        "Remove": _remove,
        "WatchDir": _watch,
        "CreateWatcher": _create_watcher,
        "GetWatcherEvents": _poll_watcher,
        "RemoveWatcher": _remove_watcher,
    }
    return [gate.to_service(f"/filesystem.Filesystem/{name}", handle) for name, handle in calls.items()]


async def _read(visit: Visit, call: Call) -> tuple[_Request, str]:
    request = await call.request(_Request)
    return request, await visit.run.resolve(request.path, visit.user)


async def _stat(visit: Visit, call: Call) -> Any:
    _, path = await _read(visit, call)
    try:
        return {"entry": await _entry_at(visit.run, path)}
    except NotADirectoryError:
        raise Refusal(404, f"No such file or directory: {path}") from None


async def _list(visit: Visit, call: Call) -> Any:
    request, path = await _read(visit, call)
    entries = []
    async for info in _walk(visit.run, path, request.depth):
        entries.append(await _entry(visit.run, info))
        if len(entries) > MAX_LISTED_ENTRIES:
            raise Refusal(400, f"A listing may have {MAX_LISTED_ENTRIES:,} entries, and that of {path} has more")
    return {"entries": entries}


async def _walk(run: Run, path: str, depth: int) -> AsyncIterator[FileInfo]:
    """Each folder comes just before what is in it."""
    left = [(each, 1) for each in reversed(await run.box.aio.listdir(path, user=ROOT))]
    while left:
        info, level = left.pop()
        yield info
        if info.kind == "folder" and level < depth:
            with suppress(FileNotFoundError):
                left += [(each, level + 1) for each in reversed(await run.box.aio.listdir(info.path, user=ROOT))]
            if len(left) > MAX_LISTED_ENTRIES:
                raise Refusal(400, f"A listing may have {MAX_LISTED_ENTRIES:,} entries, and that of {path} has more")


async def _make_folder(visit: Visit, call: Call) -> Any:
    (_, path), box = await _read(visit, call), visit.run.box
    try:
        existing = await box.aio.stat(path, follow=True, user=ROOT)
    except FileNotFoundError:
        await box.aio.mkdir(path, user=ROOT, owner=visit.user)
        return {"entry": await _entry_at(visit.run, path)}
    if existing.kind == "folder":
        raise Refusal(409, f"The directory already exists: {path}")
    raise Refusal(400, f"The path already exists, and is not a directory: {path}")


async def _move(visit: Visit, call: Call) -> Any:
    request, run = await call.request(_Request), visit.run
    old, new = [await run.resolve(each, visit.user) for each in (request.source, request.destination)]
    try:
        await run.box.aio.rename(old, new, user=ROOT)
    except FileNotFoundError:
        await run.box.aio.stat(old, user=ROOT)  # If that is there, what is missing is a folder for it.
        await run.box.aio.mkdir(posixpath.dirname(new), user=ROOT, owner=visit.user)
        await run.box.aio.rename(old, new, user=ROOT)
    return {"entry": await _entry_at(run, new)}


async def _remove(visit: Visit, call: Call) -> None:
    request, path = await _read(visit, call)
    if not request.path:
        raise Refusal(400, "The path to remove is empty")
    with suppress(FileNotFoundError):
        await visit.run.box.aio.remove(path, recursive=True, user=ROOT)


async def _watch(visit: Visit, call: Call) -> None:
    request, path = await _read(visit, call)
    async with visit.run.box.aio.watch(path, recursive=request.recursive, user=ROOT) as changes:
        await call.send({"start": {}})
        async with call.keeping_alive({"keepalive": {}}):
            async for change in changes:
                for event in await _events(visit.run, path, change, request.include_entry):
                    await call.send({"filesystem": event})


async def _create_watcher(visit: Visit, call: Call) -> Any:
    (request, path), run = await _read(visit, call), visit.run
    watch = await run.box.aio.watch(path, recursive=request.recursive, user=ROOT)
    if len(run.watchers) >= MAX_WATCHERS_PER_SANDBOX:
        watch.close()
        raise Refusal(429, f"A sandbox may have {MAX_WATCHERS_PER_SANDBOX} watchers; stop one")
    run.watchers[watcher_id := new_id()] = (watch, path, request.include_entry)
    return {"watcherId": watcher_id}


async def _poll_watcher(visit: Visit, call: Call) -> Any:
    watch, path, with_entry = _watcher(visit.run, await call.request(_Request))
    changes = await watch.aio.drain()
    return {"events": [event for each in changes for event in await _events(visit.run, path, each, with_entry)]}


async def _remove_watcher(visit: Visit, call: Call) -> None:
    request = await call.request(_Request)
    _watcher(visit.run, request)[0].close()
    del visit.run.watchers[request.watcher_id]


def _watcher(run: Run, request: _Request) -> tuple[Watch, str, bool]:
    if request.watcher_id not in run.watchers:
        raise Refusal(404, f"There is no watcher {request.watcher_id!r}. A pause ends a sandbox's watchers")
    return run.watchers[request.watcher_id]


async def _events(run: Run, folder: str, change: Change, with_entry: bool) -> list[dict[str, Any]]:
    """E2B tells a rename as two events: the old name is renamed, and the new one is created."""
    if change.kind == "overflow":
        raise Refusal(429, f"Too many changes to {folder} were unread, and some are lost")
    event: dict[str, Any] = {"name": change.name, "type": f"EVENT_TYPE_{_EVENTS[change.kind]}"}
    if with_entry and change.kind != "removed":
        with suppress(OSError):  # It has gone since.
            event["entry"] = await _entry_at(run, change.path)
    if change.old_path is None:
        return [event]
    return [{"name": posixpath.relpath(change.old_path, folder), "type": "EVENT_TYPE_RENAME"}, event]


async def _entry_at(run: Run, path: str) -> dict[str, Any]:
    return await _entry(run, await run.box.aio.stat(path, user=ROOT))


async def _entry(run: Run, info: FileInfo) -> dict[str, Any]:
    """A link has the type, the mode and the metadata of what it leads to.

    Later daemons of E2B's also send `isSymlink`, with which an SDK that knows it would give another type than the rest.
    """
    target, link = info, {}
    if info.kind == "link":
        leads_to = posixpath.normpath(posixpath.join(posixpath.dirname(info.path), info.target or ""))
        with suppress(OSError):
            target = await run.box.aio.stat(info.path, follow=True, user=ROOT)
            leads_to = target.path
        link = {"symlinkTarget": leads_to}
    attributes = target.xattrs.items()
    return {
        "name": info.name,
        "path": info.path,
        "type": _TYPES.get(target.kind, "FILE_TYPE_UNSPECIFIED"),
        "size": str(info.size),
        "mode": target.mode & 0o777,
        "permissions": _LETTERS.get(info.kind, "?") + stat.filemode(info.mode)[1:],
        "owner": info.owner,
        "group": info.group,
        "modifiedTime": info.modified,
        "metadata": {key.removeprefix(METADATA_PREFIX): v for key, v in attributes if key.startswith(METADATA_PREFIX)},
        **link,
    }
