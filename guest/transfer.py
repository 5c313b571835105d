"""Moves files through standard input and output, in a process forked from the control agent."""

import errno
import functools
import math
import os
import shutil
import signal
import stat
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import BinaryIO, cast

from boxwood.guest import accounts, xattrs
from boxwood.guest.bulk import BulkPort
from boxwood.transport import archive
from boxwood.transport.control import NO_SUCH_USER, NOT_A_FILE, ExtentTransfer, Transfer, UserTransfer
from boxwood.transport.limits import MAX_PAYLOAD_BYTES

_READ_BYTES = 64 * 1024
_NULL = os.makedev(1, 3)
# zero, full, random and urandom.
_ENDLESS = {os.makedev(1, minor) for minor in (5, 7, 8, 9)}

Fill = Callable[[BinaryIO], None]


def carry_out(transfer: Transfer, bulk_fd: int) -> int:
    """Gives 0, an errno, `NOT_A_FILE` or `NO_SUCH_USER`."""
    extents = isinstance(transfer, ExtentTransfer)
    options = transfer if isinstance(transfer, UserTransfer) else UserTransfer(0, transfer.kind, transfer.path)
    try:
        signal.signal(signal.SIGTERM, _give_up)
        owner = None if options.owner is None else accounts.find(options.owner)
        accounts.become(account := accounts.chosen(options.user))
        path = accounts.absolute(transfer.path, account)
        with open(0, "rb", closefd=False) as source, open(1, "wb", closefd=False) as output:
            match transfer.kind:
                case "read":
                    _read(path, output, math.inf if options.unlimited else MAX_PAYLOAD_BYTES)
                case "write":
                    fill = functools.partial(archive.read_extents if extents else shutil.copyfileobj, source)
                    _write(path, fill, owner, options.xattrs)
                case "download":
                    archive.write_tree(path, output, holes=extents)
                case "upload" if transfer.bulk:
                    port = BulkPort(bulk_fd)
                    archive.read_tree(port, path, max_bytes=math.inf, trusted=True, copy=port.copy)
                case "upload":
                    archive.read_tree(source, path, max_bytes=math.inf, trusted=True)
    except archive.NotAFile:
        return NOT_A_FILE
    except accounts.NoSuchUser:
        return NO_SUCH_USER
    except OSError as error:
        return error.errno or errno.EIO
    except EOFError:
        return errno.EIO
    return 0


def _give_up(*_: object) -> None:
    raise EOFError


def _device(status: os.stat_result) -> int | None:
    return status.st_rdev if stat.S_ISCHR(status.st_mode) else None


def _read(path: str, output: BinaryIO, max_bytes: float) -> None:
    status = os.stat(path)
    if (stat.S_ISREG(status.st_mode) and status.st_size > max_bytes) or _device(status) in _ENDLESS:
        raise OSError(errno.EFBIG, path)
    if _device(status) != _NULL:
        archive.require_file_or_folder(status, path)
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # Some files, such as /proc/kmsg, would wait for more.
    while data := os.read(fd, _READ_BYTES):
        output.write(data)


def _write(path: str, fill: Fill, owner: accounts.Account | None, attributes: dict[bytes, bytes] | None) -> None:
    """What is there stays until all of the new content has come."""
    try:
        old = os.stat(path)
    except FileNotFoundError:
        old = None
    if path.endswith("/") or (old and stat.S_ISDIR(old.st_mode)):
        raise OSError(errno.EISDIR, path)
    if old and _device(old) != _NULL:
        archive.require_file_or_folder(old, path)
    parent, name = os.path.split(os.fsencode(os.path.realpath(path)))

    def mark(fd: int) -> None:
        if attributes is not None:
            xattrs.replace(fd, attributes)
        if owner:
            os.fchown(fd, owner.uid, owner.gid)

    if old is None:
        accounts.make_folders(parent, owner)
    elif not _is_replaceable(path, old, parent):
        _overwrite(path, old, fill, mark)
        return
    with ExitStack() as draft:
        try:
            file = draft.enter_context(archive.replacing(os.open(parent, os.O_PATH), name, 0o600 if old else 0o666))
        except PermissionError:  # A file may be writable though its folder is not.
            if old is None:
                raise
            _overwrite(path, old, fill, mark)
            return
        fill(file)
        file.flush()
        if old:
            with suppress(OSError):
                xattrs.replace(file.fileno(), xattrs.read(os.fsencode(path)))
            new = os.fstat(file.fileno())
            if (new.st_uid, new.st_gid) != (old.st_uid, old.st_gid):
                os.fchown(file.fileno(), old.st_uid, old.st_gid)
        mark(file.fileno())
        if old:
            os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))


def _is_replaceable(path: str, file: os.stat_result, parent: bytes) -> bool:
    """Not if it has other names, is mounted by itself, or is one of the kernel's, as in /proc and /sys.

    Nor if this user may not write to it, or could not give its owner and its group to a new one.
    """
    if (uid := os.getuid()) and not (file.st_uid == uid and file.st_gid in os.getgroups() and os.access(path, os.W_OK)):
        return False
    alone = stat.S_ISREG(file.st_mode) and file.st_nlink == 1
    return alone and file.st_dev == os.stat(parent).st_dev and os.statvfs(parent).f_blocks > 0


def _overwrite(path: str, old: os.stat_result, fill: Fill, mark: Callable[[int], None]) -> None:
    with (
        open(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "wb") as file,
        tempfile.SpooledTemporaryFile(archive.COPY_BYTES) as whole,
    ):
        fill(cast(BinaryIO, whole))
        size = whole.tell()
        whole.seek(0)
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        mark(file.fileno())
        if old.st_blocks and size:  # If the disk is to run out, it does so before a byte has changed.
            try:
                os.posix_fallocate(file.fileno(), 0, size)
            except OSError:
                file.truncate(old.st_size)
                raise
        shutil.copyfileobj(whole, file)
        if size < old.st_size:
            file.truncate(size)
