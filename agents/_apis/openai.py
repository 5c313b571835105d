"""OpenAI's Chat Completions API, as OpenAI and the servers that follow it speak it."""

import base64
import secrets
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from boxwood.agents._apis.dialect import Tokens, arguments_of
from boxwood.agents._conversation import Prompt, Reply, Stop, ToolCall, Turn, Usage, media_type
from boxwood.agents.models import Model

CLIENT = "AsyncOpenAI"
KEY_VARIABLE = "OPENAI_API_KEY"

_STOPS: dict[str | None, Stop] = {"length": "length", "content_filter": "refusal"}


class _Function(msgspec.Struct):
    name: str
    #: JSON in a string, but some servers give the object itself.
    arguments: Any = None


class _Call(msgspec.Struct):
    function: _Function
    id: str | None = None


class _Part(msgspec.Struct):
    text: str = ""


class _Message(msgspec.Struct):
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(msgspec.Struct):
    message: _Message
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: Tokens | None = None
    completion_tokens: Tokens | None = None


class _Response(msgspec.Struct):
    choices: Annotated[list[_Choice], msgspec.Meta(min_length=1)]
    usage: _Usage | None = None


async def send(client: Any, model: Model, name: str, prompt: Prompt, max_tokens: int) -> bytes:
    # OpenAI's reasoning models refuse `max_tokens`, and other servers may ignore its successor.
    official = model.base_url is None or client.base_url.host.endswith((".openai.com", ".azure.com"))
    options: dict[str, Any] = {"max_completion_tokens" if official else "max_tokens": max_tokens}
    extra: dict[str, Any] = {}
    if prompt.tools:
        options["tools"] = [{"type": "function", "function": msgspec.structs.asdict(tool)} for tool in prompt.tools]
    if prompt.tool_choice:
        options["tool_choice"] = {"type": "function", "function": {"name": prompt.tool_choice}}
    if model.temperature is not None:
        options["temperature"] = model.temperature
    if model.disable_thinking:
        extra = {"reasoning_effort": "none"} if official else {"chat_template_kwargs": {"enable_thinking": False}}
    system = [{"role": "system", "content": prompt.system}] if prompt.system else []
    response = await client.chat.completions.with_raw_response.create(
        model=name,
        messages=system + [message for turn in prompt.turns for message in _messages(turn)],
        extra_body=extra | (model.extra_body or {}),
        **options,
    )
    return bytes(await response.http_response.aread())


def read(body: bytes) -> Reply:
    response = msgspec.json.decode(body, type=_Response)
    choice, used = response.choices[0], response.usage or _Usage()
    said = choice.message
    text = "".join(part.text for part in said.content) if isinstance(said.content, list) else said.content
    calls = [
        ToolCall(call.id or f"call_{secrets.token_hex(8)}", call.function.name, _as_json(call.function.arguments))
        for call in said.tool_calls or ()
    ]
    reasoning = [{"reasoning_content": said.reasoning_content}] if said.reasoning_content and calls else []
    return Reply(
        Turn("assistant", text or said.refusal or "", tool_calls=calls, reasoning=reasoning),
        # The calls decide, since some servers finish with `stop` after making them.
        "refusal" if said.refusal else _STOPS.get(choice.finish_reason, "tool_use" if calls else "end"),
        Usage(used.prompt_tokens or 0, used.completion_tokens or 0, 1),
    )


def _as_json(arguments: object) -> str:
    if isinstance(arguments, str):
        return arguments.strip() or "{}"
    return "{}" if arguments is None else msgspec.json.encode(arguments).decode()


def _messages(turn: Turn) -> Iterator[dict[str, Any]]:
    for result in turn.tool_results:
        content = f"Error: {result.content}" if result.is_error else result.content  # This API has no flag for it.
        yield {"role": "tool", "tool_call_id": result.call_id, "content": content}
    if turn.images:
        urls = [f"data:{media_type(image)};base64,{base64.b64encode(image).decode()}" for image in turn.images]
        parts: list[dict[str, Any]] = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        yield {"role": "user", "content": parts + ([{"type": "text", "text": turn.text}] if turn.text else [])}
    elif turn.tool_calls:
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": _as_json(arguments_of(call))},
            }
            for call in turn.tool_calls
        ]
        reasoning = {key: each[key] for each in turn.reasoning for key in each if key == "reasoning_content"}
        yield {"role": "assistant", "content": turn.text, "tool_calls": calls, **reasoning}
    elif turn.text:
        yield {"role": turn.role, "content": turn.text}
