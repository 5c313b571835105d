"""What is said on a control socket. docs/operations.md describes it for other clients.

Each line is a JSON object. The server sends a `Greeting`, the client one request, and the server then replies:
any number of `data`, and at last `done` or `error`. Fields and requests may be added within a version.
"""

import socket
import struct
from typing import Any

import msgspec

VERSION = 1
MAX_REQUEST_BYTES = 16 * 1024 * 1024
#: How the error begins for a request that the server does not know.
NOT_UNDERSTOOD = "the request is not understood"


class Greeting(msgspec.Struct):
    protocol: int
    tree: str = ""
    pid: int = 0


class Reply(msgspec.Struct, omit_defaults=True):
    data: Any = msgspec.UNSET
    done: bool = False
    #: A sentence for a person, and in `kind` the name of the exception's class.
    error: str | None = None
    kind: str | None = None


class _Request(msgspec.Struct, tag_field="op", tag=str.lower, forbid_unknown_fields=True):
    pass


class Status(_Request):
    """One `data`: a row for each name, parents before their children."""

    #: Whether to measure CPU and memory, which takes a moment for each actor.
    usage: bool = True


class Logs(_Request):
    """A `data` for each entry."""

    name: str
    #: The number of the last entry that the client has.
    after: int = 0
    #: At most this many of those that are already there.
    last: int | None = None
    follow: bool = False


class Crash(_Request):
    """One `data`: the last crash report, or null."""

    name: str


class Ask(_Request):
    """One `data`: the reply."""

    name: str
    message: Any
    timeout: float | None = 30.0


class Call(_Request):
    """A `data` for each item that the handler yields, or one for what it returns. Hanging up cancels it."""

    name: str
    #: With a `method`, its arguments: an object by name, or an array by position.
    message: Any = None
    method: str | None = None
    #: The longest wait for one item.
    timeout: float | None = 30.0


class Connect(_Request):
    """A `data` of null, after which both sides send the frames of `connect/wire.py` in place of lines."""

    version: int


class Publish(_Request):
    topic: str
    data: Any = None


class Events(_Request):
    """A `data` of null once subscribed, and then one for each event."""

    pattern: str = "*"


class Restart(_Request):
    """Done when the next incarnation has started."""

    name: str


class Stop(_Request):
    """Done when nothing of the tree is left."""


class Keys(_Request):
    """A `data` for each key of a `Keyed`. With `sleep` or `delete` it does that to those keys, and gives none."""

    name: str
    sleep: list[str] = []
    delete: list[str] = []


class DeadLetters(_Request, tag="dead_letters"):
    """A `data` for each stored dead letter. With `resend` or `delete` it does that to those ids, and gives none."""

    resend: list[int] = []
    delete: list[int] = []


class Exec(_Request):
    """A `data` of null that carries the command's three streams as descriptors, and then one with how it ended.

    Meanwhile the client may send `Resize` and `Kill`. Hanging up kills the command.
    """

    name: str
    command: list[str]
    env: dict[str, str] = {}
    cwd: str | None = None
    user: str | None = None
    timeout: float | None = None
    #: Rows and columns, for a command that gets a terminal.
    terminal: tuple[int, int] | None = None


class Resize(_Request):
    rows: int
    columns: int


class Kill(_Request):
    pass


Request = (
    Status
    | Logs
    | Crash
    | Ask
    | Call
    | Connect
    | Publish
    | Events
    | Restart
    | Stop
    | Keys
    | DeadLetters
    | Exec
    | Resize
    | Kill
)


def user_of_peer(connection: socket.socket) -> int:
    credentials = struct.Struct("iII")
    return int(credentials.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size))[1])
