"""Anthropic's Messages API."""

import base64
from typing import Any

import msgspec

from boxwood.agents._apis.dialect import Tokens, arguments_of
from boxwood.agents._conversation import Prompt, Reply, Stop, ToolCall, Turn, Usage, media_type
from boxwood.agents.models import Model

CLIENT = "AsyncAnthropic"
KEY_VARIABLE = "ANTHROPIC_API_KEY"

_REASONING = ("thinking", "redacted_thinking")
_STOPS: dict[str | None, Stop] = {
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "refusal": "refusal",
}


class _Text(msgspec.Struct):
    text: str


class _ToolUse(msgspec.Struct):
    id: str
    name: str
    input: Any = {}


class _Usage(msgspec.Struct):
    input_tokens: Tokens = 0
    output_tokens: Tokens = 0
    cache_creation_input_tokens: Tokens | None = None
    cache_read_input_tokens: Tokens | None = None


class _Response(msgspec.Struct):
    content: list[dict[str, Any]]
    stop_reason: str | None = None
    usage: _Usage | None = None


async def send(client: Any, model: Model, name: str, prompt: Prompt, max_tokens: int) -> bytes:
    options: dict[str, Any] = {}
    if prompt.system:
        options["system"] = prompt.system
    if prompt.tools:
        options["tools"] = [
            {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
            for tool in prompt.tools
        ]
    if prompt.tool_choice:
        options["tool_choice"] = {"type": "tool", "name": prompt.tool_choice}
    if model.disable_thinking:
        options["thinking"] = {"type": "disabled"}
    # The SDK has no parameter for it, so the server decides whether this model takes one.
    temperature = {} if model.temperature is None else {"temperature": model.temperature}
    response = await client.messages.with_raw_response.create(
        model=name,
        max_tokens=max_tokens,
        messages=[{"role": turn.role, "content": blocks} for turn in prompt.turns if (blocks := _blocks(turn))],
        extra_body=temperature | (model.extra_body or {}),
        **options,
    )
    return bytes(await response.http_response.aread())


def read(body: bytes) -> Reply:
    response = msgspec.json.decode(body, type=_Response)

    def blocks(*kinds: str) -> list[dict[str, Any]]:
        return [block for block in response.content if block.get("type") in kinds]

    text = "".join(each.text for each in msgspec.convert(blocks("text"), list[_Text]))
    calls = [
        ToolCall(use.id, use.name, msgspec.json.encode(use.input).decode())
        for use in msgspec.convert(blocks("tool_use"), list[_ToolUse])
    ]
    used = response.usage or _Usage()
    cached = (used.cache_creation_input_tokens or 0) + (used.cache_read_input_tokens or 0)
    return Reply(
        Turn("assistant", text, tool_calls=calls, reasoning=blocks(*_REASONING)),
        _STOPS.get(response.stop_reason, "tool_use" if calls else "end"),
        Usage(used.input_tokens + cached, used.output_tokens, 1),
    )


def _blocks(turn: Turn) -> list[dict[str, Any]]:
    """The API wants reasoning and results first, and refuses a blank text."""
    blocks = [block for block in turn.reasoning if block.get("type") in _REASONING]
    for result in turn.tool_results:
        blocks.append(
            {"type": "tool_result", "tool_use_id": result.call_id, "content": result.content}
            | {"is_error": result.is_error}
        )
    for image in turn.images:
        source = {"type": "base64", "media_type": media_type(image), "data": base64.b64encode(image).decode()}
        blocks.append({"type": "image", "source": source})
    if turn.text.strip():
        blocks.append({"type": "text", "text": turn.text})
    for call in turn.tool_calls:
        blocks.append({"type": "tool_use", "id": call.id, "name": call.name, "input": arguments_of(call)})
    return blocks
