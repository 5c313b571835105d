"""Builds an image step by step, and makes a disk of it."""

import ast
import os
import shlex
import ssl
import subprocess
import sys
from pathlib import Path
from typing import IO, Any

from boxwood.actors.errors import StartFailed
from boxwood.actors.image import Step
from boxwood.machines import cache, debian, tools
from boxwood.machines.workspace import Workspace
from boxwood.transport.limits import MIB

_SCRIPT = Path(__file__).with_name("rootfs.sh")
_CERTIFICATES = "/.build/certificates.pem"
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
_APT = "apt-get -o APT::Sandbox::User=root -o Dpkg::Use-Pty=0"


def image(workspace: Workspace, steps: tuple[Step, ...]) -> Path:
    """The folder whose `rootfs.tar` is the image. Each step's result is cached under all the steps so far."""
    folder = debian.base(workspace)
    for step in steps:
        folder = _apply(workspace, folder, step)
    return folder


def disk(workspace: Workspace, image_folder: Path, disk_mib: int) -> Path:
    """A sparse ext4 file that holds the image."""

    def build(folder: Path) -> None:
        archive = image_folder / "rootfs.tar"
        if (image_mib := archive.stat().st_size // MIB) >= disk_mib * 0.8:
            raise StartFailed(
                f"the image holds {image_mib} MiB, too much for disk_mib={disk_mib}. Give the Machine a bigger disk"
            )
        with (folder / "disk.raw").open("wb") as output:
            os.fchmod(output.fileno(), 0o666)  # mke2fs opens it anew, as the namespace's root.
            _in_rootfs(workspace, "making the disk", archive, output, ["disk", str(disk_mib)])

    key = cache.digest(image_folder.name, disk_mib)
    return cache.cached(workspace, "disks", key, f"making a {disk_mib} MiB disk", build) / "disk.raw"


def _apply(workspace: Workspace, parent: Path, step: Step) -> Path:
    def build(folder: Path) -> None:
        certificates = os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile or os.devnull
        with (folder / "rootfs.tar").open("wb") as output, open(certificates, "rb") as trusted:
            environment = [f"{key}={value}" for key, value in _environment(step, trusted.name).items()]
            arguments = ["run", str(trusted.fileno()), "env", "-i", *environment, "sh", "-ec", _command(step)]
            _in_rootfs(
                workspace, f"the image's step {step}", parent / "rootfs.tar", output, arguments, trusted.fileno()
            )

    return cache.cached(workspace, "images", cache.digest(parent.name, step), f"adding {step} to the image", build)


def _command(step: Step) -> str:
    words = shlex.join(step.words)
    if step.kind == "pip":
        return f"python3 -m pip install --no-cache-dir --disable-pip-version-check --progress-bar off {words}"
    return (
        "printf '#!/bin/sh\\nexit 101\\n' > /usr/sbin/policy-rc.d; chmod +x /usr/sbin/policy-rc.d; "
        f"{_APT} update --error-on=any; {_APT} install --yes --no-install-recommends {words}; "
        "apt-get clean; rm -rf /usr/sbin/policy-rc.d /var/lib/apt/lists/*"
    )


def _environment(step: Step, certificates: str) -> dict[str, str]:
    """A step reaches package indexes the way the host does."""
    environment = {
        "PATH": "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
        "HOME": "/root",
        "LANG": "C.UTF-8",
        "DEBIAN_FRONTEND": "noninteractive",
        **{key: os.environ[key] for key in _PROXY_VARIABLES if key in os.environ},
    }
    if certificates != os.devnull:
        environment |= dict.fromkeys(["PIP_CERT", "SSL_CERT_FILE"], _CERTIFICATES)
    if step.kind == "pip":
        listing = subprocess.run([sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True)
        # Sorted in reverse, the environment's settings come after those of the files, and so win.
        for line in sorted(listing.stdout.splitlines(), reverse=True):
            key, _, value = line.partition("=")
            if (option := key.rpartition(".")[2]) in (
                "index-url",
                "extra-index-url",
                "trusted-host",
                "proxy",
            ):
                remote = [word for word in ast.literal_eval(value).split() if not word.startswith(("file:", "/"))]
                if remote:
                    environment[f"PIP_{option.upper().replace('-', '_')}"] = " ".join(remote)
    return environment


def _in_rootfs(
    workspace: Workspace, what: str, archive: Path, output: IO[Any], arguments: list[str], *pass_fds: int
) -> None:
    # The script goes as text, since the namespace's root may not be able to read the user's files.
    command = ["bash", "-c", _SCRIPT.read_text(), "rootfs.sh", *arguments]
    if os.geteuid():
        command = ["mmdebstrap", "--unshare-helper", *command]
    with archive.open("rb") as source:
        tools.run(what, command, stdin=source, stdout=output, env=workspace.build_environment(), pass_fds=pass_fds)
