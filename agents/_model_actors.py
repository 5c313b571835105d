"""The actors behind a model's name."""

from __future__ import annotations

import asyncio
from contextlib import suppress
from typing import TYPE_CHECKING

from boxwood import Actor
from boxwood.agents._checks import Text
from boxwood.agents._conversation import Prompt, Reply, Turn

if TYPE_CHECKING:
    from boxwood.agents._apis.endpoint import Endpoint
    from boxwood.agents.models import Model


class Requests(set[asyncio.Task[Reply]]):
    """Those in flight. A plain set among a child's arguments would be copied for each incarnation."""


class Guard(Actor):
    """Starts before the pool and stops after it."""

    def __init__(self, model: Model, requests: Requests) -> None:
        _endpoint(model)  # A missing key or SDK is then reported once, and not by every member.
        self._requests = requests

    def on_stop(self) -> None:
        """The thread of a member that was killed runs on, and would go on spending tokens."""
        for request in list(self._requests):
            with suppress(RuntimeError):  # It has just ended, and closed its loop.
                request.get_loop().call_soon_threadsafe(request.cancel)


class Member(Actor):
    def __init__(self, model: Model, requests: Requests) -> None:
        self._model = model
        self._requests = requests
        self._endpoint = _endpoint(model)

    async def on_receive(self, message: Prompt | Text) -> Reply:
        prompt = Prompt([Turn("user", message)]) if isinstance(message, str) else message
        request = asyncio.create_task(self._complete(prompt))
        self._requests.add(request)
        try:
            return await request
        finally:
            self._requests.remove(request)

    async def _complete(self, prompt: Prompt) -> Reply:
        ledger, limit = self._model._ledger, self._model.max_tokens
        with ledger.allowance(min(prompt.max_tokens or limit, limit)) as max_tokens:
            reply = await self._endpoint.complete(prompt, max_tokens)
            ledger.record(reply.usage)
        return reply


def _endpoint(model: Model) -> Endpoint:
    from boxwood.agents._apis.endpoint import Endpoint  # A guest has only the modules at this level.

    return Endpoint(model)
