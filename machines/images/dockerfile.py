"""Builds a Dockerfile with buildah."""

import os
import re
import shutil
import tomllib
from pathlib import Path

from boxwood.actors.errors import StartFailed
from boxwood.actors.image import Step, describe
from boxwood.machines import requirements
from boxwood.machines.cache import folders
from boxwood.machines.cache.workspace import Workspace
from boxwood.machines.images import build_context, oci
from boxwood.machines.subprocesses import tools

MAX_FILE_BYTES = 1024 * 1024

_SCRIPT = Path(__file__).with_name("dockerfile.sh")
_REGISTRIES_FILES = ("~/.config/containers/registries.conf", "/etc/containers/registries.conf")
_LOCAL_IMAGE = re.compile(r"(?:FROM\s+(?:--\S+\s+)*|from=)(?:oci|oci-archive|docker-archive):([^:,\s]+)", re.IGNORECASE)


def base(workspace: Workspace, step: Step) -> Path:
    """It is cached by the Dockerfile's text, the files that it copies, and the local images that it starts from."""
    what = describe((step,))
    path, *given = (Path(word).expanduser().absolute() for word in step.words)
    path = path / "Dockerfile" if path.is_dir() else path
    context = (given[0] if given else path.parent).resolve()
    try:
        text = _read(path)
        if not context.is_dir():
            raise ValueError(f"its context, {context}, is not a folder")
        ignore_files = (Path(f"{path}.dockerignore"), context / ".dockerignore")
        ignored = next((_read(each) for each in ignore_files if each.exists()), "")
        copied = folders.content_digest(context, build_context.files(context, text, ignored))
        parents = [oci.content(context / place) for place in _LOCAL_IMAGE.findall(text) if (context / place).exists()]
    except OSError as error:
        raise StartFailed(f"{what} cannot read {error.filename}: {error.strerror}") from None
    except ValueError as error:
        raise StartFailed(f"{what}: {error}") from None

    def build(folder: Path) -> None:
        requirements.insist(requirements.for_dockerfile(), "a Dockerfile cannot be built")
        environment = workspace.build_environment()
        kit = Path(environment["TMPDIR"], "kit")
        kit.mkdir(0o700)
        for name, content in [("Dockerfile", text), ("ignore", ignored), ("registries", registries(text))]:
            (kit / name).write_bytes(os.fsencode(content))
        command = ["bash", str(_SCRIPT), str(context), f"dir:{kit}/built", f"--file={kit}/Dockerfile"]
        command += [f"--ignorefile={kit}/ignore", f"--registries-conf={kit}/registries"]
        try:
            tools.run(f"building {what}", command, env=environment)
            oci.unpack(workspace, f"dir:{kit}/built", folder, what)
        finally:
            shutil.rmtree(kit)

    key = folders.digest("dockerfile", os.fsencode(text), copied, parents)
    return folders.cached(workspace, "images", key, what, build)


def _read(path: Path) -> str:
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        text = file.read(MAX_FILE_BYTES + 1)
    if len(text) > MAX_FILE_BYTES or "\0" in text:
        raise ValueError(f"{path} must be text in UTF-8, of at most {MAX_FILE_BYTES // 1024} KiB")
    return text


def registries(dockerfile: str) -> str:
    """The host's settings for registries, with Docker's defaults where they say nothing.

    Those are that a short name is on Docker Hub, and that a registry on loopback needs no certificate.
    """
    places = (os.environ.get("CONTAINERS_REGISTRIES_CONF", ""), *_REGISTRIES_FILES)
    path = next(filter(Path.is_file, (Path(each).expanduser() for each in places)), Path(os.devnull))
    try:
        settings = tomllib.loads(text := path.read_text())
    except (OSError, ValueError) as error:
        raise StartFailed(f"cannot read {path}: {error}") from None
    if "unqualified-search-registries" not in settings:
        text = f'unqualified-search-registries = ["docker.io"]\n{text}'
    loopback = set(re.findall(rf"(?<=[\s=])({oci.LOOPBACK}(?::\d+)?)/", dockerfile))
    unlisted = sorted(loopback - {each.get("location") for each in settings.get("registry", [])})
    return text + "".join(f'\n[[registry]]\nlocation = "{address}"\ninsecure = true\n' for address in unlisted)
