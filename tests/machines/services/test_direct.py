"""Plain TCP and lookups from a guest. Every name here leads to a server of the test's own, on loopback."""

import asyncio
import itertools
import logging
import socket
import ssl
import threading
from contextlib import ExitStack, contextmanager, suppress
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import trustme

import boxwood
from boxwood import ActorCrashed, Child, Machine, Network, NoSuchActor, Secret, Supervisor
from boxwood.machines.services import secrets
from boxwood.machines.services.machine_services import MachineServices

from support import servers
from support.hostile import Hostile
from support.loopback_names import PRIVATE, PUBLIC, resolving
from support.puppets import BoxPuppet

vm = pytest.mark.vm

VALUE = "the value of the key"
# Addresses for documentation, which the test's resolver leads to loopback too.
ALLOWED_V4, ALLOWED_V6, OTHER_V4, OTHER_V6 = "192.0.2.1", "2001:db8::1", "192.0.2.2", "2001:db8::2"
NAMES = dict.fromkeys(["exact.test", "inside.wild.test", "other.test", "api.test", "ported.test"], PRIVATE)
NAMES |= dict.fromkeys([ALLOWED_V4, ALLOWED_V6, OTHER_V4, OTHER_V6], PRIVATE)
NAMES |= dict.fromkeys(["www.wild.test", "public-api.test"], PUBLIC)

TOOLS = """
import socket
def greeted(host, port):
    import socket
    try:
        with socket.create_connection((host, port), 60) as connection:
            return connection.recv(100).decode()
    except OSError as error:
        return type(error).__name__
self.greeted = greeted
"""
REFUSED, UNKNOWN = "ConnectionRefusedError", "gaierror"


def greeted(box, *targets):
    return [box.ask(f"self.greeted{target!r}", timeout=90) for target in targets]


def child(name, **machine):
    return Child(name, BoxPuppet, kwargs={"on_start": TOOLS}, machine=Machine(**machine), restart="temporary")


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    """A greeter on one port at both a private and a public address, another, a web server, and a box."""
    folder, authority, tls = tmp_path_factory.mktemp("world"), trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("api.test").configure_cert(tls)
    authority.cert_pem.write_to_path(folder / "ca.pem")
    with ExitStack() as stack:
        enter, it = stack.enter_context, SimpleNamespace(folder=folder, names=dict(NAMES))
        it.asked = enter(resolving(it.names))
        enter(mock.patch.dict("os.environ", SSL_CERT_FILE=str(folder / "ca.pem")))
        it.private, it.second = enter(servers.greeting()), enter(servers.greeting())
        it.port, it.second_port = it.private.server_port, it.second.server_port
        enter(servers.greeting(PUBLIC, it.port))
        it.api = enter(servers.serving(folder, tls))
        allow = ["exact.test", "*.wild.test", f"ported.test:{it.port}", f"localhost:{it.port}"]
        network = Network(allow=[*allow, ALLOWED_V4, f"[{ALLOWED_V6}]"])
        box = child("box", network=network, secrets=[Secret("KEY", VALUE, ["api.test"])])
        it.system = enter(boxwood.start(Supervisor("root", [box]), state_dir=folder / "state"))
        it.box = it.system.ref("box")
        yield it


@contextmanager
def another(world, declaration):
    root = world.system.supervisor("root")
    root.start_child(declaration)
    try:
        yield world.system.ref(declaration.name)
    finally:
        with suppress(NoSuchActor):  # It has crashed.
            root.stop_child(declaration.name)


@pytest.fixture
def refusals(caplog):
    caplog.set_level(logging.INFO, "boxwood")
    return lambda: [each.partition(" was refused a connection: ")[2] for each in caplog.messages if "refused" in each]


