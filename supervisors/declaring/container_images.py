"""Reads the text that names a container image, in TOML and on the command line."""

import re
from pathlib import Path

from boxwood.actors.image import Image, Step

_ARCHIVES = (".tar", ".tar.gz", ".tgz")
_DOCKERFILE = re.compile(r"(.+\.)?(Dockerfile|Containerfile)(\..+)?|.+\.dockerfile")


def named(reference: str) -> Image:
    """What `Image.oci` takes, or else a Dockerfile or its folder."""
    path = Path(reference).expanduser()
    is_context = split(reference)[1] and (path / "Dockerfile").exists() and not (path / "oci-layout").exists()
    is_file = _DOCKERFILE.fullmatch(path.name) and not reference.endswith(_ARCHIVES) and ":" not in path.name
    return Image.dockerfile(reference) if is_context or is_file else Image.oci(reference)


def paths(step: Step) -> list[str]:
    """The files and folders of the host that a step names."""
    match step.kind:
        case "copy":
            return [step.words[0]]
        case "dockerfile":
            return list(step.words)
        case "oci":
            return list(filter(None, [split(step.words[0])[1]]))
        case _:
            return []


def split(reference: str) -> tuple[str, str, str]:
    """What is before the path, the path, and what is after it. A name in a registry has an empty path."""
    if local := re.fullmatch(r"((?:oci|oci-archive|docker-archive):)([^:]+)(.*)", reference):
        return local[1], local[2], local[3]
    if reference.startswith(("/", ".", "~")) or reference.endswith(_ARCHIVES):
        return "", reference, ""
    return reference, "", ""
