"""The flags that describe a fresh VM, for each command that starts one."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import boxwood

if TYPE_CHECKING:
    from boxwood import Machine, Mount

Image = Annotated[str | None, typer.Option(help="A container image or a Dockerfile, in place of Debian.")]
Apt = Annotated[list[str] | None, typer.Option(help="A Debian package to add. May be repeated.")]
Pip = Annotated[list[str] | None, typer.Option(help="A Python package to add. May be repeated.")]
Memory = Annotated[int, typer.Option(help="The VM's memory.")]
Mounts = Annotated[list[str] | None, typer.Option(metavar="HOST:GUEST[:rw]", help="A folder to show. May be repeated.")]
Allow = Annotated[list[str] | None, typer.Option(metavar="HOST", help="A host that it may reach. May be repeated.")]
Env = Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="A variable to set. May be repeated.")]
User = Annotated[str | None, typer.Option(help="The user to run as: a name, a number or UID:GID.")]


def machine(
    reference: str | None,
    apt: list[str] | None,
    pip: list[str] | None,
    memory_mib: int,
    mounts: list[str] | None,
    allow: list[str] | None,
    env: list[str] | None,
    user: str | None = None,
) -> Machine:
    """Raises `typer.BadParameter`."""
    from boxwood.supervisors.declaring import container_images

    try:
        image = container_images.named(reference) if reference else boxwood.Image.debian()
        image = image.apt(*apt) if apt else image
        if bare := [each for each in env or () if "=" not in each]:
            raise ValueError(f"--env takes NAME=VALUE, not {bare[0]!r}")
        return boxwood.Machine(
            image=image.pip(*pip) if pip else image,
            memory_mib=memory_mib,
            mounts=[_mount(each) for each in mounts or ()],
            network=boxwood.Network(allow=allow or ()),
            env=dict(each.partition("=")[::2] for each in env or ()),
            user=user or None,
        )
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def _mount(text: str) -> Mount:
    host, _, guest = text.removesuffix(":rw").removesuffix(":ro").rpartition(":")
    if not host:
        raise ValueError(f"--mount takes HOST:GUEST or HOST:GUEST:rw, not {text!r}")
    return boxwood.Mount(Path(host), guest, read_only=not text.endswith(":rw"))
