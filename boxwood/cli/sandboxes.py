"""`boxwood exec` and `boxwood shell`."""

from pathlib import Path
from typing import Annotated

import typer

import boxwood
from boxwood import Image, Machine, Mount, Network

app = typer.Typer()

_Image = Annotated[str | None, typer.Option(help="A container image, in place of Debian.")]
_Apt = Annotated[list[str] | None, typer.Option(help="A Debian package to add. May be repeated.")]
_Pip = Annotated[list[str] | None, typer.Option(help="A Python package to add. May be repeated.")]
_Memory = Annotated[int, typer.Option(help="The VM's memory.")]
_Mounts = Annotated[
    list[str] | None, typer.Option(metavar="HOST:GUEST[:rw]", help="A folder to show. May be repeated.")
]
_Allow = Annotated[list[str] | None, typer.Option(metavar="HOST", help="A host that it may reach. May be repeated.")]
_Env = Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="A variable to set. May be repeated.")]
_Cwd = Annotated[str | None, typer.Option(help="The folder to start in.")]
_User = Annotated[str | None, typer.Option(help="The user to run as.")]


@app.command("exec", context_settings={"allow_interspersed_args": False})
def execute(
    command: Annotated[list[str], typer.Argument(help="After --, the command and its arguments.")],
    image: _Image = None,
    apt: _Apt = None,
    pip: _Pip = None,
    memory_mib: _Memory = 256,
    mount: _Mounts = None,
    allow: _Allow = None,
    env: _Env = None,
    cwd: _Cwd = None,
    user: _User = None,
    timeout: Annotated[float | None, typer.Option(min=0.001, help="Seconds after which it is killed.")] = None,
) -> None:
    """Run a command in a fresh VM, and exit with its status."""
    from boxwood.cli import terminal

    with boxwood.sandbox(_machine(image, apt, pip, memory_mib, mount, allow, env)) as box:
        status = terminal.run(box, command, cwd=cwd or None, user=user or None, timeout=timeout)
    raise typer.Exit(status)


@app.command()
def shell(
    image: _Image = None,
    apt: _Apt = None,
    pip: _Pip = None,
    memory_mib: _Memory = 256,
    mount: _Mounts = None,
    allow: _Allow = None,
    env: _Env = None,
    cwd: _Cwd = None,
    user: _User = None,
) -> None:
    """Open a shell in a fresh VM, which is destroyed when you leave."""
    from boxwood.cli import terminal

    with boxwood.sandbox(_machine(image, apt, pip, memory_mib, mount, allow, env)) as box:
        status = terminal.shell(box, cwd=cwd or None, user=user or None)
    raise typer.Exit(status)


def _machine(
    reference: str | None,
    apt: list[str] | None,
    pip: list[str] | None,
    memory_mib: int,
    mounts: list[str] | None,
    allow: list[str] | None,
    env: list[str] | None,
) -> Machine:
    try:
        image = Image.oci(reference) if reference else Image.debian()
        image = image.apt(*apt) if apt else image
        if bare := [each for each in env or () if "=" not in each]:
            raise ValueError(f"--env takes NAME=VALUE, not {bare[0]!r}")
        return Machine(
            image=image.pip(*pip) if pip else image,
            memory_mib=memory_mib,
            mounts=[_mount(each) for each in mounts or ()],
            network=Network(allow=allow or ()),
            env=dict(each.partition("=")[::2] for each in env or ()),
        )
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def _mount(text: str) -> Mount:
    host, _, guest = text.removesuffix(":rw").removesuffix(":ro").rpartition(":")
    if not host:
        raise ValueError(f"--mount takes HOST:GUEST or HOST:GUEST:rw, not {text!r}")
    return Mount(Path(host), guest, read_only=not text.endswith(":rw"))