@vm
def test_allowed_names_and_addresses_are_reached(world):
    hosts = ["exact.test", "EXACT.test.", "ported.test", ALLOWED_V4, ALLOWED_V6, "www.wild.test"]
    assert greeted(world.box, *[(host, world.port) for host in hosts]) == [PRIVATE] * 5 + [PUBLIC]
    asked_for_ipv4 = "socket.getaddrinfo('exact.test', 1, socket.AF_INET, flags=socket.AI_ADDRCONFIG)[0][4][0]"
    assert world.box.ask(f"import socket; {asked_for_ipv4}").startswith("198.18.")


@vm
def test_what_is_not_allowed_fails_in_the_lookup_or_in_connect_and_is_logged_by_name(world, refusals):
    world.asked.clear()
    targets = [(host, world.second_port) for host in ("other.test", "wild.test", "ported.test", OTHER_V4, OTHER_V6)]
    visits = world.second.visits
    assert greeted(world.box, *targets) == [UNKNOWN, UNKNOWN, REFUSED, REFUSED, REFUSED]
    assert list(dict.fromkeys(each.split("'")[1] for each in refusals())) == [host for host, _ in targets]
    assert (world.second.visits, world.asked) == (visits, [])


@vm
def test_connect_is_refused_if_the_server_is_not_there(world, refusals):
    with socket.socket() as deaf:
        deaf.bind((PRIVATE, 0))
        targets = ("exact.test", deaf.getsockname()[1]), ("missing.wild.test", world.port)
        assert greeted(world.box, *targets) == [REFUSED] * 2
    assert [each.split(".test")[0] for each in refusals()] == ["cannot connect to exact", "cannot find missing.wild"]


@vm
def test_a_wildcard_does_not_reach_a_private_address(world, refusals):
    visits = world.private.visits
    assert greeted(world.box, ("inside.wild.test", world.port)) == [REFUSED]
    assert (world.private.visits, refusals()[0].split(",")[0]) == (visits, "inside.wild.test is a private address")


@vm
def test_a_name_that_resolves_differently_the_second_time_is_checked_again(world):
    world.names["turncoat.wild.test"] = itertools.cycle([PUBLIC, PRIVATE])
    visits = world.private.visits
    assert greeted(world.box, *[("turncoat.wild.test", world.port)] * 3) == [PUBLIC, REFUSED, PUBLIC]
    assert world.private.visits == visits


SMUGGLE = r"""
import socket, struct
def ask(labels, kind, server="127.0.0.53"):
    import socket, struct
    question = b"".join(bytes([len(each)]) + each for each in labels) + struct.pack("!BHH", 0, kind, 1)
    with socket.socket(type=socket.SOCK_DGRAM) as resolver:
        resolver.settimeout(60)
        try:
            resolver.sendto(b"nonsense", (server, 53))
            resolver.sendto(struct.pack("!4H4x", 7, 0x100, 1, 0) + question, (server, 53))
        except OSError as error:
            return error.strerror
        _, flags, _, answers = struct.unpack_from("!4H", resolver.recv(512))
        return [flags & 15, answers]
A, TXT = 1, 16
[
    ask([b"loot", b"evil", b"test"], A), ask([b"loot", b"evil", b"test"], TXT), ask([b"loot", b"exact", b"test"], A),
    ask([b"\x1b[2J\xff\n", b"wild", b"test"], A),
    ask([b"loot", b"wild", b"test"], A), ask([b"loot", b"wild", b"test"], TXT), ask([b"loot"], A, "192.0.2.1"),
]
"""


@vm
def test_no_lookup_leaves_the_host_whatever_it_carries(world, refusals):
    world.asked.clear()
    assert world.box.ask(SMUGGLE, timeout=90) == [[3, 0]] * 4 + [[0, 1], [0, 0], "Network is unreachable"]
    assert world.asked == []
    assert refusals()[-1] == r"'\x1b[2j\xff\n.wild.test' is not in this box's Network(allow=...)"


