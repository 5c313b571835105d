"""The machines that clients ask for by name."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from boxwood import Image, Machine, Network
from boxwood.agents import interpreter

BASE = "base"
DEFAULT_USER = "user"
NAME = re.compile(r"[A-Za-z0-9][\w.-]{0,127}", re.ASCII)

_SUDO = f"echo '{DEFAULT_USER} ALL=(ALL) NOPASSWD: ALL' > /etc/sudoers.d/{DEFAULT_USER}"
_BUILT_IN = {
    BASE: Machine(image=Image.debian().apt("ca-certificates", "curl", "git", "sudo").run(_SUDO), memory_mib=512),
    "code-interpreter-v1": Machine(image=interpreter.IMAGE, memory_mib=512),
}


@dataclass(frozen=True)
class TemplateFile:
    """What the operator's TOML file holds."""

    templates: Mapping[str, Machine] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, machine in self.templates.items():
            if not NAME.fullmatch(name):
                raise ValueError(f"a template's name has only letters, digits, '.', '_' and '-', unlike {name!r}")
            if machine.network and machine.network.ports:
                raise ValueError(f"the template {name} cannot publish ports, since its sandboxes would share them")


def all_templates(file: TemplateFile, allow: Sequence[str]) -> dict[str, Machine]:
    """The built-in templates and the file's. Each has a user, and may also reach the hosts in `allow`."""
    return {
        name: dataclasses.replace(
            machine,
            user=DEFAULT_USER if machine.user is None else machine.user,
            network=Network(allow=[*(machine.network.allow if machine.network else ()), *allow]),
        )
        for name, machine in {**_BUILT_IN, **file.templates}.items()
    }
