"""The commands that take a declared tree."""

import enum
from typing import Annotated

import typer

app = typer.Typer()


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
    cluster: Annotated[str | None, typer.Option(help="Place boxes on the Ray cluster at this address.")] = None,
) -> None:
    """Run a tree until it ends, or until SIGINT or SIGTERM."""
    from boxwood.cli import console_log
    from boxwood.supervisors import run as running
    from boxwood.supervisors.target import load_tree

    tree = load_tree(target)
    console_log.install()
    raise typer.Exit(running.run(tree, isolation.value, state_dir, cluster))
