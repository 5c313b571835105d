"""A file's extended attributes, of the kind that any user may set."""

import os
from collections.abc import Mapping

from boxwood.transport.answers import MAX_XATTR_BYTES, MAX_XATTRS


def read(file: bytes | int) -> dict[bytes, bytes]:
    """As many as fit the limits. A file whose attributes cannot be read has none."""
    found: dict[bytes, bytes] = {}
    room = MAX_XATTR_BYTES
    try:
        for name in os.listxattr(file):
            if name.startswith("user.") and len(found) < MAX_XATTRS:
                key, value = os.fsencode(name), os.getxattr(file, name)
                if (room := room - len(key) - len(value)) >= 0:
                    found[key] = value
    except OSError:
        pass
    return found


def replace(fd: int, attributes: Mapping[bytes, bytes]) -> None:
    for name in read(fd).keys() - attributes.keys():
        os.removexattr(fd, name)
    for name, value in attributes.items():
        os.setxattr(fd, name, value)
