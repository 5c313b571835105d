"""What is on a box's disk."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal

from boxwood.actors import checks

_APT_NAME = re.compile(r"[a-z0-9][a-z0-9+.-]+(=[\w.+:~-]+)?")


@dataclass(frozen=True)
class Step:
    kind: Literal["apt", "pip"]
    words: tuple[str, ...]

    def __str__(self) -> str:
        return f".{self.kind}({', '.join(map(repr, self.words))})"


@dataclass(frozen=True, repr=False)
class Image:
    """A recipe for a disk. Begin with `Image.debian()`; each method gives a new image.

    Nothing is built until a box needs it, and each step is cached.
    """

    _steps: tuple[Step, ...]

    @classmethod
    def debian(cls) -> Image:
        """A minimal Debian with Python and pip."""
        return cls(())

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

    def _then(self, step: Step) -> Image:
        if not step.words:
            raise ValueError(f"Image.{step.kind}() needs at least one package")
        return Image((*self._steps, step))

    def __repr__(self) -> str:
        return "Image.debian()" + "".join(map(str, self._steps))


def steps_of(image: Image) -> tuple[Step, ...]:
    return image._steps
