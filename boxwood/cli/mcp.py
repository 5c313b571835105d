"""`boxwood mcp`."""

import dataclasses
import os
import secrets
from typing import Annotated

import typer

import boxwood
from boxwood.cli import machine_flags, trees

app = typer.Typer()


@app.command()
def mcp(
    target: Annotated[
        str | None, typer.Argument(help="A tree, as for `boxwood run`, whose exposed methods become tools too.")
    ] = None,
    image: machine_flags.Image = None,
    apt: machine_flags.Apt = None,
    pip: machine_flags.Pip = None,
    memory_mib: machine_flags.Memory = 512,
    mount: machine_flags.Mounts = None,
    allow: machine_flags.Allow = None,
    env: machine_flags.Env = None,
    cwd: Annotated[str | None, typer.Option(help="The sandbox's working folder.")] = None,
    user: machine_flags.User = None,
    timeout: Annotated[float, typer.Option(min=0.001, max=1_000_000, help="Seconds that a call may take.")] = 300,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Serve HTTP there, and not stdio. 0 takes any that is free.")
    ] = None,
    host: Annotated[
        str | None, typer.Option(help="With --port, an address other than 127.0.0.1. Traffic is not encrypted.")
    ] = None,
    state_dir: trees.StateDir = None,
) -> None:
    """Serve a sandbox as tools to an MCP client.

    Over HTTP, the token is BOXWOOD_API_KEY, or else is made and printed.
    """
    from boxwood.agents.interpreter import IMAGE
    from boxwood.cli import console_log
    from boxwood.supervisors.declaring.target import load_tree
    from boxwood.web.listening import listen

    try:
        from boxwood.mcp import program, transports
    except ImportError as error:
        raise boxwood.BoxwoodError(f"mcp needs the extra `mcp`, as in pip install '.[mcp]': {error}") from None

    if host and port is None:
        raise typer.BadParameter("--host needs --port")
    machine = machine_flags.machine(image, apt, pip, memory_mib, mount, allow, env, user)
    if not image:  # Asking for one more package should not take matplotlib away.
        with_apt = IMAGE.apt(*apt) if apt else IMAGE
        machine = dataclasses.replace(machine, image=with_apt.pip(*pip) if pip else with_apt)
    if port is None:
        transport = transports.stdio()
    else:
        listener, given = listen(host or "127.0.0.1", port), os.environ.pop("BOXWOOD_API_KEY", "").strip()
        token = given or secrets.token_urlsafe(24)
        transport = transports.http(listener, token)
        address, port = listener.getsockname()[:2]
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/mcp"
        typer.echo(f"Serving MCP at {url} with the token {'$BOXWOOD_API_KEY' if given else token}", err=True)
    tree = load_tree(target) if target else None
    console_log.install()
    program.run(program.Settings(machine, cwd or None, timeout, tree, state_dir), transport)
