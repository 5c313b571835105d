"""The `boxwood` command. Each subcommand imports what it needs, so that `--help` is quick."""

import gc
import sys
from typing import Annotated

import typer

from boxwood.actors.errors import BoxwoodError, GaveUp
from boxwood.cli import images, live, mcp, sandboxes, serve, snapshots, trees
from boxwood.cli.desktop.commands import app as desktop_app
from boxwood.cli.history.commands import app as history_app
from boxwood.transport.text import printable

app = typer.Typer(
    help="Supervised actors, each in its own virtual machine.",
    no_args_is_help=True,
    rich_markup_mode=None,  # Importing Rich would double the time of `--help`.
    pretty_exceptions_enable=False,
)
app.add_typer(trees.app)
app.add_typer(live.app)
app.add_typer(sandboxes.app)
app.add_typer(mcp.app)
app.add_typer(serve.app)
app.add_typer(images.app, name="images")
app.add_typer(snapshots.app, name="snapshots")
app.add_typer(history_app, name="history")
app.add_typer(desktop_app, name="desktop")


@app.command()
def doctor(
    boot: Annotated[bool, typer.Option(help="Also build the default image if need be, and try a box.")] = False,
) -> None:
    """Say what this host lacks for VMs, and how to install it."""
    from boxwood.cli.doctor import examine

    raise typer.Exit(0 if examine(boot=boot) else 1)


def main() -> None:
    gc.freeze()  # Or the exit spends a sixth of a short command collecting what was imported.
    try:
        app(prog_name="boxwood")
    except GaveUp:
        sys.exit(1)  # The log has just said why.
    except BoxwoodError as error:
        sys.exit(f"boxwood: {printable(str(error))}")