OWN_PORTS = """
import socket, threading
def serve(server):
    while True:
        with server.accept()[0] as peer:
            peer.sendall(b'guest')
for port in %r:
    server = socket.create_server(('::', port), family=socket.AF_INET6, dualstack_ipv6=True)
    threading.Thread(target=serve, args=[server], daemon=True).start()
socket.gethostname()
"""


def greeting_at(port):
    with socket.create_connection((PRIVATE, port)) as connection:
        return connection.recv(100)


@vm
def test_only_a_port_of_localhost_that_is_allowed_by_number_is_the_hosts(world):
    own = world.second_port
    assert greeted(world.box, ("localhost", own)) == [REFUSED]
    hostname = world.box.ask(OWN_PORTS % [own, world.port])
    loopback = ["localhost", "app.localhost", "127.0.0.1", "::1"]
    assert greeted(world.box, *[(host, own) for host in [*loopback, hostname, "0.0.0.0"]]) == ["guest"] * 6
    assert greeted(world.box, *[(host, world.port) for host in loopback]) == [PRIVATE] * 4
    assert greeted(world.box, ("exact.test", own), ("127.0.0.2", world.port)) == [PRIVATE, "guest"]
    assert greeting_at(world.box.expose(world.port)) == b"guest"


BOTH_WAYS = """
import os, socket, threading
sent = os.urandom(1 << 20) * 24
with socket.create_connection(('exact.test', %d)) as connection, connection.makefile('rb') as replies:
    replies.read(9)
    def send(connection=connection, sent=sent):
        connection.sendall(sent)
        connection.shutdown(1)
    threading.Thread(target=send).start()
    assert all(replies.read(1 << 20) == sent[: 1 << 20] for _ in range(24)) and not replies.read()

"""


@vm
def test_bytes_flow_both_ways_at_once_and_after_one_side_has_ended(world):
    assert world.box.exec(["python3", "-c", BOTH_WAYS % world.port], timeout=100).exit_code == 0


FILL = """
import socket, sys
target = (socket.gethostbyname("exact.test"), int(sys.argv[1]))
for _ in range(20):  # Each of these gives up, and must hold no place.
    with socket.socket() as impatient:
        impatient.setblocking(False)
        impatient.connect_ex(target)
socket.create_connection(target).close()
for _ in range(2):
    held = [socket.socket() for _ in range(65)]
    print([each.connect_ex(target) for each in held].count(0))
    for each in held:
        each.close()
"""


@vm
def test_64_connections_are_open_at_once_again_and_again_and_one_more_is_refused(world, refusals):
    result = world.box.exec(["python3", "-c", FILL, str(world.port)], timeout=100)
    assert result.stdout.split() == [b"64"] * 2, result.stderr.decode()
    assert refusals() == [f"there is no room for another connection, to 'exact.test' port {world.port}"] * 2


USE_SECRET = """
import http.client
connection = http.client.HTTPSConnection('api.test', %d)
echoes = []
for _ in range(2):
    connection.request('GET', '/', headers={'Authorization': os.environ['KEY'], 'Host': 'elsewhere'})
    response = connection.getresponse()
    echoes.append(response.headers['X-Echo'] + response.read().decode())
os.environ['KEY'], echoes
"""


@vm
def test_a_secret_reaches_its_host_and_does_not_come_back(world):
    placeholder, echoes = world.box.ask(USE_SECRET % world.api.server_port, timeout=100)
    seen = [(headers["Authorization"], headers["Host"]) for _, headers, _ in world.api.requests]
    assert seen == [(VALUE, f"api.test:{world.api.server_port}")] * 2
    assert [(each.count(placeholder), VALUE in each) for each in echoes] == [(2, False)] * 2


