"""A box's network and secrets. Every server here is the test's own, on loopback."""

import base64
import http.client
import logging
import secrets
import socket
import ssl
import subprocess
import threading
import zipfile
from contextlib import ExitStack, closing, suppress
from hashlib import sha256
from pathlib import Path
from types import SimpleNamespace

import msgspec
import psutil
import pytest
import trustme

import boxwood
from boxwood import Child, Machine, Network, Secret, StartFailed
from boxwood.machines.services.egress import is_public
from boxwood.machines.services.machine_services import MachineServices
from boxwood.machines.services.secrets import check_absent

from support import servers
from support.puppets import BoxPuppet

vm = pytest.mark.vm

FETCH = """
import os, sys, urllib.request
for url in sys.argv[1:]:
    try:
        print(urllib.request.urlopen(url).status)
    except OSError as error:
        print(error)
"""


def fetch(box, *urls, **env):
    return box.exec(["python3", "-c", FETCH, *urls], env=env).stdout.decode().splitlines()


@pytest.fixture
def web(tmp_path, monkeypatch):
    """Two plain servers and two with TLS, under an authority that the host trusts."""
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("localhost").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    with (
        servers.serving(tmp_path) as plain,
        servers.serving(tmp_path) as other,
        servers.serving(tmp_path, tls) as secure,
        servers.serving(tmp_path, tls) as other_secure,
    ):
        for server in (plain, other, secure, other_secure):
            server.host = f"localhost:{server.server_port}"
        yield SimpleNamespace(
            plain=plain, other=other, secure=secure, other_secure=other_secure, ca=tmp_path / "ca.pem"
        )


@vm
def test_only_allowed_hosts_are_reached(web):
    with boxwood.sandbox(Machine(network=Network(allow=[web.plain.host, web.secure.host]))) as box:
        box.upload(web.ca, "/ca.pem")
        urls = [f"http://{web.plain.host}", f"https://{web.secure.host}"]
        urls += [f"http://{web.other.host}", f"https://{web.other_secure.host}"]
        results = fetch(box, *urls, SSL_CERT_FILE="/ca.pem")
        assert results[:2] == ["200", "200"]
        assert ["is not in this box's Network(allow=...)" in each for each in results[2:]] == [True, True]
        around = fetch(box, *urls, no_proxy="*", SSL_CERT_FILE="/ca.pem")
        assert (around[:2], ["refused" in each for each in around[2:]]) == (["200", "200"], [True, True])
    assert (web.other.requests, web.other_secure.requests) == ([], [])


@vm
def test_a_wildcard_does_not_open_the_hosts_loopback(web):
    with boxwood.sandbox(Machine(network=Network(allow=["*"]))) as box:
        urls = [f"http://{host}:{web.plain.server_port}" for host in ("localhost", "127.0.0.1", "2130706433", "127.1")]
        assert ["is a private address" in each for each in fetch(box, *urls, no_proxy="")] == [True] * 4
    assert web.plain.requests == []


def test_which_addresses_are_public():
    private = ["127.0.0.2", "0.0.0.0", "10.1.2.3", "192.168.0.1", "169.254.1.1", "100.64.0.1", "224.0.0.1"]
    private += ["::1", "fe80::1%eth0", "fd00::1", "::ffff:10.0.0.1", "64:ff9b::a00:1", "2002:a00:1::"]
    assert [address for address in [*private, "8.8.8.8"] if is_public(address)] == ["8.8.8.8"]


