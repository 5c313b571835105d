"""The virtual machine that a box runs in."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from boxwood.actors import checks
from boxwood.actors.image import Image

MIN_MEMORY_MIB = 128
MIN_DISK_MIB = 512
MAX_CPUS = 64


@dataclass(frozen=True, kw_only=True)
class Machine:
    """The size and contents of a box's VM. It has no network and sees no host files.

    `source` names the files and folders of `.py` files to send to the guest, in place of the
    local modules that Boxwood would find by following the imports of the box's module.
    """

    image: Image = field(default_factory=Image.debian)
    memory_mib: int = 256
    cpus: int = 1
    disk_mib: int = 2048
    env: Mapping[str, str] | None = field(default=None, hash=False, repr=False)
    source: Sequence[str | os.PathLike[str]] | None = None

    def __post_init__(self) -> None:
        checks.instance("image", self.image, Image)
        checks.count("memory_mib", self.memory_mib, minimum=MIN_MEMORY_MIB)
        checks.count("cpus", self.cpus, minimum=1, maximum=MAX_CPUS)
        checks.count("disk_mib", self.disk_mib, minimum=MIN_DISK_MIB)
        if self.env is not None:
            checks.instance("env", self.env, Mapping)
            for key, value in self.env.items():
                if "=" in checks.name("a key of env", key):
                    raise ValueError(f"a key of env cannot contain '=', as {key!r} does")
                checks.instance(f"env[{key!r}]", value, str)
                if "\0" in value:
                    raise ValueError(f"env[{key!r}] cannot contain a NUL character")
            object.__setattr__(self, "env", dict(self.env))
        if self.source is not None:
            paths = checks.sequence("source", self.source)
            for path in paths:
                if not isinstance(path, str | os.PathLike):
                    raise TypeError(f"source must hold paths, not {path!r}")
            object.__setattr__(self, "source", paths)
