"""`boxwood serve`."""

import functools
import os
import secrets
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

import boxwood
from boxwood.cli import machine_flags, trees

app = typer.Typer()


@app.command()
def serve(
    file: Annotated[str | None, typer.Argument(help="A TOML file with a machine for each [templates.NAME].")] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 3000,
    host: Annotated[str, typer.Option(help="The address to listen on. Traffic is not encrypted.")] = "127.0.0.1",
    allow: machine_flags.Allow = None,
    max_sandboxes: Annotated[int, typer.Option(min=1, help="How many may run at once.")] = 50,
    lazy: Annotated[bool, typer.Option("--lazy", help="Build each template only when a client asks for it.")] = False,
    name: Annotated[str, typer.Option(help="The tree's name. Each has its own sandboxes.")] = "e2b",
    state_dir: trees.StateDir = None,
    cluster: trees.Cluster = None,
    log_json: trees.LogJson = False,
    metrics: trees.Metrics = None,
) -> None:
    """Serve sandboxes to E2B's SDKs. The key is BOXWOOD_API_KEY, or else is made and printed."""
    from boxwood.cli import console_log, systemd
    from boxwood.machines.cache import home
    from boxwood.supervisors.declaring.toml_tree import read_as
    from boxwood.supervisors.system import run as running
    from boxwood.web.listening import listen

    try:
        from boxwood.e2b import server, templates
    except ModuleNotFoundError as error:
        raise boxwood.BoxwoodError(f"serve needs {error.name}: install the extra `serve`") from None
    from boxwood.e2b.errors import log
    from boxwood.e2b.sandboxes import boxes
    from boxwood.e2b.sandboxes.records import Store

    if not templates.NAME.fullmatch(name):
        raise typer.BadParameter("a name has only letters, digits, '.', '_' and '-'", param_hint="--name")
    declared = read_as(file, templates.TemplateFile) if file else templates.TemplateFile()
    try:
        machines = templates.all_templates(declared, allow or ())
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--allow") from None
    given_key = os.environ.pop("BOXWOOD_API_KEY", "").strip()
    key = given_key or f"e2b_{secrets.token_hex(20)}"
    folder = Path(state_dir).expanduser().absolute() if state_dir else home.state_dir()
    notifier = systemd.Notifier()
    console_log.install(json=log_json)

    def attend(system: boxwood.System) -> None:
        if not lazy:
            boxes.prepare(system, templates.BASE, machines[templates.BASE])
        url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        shown_key = "$BOXWOOD_API_KEY" if given_key else key
        exports = f"export E2B_API_URL={url} E2B_SANDBOX_URL={url} E2B_API_KEY={shown_key}"
        typer.echo(f"Serving E2B's protocol. For its SDKs:\n{exports}", err=log_json)
        for template in () if lazy else [each for each in machines if each != templates.BASE]:
            try:
                boxes.prepare(system, template, machines[template])
            except boxwood.StartFailed as error:
                log.warning("the template %s does not start: %s", template, error)

    with listen(host, port) as listener, closing(Store(folder, name)) as store:
        try:
            tree = server.tree(name, server.Settings(listener, key, store, machines, max_sandboxes))
        except ValueError as error:
            raise typer.BadParameter(str(error), param_hint="--name") from None
        begin = functools.partial(boxwood.start, tree, state_dir=folder, cluster=cluster, metrics=metrics)
        raise typer.Exit(running.run(begin, notifier.send, attend))
