"""`run_code` and its contexts, as e2b-code-interpreter asks for them."""

import json
import time
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace
from starlette.routing import Route

from boxwood.agents.interpreter import Cell, Interpreter
from boxwood.e2b.errors import Refusal, not_served
from boxwood.e2b.http.exchange import decode
from boxwood.e2b.limits import MAX_CONTEXTS_PER_SANDBOX, MAX_MESSAGE_BYTES
from boxwood.e2b.routes.gate import INTERPRETER_PORT, Gate, Visit
from boxwood.e2b.sandboxes.records import new_id
from boxwood.e2b.sandboxes.run import ROOT
from boxwood.e2b.sandboxes.threads import in_thread

_DEFAULT_CONTEXT = "default"
_FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
}


class _Request(msgspec.Struct):
    code: str = ""
    language: str | None = None
    context_id: str | None = None
    env_vars: dict[str, str] | None = None
    cwd: str | None = None


def routes(gate: Gate) -> list[Route]:
    return [
        gate.to_sandbox("POST", "/execute", _execute, INTERPRETER_PORT),
        gate.to_sandbox("POST", "/contexts", _create_context, INTERPRETER_PORT),
        gate.to_sandbox("GET", "/contexts", _list_contexts, INTERPRETER_PORT),
        gate.to_sandbox("DELETE", "/contexts/{id}", _remove_context, INTERPRETER_PORT),
        gate.to_sandbox("POST", "/contexts/{id}/restart", _restart_context, INTERPRETER_PORT),
    ]


async def _read(visit: Visit) -> _Request:
    request = decode(await visit.exchange.body(MAX_MESSAGE_BYTES), _Request)
    if (request.language or "python").lower() != "python":
        raise not_served(f"the language {request.language!r}, but only Python, where `%%bash` and `!command` work")
    return request


async def _execute(visit: Visit) -> None:
    """The reply is a line of JSON for each piece of output. If the client leaves, the cell is interrupted."""
    request, exchange = await _read(visit), visit.exchange
    interpreter = await _interpreter(visit, request.context_id or _DEFAULT_CONTEXT)
    await exchange.begin({"content-type": "application/x-ndjson"})

    async def show(stream: str, text: str) -> None:
        await exchange.write(_line({"type": stream, "text": text, "timestamp": time.time_ns()}))

    env = visit.record.env | (request.env_vars or {})
    cell = await interpreter.aio.run(request.code, on_output=show, env=env)
    for result in cell.results:
        await exchange.write(_line(_result(cell, result)))
    if error := cell.error:
        await exchange.write(
            _line({"type": "error", "name": error.type, "value": error.text, "traceback": error.traceback})
        )
    await exchange.write(_line({"type": "number_of_executions", "execution_count": cell.count}), last=True)


async def _create_context(visit: Visit) -> None:
    request, context_id = await _read(visit), new_id()
    cwd = await visit.run.resolve(request.cwd or ".", visit.run.user)
    if len(await _contexts(visit)) >= MAX_CONTEXTS_PER_SANDBOX:
        raise Refusal(429, f"A sandbox may have {MAX_CONTEXTS_PER_SANDBOX} contexts; remove one")
    _note(visit, visit.record.contents.contexts | {context_id: cwd})
    try:
        await _interpreter(visit, context_id)
    except BaseException:
        _forget(visit, context_id)
        raise
    await visit.exchange.reply(_describe(context_id, cwd))


async def _list_contexts(visit: Visit) -> None:
    await visit.exchange.reply([_describe(*each) for each in (await _contexts(visit)).items()])


async def _remove_context(visit: Visit) -> None:
    context_id = visit.exchange.request.path_params["id"]
    await (await _interpreter(visit, context_id)).aio.close()
    _forget(visit, context_id)
    await visit.exchange.reply()


async def _restart_context(visit: Visit) -> None:
    await (await _interpreter(visit, visit.exchange.request.path_params["id"])).aio.reset()
    await visit.exchange.reply()


async def _contexts(visit: Visit) -> dict[str, str]:
    return {_DEFAULT_CONTEXT: await visit.run.home(visit.run.user)} | visit.record.contents.contexts


async def _interpreter(visit: Visit, context_id: str) -> Interpreter:
    """As in E2B, code runs as root, in the user's home."""
    contexts, run = await _contexts(visit), visit.run
    if context_id not in contexts:
        raise Refusal(404, f"The context {context_id} was not found")
    if context_id not in run.interpreters:
        interpreter = Interpreter.on(run.box, context_id, user=ROOT, cwd=contexts[context_id])
        # Not `aio.start`, which closes the context if it is cancelled: after a resume, that one has variables.
        await in_thread(interpreter.start)
        run.interpreters.setdefault(context_id, interpreter)
    return run.interpreters[context_id]


def _note(visit: Visit, contexts: dict[str, str]) -> None:
    visit.record.contents = replace(visit.record.contents, contexts=contexts)


def _forget(visit: Visit, context_id: str) -> None:
    visit.run.interpreters.pop(context_id, None)
    _note(visit, {key: cwd for key, cwd in visit.record.contents.contexts.items() if key != context_id})


def _describe(context_id: str, cwd: str) -> dict[str, str]:
    return {"id": context_id, "language": "python", "cwd": cwd}


def _result(cell: Cell, result: dict[str, Any]) -> dict[str, Any]:
    values = msgspec.to_builtins(result)  # Bytes become Base64.
    for kind in [each for each in values if each.endswith(("/json", "+json"))]:
        with suppress(ValueError, RecursionError):
            values[kind] = msgspec.json.decode(values[kind])
    known = {_FORMATS[kind]: value for kind, value in values.items() if kind in _FORMATS}
    extra = {kind: value for kind, value in values.items() if kind not in _FORMATS}
    return {"type": "result", "is_main_result": result is cell.value, **known, "extra": extra}


def _line(value: Any) -> bytes:
    """In ASCII, since the SDK would also end a line at Unicode's own line breaks."""
    return json.dumps(value).encode() + b"\n"
