"""The commands that reach a running system through its control socket."""

from __future__ import annotations

import codecs
import importlib.util
import io
import os
import sys
import time
from contextlib import closing
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from boxwood.actors.errors import BoxwoodError
from boxwood.cli import completion, listing
from boxwood.supervisors.control import protocol
from boxwood.transport.line import one_line

if TYPE_CHECKING:
    from boxwood.supervisors.control.client import Running

app = typer.Typer()

SystemOption = Annotated[
    str | None,
    typer.Option(
        "--system",
        "-s",
        metavar="SYSTEM",
        help="Its root's name, its process's id, or its own id. Needed when several are running.",
        autocompletion=completion.systems,
    ),
]
_Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
_JsonLines = Annotated[bool, typer.Option("--json", help="Print a JSON object on each line.")]
_Name = Annotated[str, typer.Argument(help="A name in the tree.", autocompletion=completion.names)]


@app.command()
def systems(json: _Json = False) -> None:
    """List your running systems."""
    from boxwood.supervisors.control import client

    found = client.running()
    if json:
        _show(listing.as_json([{"id": s.id, "tree": s.tree, "pid": s.pid, "socket": str(s.path)} for s in found]))
    elif found:
        _show(listing.table({"ID": [s.id for s in found], "TREE": [s.tree or f"({s.trouble})" for s in found]}))
    else:
        _show("no system is running")


@app.command()
def ps(system: SystemOption = None, json: _Json = False) -> None:
    """List the actors of a running system."""
    rows = _chosen(system).call(protocol.Status())
    _show(listing.as_json(rows) if json else listing.ps(rows))


@app.command()
def tree(system: SystemOption = None, json: _Json = False) -> None:
    """Draw a running system's tree."""
    rows = _chosen(system).call(protocol.Status(usage=json))
    _show(listing.as_json(listing.nested(rows)) if json else listing.tree(rows))


@app.command()
def top(
    interval: Annotated[float, typer.Option(min=0.1, max=3600, help="Seconds between updates.")] = 1,
    system: SystemOption = None,
) -> None:
    """Watch a running system: its tree, load, logs and crashes."""
    if importlib.util.find_spec("textual") is None:
        raise BoxwoodError("top needs Textual: pip install 'boxwood[top]'")
    chosen = _chosen(system)
    if not (os.isatty(0) and os.isatty(1)):
        raise BoxwoodError("top needs a terminal; `boxwood ps --json` is for programs")
    from boxwood.cli.top import Top

    screen = Top(chosen, interval)
    screen.run()
    raise typer.Exit(screen.return_code or 0)


@app.command()
def logs(
    name: _Name,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the system ends.")] = False,
    last: Annotated[int | None, typer.Option("--last", "-n", min=0, help="Begin with only so many entries.")] = None,
    system: SystemOption = None,
    json: _JsonLines = False,
) -> None:
    """Show an actor's starts, crashes and output."""
    expected = 1 if last is None else None
    for entry in _chosen(system).stream(protocol.Logs(name, last=last, follow=follow)):
        if expected and entry["number"] > expected:
            print(f"boxwood: {entry['number'] - expected} entries are no longer kept", file=sys.stderr)
        expected = entry["number"] + 1
        _show(listing.as_json(entry) if json else listing.log_entry(entry))


@app.command(context_settings={"ignore_unknown_options": True})  # A negative number is JSON too.
def ask(
    name: Annotated[str, typer.Argument(help="An actor, a box or a pool.", autocompletion=completion.recipients)],
    message: Annotated[
        str | None, typer.Argument(metavar="JSON", help="The message, or - to read it from stdin.", show_default=False)
    ] = None,
    method: Annotated[
        str | None,
        typer.Option(
            "--method",
            "-m",
            metavar="METHOD",
            help="Call this exposed method. JSON is then its arguments, if it has any: an object or an array.",
        ),
    ] = None,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds to wait for the reply, or for each item.")] = 30,
    system: SystemOption = None,
    json: Annotated[bool, typer.Option("--json", hidden=True)] = True,
) -> None:
    """Send an actor a message or call its method, and print the reply as JSON.

    The items of a stream are printed as they come, one on each line.
    """
    from boxwood.supervisors.control import client

    if message is None and method is None:
        raise typer.BadParameter("give a message, or name a method with --method", param_hint="JSON")
    value = None if message is None else _parsed(message)
    chosen = _chosen(system)
    try:
        with closing(chosen.stream(protocol.Call(name, value, method, timeout))) as items:
            for item in items:
                _show(listing.as_json(item))
    except client.NotUnderstood:
        if method is not None:
            raise BoxwoodError(f"{chosen.tree} is run by an older Boxwood, which has no methods to call") from None
        _show(listing.as_json(chosen.call(protocol.Ask(name, value, timeout))))