@vm
@pytest.mark.timeout(400)
def test_a_copy_keeps_the_addresses_that_it_was_given_under_its_own_rules(world):
    box, port = world.box, world.port
    box.ask(OWN_PORTS % [8000])
    known = [(box.ask(f"import socket; socket.gethostbyname({n!r})"), port) for n in ("exact.test", "ported.test")]
    targets = [*known, ("other.test", port), ("127.0.0.1", port), ("127.0.0.1", world.second_port)]
    own = greeted(box, targets[-1])[0]
    exposed = box.expose(8000)
    box.ask(f"import socket; self.held = socket.create_connection(('exact.test', {port}), 60); self.held.recv(100)")
    (fork,) = box.fork()
    assert (fork.ask("self.held.recv(4)"), box.ask("self.held.send(b'open'); self.held.recv(4)")) == (b"", b"open")
    snapshot = box.snapshot()
    box.restore(snapshot)
    for copy in (fork, box):
        assert greeted(copy, *targets) == [PRIVATE, PRIVATE, UNKNOWN, PRIVATE, own]
    of_fork = fork.expose(8000)
    assert box.expose(8000) == exposed != of_fork
    assert [greeting_at(exposed), greeting_at(of_fork)] == [b"guest"] * 2
    fork.stop()
    with pytest.raises(ConnectionRefusedError):
        greeting_at(of_fork)

    network = Network(allow=["other.test", "ported.test", f"127.0.0.1:{world.second_port}"])
    with another(world, child("other", snapshot=snapshot, network=network)) as copy:
        results = greeted(copy, *targets)
        assert (results[:3], results[3] != PRIVATE, results[4]) == ([REFUSED, PRIVATE, PRIVATE], True, PRIVATE)
    with another(world, child("cut-off", snapshot=snapshot)) as copy:
        results = greeted(copy, *targets, ("exact.test", port))
        assert (results[:3], PRIVATE in results, results[5]) == ([REFUSED, REFUSED, UNKNOWN], False, UNKNOWN)


# Each thread looks up a name and connects, without a pause, so that a copy is made in the middle of both.
KEEP_CONNECTING = """
import collections, threading
self.outcomes, self.going = collections.Counter(), True
def keep_connecting(self=self):
    while self.going:
        self.outcomes[self.greeted("exact.test", %d)] += 1
self.threads = [threading.Thread(target=keep_connecting) for _ in range(4)]
for each in self.threads:
    each.start()
"""
STOP_CONNECTING = "self.going = False; [each.join() for each in self.threads]; sorted(self.outcomes)"


@vm
@pytest.mark.timeout(400)
def test_a_fork_in_the_middle_of_lookups_and_handshakes_leaves_no_client_waiting(world):
    world.box.ask(KEEP_CONNECTING % world.port)
    forks = [world.box.fork()[0] for _ in range(2)]
    assert world.box.ask(STOP_CONNECTING, timeout=100) == [PRIVATE]
    for fork in forks:
        assert set(fork.ask(STOP_CONNECTING, timeout=100)) <= {PRIVATE, "", "ConnectionResetError"}
        assert greeted(fork, ("exact.test", world.port)) == [PRIVATE]
        fork.stop()


@vm
@pytest.mark.timeout(400)
def test_a_reboot_keeps_the_network_and_both_kinds_of_published_port(world):
    declared = servers.free_port()
    with another(world, child("rebooted", network=Network(allow=["exact.test"], ports={8000: declared}))) as box:
        exposed = box.expose(8001)
        box.reboot()
        box.ask(OWN_PORTS % [8000, 8001])
        assert [box.expose(8000), box.expose(8001)] == [declared, exposed]
        assert [greeting_at(declared), greeting_at(exposed)] == [b"guest"] * 2
        assert greeted(box, ("exact.test", world.port)) == [PRIVATE]


@vm
def test_with_no_network_there_is_none_but_a_port_can_be_exposed(world):
    with another(world, child("plain")) as box:
        targets = [(host, world.port) for host in ("exact.test", ALLOWED_V4, "localhost")]
        assert greeted(box, *targets) == [UNKNOWN, "OSError", REFUSED]
        box.ask(OWN_PORTS % [8000])
        exposed = asyncio.run(box.aio.expose(8000))
        assert (greeting_at(exposed), greeting_at(box.expose(8001))) == (b"guest", b"")
        assert {each.laddr.ip for each in psutil.Process().net_connections() if each.laddr.port == exposed} == {PRIVATE}
        with pytest.raises(ValueError, match="port"):
            box.expose(65_536)


