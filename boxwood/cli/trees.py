"""The commands that take a declared tree."""

import enum
import functools
import io
import sys
from typing import Annotated

import typer

from boxwood.transport.text import printable

app = typer.Typer()


class _Isolation(enum.StrEnum):
    vm = "vm"
    process = "process"


_Target = Annotated[str, typer.Argument(help="tree.toml, app.py, app.py:tree or package.module:tree")]
_IsolationOption = Annotated[
    _Isolation, typer.Option(help="'process' runs boxes as plain child processes, which is no sandbox.")
]
StateDir = Annotated[str | None, typer.Option(help="Where checkpoints and snapshots are kept.")]


def _endpoint(text: str | None) -> str | None:
    if text is not None:
        from boxwood.supervisors.observing.metrics import endpoint

        try:
            endpoint(text)
        except ValueError as error:
            raise typer.BadParameter(str(error)) from None
    return text


Cluster = Annotated[str | None, typer.Option(help="Place boxes on the Ray cluster at this address.")]
LogJson = Annotated[bool, typer.Option("--log-json", help="Write the log as one JSON object to a line.")]
Metrics = Annotated[
    str | None, typer.Option(metavar="[HOST:]PORT", callback=_endpoint, help="Serve metrics for Prometheus there.")
]


@app.command()
def run(
    target: _Target,
    isolation: _IsolationOption = _Isolation.vm,
    state_dir: StateDir = None,
    cluster: Cluster = None,
    reload: Annotated[bool, typer.Option("--reload", help="Restart the actors whose source is edited.")] = False,
    log_json: LogJson = False,
    metrics: Metrics = None,
) -> None:
    """Run a tree until it ends, or until SIGINT or SIGTERM."""
    from boxwood.cli import console_log, systemd
    from boxwood.supervisors.declaring.target import load_tree, tree_file
    from boxwood.supervisors.system import run as running
    from boxwood.supervisors.system.system import start

    notifier = systemd.Notifier()
    tree = load_tree(target)
    console_log.install(json=log_json)
    attend = None
    if reload:
        from boxwood.supervisors.declaring.check import Checker
        from boxwood.supervisors.declaring.reloader import Reloader

        attend = Reloader(tree, tree_file(target), lambda: Checker(isolation.value, state_dir)).attend
    begin = functools.partial(
        start, tree, isolation=isolation.value, state_dir=state_dir, cluster=cluster, metrics=metrics
    )
    raise typer.Exit(running.run(begin, notifier.send, attend))


@app.command()
def check(target: _Target, isolation: _IsolationOption = _Isolation.vm, state_dir: StateDir = None) -> None:
    """Say what would keep a tree from starting, without starting it."""
    from boxwood.supervisors.declarations import workers
    from boxwood.supervisors.declaring.check import Checker
    from boxwood.supervisors.declaring.target import load_tree

    tree = load_tree(target)
    problems = Checker(isolation.value, state_dir).problems(tree)
    for problem in problems:
        print(printable(f"boxwood: {target}: {problem}"), file=sys.stderr)
    if problems:
        raise typer.Exit(1)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    print(printable(f"{target} is ready to run: {', '.join(each.name for each in workers(tree)) or 'no children'}"))
