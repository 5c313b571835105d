"""Makes one model's requests, and turns each way that they fail into a `Rejected` with no key in it."""

import asyncio
import importlib
import os
from typing import Any

import msgspec

from boxwood import BoxwoodError, Rejected
from boxwood.agents._apis import anthropic, openai
from boxwood.agents._apis.dialect import Dialect
from boxwood.agents._conversation import Prompt, Reply, Usage
from boxwood.agents._text import one_line
from boxwood.agents.models import Model

_DIALECTS: dict[str, Dialect] = {"anthropic": anthropic, "openai": openai}
_CONNECT_SECONDS = 10
_BYTES_PER_TOKEN = 3
_TOKENS_PER_IMAGE = 1500
# A shorter key is a placeholder such as "ollama", which a model may well have reason to write.
_SHORTEST_REAL_KEY = 16


class Endpoint:
    def __init__(self, model: Model) -> None:
        api, _, self._name = model.id.partition(":")
        self._model = model
        self._dialect = _DIALECTS[api]
        # The provider's own key goes to another server only if the user names it.
        self._key_variable = model.api_key_env or (None if model.base_url else self._dialect.KEY_VARIABLE)
        self._key = _read_key(self._key_variable, model) if self._key_variable else None
        try:
            self._sdk = importlib.import_module(api)
        except ImportError:
            raise BoxwoodError(f"{model.id} needs the package {api}: install Boxwood's extra `models`") from None

    async def complete(self, prompt: Prompt, max_tokens: int) -> Reply:
        statuses: list[int] = []
        try:
            # The SDKs' own timeout is for each read of each try, and Anthropic's obeys any Retry-After.
            async with asyncio.timeout(self._model.timeout), self._client(statuses) as client:
                body = await self._dialect.send(client, self._model, self._name, prompt, max_tokens)
        except Exception as error:  # Even a surprise must not be logged as a crash, since it may quote a header.
            raise self._failure(self._explain(error, statuses)) from None
        if self._key and len(self._key) >= _SHORTEST_REAL_KEY:
            body = body.replace(self._key.encode(), b"[key]")
        try:
            reply = self._dialect.read(body)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            start = body[:2000].decode(errors="replace")
            raise self._failure(f"the server's answer is not in this API's format ({error}): {start}") from None
        return reply if reply.usage.input_tokens or reply.usage.output_tokens else _with_estimate(prompt, reply)

    def _client(self, statuses: list[int]) -> Any:
        """One for each request, so that a member that is killed leaves no connection open."""

        async def note(response: Any) -> None:
            statuses.append(response.status_code)

        return getattr(self._sdk, self._dialect.CLIENT)(
            api_key=self._key or "none",  # Given nothing, an SDK looks for credentials by itself.
            base_url=self._model.base_url,
            max_retries=self._model.retries,
            timeout=self._sdk.Timeout(None, connect=_CONNECT_SECONDS),
            http_client=self._sdk.DefaultAsyncHttpxClient(event_hooks={"response": [note]}),
        )

    def _explain(self, error: Exception, statuses: list[int]) -> str:
        failure: Any = error
        if isinstance(error, TimeoutError):
            last = f"; the server last answered HTTP {statuses[-1]}" if statuses else ""
            return f"no reply within its timeout of {self._model.timeout:g} s{last}"
        if isinstance(error, self._sdk.APIConnectionError):
            cause: BaseException = error
            while deeper := cause.__cause__ or cause.__context__:
                cause = deeper
            server = failure.request.url.netloc.decode()
            return f"the connection to {server} failed: {str(cause) or 'it timed out'}"
        if not isinstance(error, self._sdk.APIStatusError):
            return f"the request failed: {type(error).__name__}: {error}"
        if failure.status_code == 401:  # The server's own words may hold a part of the key.
            if self._key_variable:
                return f"HTTP 401: the server refused the key in {self._key_variable}"
            return "HTTP 401: the server wants a key. Name the variable that holds it with api_key_env"
        tries = f" after {len(statuses)} tries" if len(statuses) > 1 else ""
        return f"HTTP {failure.status_code}{tries}: {_complaint(failure.body)}"

    def _failure(self, why: str) -> Rejected:
        return Rejected(f"{self._model.id}: {one_line(why.replace(self._key, '[key]') if self._key else why)}")


def _read_key(variable: str, model: Model) -> str:
    key = os.environ.get(variable, "").strip()
    if not key:
        raise BoxwoodError(f"{model.id} has no key: set the environment variable {variable}")
    if not (key.isascii() and key.isprintable()):
        raise BoxwoodError(f"the key in {variable} has a line break or a character that is not ASCII")
    return key


def _complaint(body: object) -> object:
    while isinstance(body, dict) and (inner := body.get("error") or body.get("message") or body.get("detail")):
        body = inner
    return body or "the server gave no reason"


def _with_estimate(prompt: Prompt, reply: Reply) -> Reply:
    """For a server that counts nothing, against which a budget would otherwise never run out."""
    texts = [msgspec.structs.replace(turn, text=turn.text or "image", images=[]) for turn in prompt.turns]
    sent = len(msgspec.json.encode([prompt.system, prompt.tools, texts])) // _BYTES_PER_TOKEN
    sent += _TOKENS_PER_IMAGE * sum(len(turn.images) for turn in prompt.turns)
    return Reply(reply.turn, reply.stop, Usage(sent, len(msgspec.json.encode(reply.turn)) // _BYTES_PER_TOKEN, 1))
