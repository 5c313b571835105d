"""Gives one program at a time a folder of stored state."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from boxwood.actors.errors import StartFailed


@contextmanager
def own_folder(parent: Path, kind: str, name: str) -> Iterator[Path]:
    """The folder in `parent` of the tree or sandbox `name`, which may be any text. Raises `StartFailed`."""
    folder = parent / hashlib.sha256(name.encode()).hexdigest()[:32]
    owner, lock = folder / "owner", filelock.FileLock(folder / "lock", thread_local=False)
    try:
        for each in (parent.parent, parent, folder):
            each.mkdir(mode=0o700, parents=True, exist_ok=True)
        owner.touch()
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise StartFailed(
            f"the {kind} {name!r} in {parent.parent} is in use by the process {owner.read_text().strip()}. "
            "One program owns its state at a time: stop that one, or choose another name or state_dir"
        ) from None
    except OSError as error:
        raise StartFailed(f"the state of the {kind} {name!r} cannot be kept in {folder}: {error.strerror}") from None
    try:
        with owner.open("r+") as file:  # Written in place, which works on a full disk too.
            file.write(f"{os.getpid():<10}")
        yield folder
    finally:
        lock.release()


def write_durably(path: Path, text: str) -> None:
    """After a power cut, the file has its old text or the new."""
    draft = path.with_suffix(".draft")
    draft.write_text(text)
    sync(draft)
    draft.replace(path)
    sync(*path.parents[:3])


def sync(*paths: Path) -> None:
    for path in paths:
        fd = os.open(path, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)
