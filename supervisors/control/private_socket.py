"""A unix socket that only its owner can open."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from boxwood.actors.errors import BoxwoodError


@contextmanager
def listening(path: Path) -> Iterator[socket.socket]:
    """A socket that a killed server left at `path` is replaced. Anything else there is refused."""
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            if connection := connect(path):
                connection.close()
                raise BoxwoodError(f"another server is listening on {path}")
            if path.is_socket():
                path.unlink()
            elif os.path.lexists(path):
                raise BoxwoodError(f"{path} exists, and is not a socket")
            os.fchmod(listener.fileno(), 0o600)  # The file is made with this mode.
            listener.bind(str(path))
        except OSError as error:
            raise BoxwoodError(f"cannot listen on {path}: {error.strerror or error}") from None
        try:
            listener.listen(128)
            yield listener
        finally:
            path.unlink(missing_ok=True)


def connect(path: Path) -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(str(path))
    except OSError:
        connection.close()
        return None
    return connection
