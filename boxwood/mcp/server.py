"""Offers tools through the SDK's server."""

import asyncio
import base64
import importlib.metadata
import time
from collections.abc import Sequence
from typing import Any

from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext

from boxwood import BoxwoodError
from boxwood.mcp.tool import Answer, Progress, Tool, ToolError, answer

PROGRESS_SECONDS = 1


def server_for(tools: Sequence[Tool], instructions: str) -> Server[Any]:
    by_name: dict[str, Tool] = {}
    for tool in tools:
        if by_name.setdefault(tool.name, tool) is not tool:
            raise BoxwoodError(f"two tools would be named {tool.name}: rename an actor or a method")
    listing = types.ListToolsResult(tools=[_described(tool) for tool in tools])

    async def list_tools(*_: object) -> types.ListToolsResult:
        return listing

    async def call_tool(context: ServerRequestContext[Any], call: types.CallToolRequestParams) -> types.CallToolResult:
        if call.name not in by_name:
            raise MCPError(types.INVALID_PARAMS, f"There is no tool named {call.name!r:.200}")
        progress, began = Progress(), time.monotonic()
        running = asyncio.create_task(_answer(by_name[call.name], call.arguments or {}, progress))
        try:
            while not (await asyncio.wait([running], timeout=PROGRESS_SECONDS))[0]:
                await context.session.report_progress(round(time.monotonic() - began, 1), message=progress.news)
            return _result(running.result())
        finally:
            running.cancel()

    return Server(
        "boxwood",
        version=importlib.metadata.version("boxwood"),
        instructions=instructions,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


async def _answer(tool: Tool, arguments: dict[str, Any], progress: Progress) -> Answer:
    """What goes wrong is an answer, since a model is not shown an error of the protocol."""
    try:
        return await tool.call(arguments, progress)
    except (ToolError, BoxwoodError, OSError, TypeError, ValueError) as error:
        return answer(str(error), failed=True)


def _described(tool: Tool) -> types.Tool:
    hints = types.ToolAnnotations(read_only_hint=True) if tool.read_only else None
    return types.Tool(name=tool.name, description=tool.description, input_schema=tool.schema, annotations=hints)


def _result(answer: Answer) -> types.CallToolResult:
    content: list[types.ContentBlock] = [types.TextContent(type="text", text=answer.text)]
    for mime, data in answer.images:
        content.append(types.ImageContent(type="image", data=base64.b64encode(data).decode(), mime_type=mime))
    return types.CallToolResult(content=content, is_error=answer.failed)
