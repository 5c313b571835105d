"""Files as trees of pages in a table, where each distinct page is stored once.

A page is named by its digest. Above the pages are index pages, which hold the names of those below.
So two files share all that they have in common, and neither depends on the other.
"""

import errno
import hashlib
import itertools
import os
import sqlite3
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import zstandard

from boxwood.machines.qemu.memory import PAGE_BYTES, Changes, read_changes

#: For a file that is stored once and never changed. Such pages are stored several times faster, but are seldom shared.
LARGE_PAGE_BYTES = 16 * PAGE_BYTES

_NAME_BYTES = 16
_FANOUT = 64
#: Stands for a page, or a whole subtree, of zeros.
_HOLE = bytes(_NAME_BYTES)
_VALUES_PER_STATEMENT = 256
_MAX_THREADS = 4


class Tree(msgspec.Struct, frozen=True):
    size: int
    root: bytes
    page: int = PAGE_BYTES

    @property
    def height(self) -> int:
        height = 1
        while self.span(height) < self.size:
            height += 1
        return height

    def span(self, height: int) -> int:
        """The bytes under an index page at that height."""
        return self.page * int(_FANOUT**height)


#: A file that is stored whole, and also at hand. What another shares with it need be neither hashed nor decompressed.
Baseline = tuple[Tree, Path]


class _OpenFile(NamedTuple):
    tree: Tree
    fd: int
    baseline_fd: int


class Damaged(Exception):
    pass


