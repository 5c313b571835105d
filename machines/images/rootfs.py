"""Runs rootfs.sh, as root of a user namespace if the user is not root."""

import os
from pathlib import Path
from typing import IO, Any

from boxwood.machines.cache.workspace import Workspace
from boxwood.machines.subprocesses import tools

ARCHIVE = "rootfs.tar"

_SCRIPT = Path(__file__).with_name("rootfs.sh")


def run(workspace: Workspace, what: str, archive: Path, output: IO[Any], arguments: list[str], *pass_fds: int) -> None:
    # The script goes as text, since the namespace's root may not be able to read the user's files.
    command = ["bash", "-c", _SCRIPT.read_text(), "rootfs.sh", *arguments]
    if os.geteuid():
        command = ["mmdebstrap", "--unshare-helper", *command]
    with archive.open("rb") as source:
        tools.run(what, command, stdin=source, stdout=output, env=workspace.build_environment(), pass_fds=pass_fds)


def make_filesystem(workspace: Workspace, archive: Path, target: Path, size_mib: int) -> None:
    with target.open("wb") as output:
        os.fchmod(output.fileno(), 0o666)  # mke2fs opens it anew, as the namespace's root.
        run(workspace, "making the disk", archive, output, ["disk", str(size_mib)])
