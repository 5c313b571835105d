"""Builds an image step by step. Each step's result is a tar archive, cached under all the steps so far."""

import ast
import os
import posixpath
import shlex
import shutil
import ssl
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from boxwood.actors.errors import StartFailed
from boxwood.actors.image import USE_CONFIG, Step, describe
from boxwood.machines.cache import folders
from boxwood.machines.cache.workspace import Workspace
from boxwood.machines.images import debian, dockerfile, initramfs, interpreter, oci, rootfs
from boxwood.transport import archive

_CERTIFICATES = "/.build/certificates.pem"
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
_APT = "apt-get -o APT::Sandbox::User=root -o Dpkg::Use-Pty=0"


def build_image(workspace: Workspace, steps: tuple[Step, ...]) -> Path:
    """The folder that holds the image's archive."""
    steps = tuple(step for step in steps if step.kind != USE_CONFIG.kind)  # That changes no file.
    # Every source is read first, so that a missing one is reported before minutes of building.
    contents = [_content(step) for step in steps]
    folder = _base(workspace, steps[0])
    for count in range(2, len(steps) + 1):
        folder = _apply(workspace, folder, steps[:count], contents[count - 1])
    return folder


def _base(workspace: Workspace, step: Step) -> Path:
    match step.kind:
        case "debian":
            return debian.base(workspace)
        case "dockerfile":
            return dockerfile.base(workspace, step)
        case _:
            return oci.base(workspace, step)


def _content(step: Step) -> object:
    if step.kind != "copy":
        return step
    try:
        return "copy", _copy_destination(step), folders.content_digest(Path(step.words[0]).expanduser())
    except OSError as error:
        raise StartFailed(f"the image's step {step} cannot read {error.filename}: {error.strerror}") from None


def _copy_destination(step: Step) -> str:
    return posixpath.normpath(archive.destination(*step.words))


def _apply(workspace: Workspace, parent: Path, steps: tuple[Step, ...], content: object) -> Path:
    step = steps[-1]

    def build(folder: Path) -> None:
        certificates = os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile
        with (folder / rootfs.ARCHIVE).open("wb") as output, tempfile.TemporaryFile(dir=folder) as kit:
            with tarfile.open(fileobj=kit, mode="w") as packing:
                packing.add(busybox, "busybox", filter=_executable)
                if certificates:
                    packing.add(os.path.realpath(certificates), "certificates.pem")
                if step.kind == "copy":
                    packing.add(Path(step.words[0]).expanduser().resolve(), "source")
            kit.seek(0)
            environment = interpreter.environment(parent) | _environment(step, trusting=bool(certificates))
            words = [f"{key}={value}" for key, value in environment.items()]
            arguments = ["run", str(kit.fileno()), "/.build/busybox", "env", "-i", *words, *_command(step)]
            rootfs.run(workspace, f"the image's step {step}", parent / rootfs.ARCHIVE, output, arguments, kit.fileno())
        for name in (interpreter.ENVIRONMENT, oci.DEFAULTS):
            if (parent / name).exists():
                shutil.copy(parent / name, folder)

    busybox = initramfs.kernel(workspace) / "busybox"  # An image need have no tools of its own.
    return folders.cached(workspace, "images", folders.digest(parent.name, content), describe(steps), build)


def _executable(file: tarfile.TarInfo) -> tarfile.TarInfo:
    file.mode = 0o755
    return file


def _command(step: Step) -> list[str]:
    match step.kind:
        case "pip":
            options = ["--no-cache-dir", "--disable-pip-version-check", "--progress-bar=off"]
            return _needing("python3", ["python3", "-m", "pip", "install", *options, *step.words])
        case "apt":
            script = (
                "printf '#!/bin/sh\\nexit 101\\n' > /usr/sbin/policy-rc.d; chmod +x /usr/sbin/policy-rc.d; "
                f"{_APT} update; {_APT} install --yes --no-install-recommends {shlex.join(step.words)}; "
                "apt-get clean; rm -rf /usr/sbin/policy-rc.d /var/lib/apt/lists/*"
            )
            return _needing("apt-get", ["/bin/sh", "-ec", script])
        case "copy":  # Inside the image, so that its links lead where they will in the guest.
            script = 'b=/.build/busybox; $b mkdir -p "$2"; $b cp -aT /.build/source "$1"'
            destination = _copy_destination(step)
            return ["/.build/busybox", "sh", "-ec", script, "sh", destination, posixpath.dirname(destination)]
        case _:
            script = '[ -e /bin/sh ] && exec /bin/sh -c "$1"; exec /.build/busybox sh -c "$1"'
            return ["/.build/busybox", "sh", "-c", script, "sh", *step.words]


def _needing(program: str, command: list[str]) -> list[str]:
    script = 'command -v "$0" >/dev/null && exec "$@"; echo "the image has no $0; add it, or use .run(...)"; exit 1'
    return ["/.build/busybox", "sh", "-c", script, program, *command]


def _environment(step: Step, *, trusting: bool) -> dict[str, str]:
    """A step reaches package indexes the way the host does."""
    environment = {
        "PIP_BREAK_SYSTEM_PACKAGES": "1",
        "DEBIAN_FRONTEND": "noninteractive",
        **{key: os.environ[key] for key in _PROXY_VARIABLES if key in os.environ},
    }
    if trusting:
        environment |= dict.fromkeys(["PIP_CERT", "SSL_CERT_FILE"], _CERTIFICATES)
    if step.kind in ("pip", "run"):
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
