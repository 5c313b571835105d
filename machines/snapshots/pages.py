"""Files as trees of pages in a table, where each distinct page is stored once.

A page is named by its digest. Above the pages are index pages, which hold the names of those below.
So two files share all that they have in common, and neither depends on the other.
"""

import errno
import hashlib
import os
import sqlite3
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import zstandard

from boxwood.machines.qemu.memory import PAGE_BYTES, Changes

_NAME_BYTES = 16
_FANOUT = 64
_NAMES_PER_QUERY = 256
_ZEROS = bytes(PAGE_BYTES)
#: Stands for a page, or a whole subtree, of zeros.
_HOLE = bytes(_NAME_BYTES)


class Tree(msgspec.Struct, frozen=True):
    size: int
    root: bytes

    @property
    def height(self) -> int:
        height = 1
        while _span(height) < self.size:
            height += 1
        return height


#: A stored file that is also at hand. What another shares with it need be neither hashed nor decompressed.
Baseline = tuple[Tree, Path]


class Damaged(Exception):
    pass


class Pages:
    """The caller holds the store's lock, and commits after `put` and `get`."""

    def __init__(self, database: sqlite3.Connection, check_room: Callable[[int], None]) -> None:
        self._database = database
        self._check_room = check_room
        self._compress = zstandard.ZstdCompressor(level=1, write_checksum=True).compress
        self._expand = zstandard.ZstdDecompressor().decompress

    @property
    def losses(self) -> int:
        """How often damaged pages have been found. A tree that was stored before the latest time may lack some."""
        return int(self._database.execute("PRAGMA application_id").fetchone()[0])

    def put(self, path: Path, like: Baseline | None = None) -> Tree:
        with path.open("rb", 0) as file:
            tree = Tree(os.fstat(file.fileno()).st_size, _HOLE)
            with _opened(like, tree) as (like_root, like_fd):
                return Tree(tree.size, self._put(like_root, tree.height, 0, file.fileno(), like_fd))

    def get(self, tree: Tree, path: Path, like: Baseline | None = None) -> None:
        with path.open("wb", 0) as file, _opened(like, tree) as (like_root, like_fd):
            self._get(tree.root, like_root, tree.height, 0, file.fileno(), like_fd)
            file.truncate(tree.size)

    def put_changes(self, base: Tree, changes: Changes) -> Tree:
        """The file that is `base`, which must be stored whole, with these pages changed."""
        pages, changed = changes, {number: _name_or_hole(page) for number, page in changes.items()}
        indexes = self._indexes_above(base, changes)
        for level in reversed(indexes):
            self._insert({changed[number]: page for number, page in pages.items()})
            children = {number: bytearray(index) for number, index in level.items()}
            for number, name in changed.items():
                start = number % _FANOUT * _NAME_BYTES
                children[number // _FANOUT][start : start + _NAME_BYTES] = name
            pages = {number: bytes(index) for number, index in children.items()}
            changed = {number: _name_or_hole(index) for number, index in pages.items()}
        self._insert({changed[number]: page for number, page in pages.items()})
        return Tree(base.size, changed.get(0, base.root))

    def get_changes(self, base: Tree, tree: Tree) -> Changes:
        """The pages in which `tree` differs from `base`, which has the same size."""
        differing = {0: (base.root, tree.root)} if base.root != tree.root else {}
        for _ in range(tree.height):
            indexes = self._read_indexes(name for pair in differing.values() for name in pair)
            differing = {
                number * _FANOUT + place: (was, now)
                for number, (old, new) in differing.items()
                for place, (was, now) in enumerate(zip(_names_in(indexes[old]), _names_in(indexes[new]), strict=True))
                if was != now
            }
        pages = self._read({name for _, name in differing.values()} - {_HOLE}) | {_HOLE: _ZEROS}
        return {number: pages[name] for number, (_, name) in differing.items()}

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

    def _put(self, like: bytes, height: int, offset: int, fd: int, like_fd: int) -> bytes:
        if _is_hole(fd, offset, _span(height)):
            return _HOLE
        likes, pages = self._children_if_any(like), {}
        if height > 1:
            span = _span(height - 1)
            names = [self._put(each, height - 1, offset + n * span, fd, like_fd) for n, each in enumerate(likes)]
        else:
            contents = _pages_at(fd, offset)
            names = [
                _HOLE if content == _ZEROS else name if content == other and name != _HOLE else _name(content)
                for content, other, name in zip(contents, _pages_at(like_fd, offset), likes, strict=True)
            ]
            pages = dict(zip(names, contents, strict=True))
        if set(names) == {_HOLE}:
            return _HOLE
        index = b"".join(names)
        pages[_name(index)] = index
        self._insert(pages)
        return _name(index)

    def _insert(self, pages: dict[bytes, bytes]) -> None:
        pages.pop(_HOLE, None)
        for (known,) in self._select("name", list(pages)):
            del pages[known]
        if pages:
            self._check_room(len(pages) * PAGE_BYTES)
            # With its name inside, the frame's checksum vouches for both, far quicker than a second digest would.
            rows = [(name, self._compress(name + content)) for name, content in pages.items()]
            self._database.executemany("INSERT INTO pages VALUES (?, ?)", rows)

    def _indexes_above(self, tree: Tree, numbers: Collection[int]) -> list[dict[int, bytes]]:
        """For each level from the root down, the index pages that lead to these pages, by their place in the level."""
        levels: list[dict[int, bytes]] = []
        above = {0: tree.root}
        for height in range(tree.height, 0, -1):
            places = {number // _FANOUT**height for number in numbers}
            names = {place: _name_at(above[place // _FANOUT], place % _FANOUT) for place in places}
            indexes = self._read_indexes(names.values())
            levels.append(above := {place: indexes[name] for place, name in names.items()})
        return levels

    def _read_indexes(self, names: Iterable[bytes]) -> dict[bytes, bytes]:
        return self._read(set(names) - {_HOLE}) | {_HOLE: _HOLE * _FANOUT}

    def _get(self, name: bytes, like: bytes, height: int, offset: int, fd: int, like_fd: int) -> None:
        if name == _HOLE:
            return
        names, likes = self._children(name), self._children_if_any(like)
        if height > 1:
            for n, pair in enumerate(zip(names, likes, strict=True)):
                self._get(*pair, height - 1, offset + n * _span(height - 1), fd, like_fd)
            return
        pages = dict(zip(likes, _pages_at(like_fd, offset), strict=True)) | {_HOLE: _ZEROS}
        pages |= self._read(set(names) - pages.keys())
        unwritten = memoryview(b"".join([pages[each] for each in names]))
        while unwritten:
            unwritten = unwritten[os.pwrite(fd, unwritten, offset + _span(1) - len(unwritten)) :]

    def _children(self, name: bytes) -> list[bytes]:
        return _names_in(self._read_indexes([name])[name])

    def _children_if_any(self, name: bytes) -> list[bytes]:
        try:
            return self._children(name)
        except Damaged:
            return self._children(_HOLE)

    def _read(self, names: set[bytes]) -> dict[bytes, bytes]:
        pages: dict[bytes, bytes] = {}
        for name, stored in self._select("name, content", list(names)):
            try:
                fits = zstandard.frame_content_size(stored) <= _NAME_BYTES + PAGE_BYTES
                named = self._expand(stored) if fits else b""
            except (zstandard.ZstdError, TypeError):
                continue
            if named.startswith(name):
                pages[name] = named[_NAME_BYTES:]
        if bad := names - pages.keys():
            # Or each later snapshot that has such a page would be born damaged.
            self._database.executemany("DELETE FROM pages WHERE name = ?", [(name,) for name in bad])
            self._database.execute(f"PRAGMA application_id = {self.losses + 1}")
            raise Damaged(f"the page {min(bad).hex()} is missing or fails its check")
        return pages

    def _select(self, columns: str, names: list[bytes]) -> list[tuple[bytes, ...]]:
        rows = []
        for start in range(0, len(names), _NAMES_PER_QUERY):
            some = names[start : start + _NAMES_PER_QUERY]
            marks = ",".join("?" * len(some))
            rows += self._database.execute(f"SELECT {columns} FROM pages WHERE name IN ({marks})", some).fetchall()
        return rows


@contextmanager
def _opened(like: Baseline | None, tree: Tree) -> Iterator[tuple[bytes, int]]:
    usable = like and like[0].height == tree.height and like[1].exists()
    with open(like[1] if like and usable else os.devnull, "rb", 0) as file:
        yield like[0].root if like and usable else _HOLE, file.fileno()


def _pages_at(fd: int, offset: int) -> list[bytes]:
    if not (data := os.pread(fd, _span(1), offset)):
        return [_ZEROS] * _FANOUT
    data = data.ljust(_span(1), b"\0")
    return [data[start : start + PAGE_BYTES] for start in range(0, len(data), PAGE_BYTES)]


def _name(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:_NAME_BYTES]


def _name_or_hole(content: bytes) -> bytes:
    return _HOLE if _ZEROS.startswith(content) else _name(content)


def _names_in(index: bytes) -> list[bytes]:
    return [index[start : start + _NAME_BYTES] for start in range(0, len(index), _NAME_BYTES)]


def _name_at(index: bytes, place: int) -> bytes:
    return index[place * _NAME_BYTES : (place + 1) * _NAME_BYTES]


def _span(height: int) -> int:
    return PAGE_BYTES * int(_FANOUT**height)


def _is_hole(fd: int, offset: int, size: int) -> bool:
    try:
        return os.lseek(fd, offset, os.SEEK_DATA) >= offset + size
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
        return True
