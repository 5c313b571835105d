"""`boxwood exec` and `boxwood shell`."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import boxwood
from boxwood.cli import completion
from boxwood.cli.live import SystemOption

if TYPE_CHECKING:
    from boxwood import Machine, Mount
    from boxwood.cli.terminal import Start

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
_Box = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help="A box of a running system, and not a fresh VM.", autocompletion=completion.boxes
    ),
]
_FOR_A_FRESH_VM = ("image", "apt", "pip", "memory_mib", "mount", "allow")


@app.command("exec", context_settings={"allow_interspersed_args": False})
def execute(
    context: typer.Context,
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
    box: _Box = None,
    system: SystemOption = None,
) -> None:
    """Run a command in a fresh VM or a running box.

    Boxwood exits with the command's status.
    """
    from boxwood.cli import terminal

    machine = _machine(image, apt, pip, memory_mib, mount, allow, env)
    with _entered(context, machine, box, system) as start:
        status = terminal.run(start, command, cwd=cwd or None, user=user or None, timeout=timeout)
    raise typer.Exit(status)


@app.command()
def shell(
    context: typer.Context,
    image: _Image = None,
    apt: _Apt = None,
    pip: _Pip = None,
    memory_mib: _Memory = 256,
    mount: _Mounts = None,
    allow: _Allow = None,
    env: _Env = None,
    cwd: _Cwd = None,
    user: _User = None,
    box: _Box = None,
    system: SystemOption = None,
) -> None:
    """Open a shell in a fresh VM or a running box.

    A fresh VM is destroyed when you leave.
    """
    from boxwood.cli import terminal

    machine = _machine(image, apt, pip, memory_mib, mount, allow, env)
    with _entered(context, machine, box, system) as start:
        status = terminal.shell(start, cwd=cwd or None, user=user or None)
    raise typer.Exit(status)


@contextmanager
def _entered(context: typer.Context, machine: Machine, box: str | None, system: str | None) -> Iterator[Start]:
    from boxwood.actors.box_ref import start_command
    from boxwood.cli.remote_job import RemoteJob
    from boxwood.supervisors.control import client, protocol

    if box is None:
        if system is not None:
            raise typer.BadParameter("--system needs --box, to say which of its boxes")
        with boxwood.sandbox(machine) as fresh:
            yield functools.partial(start_command, fresh)
        return
    for name in _FOR_A_FRESH_VM:
        if (source := context.get_parameter_source(name)) and source.name != "DEFAULT":
            raise typer.BadParameter(f"--{name.replace('_', '-')} is for a fresh VM, and cannot go with --box")
    with client.choose(system).connect() as connection:

        def start(command: list[str], env: dict[str, str] | None = None, **options: Any) -> RemoteJob:
            return RemoteJob(connection, protocol.Exec(box, command, {**(machine.env or {}), **(env or {})}, **options))

        yield start


def _machine(
    reference: str | None,
    apt: list[str] | None,
    pip: list[str] | None,
    memory_mib: int,
    mounts: list[str] | None,
    allow: list[str] | None,
    env: list[str] | None,
) -> Machine:
    from boxwood import Image, Machine, Network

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
    return boxwood.Mount(Path(host), guest, read_only=not text.endswith(":rw"))
