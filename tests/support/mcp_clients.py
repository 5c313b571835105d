"""Runs `boxwood mcp`, and talks to it with the SDK's own client from tests that are not coroutines."""

import functools
import os
import queue
import re
import sys
from contextlib import asynccontextmanager, contextmanager

import httpx2
from anyio.from_thread import start_blocking_portal
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from support import programs


class BlockingClient:
    def __init__(self, portal, client):
        self.portal, self.client = portal, client
        #: The message of each notice of progress.
        self.news = queue.SimpleQueue()

    def tools(self):
        return {tool.name: tool for tool in self.portal.call(self.client.list_tools).tools}

    def begin(self, tool, /, **arguments):
        """Gives a future, and cancelling that cancels the call."""

        async def hear(progress, total, message):
            self.news.put(message)

        call = functools.partial(self.client.call_tool, tool, arguments, progress_callback=hear)
        return self.portal.start_task_soon(call)

    def call(self, tool, /, **arguments):
        return self.begin(tool, **arguments).result()

    def text(self, tool, /, **arguments):
        result = self.call(tool, **arguments)
        assert not result.is_error, result.content
        return result.content[0].text

    def error(self, tool, /, **arguments):
        result = self.call(tool, **arguments)
        assert result.is_error, result.content
        return result.content[0].text

    def wait_for_news(self, text):
        while text not in self.news.get(timeout=200):
            pass


@contextmanager
def _blocking(opening):
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(opening) as client:
        yield BlockingClient(portal, client)


def over_stdio(*words, mode="auto"):
    words = ["-m", "boxwood", "mcp", *map(str, words)]
    return _blocking(Client(StdioServerParameters(command=sys.executable, args=words, env=dict(os.environ)), mode=mode))


def over_http(url, token, mode="auto"):
    @asynccontextmanager
    async def opening():
        async with (
            httpx2.AsyncClient(headers={"Authorization": f"Bearer {token}"}, timeout=200, trust_env=False) as http,
            Client(streamable_http_client(url, http_client=http), mode=mode) as client,
        ):
            yield client

    return _blocking(opening())


@contextmanager
def http_server(*words, **env):
    """Gives its process, its URL and the token that it printed."""
    with programs.running(*programs.BOXWOOD, "mcp", "--port=0", *words, **env) as process:
        yield process, *re.search(r"at (\S+) with the token (\S+)", programs.read_until(process, "Serving")).groups()