@app.command(context_settings={"ignore_unknown_options": True})
def publish(
    topic: Annotated[str, typer.Argument(help="The event's topic.")],
    data: Annotated[str, typer.Argument(metavar="[JSON]", help="Its data, or - to read that from stdin.")] = "null",
    system: SystemOption = None,
) -> None:
    """Publish an event in a running system."""
    request = protocol.Publish(topic, _parsed(data))
    _chosen(system).call(request)


@app.command()
def events(
    pattern: Annotated[str, typer.Argument(help="A shell-style pattern of topics.")] = "*",
    count: Annotated[int | None, typer.Option("--count", "-n", min=1, help="End after so many.")] = None,
    system: SystemOption = None,
    json: _JsonLines = False,
) -> None:
    """Print a running system's events as they come."""
    chosen = _chosen(system)
    stream = chosen.stream(protocol.Events(pattern))
    next(stream)
    print(one_line(f"boxwood: listening to {chosen.tree} for {pattern}"), file=sys.stderr, flush=True)
    for number, event in enumerate(stream, 1):
        if json:
            _show(listing.as_json({"time": time.time(), **event}))
        else:
            about = event["topic"] + (f" from {event['sender']}" if event["sender"] else "")
            _show(f"{listing.clock(time.time())} {one_line(about)}  {listing.as_json(event['data'])}")
        if number == count:
            return


@app.command()
def restart(name: _Name, system: SystemOption = None) -> None:
    """Restart an actor, a pool or a supervisor.

    It finishes the message in hand and keeps its mailbox. Its supervisor's budget is not charged.
    """
    _chosen(system).call(protocol.Restart(name))
    _show(f"restarted {one_line(name)}")


@app.command()
def keys(
    name: Annotated[str, typer.Argument(help="The name of a Keyed.", autocompletion=completion.keyed)],
    sleep: Annotated[list[str] | None, typer.Option(metavar="KEY", help="Put this key to sleep.")] = None,
    delete: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="Delete this key, and all that is stored of it.")
    ] = None,
    system: SystemOption = None,
    json: _Json = False,
) -> None:
    """List the keys of a Keyed, put some to sleep, or delete some."""
    found = list(_chosen(system).stream(protocol.Keys(name, sleep or [], delete or [])))
    if not (sleep or delete):
        _show(listing.as_json(found) if json else listing.keys(found))


@app.command()
def dead_letters(
    resend: Annotated[list[int] | None, typer.Option(metavar="ID", help="Send this one again.")] = None,
    delete: Annotated[list[int] | None, typer.Option(metavar="ID", help="Delete this one.")] = None,
    system: SystemOption = None,
    json: _Json = False,
) -> None:
    """List the messages that durable actors have given up, send some again, or delete some."""
    found = list(_chosen(system).stream(protocol.DeadLetters(resend or [], delete or [])))
    if not (resend or delete):
        _show(listing.as_json(found) if json else listing.dead_letters(found))


@app.command()
def stop(system: SystemOption = None) -> None:
    """Stop a whole system in order, and wait for that."""
    chosen = _chosen(system)
    chosen.call(protocol.Stop())
    _show(one_line(f"stopped {chosen.tree}"))


def _chosen(system: str | None) -> Running:
    from boxwood.supervisors.control import client

    return client.choose(system)


def _parsed(text: str) -> Any:
    source = sys.stdin.buffer.read(protocol.MAX_REQUEST_BYTES + 1) if text == "-" else os.fsencode(text)
    if len(source) > protocol.MAX_REQUEST_BYTES:
        raise BoxwoodError(f"a request may be at most {protocol.MAX_REQUEST_BYTES >> 20} MiB")
    try:
        return msgspec.json.decode(source.removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise typer.BadParameter(
            f"""{error}. A string needs its quotes, as in '"hello"'""", param_hint="JSON"
        ) from None


def _show(text: str) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors != "backslashreplace":
        sys.stdout.reconfigure(errors="backslashreplace")
    print(text, flush=True)
