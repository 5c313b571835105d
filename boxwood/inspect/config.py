"""Turns the configuration of a task's sandbox into a `Machine`."""

from __future__ import annotations

import os
import tarfile
from pathlib import Path
from typing import Any

from inspect_ai.util import ComposeConfig, is_compose_yaml, is_dockerfile
from pydantic import BaseModel, PrivateAttr, TypeAdapter

import boxwood

#: For a task that gives no `Machine`. Tasks that were written for containers expect more than Boxwood's default.
DEFAULT_MEMORY_MIB = 1024


class MachineConfig(BaseModel, frozen=True):
    """A `Machine` as Inspect's log holds it: all but the values of its secrets.

    When a log is retried, each secret's value comes from the host's variable of the same name.
    """

    machine: dict[str, Any]
    _secret_values: dict[str, str] = PrivateAttr(default_factory=dict)

    def __init__(self, machine: boxwood.Machine | dict[str, Any]) -> None:
        if isinstance(machine, dict):
            super().__init__(machine=machine)
            return
        if not isinstance(machine, boxwood.Machine):
            raise TypeError(f"machine must be a Machine, not a {type(machine).__name__}")
        super().__init__(machine=TypeAdapter(Any).dump_python(machine, mode="json"))
        self._secret_values.update({secret.name: secret.value for secret in machine.secrets})

    def __hash__(self) -> int:
        return hash(repr(self.machine.get("image")))  # Inspect keeps configurations in sets.

    def _to_machine(self) -> boxwood.Machine:
        secrets = [{**each, "value": self._secret_value(each["name"])} for each in self.machine["secrets"]]
        return TypeAdapter(boxwood.Machine).validate_python({**self.machine, "secrets": secrets})

    def _secret_value(self, name: str) -> str:
        if value := self._secret_values.get(name) or os.environ.get(name):
            return value
        raise ValueError(f"a log does not hold the value of the secret {name}; set the variable {name} to it")


def from_log(fields: dict[str, Any]) -> MachineConfig:
    """`fields` are those of a `MachineConfig`, or of a `Machine` that was given as it is."""
    return MachineConfig(fields.get("machine", fields))


def machine_for(config: object) -> boxwood.Machine:
    if config is None:
        return boxwood.Machine(memory_mib=DEFAULT_MEMORY_MIB)
    if isinstance(config, ComposeConfig) or is_compose_yaml(config):
        raise ValueError(
            f"Boxwood does not run Compose files, such as {config if isinstance(config, str) else 'this task has'}. "
            'Name a Dockerfile, an image or a Machine, as in sandbox=("boxwood", "Dockerfile")'
        )
    if isinstance(config, str):
        return boxwood.Machine(image=_image(config), memory_mib=DEFAULT_MEMORY_MIB)
    if isinstance(config, MachineConfig):
        return config._to_machine()
    if not isinstance(config, boxwood.Machine):
        raise TypeError(
            "the configuration of a Boxwood sandbox is a Dockerfile's path, an image's name or a Machine, "
            f"not of the type {type(config).__name__}"
        )
    return config


def _image(text: str) -> boxwood.Image:
    """As under Docker, the image's `WORKDIR` and `USER` hold."""
    path = Path(text)
    is_recipe = is_dockerfile(text) or (path / "Dockerfile").is_file()
    if is_recipe or (path.is_file() and not tarfile.is_tarfile(path)):
        return boxwood.Image.dockerfile(text)
    return boxwood.Image.oci(text).use_config()
