"""The exposed methods of a tree's actors, as tools."""

import asyncio
import functools
import re
from collections.abc import Iterator
from typing import Any

import msgspec
import pydantic_core

from boxwood import ActorCrashed, Box, BoxwoodError, Child, Pool, Supervisor, System, exposed
from boxwood.agents.text import Ends, excerpt
from boxwood.mcp.background_start import BackgroundStart
from boxwood.mcp.tool import MAX_TEXT_CHARS, Answer, Progress, Tool, answer

#: What the models' APIs accept.
MAX_NAME_CHARS = 64


def tree_tools(tree: Supervisor, running: BackgroundStart[System], time_limit: float) -> list[Tool]:
    async def call(worker: Child | Pool, method: Any, arguments: dict[str, Any], progress: Progress) -> Answer:
        bound = method.bind(arguments)
        proxy: Any = (await running.get(progress)).ref(worker.name).proxy(worker.cls, timeout=None)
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
            reason = f"{worker.name} crashed during this call, and lost all that was in {lost}: {excerpt(crash.exit)}"
        except TimeoutError:
            reason = f"{worker.name} did not finish within {time_limit:g} s. The call may still take effect."
        except BoxwoodError as error:
            reason = str(error)
        return answer(items, reason, failed=True)

    return [
        Tool(_name(worker.name, method.name), method.doc, method.schema, functools.partial(call, worker, method))
        for worker in _workers(tree)
        for method in exposed.methods(worker.cls)
    ]


def _workers(tree: Supervisor) -> Iterator[Child | Pool]:
    for child in tree.children:
        yield from _workers(child) if isinstance(child, Supervisor) else [child]


def _name(actor: str, method: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_-]", "_", f"{actor}_{method}")
    if len(name) > MAX_NAME_CHARS:
        raise BoxwoodError(f"a tool's name may have {MAX_NAME_CHARS} characters, so shorten {actor}'s or {method}'s")
    return name


def _json(value: object) -> str:
    return msgspec.json.encode(value, enc_hook=pydantic_core.to_jsonable_python).decode()
