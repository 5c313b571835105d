"""`boxwood exec` and `boxwood shell`."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

import boxwood
from boxwood.cli import completion, machine_flags
from boxwood.cli.live import SystemOption

if TYPE_CHECKING:
    from boxwood import Machine
    from boxwood.cli.terminal import Start

app = typer.Typer()

_Cwd = Annotated[str | None, typer.Option(help="The folder to start in.")]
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
    image: machine_flags.Image = None,
    apt: machine_flags.Apt = None,
    pip: machine_flags.Pip = None,
    memory_mib: machine_flags.Memory = 256,
    mount: machine_flags.Mounts = None,
    allow: machine_flags.Allow = None,
    env: machine_flags.Env = None,
    cwd: _Cwd = None,
    user: machine_flags.User = None,
    timeout: Annotated[float | None, typer.Option(min=0.001, help="Seconds after which it is killed.")] = None,
    box: _Box = None,
    system: SystemOption = None,
) -> None:
    """Run a command in a fresh VM or a running box.

    Boxwood exits with the command's status.
    """
    from boxwood.cli import terminal

    machine = machine_flags.machine(image, apt, pip, memory_mib, mount, allow, env)
    with _entered(context, machine, box, system) as start:
        status = terminal.run(start, command, cwd=cwd or None, user=user or None, timeout=timeout)
    raise typer.Exit(status)


@app.command()
def shell(
    context: typer.Context,
    image: machine_flags.Image = None,
    apt: machine_flags.Apt = None,
    pip: machine_flags.Pip = None,
    memory_mib: machine_flags.Memory = 256,
    mount: machine_flags.Mounts = None,
    allow: machine_flags.Allow = None,
    env: machine_flags.Env = None,
    cwd: _Cwd = None,
    user: machine_flags.User = None,
    box: _Box = None,
    system: SystemOption = None,
) -> None:
    """Open a shell in a fresh VM or a running box.

    A fresh VM is destroyed when you leave.
    """
    from boxwood.cli import terminal

    machine = machine_flags.machine(image, apt, pip, memory_mib, mount, allow, env)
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
