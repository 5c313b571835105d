"""The key, the tokens, the limits, and a crash."""

import json
import re
import socket
import struct
from contextlib import ExitStack

import pytest
from e2b import (
    AuthenticationException,
    RateLimitException,
    Sandbox,
    SandboxException,
    Template,
    TimeoutException,
    Volume,
)

from boxwood.e2b import limits
from boxwood.e2b.routes.gate import Gate
from boxwood.e2b.server import _application

from support.e2b_server import headers_of, serving, wait_until
from support.programs import BOXWOOD, run, write

pytestmark = pytest.mark.vm


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("e2b")
    file = write(folder / "templates.toml", '[templates.small]\nenv = { FROM = "file" }')
    with serving(folder, file, "--max-sandboxes", 2, key=None) as served:
        yield served


@pytest.fixture(scope="module")
def sandbox(served):
    with Sandbox.create("small", timeout=3600, request_timeout=230) as sandbox:
        yield sandbox


def test_by_default_it_makes_a_key_listens_on_loopback_and_gives_no_network(served, sandbox):
    assert re.fullmatch("e2b_[0-9a-f]{40}", served.key)
    assert served.url.startswith("http://127.0.0.1:")
    assert sandbox.commands.run("echo $USER $FROM $http_proxy; ls /sys/class/net").stdout == "user file\nlo\n"
    with pytest.raises(AuthenticationException):
        Sandbox.create("small", api_key="e2b_" + "0" * 40)


def test_every_route_refuses_a_request_without_the_key_or_that_sandbox_s_token(served, sandbox):
    with Sandbox.create("small") as other:
        wrong = {
            "X-API-Key": other._envd_access_token,
            "X-Access-Token": other._envd_access_token,
            "E2B-Traffic-Access-Token": other.traffic_access_token,
        }
    routes = _application(Gate(None, "")).routes
    assert len(routes) > 40
    for route in routes:
        path = re.sub("{.*?}", sandbox.sandbox_id, route.path)
        for method in route.methods or ["GET"]:
            for credentials in ({}, wrong):
                headers = {"E2b-Sandbox-Id": sandbox.sandbox_id, "Content-Type": "application/json"} | credentials
                assert served.http.request(method, path, headers=headers).status_code == 401, path
    assert served.http.get("/v2/sandboxes", headers=headers_of(sandbox)).status_code == 401


def test_one_sandbox_too_many_is_refused_until_another_ends(sandbox):
    with Sandbox.create("small"), pytest.raises(RateLimitException, match="2 sandboxes at once"):
        Sandbox.create("small", retries=0)
    Sandbox.create("small").kill()


def test_a_crash_is_an_error_to_that_sandbox_s_client_alone(sandbox):
    bystander = sandbox.commands.run("cat", background=True, stdin=True)
    doomed = Sandbox.create("small")
    assert doomed.sandbox_id in run(*BOXWOOD, "ps").stdout
    with pytest.raises(TimeoutException, match="its machine ended with the cause"):
        doomed.commands.run("echo c > /proc/sysrq-trigger", user="root")
    assert not doomed.is_running()
    assert [each.sandbox_id for each in Sandbox.list().next_items()] == [sandbox.sandbox_id]
    bystander.close_stdin()
    assert bystander.wait().exit_code == 0


def test_one_stream_too_many_is_refused_until_a_client_vanishes(served, sandbox):
    command = sandbox.commands.run("sleep 1000", background=True, timeout=0)
    message = json.dumps({"process": {"pid": command.pid}}).encode()
    body = struct.pack(">BI", 0, len(message)) + message
    headers = {"Host": "x", "Content-Type": "application/connect+json", "Content-Length": len(body)}
    lines = [f"{name}: {value}\r\n" for name, value in (headers | headers_of(sandbox)).items()]
    with ExitStack() as clients:
        for _ in range(limits.MAX_REQUESTS_PER_SANDBOX - 1):
            client = clients.enter_context(socket.create_connection(("127.0.0.1", served.http.base_url.port)))
            client.sendall(f"POST /process.Process/Connect HTTP/1.1\r\n{''.join(lines)}\r\n".encode() + body)
            assert client.recv(12) == b"HTTP/1.1 200"
        with pytest.raises(RateLimitException, match="requests and streams open"):
            sandbox.commands.run("true")
        assert sandbox.get_info().sandbox_id == sandbox.sandbox_id
    wait_until(lambda: served.http.get("/health", headers=headers_of(sandbox)).is_success)
    assert command.kill()


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"{", 400, "truncated"),
        (b'{"timeout": "soon"}', 400, "$.timeout"),
        (b'{"timeout": 99999999999999}', 400, "$.timeout"),
        (b'{"mcp": ' + b"[" * 100_000, 400, "not valid"),
        (b'{"envVars": {"A=B": ""}}', 400, "A=B"),
        (b'{"templateID": "missing"}', 404, "'missing' was not found; try base"),
        (b'{"templateID": "small", "memoryMB": 4096}', 400, "memory_mib=256"),
        (b'{"volumeMounts": [{}]}', 501, "does not serve volumes"),
        (b" " * (limits.MAX_API_BODY_BYTES + 1), 413, "262,144 bytes"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_request_is_refused_with_its_cause(served, body, status, cause):
    for content in (body, iter([body])):
        reply = served.http.post("/sandboxes", content=content, headers={"X-API-Key": served.key})
        assert reply.status_code == reply.json()["code"] == status
        assert cause in reply.json()["message"]


def test_a_message_that_is_too_long_or_in_another_codec_is_refused(served, sandbox):
    with pytest.raises(RateLimitException, match="4,194,304 bytes"):
        sandbox.commands.send_stdin(1, bytes(limits.MAX_MESSAGE_BYTES))
    headers = headers_of(sandbox) | {"Content-Type": "application/proto"}
    assert served.http.post("/process.Process/List", headers=headers).status_code == 415


def test_a_repeated_creation_gives_the_same_sandbox(sandbox):
    with Sandbox.create("small", idempotency_key="once") as first:
        assert Sandbox.create("small", idempotency_key="once").sandbox_id == first.sandbox_id
        with pytest.raises(SandboxException, match="another request"):
            Sandbox.create("small", idempotency_key="once", timeout=5)


def test_what_is_not_served_says_so(served):
    assert [Template.exists(name) for name in ("small", "missing")] == [True, False]
    with pytest.raises(Exception, match="does not serve template builds"):
        Template.build(Template().from_base_image(), "mine")
    with pytest.raises(Exception, match="does not serve POST /volumes"):
        Volume.create("mine")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[templates.mine]\nmemory = 512", "templates.mine.memory: Machine has no such key; did you mean memory_mib?"),
        ("[templates.mine]\nnetwork.ports = [80]", "the template mine cannot publish ports"),
        ('[templates."a:b"]', "unlike 'a:b'"),
    ],
)
def test_a_mistake_in_the_templates_is_named(tmp_path, text, cause):
    assert cause in run(*BOXWOOD, "serve", write(tmp_path / "templates.toml", text)).stderr
