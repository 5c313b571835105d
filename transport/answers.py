"""What a guest says of its files and its commands. Names are bytes, as Linux has them.

These frames travel inside the bytes of a job: in its `Answer`s or, for a watch, in its lane.
"""

from typing import Annotated, Literal

import msgspec

from boxwood.transport.framing import Frame
from boxwood.transport.limits import MIB

MAX_ANSWER_BYTES = 32 * MIB
MAX_PAGE_BYTES = 4 * MIB
PAGE_ENTRIES = 256
MAX_ENTRIES = 250_000
MAX_COMMANDS = 32_768
#: The highest that Linux can give.
MAX_PID = 2**22
#: Of one file. Any more are left out.
MAX_XATTRS = 64
MAX_XATTR_BYTES = 4096

FileKind = Literal["file", "folder", "link", "other"]
ChangeKind = Literal["created", "modified", "removed", "renamed", "attributes", "overflow"]
Pid = Annotated[int, msgspec.Meta(ge=1, le=MAX_PID)]

_Name = Annotated[bytes, msgspec.Meta(max_length=1024)]
_Path = Annotated[bytes, msgspec.Meta(max_length=8192)]
_Account = Annotated[str, msgspec.Meta(max_length=255)]


class Described(msgspec.Struct, array_like=True, gc=False):
    name: _Name
    kind: FileKind
    size: Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
    mode: Annotated[int, msgspec.Meta(ge=0, le=0o7777)]
    owner: _Account
    group: _Account
    modified: float
    target: _Path | None
    xattrs: Annotated[dict[_Name, _Path], msgspec.Meta(max_length=MAX_XATTRS)]


class Page(Frame):
    """Some of the entries of one folder."""

    level = 3

    folder: _Path
    entries: Annotated[list[Described], msgspec.Meta(max_length=PAGE_ENTRIES)]


class Running(Frame):
    level = 3

    pid: Pid
    command: str | list[str]
    cwd: str | None
    env: dict[str, str]
    user: str | int | None
    terminal: bool
    detached: bool


class Changed(Frame):
    """Its names start at the watched folder."""

    level = 3

    kind: ChangeKind
    name: _Path
    old_name: _Path | None = None


class CaughtUp(Frame):
    """A watch has told all that it knows. It says so as it begins, and for each byte of its input."""

    level = 3

    folder: _Path
