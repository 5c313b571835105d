"""The `boxwood` command. Each subcommand imports what it needs, so that `--help` is quick."""

import enum
import sys
from typing import Annotated

import typer

from boxwood.actors.errors import BoxwoodError, GaveUp
from boxwood.cli import desktop, history, images, sandboxes, snapshots
from boxwood.transport.text import printable

app = typer.Typer(
    help="Supervised actors, each in its own virtual machine.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(sandboxes.app)
app.add_typer(images.app, name="images")
app.add_typer(snapshots.app, name="snapshots")
app.add_typer(history.app, name="history")
app.add_typer(desktop.app, name="desktop")


class _Isolation(enum.StrEnum):
    vm = "vm"
    process = "process"


@app.command()
def run(
    target: Annotated[str, typer.Argument(help="app.py, app.py:tree or package.module:tree")],
    isolation: Annotated[
        _Isolation, typer.Option(help="'process' runs boxes as plain child processes, which is no sandbox.")
    ] = _Isolation.vm,
    state_dir: Annotated[str | None, typer.Option(help="Where checkpoints and snapshots are kept.")] = None,
) -> None:
    """Run a tree until it ends, or until SIGINT or SIGTERM."""
    from boxwood.cli import console_log
    from boxwood.supervisors import run as running
    from boxwood.supervisors.target import load_tree

    tree = load_tree(target)
    console_log.install()
    raise typer.Exit(running.run(tree, isolation.value, state_dir))


@app.command()
def doctor(
    boot: Annotated[bool, typer.Option(help="Also build the default image if need be, and try a box.")] = False,
) -> None:
    """Say what this host lacks for running VMs, and the command that installs it."""
    from boxwood.cli.doctor import examine

    raise typer.Exit(0 if examine(boot=boot) else 1)


def main() -> None:
    try:
        app(prog_name="boxwood")
    except GaveUp:
        sys.exit(1)  # The log has just said why.
    except BoxwoodError as error:
        sys.exit(f"boxwood: {printable(str(error))}")
