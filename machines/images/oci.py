"""Fetches a container image with skopeo, and unpacks it with umoci."""

import json
import posixpath
import re
import shutil
import tarfile
from pathlib import Path
from typing import Any

import msgspec

from boxwood.actors.errors import StartFailed
from boxwood.actors.image import Step, describe
from boxwood.machines import requirements
from boxwood.machines.cache import folders
from boxwood.machines.cache.workspace import Workspace
from boxwood.machines.images import interpreter, rootfs
from boxwood.machines.subprocesses import tools

#: In an image's folder: its USER and WORKDIR.
DEFAULTS = "defaults.json"
LOOPBACK = r"(?:localhost|127(?:\.\d+){3})"

_LOCAL = re.compile(r"(oci|oci-archive|docker-archive):([^:]+)(:.*)?")
# skopeo refuses a name with both. Docker goes by the digest. A registry's port has a slash after it.
_TAG_BEFORE_DIGEST = re.compile(r":[^:/@]+(?=@)")


def base(workspace: Workspace, step: Step, *edition: str) -> Path:
    """A file or a layout is cached by its content, and a name in a registry by that name."""
    transport, path, suffix = _locate(step.words[0])

    def build(folder: Path) -> None:
        requirements.insist(requirements.for_oci(), "container images cannot be used")
        if path:
            (folder / "source").symlink_to(path)  # skopeo would split the real path at a colon.
        source = f"{transport}:{workspace.short(folder / 'source') if path else ''}{suffix}"
        unpack(workspace, source, folder, describe((step,)))
        (folder / "source").unlink(missing_ok=True)

    key = folders.digest(transport, path and content(path), suffix, *edition)
    return folders.cached(workspace, "images", key, describe((step,)), build)


def content(path: Path) -> str:
    """The digest of a layout or an archive."""
    return folders.content_digest(path / "index.json" if path.is_dir() else path)


def defaults(workspace: Workspace, first: Step, image: Path) -> dict[str, str]:
    """The USER and WORKDIR of a built image, whose first step is given."""
    if not (image / DEFAULTS).exists():  # An earlier release cached it, and did not keep them.
        image = base(workspace, first, DEFAULTS)
    return msgspec.json.decode((image / DEFAULTS).read_bytes(), type=dict[str, str])


def unpack(workspace: Workspace, source: str, folder: Path, what: str) -> None:
    """Fill an image's folder from `source`, which is a reference as skopeo takes it."""
    layout, packed = folder / "layout", folder / "layout.tar"
    command = ["skopeo", "--override-os=linux", "--override-arch=amd64", "copy", "--remove-signatures"]
    command += ["--dest-compress-format=gzip"]  # Debian 12's umoci cannot unpack zstd.
    command += ["--src-tls-verify=false"] if re.match(f"docker://{LOOPBACK}[:/]", source) else []
    command += [source, f"oci:{workspace.short(layout)}:image"]
    tools.run(f"fetching {what}", command, env=workspace.build_environment())
    config = _config(layout)
    if config.get("architecture", "amd64") != "amd64":
        raise StartFailed(f"{what} is for {config['architecture']!a}, and a box is amd64")
    _keep_settings(config.get("config") or {}, folder)
    with tarfile.open(packed, "w") as archive:
        archive.add(layout, ".")
    shutil.rmtree(layout)
    with (folder / rootfs.ARCHIVE).open("wb") as output:
        rootfs.run(workspace, f"unpacking {what}", packed, output, ["oci"])
    packed.unlink()


def _keep_settings(settings: dict[str, Any], folder: Path) -> None:
    variables = dict(each.partition("=")[::2] for each in settings.get("Env") or [])
    (folder / interpreter.ENVIRONMENT).write_text(json.dumps(variables))
    user, workdir = settings.get("User"), settings.get("WorkingDir")
    chosen = {"user": user, "folder": workdir and posixpath.normpath(posixpath.join("/", workdir))}
    (folder / DEFAULTS).write_text(json.dumps({name: value for name, value in chosen.items() if value}))


def _locate(reference: str) -> tuple[str, Path | None, str]:
    """skopeo's transport, the file or folder if it is local, and the rest of skopeo's reference."""
    if local := _LOCAL.fullmatch(reference):
        transport, place, suffix = local[1], local[2], local[3] or ""
    elif reference.startswith(("/", ".", "~")) or reference.endswith((".tar", ".tar.gz", ".tgz")):
        transport, place, suffix = "", reference, ""
    else:  # Never a folder that happens to have the image's name.
        return "docker", None, "//" + _TAG_BEFORE_DIGEST.sub("", reference.removeprefix("docker://"))
    path = Path(place).expanduser().absolute()
    if not path.exists():
        raise StartFailed(f"Image.oci({reference!r}): there is no file or folder {path}")
    if path.is_dir() and not (path / "index.json").is_file():
        raise StartFailed(f"Image.oci({reference!r}): the folder has no index.json, so it is not an OCI layout")
    return transport or ("oci" if path.is_dir() else _archive_transport(path)), path, suffix


def _archive_transport(path: Path) -> str:
    try:
        with tarfile.open(path) as archive:
            docker = any(member.name.removeprefix("./") == "manifest.json" for member in archive)
    except (tarfile.TarError, EOFError):
        raise StartFailed(f"{path} is not a whole tar archive, as `docker save` writes") from None
    return "docker-archive" if docker else "oci-archive"


def _config(layout: Path) -> Any:
    def blob(descriptor: Any) -> Any:
        return json.loads(layout.joinpath("blobs", *descriptor["digest"].split(":")).read_bytes())

    return blob(blob(json.loads((layout / "index.json").read_bytes())["manifests"][0])["config"])
