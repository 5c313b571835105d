"""The life of a server, as the whole of a program."""

import asyncio
import signal
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import boxwood
from boxwood import Machine, Supervisor, System
from boxwood.agents.blocking import in_background
from boxwood.mcp.background_start import BackgroundStart
from boxwood.mcp.sandbox import Sandbox
from boxwood.mcp.sandbox_tools import sandbox_tools
from boxwood.mcp.server import server_for
from boxwood.mcp.transports import Transport
from boxwood.mcp.tree_tools import tree_tools

_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGHUP)


@dataclass(frozen=True)
class Settings:
    """What the person who starts the server fixes."""

    machine: Machine
    cwd: str | None
    #: Seconds for each call, once what it needs has started.
    time_limit: float
    tree: Supervisor | None
    state_dir: str | None


def run(settings: Settings, transport: Transport) -> None:
    """Until the transport ends or a signal comes."""
    sandbox = Sandbox(settings.machine, settings.cwd, settings.state_dir)
    tools = sandbox_tools(sandbox, settings.time_limit)

    def start_tree(stack: ExitStack) -> System:
        assert settings.tree
        return stack.enter_context(boxwood.start(settings.tree, state_dir=settings.state_dir))

    tree = BackgroundStart("the tree", start_tree)
    if settings.tree:
        tools += tree_tools(settings.tree, tree, settings.time_limit)
    server = server_for(tools, _instructions(settings))
    with ExitStack() as last_first, suppress(KeyboardInterrupt):
        last_first.callback(tree.close)
        last_first.callback(sandbox.close)
        for number in _ENDING_SIGNALS:
            # A client closes the input and soon sends SIGTERM as well, which must not cut the clean-up short.
            last_first.callback(signal.signal, number, lambda *_: None)
            signal.signal(number, signal.default_int_handler)
        # Someone who serves a tree may have no use for the sandbox, so it then waits for its first call.
        (tree if settings.tree else sandbox).begin()
        # On a thread, since the SDK cannot be stopped while it waits for input.
        in_background(lambda: asyncio.run(transport(server))).result()


def _instructions(settings: Settings) -> str:
    machine = settings.machine
    hosts = ", ".join(machine.network.allow) if machine.network else ""
    folders = ", ".join(
        f"{each.guest_path} ({'read-only' if each.read_only else 'writable'})" for each in machine.mounts
    )
    return " ".join(
        [
            f"The sandbox is a Linux virtual machine with {machine.memory_mib} MiB of memory.",
            f"It can reach only these hosts: {hosts}." if hosts else "It has no network.",
            f"These folders are mounted from the user's computer: {folders}." if folders else "It has no mounts.",
            "Everything else in it is deleted when the server ends.",
            f"A call may take {settings.time_limit:g} s. No tool can change these limits.",
        ]
    )
