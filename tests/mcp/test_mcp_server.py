"""`boxwood mcp` as a program: its start, its end, its transports and a tree's methods."""

import json
import signal
import socket
import subprocess
from contextlib import contextmanager

import httpx2
import pytest

from support import mcp_clients, programs
from support.programs import BOXWOOD

SHOP = '''
    import asyncio
    import dataclasses
    import os
    from collections.abc import Iterator

    import pydantic

    from boxwood import Actor, Child, Keyed, Pool, Supervisor, exposed

    print("noise from the import")

    @dataclasses.dataclass
    class Item:
        name: str
        count: int = 1

    class Bill(pydantic.BaseModel):
        total: int

    class Till(Actor):
        cancelled = False

        @exposed(raises=KeyError)
        def price(self, items: list[Item], *, discount: int = 0) -> Bill:
            """Add up an order."""
            os.write(1, b"noise from a method\\n")
            return Bill(total=sum({"fig": 3}[each.name] * each.count for each in items) - discount)

        @exposed
        def count(self, to: int) -> Iterator[int]:
            for number in range(1, to + 1):
                yield 6 // (3 - number)

        @exposed(cancellable=True)
        async def wait(self) -> None:
            try:
                await asyncio.Event().wait()
            finally:
                self.cancelled = True

        @exposed
        def state(self) -> str:
            return "cancelled" if self.cancelled else "fresh"

        def hidden(self) -> None: ...

        def on_stop(self):
            print("noise from the end")

    tree = Supervisor("shop", [Child("till", Till), Supervisor("back", [Pool("more.tills", Till, 2)])])
    class Tab(Actor):
        total = 0

        @exposed
        def add(self, cents: int) -> str:
            self.total += cents
            return f"{self.key} owes {self.total}"

    keyed = Supervisor("tabs", [Keyed("tab", Tab)])
    clashing = Supervisor("shop", [Child("a.b", Till), Child("a_b", Till)])
'''
SANDBOX_TOOLS = "run_command run_python read_file write_file edit_file list_files take_snapshot restore_snapshot"


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return programs.write(tmp_path_factory.mktemp("shop") / "shop.py", SHOP)


@pytest.fixture(scope="module")
def http_server(shop):
    with mcp_clients.http_server(shop, "--timeout=4") as server:
        yield server


@pytest.fixture(scope="module", params=["stdio", "http", "http-legacy"])
def client(request, shop):
    if request.param == "stdio":
        opening = mcp_clients.over_stdio(shop)
    else:
        _, url, token = request.getfixturevalue("http_server")
        opening = mcp_clients.over_http(url, token, "legacy" if "legacy" in request.param else "auto")
    with opening as client:
        yield client


def test_each_exposed_method_is_a_tool_with_its_schema_and_its_docstring(client):
    tools = client.tools()
    methods = [f"{actor}_{each}" for actor in ("till", "more_tills") for each in ("price", "count", "wait", "state")]
    assert sorted(tools) == sorted([*SANDBOX_TOOLS.split(), *methods])
    assert all(tools[name].description for name in SANDBOX_TOOLS.split())
    schema = tools["till_price"].input_schema
    assert (tools["till_price"].description, schema["required"]) == ("Add up an order.", ["items"])
    assert schema["properties"]["discount"] == {"type": "integer", "default": 0}
    assert schema["$defs"]["Item"]["required"] == ["name"]


def test_a_method_takes_and_gives_json(client):
    for tool in ("till_price", "more_tills_price"):
        assert client.text(tool, items=[{"name": "fig", "count": 4}], discount=2) == '{"total":10}'
    assert client.text("till_count", to=2) == "3\n6"
    assert "$.items[0].name" in client.error("till_price", items=[{"name": 1}])
    assert client.error("till_price", items=[{"name": "yam"}]) == "KeyError: 'yam'"


def test_a_cancelled_call_reaches_the_method_and_a_crash_says_what_was_lost(client):
    waiting = client.begin("till_wait")
    client.wait_for_news("Running")
    waiting.cancel()
    assert client.text("till_state") == "cancelled"
    error = client.error("till_count", to=3)
    assert error.startswith("3\n6\ntill crashed during this call, and lost all that was in its memory")
    assert "ZeroDivisionError" in error
    assert client.text("till_state") == "fresh"


def test_the_tools_of_a_keyed_actor_take_the_key(shop, tmp_path):
    with mcp_clients.over_stdio(f"{shop}:keyed", f"--state-dir={tmp_path}") as client:
        assert client.tools()["tab_add"].input_schema["required"] == ["actor_key", "cents"]
        said = [client.text("tab_add", actor_key=key, cents=5) for key in "aba"]
        assert said == ["a owes 5", "b owes 5", "a owes 10"]
        assert "actor_key must be a string" in client.error("tab_add", cents=5)


