"""The exposed methods of a tree's actors, as tools."""

import asyncio
import functools
import re
from collections.abc import Iterator
from typing import Any

import msgspec
import pydantic_core

from boxwood import ActorCrashed, Box, BoxwoodError, Child, Keyed, Pool, Supervisor, System, exposed
from boxwood.agents.text import Ends, excerpt
from boxwood.mcp.background_start import BackgroundStart
from boxwood.mcp.tool import MAX_TEXT_CHARS, Answer, Progress, Tool, ToolError, answer

#: What the models' APIs accept.
MAX_NAME_CHARS = 64

# The tools of a `Keyed` have this argument too.
_KEY = "actor_key"
_KEY_SCHEMA = {"type": "string", "minLength": 1, "description": "Which one to call. Each key has its own state."}


def tree_tools(tree: Supervisor, running: BackgroundStart[System], time_limit: float) -> list[Tool]:
    async def call(worker: Child | Pool, method: Any, arguments: dict[str, Any], progress: Progress) -> Answer:
        name, arguments = _addressed(worker, arguments)
        bound = method.bind(arguments)
        proxy: Any = (await running.get(progress)).ref(name).proxy(worker.cls, timeout=None)
        remote, items = getattr(proxy, method.name), Ends(MAX_TEXT_CHARS)
        try:
            async with asyncio.timeout(time_limit):
                if not method.streams:
                    result = await remote.aio(*bound.args, **bound.kwargs)
                    return answer(result if isinstance(result, str) else _json(result))
                async with remote(*bound.args, **bound.kwargs) as stream:
                    async for item in stream:
                        items.add(line := f"{_json(item)}\n")
                        progress.report(line)
                return answer(items)
        except ActorCrashed as crash:
            lost = "its memory and its machine's files" if issubclass(worker.cls, Box) else "its memory"
            reason = f"{name} crashed during this call, and lost all that was in {lost}: {excerpt(crash.exit)}"
        except TimeoutError:
            reason = f"{name} did not finish within {time_limit:g} s. The call may still take effect."
        except BoxwoodError as error:
            reason = str(error)
        return answer(items, reason, failed=True)

    return [
        Tool(
            _name(worker.name, method.name),
            method.doc,
            _schema(worker, method),
            functools.partial(call, worker, method),
        )
        for worker in _workers(tree)
        for method in exposed.methods(worker.cls)
    ]


def _workers(tree: Supervisor) -> Iterator[Child | Pool]:
    for child in tree.children:
        yield from _workers(child) if isinstance(child, Supervisor) else [child]


def _schema(worker: Child | Pool, method: Any) -> dict[str, Any]:
    schema: dict[str, Any] = method.schema
    if not isinstance(worker, Keyed):
        return schema
    if _KEY in schema["properties"]:
        raise BoxwoodError(f"the tools of {worker.name} add the argument {_KEY}, so rename that of {method.name}")
    return schema | {"properties": {_KEY: _KEY_SCHEMA} | schema["properties"], "required": [_KEY, *schema["required"]]}


def _addressed(worker: Child | Pool, arguments: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The name of the actor to call, and the arguments that are its method's."""
    if not isinstance(worker, Keyed):
        return worker.name, arguments
    rest = dict(arguments)
    if not (isinstance(key := rest.pop(_KEY, None), str) and key):
        raise ToolError(f"{_KEY} must be a string that says which of {worker.name} to call.")
    return f"{worker.name}/{key}", rest


def _name(actor: str, method: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_-]", "_", f"{actor}_{method}")
    if len(name) > MAX_NAME_CHARS:
        raise BoxwoodError(f"a tool's name may have {MAX_NAME_CHARS} characters, so shorten {actor}'s or {method}'s")
    return name


def _json(value: object) -> str:
    return msgspec.json.encode(value, enc_hook=pydantic_core.to_jsonable_python).decode()