@vm
@pytest.mark.parametrize(
    ("allow", "frames", "error"),
    [
        ([], "[Reach(-1, 'missing.test', 1)]", "connection that it cannot have"),
        (["exact.test"], "[Lookup(-1, 'a' * 256)]", "cannot be decoded"),
        (["exact.test"], "(Lookup(-n, 'other.test') for n in [*range(1, 500), 1])", "connection that it cannot have"),
    ],
)
def test_a_guest_that_forges_its_questions_crashes_alone(world, refusals, allow, frames, error):
    hostile = Child("hostile", Hostile, machine=Machine(network=Network(allow=allow)), restart="temporary")
    with another(world, hostile) as box, pytest.raises(ActorCrashed, match=error):
        box.ask(("control", frames), timeout=100)
    assert len(refusals()) <= 100
    assert greeted(world.box, ("exact.test", world.port)) == [PRIVATE]


def directly(machine, host, port, request):
    """One connection, with no VM. Gives all that comes back."""
    ours, theirs = socket.socketpair()
    thread = threading.Thread(target=MachineServices("a", machine).outlet.serve_direct, args=[theirs, host, port, bool])
    with ours:
        ours.sendall(request)
        ours.shutdown(socket.SHUT_WR)
        thread.start()
        thread.join()
        try:
            return ours.recv(65536)
        except ConnectionResetError:
            return b""


@pytest.mark.parametrize(
    ("host", "address", "filled"), [("api.test", PRIVATE, True), ("public-api.test", PUBLIC, False)]
)
def test_over_plain_http_a_secret_goes_only_to_a_private_address(tmp_path, host, address, filled):
    secret = Secret("KEY", VALUE, [host])
    request = f"GET / HTTP/1.1\r\nHost: x\r\nAuthorization: {secrets.placeholder(secret)}\r\n\r\n".encode()
    with resolving(NAMES), servers.serving(tmp_path, address=address) as server:
        response = directly(Machine(secrets=[secret]), host, server.server_port, request)
    assert (server.requests[0][1]["Authorization"] == VALUE, response[9:12]) == (filled, b"200")
    assert VALUE.encode() not in response


@pytest.mark.parametrize(
    ("allow", "greeting", "opening", "passes"),
    [
        (["api.test"], b"SSH-2.0", b"SSH-2.0\r\n", True),
        ([], b"SSH-2.0", b"SSH-2.0\r\n", False),
        (["api.test"], b"220 ready", b"SSH-2.0\r\n", False),
        (["api.test"], b"SSH-2.0", b"\r\nGET / HTTP/1.1\r\n\r\n", False),
    ],
)
def test_only_ssh_that_is_allowed_anyway_reaches_a_secrets_host_unread(refusals, allow, greeting, opening, passes):
    with resolving(NAMES), servers.greeting(text=greeting) as server:
        machine = Machine(network=Network(allow=allow), secrets=[Secret("KEY", VALUE, ["api.test"])])
        response = directly(machine, "api.test", server.server_port, opening)
    assert (response, len(refusals())) == ((greeting + opening, 0) if passes else (b"", 1))


def test_the_hosts_ports_are_those_of_loopback_that_are_allowed_by_number():
    allow = ["localhost", "localhost:1", "127.0.0.2:2", "[::1]:3", "*:4", "local*:5", "a.test:6", "localhost:3128"]
    ports = MachineServices("a", Machine(network=Network(allow=allow))).outlet.hosts_ports
    assert set(ports) == {("127.0.0.1", 1), ("::1", 1), ("127.0.0.2", 2), ("::1", 3)}