@vm
@pytest.mark.timeout(300)
def test_pip_and_apt_work_against_an_allowed_host(web, tmp_path):
    files = tmp_path / "files"
    (files / "package/DEBIAN").mkdir(parents=True)
    with zipfile.ZipFile(files / "tiny-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "print('tiny')")
        wheel.writestr("tiny-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        wheel.writestr("tiny-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("tiny-1.0.dist-info/RECORD", "")
    control = "Package: tiny\nVersion: 1\nArchitecture: all\nMaintainer: test\nDescription: test\n"
    (files / "package/DEBIAN/control").write_text(control)
    (files / "package/from-apt").write_text("apt\n")
    subprocess.run(["dpkg-deb", "--nocheck", "-b", "package", "tiny.deb"], cwd=files, check=True, capture_output=True)
    deb = (files / "tiny.deb").read_bytes()
    (files / "Packages").write_text(
        f"{control}Filename: tiny.deb\nSize: {len(deb)}\nSHA256: {sha256(deb).hexdigest()}\n"
    )
    with boxwood.sandbox(Machine(network=Network(allow=[web.plain.host, web.secure.host]))) as box:
        box.upload(web.ca, "/ca.pem")
        box.write("/etc/apt/sources.list", f"deb [trusted=yes] http://{web.plain.host}/files ./")
        result = box.exec(
            f"pip install -q --cert /ca.pem --no-index -f https://{web.secure.host}/files/ tiny && "
            "(apt-get update && apt-get install tiny) >&2 && python3 -m tiny && cat /from-apt"
        )
    assert result.stdout == b"tiny\napt\n", result.stderr.decode()


@vm
def test_a_published_port_reaches_the_guest_from_loopback_and_after_a_restart(vm_stage):
    port = servers.free_port()
    serve = (
        "import socket; server = socket.create_server(('127.0.0.1', 8000))\n"
        "def serve():\n    while True:\n"
        "        with server.accept()[0] as peer, peer.makefile('rb') as file: peer.sendall(file.read().upper())\n"
        "threading.Thread(target=serve).start()"
    )
    machine = Machine(network=Network(ports={8000: port}))
    system = vm_stage.start(vm_stage.puppet("a", on_start=serve, machine=machine))
    for _ in range(2):
        system.ref("a").ask("")
        with socket.create_connection(("127.0.0.1", port)) as connection, connection.makefile("rb") as replies:
            connection.sendall(b"x" * 2_000_000)
            connection.shutdown(socket.SHUT_WR)
            assert replies.read() == b"X" * 2_000_000
        listening = [each.laddr.ip for each in psutil.Process().net_connections() if each.laddr.port == port]
        assert set(listening) == {"127.0.0.1"}
        system.ref("a").kill()
    system.ref("a").ask("")
    with pytest.raises(StartFailed, match=f"cannot publish port {port}: Address already in use"):
        system.supervisor("tested").start_child(vm_stage.puppet("b", machine=machine))


CALL = """
import base64, urllib.request
key = os.environ['API_KEY']
def call(host, authorization):
    headers = {'Authorization': authorization, 'Host': 'elsewhere'}
    request = urllib.request.Request(f'https://{host}/?key={key}', b'body', headers)
    with urllib.request.urlopen(request) as response:
        self.seen.append(response.headers['X-Echo'] + response.read().decode())
call(%(named)r, 'Bearer ' + key)
call(%(named)r, 'Basic ' + base64.b64encode(b'me:' + key.encode()).decode())
call(%(other)r, 'Bearer ' + key)
open('/root/responses', 'w').write(str(self.seen)); os.sync()
key, self.seen
"""


@vm
def test_a_secret_reaches_its_host_and_is_nowhere_in_the_guest(vm_stage, web, caplog):
    caplog.set_level(logging.DEBUG)
    value = "sk-" + secrets.token_hex(20)
    machine = Machine(
        network=Network(allow=[web.other_secure.host]), secrets=[Secret("API_KEY", value, [web.secure.host])]
    )
    system = vm_stage.start(vm_stage.puppet("a", machine=machine))
    a = system.ref("a")
    a.exec("cat >> $SSL_CERT_FILE", stdin=web.ca.read_bytes())
    placeholder, responses = a.ask(CALL % {"named": web.secure.host, "other": web.other_secure.host}, timeout=100)

    basic = base64.b64encode(f"me:{value}".encode())
    seen = [(path, headers["Authorization"], headers["Host"], body) for path, headers, body in web.secure.requests]
    assert seen == [
        (f"/?key={value}", each, web.secure.host, b"body") for each in (f"Bearer {value}", f"Basic {basic.decode()}")
    ]
    assert web.other_secure.requests[0][1]["Authorization"] == f"Bearer {placeholder}"
    assert responses[0].count(placeholder) == 3
    assert a.exec("echo $API_KEY").stdout.decode() == f"{placeholder}\n"

    qemu = psutil.Process(system.status()["a"].pid)
    (ram,) = [each for each in qemu.memory_maps(grouped=False) if each.path.endswith("/ram")]
    with open(f"/proc/{qemu.pid}/mem", "rb") as memory:
        memory.seek(int(ram.addr.partition("-")[0], 16))
        places = [memory.read(ram.size)]
    (overlay,) = [each.path for each in qemu.open_files() if each.path.endswith("disk.qcow2")]
    places.append(Path(overlay).read_bytes())
    assert [placeholder.encode() in place for place in places] == [True, True]  # The search can find things.
    places.append(f"{caplog.text}{machine}{qemu.environ()}{qemu.cmdline()}".encode())
    assert [value.encode() in place or basic in place for place in places] == [False] * 3


@vm
def test_a_secret_is_not_sent_to_a_server_that_the_host_does_not_trust(web, monkeypatch):
    monkeypatch.delenv("SSL_CERT_FILE")
    with boxwood.sandbox(Machine(secrets=[Secret("API_KEY", "value", [web.secure.host])])) as box:
        assert "cannot make a trusted connection" in fetch(box, f"https://{web.secure.host}")[0]
    assert web.secure.requests == []


def test_a_secret_that_would_travel_with_the_code_is_refused(host_stage):
    machine = Machine(secrets=[Secret("API_KEY", "class BoxPuppet", ["localhost"])])
    with pytest.raises(StartFailed, match=r"the value of the secret API_KEY is in support/puppets\.py"):
        host_stage.start(Child("a", BoxPuppet, machine=machine))


@pytest.mark.parametrize(
    "sent", [{"KEY": "ab12"}, ["Bearer ab12"], "http://me:ab12@host", "/?key=ab12&b", b"k = 'ab12'"]
)
def test_a_short_secret_is_found_where_it_stands_alone(sent):
    kept = [Secret("API_KEY", "ab12", ["localhost"])]
    check_absent(kept, {"its code": b"def f(ab12): return g(x=ab12) + 'cab123'"})
    with pytest.raises(StartFailed, match="the value of the secret API_KEY is in its env"):
        check_absent(kept, {"its env": msgspec.msgpack.encode(sent)})


def through_proxy(machine, method, url, headers=None, dial=None):
    """One request, with no VM. Gives the response and its body."""
    with closing(http.client.HTTPConnection("proxy")) as client:
        client.sock, theirs = socket.socketpair()
        thread = threading.Thread(target=MachineServices("a", machine).serve_proxy, args=[theirs, dial])
        thread.start()
        client.request(method, url, headers=headers or {})
        with client.getresponse() as response:
            body = response.read()
    thread.join()
    return response, body


def test_a_secrets_host_tells_a_files_size_and_offers_no_ranges(web, tmp_path):
    (tmp_path / "files").mkdir()
    (tmp_path / "files/ten").write_text("0123456789")
    machine, url = (
        Machine(secrets=[Secret("KEY", "a long value", [web.plain.host])]),
        f"http://{web.plain.host}/files/ten",
    )
    assert through_proxy(machine, "HEAD", url)[0].getheader("Content-Length") == "10"
    response, body = through_proxy(machine, "GET", url, {"Range": "bytes=2-3"})
    assert (response.status, response.getheader("Accept-Ranges"), body) == (200, "none", b"0123456789")
    plain = Machine(network=Network(allow=[web.plain.host]))
    assert through_proxy(plain, "GET", url)[0].getheader("Accept-Ranges") == "bytes"


def test_node_is_told_to_use_the_proxy():
    assert MachineServices("a", Machine(network=Network(allow=["localhost"]))).env["NODE_USE_ENV_PROXY"] == "1"


def test_a_request_that_gets_a_secret_is_not_led_back_into_the_guest(web):
    dialled = []
    machine = Machine(secrets=[Secret("KEY", "a long value", ["localh*"])])
    response, _ = through_proxy(machine, "GET", f"http://{web.plain.host}/", dial=dialled.append)
    assert (response.status, dialled) == (403, [])


OWN_SERVER = """
import http.client, http.server, socket, threading, urllib.request
class Server(http.server.ThreadingHTTPServer):
    address_family = socket.AF_INET6
server = Server(("::", 8000), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
for host in (socket.gethostname(), "0.0.0.0", "localhost", "127.0.0.1", "127.0.0.2", "[::1]"):
    print(urllib.request.urlopen(f"http://{host}:8000/").status)
tunnel = http.client.HTTPConnection(urllib.request.getproxies()["https"].removeprefix("http://"))
tunnel.set_tunnel(socket.gethostname(), 8000)
tunnel.request("GET", "/")
print(tunnel.getresponse().status)
"""

FILL_OUTBOUND = """
import socket, sys, urllib.request
address, port = urllib.request.getproxies()["https"].removeprefix("http://").split(":")
def tunnel():
    connection = socket.create_connection((address, int(port)))
    try:
        connection.sendall(f"CONNECT {sys.argv[1]} HTTP/1.1\\r\\nHost: x\\r\\n\\r\\n".encode())
        return connection, b" 200 " in connection.recv(1000)
    except OSError:
        return connection, False
for _ in range(4):
    tunnels = [tunnel() for _ in range(65)]
    print([made for _, made in tunnels].index(False))
    for connection, _ in tunnels:
        connection.close()
"""

ECHO = """
import socket
server, peers = socket.create_server(("127.0.0.1", 8001), backlog=5), []
print(flush=True)
while True:
    peers = [*peers[-63:], server.accept()[0]]
    peers[-1].sendall(b"hello")
"""


@pytest.fixture(scope="module")
def networked():
    """A box that may reach a server which never answers, and that has a port published."""
    with socket.create_server(("127.0.0.1", 0), backlog=512) as silent:
        host, port = f"localhost:{silent.getsockname()[1]}", servers.free_port()
        with boxwood.sandbox(Machine(network=Network(allow=[host], ports={8001: port}))) as box:
            yield SimpleNamespace(box=box, silent=host, port=port)


@vm
def test_a_guest_reaches_its_own_server_by_each_of_its_names(networked):
    result = networked.box.exec(["python3", "-c", OWN_SERVER])
    assert result.stdout.split() == [b"200"] * 7, result.stderr.decode()
    name = networked.box.exec("hostname").stdout.decode().strip()
    assert "502: Boxwood: cannot connect to port 9 of this box" in fetch(networked.box, f"http://{name}:9")[0]


@vm
def test_64_connections_go_out_again_and_again_though_the_server_never_closes_one(networked):
    result = networked.box.exec(["python3", "-c", FILL_OUTBOUND, networked.silent])
    assert result.stdout.split() == [b"64"] * 4, result.stderr.decode()


@vm
def test_64_connections_come_in_at_once_twice_in_a_row_and_one_more_is_closed(networked):
    def greeting(connection):
        with suppress(ConnectionResetError):
            return connection.recv(5)
        return b""

    with networked.box.spawn(["python3", "-c", ECHO]) as server:
        server.stdout.readline()
        for _ in range(2):
            with ExitStack() as held:
                clients = [
                    held.enter_context(socket.create_connection(("127.0.0.1", networked.port))) for _ in range(65)
                ]
                assert [greeting(each) for each in clients] == [b"hello"] * 64 + [b""]