def test_a_method_has_the_servers_time_limit(http_server):
    with mcp_clients.over_http(*http_server[1:]) as client:
        assert "more.tills did not finish within 4 s" in client.error("more_tills_wait")


def test_http_needs_the_token_and_its_own_host_name(http_server):
    _, url, token = http_server
    assert url.startswith("http://127.0.0.1:")

    def status(**headers):
        headers = {"accept": "application/json, text/event-stream"} | headers
        return httpx2.post(url, json=_request(1, "initialize", **HELLO), headers=headers, trust_env=False).status_code

    wrong = ["", token, f"Bearer {token[:-1]}", f"Basic {token}", "Bearer é".encode()]
    assert [status(), *(status(authorization=each) for each in wrong)] == [401] * 6
    assert status(authorization=f"Bearer {token}") == 200
    assert status(authorization=f"Bearer {token}", host="elsewhere.invalid") == 421


def test_a_token_from_the_environment_is_used_and_not_printed(shop):
    with (
        mcp_clients.http_server(shop, BOXWOOD_API_KEY="sesame\r\n") as (_, url, printed),
        mcp_clients.over_http(url, "sesame") as client,
    ):
        assert (printed, client.text("till_state")) == ("$BOXWOOD_API_KEY", "fresh")


HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


def _request(number, method, **params):
    return {"jsonrpc": "2.0", "id": number, "method": method, "params": params}


@contextmanager
def bare_server(*words):
    """Gives its process, and a function that calls a tool and takes the very next line of stdout as the result."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*BOXWOOD, "mcp", *words], text=True, **pipes) as server:

        def ask(method, **params):
            print(json.dumps(_request(1, method, **params)), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())["result"]

        try:
            assert ask("initialize", **HELLO)["serverInfo"]["name"] == "boxwood"
            print(json.dumps({"jsonrpc": "2.0", "method": "notifications/initialized"}), file=server.stdin, flush=True)
            yield server, lambda tool, **arguments: ask("tools/call", name=tool, arguments=arguments)
        finally:
            server.kill()


def test_nothing_but_the_protocol_goes_to_stdout(shop):
    with bare_server(shop) as (server, call):
        assert not call("till_price", items=[])["isError"]
        rest, errors = server.communicate()
    assert (rest, server.returncode) == ("", 0)
    assert all(f"noise from {each}" in errors for each in ("the import", "a method", "the end"))


@pytest.mark.vm
@pytest.mark.parametrize("ending", ["end of input", signal.SIGTERM])
def test_it_answers_and_can_be_ended_while_its_image_is_being_fetched(ending):
    with (
        socket.create_server(("127.0.0.1", 0)) as silent_registry,
        bare_server(f"--image=127.0.0.1:{silent_registry.getsockname()[1]}/slow") as (server, call),
        silent_registry.accept()[0],
    ):
        assert "no snapshot 1" in call("restore_snapshot", number=1)["content"][0]["text"]
        helpers = programs.descendants(server.pid)
        server.stdin.close() if isinstance(ending, str) else server.send_signal(ending)
        assert (server.wait(30), server.stdout.read()) == (0, "")
        assert programs.survivors(helpers) == []


@pytest.mark.vm
def test_a_sandbox_that_cannot_start_is_each_calls_error(tmp_path):
    with bare_server(f"--image={tmp_path}/missing.tar") as (_, call):
        for _ in range(2):
            result = call("run_command", command="true")
            assert (result["isError"], "missing.tar" in result["content"][0]["text"]) == (True, True)


@pytest.mark.vm
@pytest.mark.timeout(600)
@pytest.mark.parametrize("ending", ["end of input", signal.SIGKILL])
def test_a_crash_between_two_calls_is_told_and_no_vm_outlives_the_server(ending):
    def machines():
        return [each for each in programs.descendants(server.pid) if each.name().startswith("qemu")]

    with bare_server() as (server, call):
        assert not call("run_command", command="true")["isError"]
        if isinstance(ending, str):
            for each in (killed := machines()):
                each.kill()
            assert programs.survivors(killed) == []
            assert "were lost" in call("list_files")["content"][0]["text"]
            assert not call("list_files")["isError"]
        running = machines()
        server.stdin.close() if isinstance(ending, str) else server.send_signal(ending)
        server.wait(60)
    assert running
    assert programs.survivors(running, 30) == []


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--host=::1"], "--host needs --port"),
        (["--mount=nothing"], "HOST:GUEST"),
        (["{shop}:clashing"], "two tools would be named a_b_"),
        (["{shop}:absent"], "nothing named 'absent'"),
    ],
)
def test_a_wrong_start_is_refused_on_stderr(shop, words, cause):
    result = programs.run(*BOXWOOD, "mcp", *(word.format(shop=shop) for word in words))
    assert (result.returncode != 0, result.stdout, "Traceback" in result.stderr) == (True, "", False)
    assert cause in result.stderr
