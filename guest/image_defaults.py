"""The `USER` and `WORKDIR` of the machine's image, where they are to be honoured."""

import json
from pathlib import Path

_FILE = Path("/run/boxwood/image-defaults.json")
# Read as the agent starts, since the box may delete the file.
_DEFAULTS: dict[str, str] = json.loads(_FILE.read_bytes()) if _FILE.exists() else {}


def user() -> str | None:
    """Whom commands and file calls run as: `user` or `user:group`, each a name or a number."""
    return _DEFAULTS.get("user")


def folder() -> str | None:
    """Where commands start, and relative paths with them. It is absolute, and is made as the machine boots."""
    return _DEFAULTS.get("folder")