class Pages:
    """The caller holds the store's lock, and commits after each `put` and `get`."""

    def __init__(self, database: sqlite3.Connection, check_room: Callable[[int], None]) -> None:
        self._database = database
        self._check_room = check_room
        self._lock = threading.Lock()

    @property
    def losses(self) -> int:
        """How often damaged pages have been found. A tree that was stored before the latest time may lack some."""
        return int(self._execute("PRAGMA application_id", [])[0][0])

    def put(self, path: Path, like: Baseline | None = None, page_bytes: int = PAGE_BYTES) -> Tree:
        with path.open("rb", 0) as file:
            tree = Tree(os.fstat(file.fileno()).st_size, _HOLE, page_bytes)
            with _opened(like, tree) as (like_root, like_fd):
                root = self._put(_OpenFile(tree, file.fileno(), like_fd), like_root, tree.height, 0)
        return msgspec.structs.replace(tree, root=root)

    def get(self, tree: Tree, path: Path, like: Baseline | None = None) -> None:
        with path.open("wb", 0) as file, _opened(like, tree) as (like_root, like_fd):
            self._get(_OpenFile(tree, file.fileno(), like_fd), tree.root, like_root, tree.height, 0)
            file.truncate(tree.size)

    def put_changes(self, size: int, changes: Changes, like: Baseline | None = None) -> Tree:
        """As a file with a hole wherever nothing has changed. So here a page of zeros has a name like any other."""
        pages, known = changes, self._names_in_common(changes, like) if like else {}
        for _ in range(Tree(size, _HOLE).height + 1):
            new = {number: _name(page) for number, page in pages.items() if number not in known}
            self._insert({name: pages[number] for number, name in new.items()})
            names, known = known | new, {}
            indexes = {number // _FANOUT: [_HOLE] * _FANOUT for number in names}
            for number, name in names.items():
                indexes[number // _FANOUT][number % _FANOUT] = name
            pages = {number: b"".join(index) for number, index in indexes.items()}
        return Tree(size, names.get(0, _HOLE))

    def get_changes(self, tree: Tree) -> Changes:
        names = self._names_of_changes(tree)
        pages = self._read(set(names.values()))
        return {number: pages[name] for number, name in names.items()}

    def rows_outside(self, trees: Iterable[Tree]) -> list[int]:
        """The rows of the pages that are in none of the trees, in ascending order."""
        kept: set[bytes] = set()
        walked: set[tuple[bytes, int]] = set()  # A guest can make a page that is the same as an index page.
        to_walk = [(tree.root, tree.height) for tree in trees]
        while to_walk:
            if (step := to_walk.pop()) not in walked:
                walked.add(step)
                name, height = step
                kept.add(name)
                children = self._children_if_any(name)
                kept.update(children)
                to_walk += [(child, height - 1) for child in children if height > 1]
        rows = self._database.execute("SELECT rowid, name FROM pages")
        return sorted(row for row, name in rows if name not in kept)

    def _put(self, file: _OpenFile, like: bytes, height: int, offset: int) -> bytes:
        if _is_hole(file.fd, offset, file.tree.span(height)):
            return _HOLE
        if height == 1 and like != _HOLE:
            ours, theirs = (os.pread(fd, file.tree.span(1), offset) for fd in (file.fd, file.baseline_fd))
            if ours == theirs:
                return like
        likes, pages, size = self._children_if_any(like), {}, file.tree.page

        def put_child(place: int) -> bytes:
            return self._put(file, likes[place], height - 1, offset + place * file.tree.span(height - 1))

        if height == 1:
            contents, zeros = _pages_at(file.fd, offset, size), bytes(size)
            names = [
                _HOLE if content == zeros else name if content == other and name != _HOLE else _name(content)
                for content, other, name in zip(contents, _pages_at(file.baseline_fd, offset, size), likes, strict=True)
            ]
            pages = dict(zip(names, contents, strict=True))
        elif height == 2 and size == LARGE_PAGE_BYTES:  # Threads gain only where they seldom need Python's lock.
            with ThreadPoolExecutor(min(_MAX_THREADS, len(os.sched_getaffinity(0)))) as threads:
                names = list(threads.map(put_child, range(_FANOUT)))
        else:
            names = list(map(put_child, range(_FANOUT)))
        if set(names) == {_HOLE}:
            return _HOLE
        index = b"".join(names)
        self._insert(pages | {_name(index): index})
        return _name(index)

    def _get(self, file: _OpenFile, name: bytes, like: bytes, height: int, offset: int) -> None:
        if name == _HOLE:
            return
        names, likes = self._children(name), self._children_if_any(like)
        if height > 1:
            for place, pair in enumerate(zip(names, likes, strict=True)):
                self._get(file, *pair, height - 1, offset + place * file.tree.span(height - 1))
            return
        pages = dict(zip(likes, _pages_at(file.baseline_fd, offset, file.tree.page), strict=True))
        pages[_HOLE] = bytes(file.tree.page)
        pages |= self._read(set(names) - pages.keys())
        for is_hole, run in itertools.groupby(names, _HOLE.__eq__):
            unwritten = memoryview(b"".join([pages[each] for each in run]))
            offset += len(unwritten)
            while unwritten and not is_hole:
                unwritten = unwritten[os.pwrite(file.fd, unwritten, offset - len(unwritten)) :]

    def _names_of_changes(self, tree: Tree) -> dict[int, bytes]:
        names = {0: tree.root} if tree.root != _HOLE else {}
        for _ in range(tree.height):
            indexes = self._read(set(names.values()))
            names = {
                number * _FANOUT + place: child
                for number, name in names.items()
                for place, child in enumerate(_names_in(indexes[name]))
                if child != _HOLE
            }
        return names

    def _names_in_common(self, changes: Changes, like: Baseline) -> dict[int, bytes]:
        try:
            names, earlier = self._names_of_changes(like[0]), read_changes(like[1])
        except (Damaged, FileNotFoundError):
            return {}
        # To a memoryview, `==` would go a byte at a time.
        return {each: names[each] for each in changes.keys() & names if bytes(changes[each]).startswith(earlier[each])}

    def _children(self, name: bytes) -> list[bytes]:
        return [_HOLE] * _FANOUT if name == _HOLE else _names_in(self._read({name})[name])

    def _children_if_any(self, name: bytes) -> list[bytes]:
        try:
            return self._children(name)
        except Damaged:
            return self._children(_HOLE)

    def _insert(self, pages: Mapping[bytes, bytes | memoryview]) -> None:
        known = {_HOLE, *(name for (name,) in self._select("name", list(pages)))}
        if not (new := {name: content for name, content in pages.items() if name not in known}):
            return
        self._check_room(sum(map(len, new.values())))
        # With its name inside, the frame's checksum vouches for both, far quicker than a second digest would.
        compress = zstandard.ZstdCompressor(level=1, write_checksum=True).compress
        for values in _batches([value for name, content in new.items() for value in (name, compress(name + content))]):
            self._execute(f"INSERT OR IGNORE INTO pages VALUES {','.join(['(?, ?)'] * (len(values) // 2))}", values)

    def _read(self, names: set[bytes]) -> dict[bytes, bytes]:
        pages: dict[bytes, bytes] = {}
        expand = zstandard.ZstdDecompressor().decompress
        for name, stored in self._select("name, content", list(names)):
            try:
                fits = zstandard.frame_content_size(stored) <= _NAME_BYTES + LARGE_PAGE_BYTES
                named = expand(stored) if fits else b""
            except (zstandard.ZstdError, TypeError):
                continue
            if named.startswith(name):
                pages[name] = named[_NAME_BYTES:]
        if bad := names - pages.keys():
            # Or each later snapshot that has such a page would be born damaged.
            for name in bad:
                self._execute("DELETE FROM pages WHERE name = ?", [name])
            self._execute(f"PRAGMA application_id = {self.losses + 1}", [])
            raise Damaged(f"the page {min(bad).hex()} is missing or fails its check")
        return pages

    def _select(self, columns: str, names: list[bytes]) -> Iterator[Any]:
        for some in _batches(names):
            yield from self._execute(f"SELECT {columns} FROM pages WHERE name IN ({','.join('?' * len(some))})", some)

    def _execute(self, statement: str, values: list[bytes]) -> list[Any]:
        with self._lock:
            return self._database.execute(statement, values).fetchall()


@contextmanager
def _opened(like: Baseline | None, tree: Tree) -> Iterator[tuple[bytes, int]]:
    usable = like and (like[0].height, like[0].page) == (tree.height, tree.page) and like[1].exists()
    with open(like[1] if like and usable else os.devnull, "rb", 0) as file:
        yield like[0].root if like and usable else _HOLE, file.fileno()


def _pages_at(fd: int, offset: int, size: int) -> list[bytes]:
    if not (data := os.pread(fd, size * _FANOUT, offset)):
        return [bytes(size)] * _FANOUT
    data = data.ljust(size * _FANOUT, b"\0")
    return [data[start : start + size] for start in range(0, len(data), size)]


def _name(content: bytes | memoryview) -> bytes:
    return hashlib.sha256(content).digest()[:_NAME_BYTES]


def _names_in(index: bytes) -> list[bytes]:
    return [index[start : start + _NAME_BYTES] for start in range(0, len(index), _NAME_BYTES)]


def _batches(values: list[bytes]) -> list[list[bytes]]:
    return [values[start : start + _VALUES_PER_STATEMENT] for start in range(0, len(values), _VALUES_PER_STATEMENT)]


def _is_hole(fd: int, offset: int, size: int) -> bool:
    try:
        return os.lseek(fd, offset, os.SEEK_DATA) >= offset + size
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
        return True
