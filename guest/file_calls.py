"""Carries out `stat`, `listdir`, `mkdir`, `remove` and `rename`, in a worker that the control agent keeps."""

import errno
import os
import shutil
import stat
from collections.abc import Callable
from contextlib import suppress

from boxwood.guest import accounts, xattrs
from boxwood.transport import archive
from boxwood.transport.answers import MAX_ENTRIES, PAGE_ENTRIES, Described, FileKind, Page
from boxwood.transport.control import NO_SUCH_USER, FileCall
from boxwood.transport.framing import Frame

_KINDS: dict[int, FileKind] = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}

_Names = tuple[dict[int, str], dict[int, str]]


def carry_out(call: FileCall, answer: Callable[[Frame], None]) -> int:
    """Gives 0, an errno or `NO_SUCH_USER`. Each call may be for another user, so it takes on only the effective ids."""
    try:
        if call.kind == "add_user":
            assert call.user is not None
            accounts.add(call.user)
            return 0
        account = accounts.chosen(call.user)
        try:
            if account:
                os.setgroups(account.groups)
                os.setegid(account.gid)
                os.seteuid(account.uid)
            _act(call, account, answer)
        finally:
            if account:
                os.seteuid(0)
                os.setegid(0)
                os.setgroups([])
    except accounts.NoSuchUser:
        return NO_SUCH_USER
    except OSError as error:
        return error.errno or errno.EIO
    return 0


def _act(call: FileCall, account: accounts.Account | None, answer: Callable[[Frame], None]) -> None:
    path = accounts.absolute(call.path, account).encode()
    match call.kind:
        case "stat" | "follow":
            status = os.stat(path, follow_symlinks=call.kind == "follow")
            folder, _, name = (os.path.realpath(path) if call.kind == "follow" else tidy(path)).rpartition(b"/")
            answer(Page(folder or b"/", [_describe(path, name, status, accounts.names())]))
        case "listdir":
            _list(path, answer)
        case "mkdir":
            accounts.make_folders(path, None if call.owner is None else accounts.find(call.owner))
        case "remove" | "remove_tree":
            _remove(path, recursive=call.kind == "remove_tree")
        case "rename":
            _rename(path, accounts.absolute(call.new_path, account).encode())


def tidy(path: bytes) -> bytes:
    """An absolute path with no `.` or `..` in it. Links are followed only where `..` comes after them."""
    if b"/.." in path:
        folder, up, rest = (path + b"/").rpartition(b"/../")
        path = os.path.realpath(folder + up) + b"/" + rest if up else path
    return b"/" + os.path.normpath(path).lstrip(b"/")


def _describe(path: bytes, name: bytes, status: os.stat_result, names: _Names) -> Described:
    kind = _KINDS.get(stat.S_IFMT(status.st_mode), "other")
    target = None
    if kind == "link":
        with suppress(OSError):  # As for some in /proc.
            target = os.readlink(path)
    return Described(
        name,
        kind,
        status.st_size,
        stat.S_IMODE(status.st_mode),
        names[0].get(status.st_uid) or str(status.st_uid),
        names[1].get(status.st_gid) or str(status.st_gid),
        status.st_mtime,
        target,
        xattrs.read(path) if kind in ("file", "folder") else {},
    )


def _list(path: bytes, answer: Callable[[Frame], None]) -> None:
    names, page = accounts.names(), Page(tidy(path), [])
    with os.scandir(path) as entries:
        for count, entry in enumerate(entries):
            if count == MAX_ENTRIES:
                raise OSError(errno.EFBIG, "too many entries")
            try:
                page.entries.append(_describe(entry.path, entry.name, entry.stat(follow_symlinks=False), names))
            except FileNotFoundError:  # It has gone meanwhile.
                continue
            if len(page.entries) == PAGE_ENTRIES:
                answer(page)
                page.entries.clear()
    answer(page)


def _remove(path: bytes, *, recursive: bool) -> None:
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        os.unlink(path)
        return
    try:
        os.rmdir(path)  # First, since it refuses the root, a mount and `.` while they still have their files.
    except OSError as error:
        if not recursive or error.errno != errno.ENOTEMPTY or path.rstrip(b"/").endswith(b"/.."):
            raise
        shutil.rmtree(path)


def _rename(old: bytes, new: bytes) -> None:
    try:
        os.rename(old, new)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        _move(old, new)


def _move(old: bytes, new: bytes) -> None:
    """To another filesystem. The old one stays until the new one is whole."""
    draft = os.path.join(os.path.dirname(new.rstrip(b"/")), archive.draft_name().encode())
    status = os.lstat(old)
    if not os.access(os.path.dirname(tidy(old)), os.W_OK, effective_ids=True):
        raise OSError(errno.EACCES, "it could be copied, but not removed")
    if os.path.ismount(old):
        raise OSError(errno.EBUSY, "a mount cannot move")
    try:
        if stat.S_ISDIR(status.st_mode):
            shutil.copytree(os.fsdecode(old), os.fsdecode(draft), symlinks=True, copy_function=_copy)
        else:
            _copy(old, draft)
        os.rename(draft, new)
    except OSError:
        with suppress(OSError):
            _remove(draft, recursive=True)
        raise
    _remove(old, recursive=True)


def _copy(old: str | bytes, new: str | bytes) -> None:
    archive.require_file_or_folder(os.lstat(old), old)
    shutil.copy2(os.fsdecode(old), os.fsdecode(new), follow_symlinks=False)
