"""What is on a box's disk."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from typing import Literal

from boxwood.actors import checks

_APT_NAME = re.compile(r"[a-z0-9][a-z0-9+.-]+(=[\w.+:~-]+)?")


@dataclass(frozen=True)
class Step:
    kind: Literal["debian", "oci", "dockerfile", "apt", "pip", "copy", "run", "use_config"]
    words: tuple[str, ...] = ()

    def __str__(self) -> str:
        arguments = [word if self.kind == "use_config" else repr(word) for word in self.words]
        if self.kind == "dockerfile":
            arguments[1:] = [f"context={each}" for each in arguments[1:]]
        return f".{self.kind}({', '.join(arguments)})"


USE_CONFIG = Step("use_config", ("True",))


@dataclass(frozen=True, repr=False)
class Image:
    """A recipe for a disk. Begin with `Image.debian`, `Image.oci` or `Image.dockerfile`; each method gives a new image.

    Nothing is built until a box needs it, and each step is cached. Steps run on the host, in a
    chroot with the host's network, so they must be trusted.
    """

    _steps: tuple[Step, ...]

    @classmethod
    def debian(cls) -> Image:
        """A minimal Debian with Python and pip."""
        return cls((Step("debian"),))

    @classmethod
    def oci(cls, reference: str | os.PathLike[str]) -> Image:
        """A container image: a name in a registry, or the path of an OCI layout or a `docker save` archive."""
        text = checks.path("reference", reference)
        return cls((Step("oci", (text if isinstance(reference, str) else os.path.join(".", text),)),))

    @classmethod
    def dockerfile(cls, path: str | os.PathLike[str], *, context: str | os.PathLike[str] | None = None) -> Image:
        """What a Dockerfile builds. `path` may be its folder, which is also the default `context`."""
        words = (checks.path("path", path), *(() if context is None else (checks.path("context", context),)))
        return cls((Step("dockerfile", words),))

    def use_config(self, use: bool = True) -> Image:
        """Whether commands and file calls take the container image's `WORKDIR` and `USER` as their defaults.

        Unless this says otherwise they do, except on an `Image.oci` that has Python 3.11 or later.
        """
        checks.instance("use", use, bool)
        return self._then(Step("use_config", (str(use),)))

    def apt(self, *names: str) -> Image:
        """Add Debian packages."""
        for name in names:
            if not _APT_NAME.fullmatch(checks.name("an apt package", name)):
                raise ValueError(f"{name!r} is not the name of a Debian package; give one name per argument")
        return self._then(Step("apt", names))

    def pip(self, *requirements: str) -> Image:
        """Add Python packages, given as pip's requirement specifiers."""
        for requirement in requirements:
            if checks.name("a pip requirement", requirement).startswith("-"):
                raise ValueError(f"{requirement!r} is an option, not a pip requirement")
        return self._then(Step("pip", requirements))

    def copy(self, src: str | os.PathLike[str], dest: str) -> Image:
        """Copy a file or folder of the host to `dest`. A `dest` that ends in / is a folder to put it in."""
        if not checks.path("dest", dest).startswith("/"):
            raise ValueError(f"dest must be an absolute path, not {dest!r}")
        return self._then(Step("copy", (checks.path("src", src), os.fspath(dest))))

    def run(self, command: str) -> Image:
        """Run a shell command as root."""
        checks.instance("command", command, str)
        return self._then(Step("run", (checks.path("command", command),)))

    def _then(self, step: Step) -> Image:
        if not step.words:
            raise ValueError(f"Image.{step.kind}() needs at least one package")
        return Image((*self._steps, step))

    def __repr__(self) -> str:
        return describe(self._steps)


def steps_of(image: Image) -> tuple[Step, ...]:
    return image._steps


def describe(steps: tuple[Step, ...]) -> str:
    return "Image" + "".join(map(str, steps))
