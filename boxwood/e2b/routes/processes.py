"""Commands and terminals: the service `process.Process`."""

import signal
from typing import Annotated, Any, Literal

import msgspec
from starlette.routing import Route

from boxwood import ExecResult
from boxwood.e2b.errors import Refusal
from boxwood.e2b.http.connect import Call
from boxwood.e2b.routes.gate import Gate, Visit
from boxwood.e2b.sandboxes.commands import Command
from boxwood.e2b.sandboxes.run import ROOT

_Length = Annotated[int, msgspec.Meta(ge=0, le=65535)]


class _Config(msgspec.Struct):
    cmd: str
    args: list[str] = []
    envs: dict[str, str] = {}
    cwd: str | None = None


class _Size(msgspec.Struct, frozen=True):
    cols: _Length = 0
    rows: _Length = 0


class _Terminal(msgspec.Struct):
    size: _Size = _Size()

    @property
    def columns_and_rows(self) -> tuple[int, int]:
        return self.size.cols or 80, self.size.rows or 24


class _Start(msgspec.Struct):
    process: _Config
    pty: _Terminal | None = None
    tag: str | None = None
    stdin: bool = True


class _Selector(msgspec.Struct):
    pid: int = 0
    tag: str | None = None


class _Input(msgspec.Struct, frozen=True):
    stdin: bytes | None = None
    pty: bytes | None = None


class _About(msgspec.Struct):
    """Any request about a command that is running."""

    process: _Selector
    input: _Input = _Input()
    pty: _Terminal | None = None
    signal: Literal["SIGNAL_SIGTERM", "SIGNAL_SIGKILL", 15, 9] | None = None


class _Data(msgspec.Struct):
    input: _Input = _Input()


class _Streamed(msgspec.Struct):
    start: _About | None = None
    data: _Data | None = None


def routes(gate: Gate) -> list[Route]:
    calls = {
        "Start": _start,
        "Connect": _connect,
        "List": _list,
        "Update": _resize,
        "SendInput": _send_input,
        "StreamInput": _stream_input,
        "CloseStdin": _close_input,
        "SendSignal": _send_signal,
    }
    return [gate.to_service(f"/process.Process/{name}", handle) for name, handle in calls.items()]


async def _start(visit: Visit, call: Call) -> Any:
    request, run, user = await call.request(_Start), visit.run, visit.user
    config, cwd = request.process, None
    if config.cwd or user != run.user:
        cwd = await run.resolve(config.cwd or ".", user)
        try:
            await run.box.aio.stat(f"{cwd}/.", user=ROOT)
        except (FileNotFoundError, NotADirectoryError):
            raise Refusal(400, f"cwd '{cwd}' does not exist") from None
    command = await run.start(
        [config.cmd, *config.args],
        tag=request.tag,
        terminal=request.pty.columns_and_rows if request.pty else None,
        env=visit.record.env | config.envs,
        cwd=cwd,
        user=user,
        timeout=call.timeout,  # As in E2B, it outlasts the call: a command that nobody follows is killed then too.
    )
    if not (request.stdin or request.pty):
        command.process.stdin.close()
    return await _follow(command, call)


async def _connect(visit: Visit, call: Call) -> Any:
    return await _follow(await _find(visit, await call.request(_About)), call)


async def _follow(command: Command, call: Call) -> Any:
    with command.reader() as reader:
        await call.send({"event": {"start": {"pid": command.process.pid}}})
        async with call.keeping_alive({"event": {"keepalive": {}}}):
            while not isinstance(news := await command.read(reader), ExecResult):
                await call.send({"event": {"data": {"pty" if command.terminal else news[0]: news[1]}}})
    if news.timed_out:
        raise Refusal(408, "The command was killed at its timeout")
    status = f"exit status {news.exit_code}"
    end = {"exitCode": news.exit_code, "exited": True, "status": status}
    return {"event": {"end": end | ({"error": status} if news.exit_code else {})}}


async def _list(visit: Visit, call: Call) -> Any:
    listed = []
    for each in await visit.run.box.aio.processes():
        if not isinstance(each.command, str):  # A client's is always a list.
            envs = {name: value for name, value in each.env.items() if visit.record.env.get(name) != value}
            config = {"cmd": each.command[0], "args": each.command[1:], "envs": envs, "cwd": each.cwd}
            command = visit.run.commands.get(each.pid)
            listed.append({"pid": each.pid, "config": config, "tag": command and command.tag})
    return {"processes": listed}


async def _resize(visit: Visit, call: Call) -> None:
    request = await call.request(_About)
    command = await _find(visit, request)
    if request.pty:
        _check_kind(command, terminal=True)
        command.process.resize(*request.pty.columns_and_rows)


async def _send_input(visit: Visit, call: Call) -> None:
    request = await call.request(_About)
    await _feed(await _find(visit, request), request.input)


async def _stream_input(visit: Visit, call: Call) -> Any:
    command = None
    async for message in call.requests(_Streamed):
        if message.start:
            command = await _find(visit, message.start)
        elif message.data:
            if command is None:
                raise Refusal(400, "A stream of input must first name its command")
            await _feed(command, message.data.input)
    return {}


async def _close_input(visit: Visit, call: Call) -> None:
    command = await _find(visit, await call.request(_About))
    _check_kind(command, terminal=False)
    await command.close_input()


async def _send_signal(visit: Visit, call: Call) -> None:
    request = await call.request(_About)
    if request.signal is None:
        raise Refusal(400, "The signal must be SIGTERM or SIGKILL")
    command = await _find(visit, request)
    if request.signal in ("SIGNAL_SIGKILL", 9):
        await command.process.aio.kill()
    else:
        command.process.send_signal(signal.SIGTERM)


async def _find(visit: Visit, request: _About) -> Command:
    if request.process.tag is None:
        return await visit.run.command(request.process.pid)
    for command in visit.run.commands.values():
        if command.tag == request.process.tag:
            return command
    raise Refusal(404, f"No command with the tag {request.process.tag!r} is running")


async def _feed(command: Command, given: _Input) -> None:
    _check_kind(command, terminal=given.pty is not None)
    await command.write(given.pty or given.stdin or b"")


def _check_kind(command: Command, *, terminal: bool) -> None:
    if command.terminal != terminal:
        has = "a terminal, and no stdin" if command.terminal else "no terminal"
        raise Refusal(400, f"The command {command.process.pid} has {has}")
