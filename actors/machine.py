"""The virtual machine that a box runs in."""

import itertools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from boxwood.actors import checks
from boxwood.actors.access import Mount, Network, Secret
from boxwood.actors.image import Image
from boxwood.actors.snapshot import Snapshot, id_of

MIN_MEMORY_MIB = 128
MIN_DISK_MIB = 512
MAX_CPUS = 64

# What useradd takes for a name, or else a number.
_ACCOUNT = r"([A-Za-z_][A-Za-z0-9_.-]{0,31}|[0-9]{1,9})"


@dataclass(frozen=True, kw_only=True)
class Machine:
    """The size and contents of a box's VM. By default it has no network and sees no host files.

    `source` names the files and folders of `.py` files to send to the guest, in place of the
    local modules that Boxwood would find by following the imports of the box's module.
    With `snapshot`, the box starts and restarts from that, and has its image and its size.
    `user` is whom commands and file calls run as, unless they say otherwise. The account is made if it is missing.
    """

    image: Image = field(default_factory=Image.debian)
    memory_mib: int = 256
    cpus: int = 1
    disk_mib: int = 2048
    env: Mapping[str, str] | None = field(default=None, hash=False, repr=False)
    network: Network | None = None
    mounts: Sequence[Mount] = ()
    secrets: Sequence[Secret] = ()
    source: Sequence[str | os.PathLike[str]] | None = None
    snapshot: Snapshot | str | None = None
    user: str | int | None = None

    def __post_init__(self) -> None:
        checks.instance("image", self.image, Image)
        checks.count("memory_mib", self.memory_mib, minimum=MIN_MEMORY_MIB)
        checks.count("cpus", self.cpus, minimum=1, maximum=MAX_CPUS)
        checks.count("disk_mib", self.disk_mib, minimum=MIN_DISK_MIB)
        if self.env is not None:
            object.__setattr__(self, "env", checks.environment(self.env))
        if self.network is not None:
            checks.instance("network", self.network, Network)
        for option, kind in (("mounts", Mount), ("secrets", Secret)):
            object.__setattr__(self, option, checks.sequence(option, getattr(self, option)))
            for each in getattr(self, option):
                if not isinstance(each, kind):  # Its repr is left out: it may be a secret's value.
                    raise TypeError(f"{option} must hold {kind.__name__} values, not a {type(each).__name__}")
        for first, second in itertools.permutations(self.mounts, 2):
            if f"{first.guest_path}/".startswith(f"{second.guest_path}/"):
                raise ValueError(f"mounts cannot overlap, as {first.guest_path} and {second.guest_path} do")
        names = [*(self.env or ()), *(secret.name for secret in self.secrets)]
        if twice := [secret.name for secret in self.secrets if names.count(secret.name) > 1]:
            raise ValueError(f"{twice[0]} is given twice among env and secrets")
        if self.source is not None:
            paths = checks.sequence("source", self.source)
            object.__setattr__(self, "source", tuple(checks.path("a path in source", path) for path in paths))
        if self.snapshot is not None:
            object.__setattr__(self, "snapshot", id_of(self.snapshot))
        if self.user is not None and not re.fullmatch(f"{_ACCOUNT}(:{_ACCOUNT})?", str(checks.user("user", self.user))):
            raise ValueError(f"user must be a number, uid:gid, or up to 32 letters, digits and _.-, not {self.user!r}")
