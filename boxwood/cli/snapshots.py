"""`boxwood snapshots`."""

from pathlib import Path
from typing import Annotated

import typer

import boxwood
from boxwood.transport.text import printable

app = typer.Typer(help="List the stored snapshots, or delete some.")

_StateDir = Annotated[Path | None, typer.Option(help="Where snapshots are kept.")]


@app.callback(invoke_without_command=True)
def show(context: typer.Context, state_dir: _StateDir = None) -> None:
    context.obj = state_dir
    if context.invoked_subcommand:
        return
    snapshots = list(boxwood.Snapshots(state_dir))
    print(f"{'id':16}  {'taken':16}  {'memory':>9}  box and image" if snapshots else "there are no snapshots")
    for each in snapshots:
        taken = f"{each.created.astimezone():%Y-%m-%d %H:%M}"
        print(f"{each.id}  {taken}  {each.memory_mib:5} MiB  {printable(each.box)}  {printable(each.image)}")


@app.command()
def delete(
    context: typer.Context,
    ids: Annotated[list[str], typer.Argument(help="The snapshots' ids.")],
    state_dir: _StateDir = None,
) -> None:
    """Delete snapshots, and free the space that only they used."""
    try:
        boxwood.Snapshots(state_dir or context.obj).delete(*ids)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
