"""Programs that know nothing of proxies, in a guest, against their real servers on the host's loopback."""

import secrets
import ssl
import subprocess
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import pytest
import trustme

import boxwood
from boxwood import Image, Machine, Network, Secret

from support import daemons, servers
from support.loopback_names import PRIVATE, PUBLIC, resolving

pytestmark = [pytest.mark.vm, pytest.mark.timeout(900)]

IMAGE = Image.debian().apt("busybox-static", "git", "nodejs", "postgresql-client", "redis-tools")
NAMES = {"www.site.test": PUBLIC} | dict.fromkeys(["cache.test", "db.test", "git.test", "api.test"], PRIVATE)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder, authority, tls = tmp_path_factory.mktemp("served"), trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("api.test").configure_cert(tls)
    authority.cert_pem.write_to_path(folder / "ca.pem")
    subprocess.run(["git", "init", "-q", "--bare", "-b", "main", folder / "project.git"], check=True)
    with ExitStack() as stack:
        enter = stack.enter_context
        enter(resolving(NAMES))
        enter(mock.patch.dict("os.environ", SSL_CERT_FILE=str(folder / "ca.pem")))
        it = SimpleNamespace(folder=folder, value=secrets.token_hex(20))
        it.redis, it.postgresql, it.git = (
            enter(daemons.redis()),
            enter(daemons.postgresql()),
            enter(daemons.git(folder)),
        )
        it.site, it.api = enter(servers.serving(folder, address=PUBLIC)), enter(servers.serving(folder, tls))
        allow = ["cache.test", f"localhost:{it.redis}", f"db.test:{it.postgresql}", "git.test", "*.site.test"]
        machine = Machine(
            image=IMAGE, network=Network(allow=allow), secrets=[Secret("API_KEY", it.value, ["api.test"])]
        )
        it.box = enter(boxwood.sandbox(machine))
        yield it


def run(world, script):
    result = world.box.exec(f"set -e; unset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY; {script}", timeout=300)
    assert result.exit_code == 0, result.stderr.decode()
    return result.stdout.decode()


def test_redis_is_reached_by_name_and_as_a_port_of_the_hosts_localhost(world):
    script = f"redis-cli -h cache.test -p {world.redis} set key value; redis-cli -p {world.redis} get key"
    assert run(world, script) == "OK\nvalue\n"


def test_psql_queries_postgresql(world):
    query = "select sum(n) from generate_series(1, 100) n"
    assert run(world, f"psql -h db.test -p {world.postgresql} -U postgres -Atc '{query}'") == "5050\n"


def test_git_pushes_and_clones(world):
    url = f"git://git.test:{world.git}/project.git"
    script = f"""git init -q -b main first; cd first; head -c 2000000 /dev/urandom >big; git add big
        git -c user.name=a -c user.email=a@git.test commit -qm big; git push -q {url} main
        git clone -q {url} ../second; cmp big ../second/big; git rev-parse HEAD"""
    pushed = run(world, script)
    assert pushed == subprocess.check_output(["git", "rev-parse", "main"], cwd=world.folder / "project.git", text=True)


def test_nodes_fetch_reaches_a_site_uses_a_secret_and_is_told_of_a_refusal(world):
    world.box.write(
        "fetch.mjs",
        f"""const headers = {{Authorization: process.env.API_KEY}};
        console.log((await fetch("http://www.site.test:{world.site.server_port}/")).status);
        const response = await fetch("https://api.test:{world.api.server_port}/", {{headers}});
        console.log(response.headers.get("X-Echo") === process.env.API_KEY);
        await fetch("http://other.test:{world.site.server_port}/").catch(error => console.log(error.cause.code));
        await fetch("http://db.test:{world.site.server_port}/").catch(error => console.log(error.cause.code));""",
    )
    assert run(world, "NODE_USE_ENV_PROXY=0 node fetch.mjs").split() == ["200", "true", "ENOTFOUND", "ECONNREFUSED"]
    assert [headers["Authorization"] for _, headers, _ in world.api.requests] == [world.value]


def test_a_static_binary_resolves_a_name_and_connects(world):
    script = f"""ldd /bin/busybox 2>&1 | grep -q 'not a dynamic'
        busybox wget -qO- http://www.site.test:{world.site.server_port}/static"""
    assert run(world, script).startswith("/static\n")


# It prints the server's greeting, or why there is none.
MUSL_CLIENT = r"""
#include <netdb.h>
#include <stdio.h>
#include <unistd.h>
int main(int count, char **words) {
    struct addrinfo *found, wanted = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_ADDRCONFIG};
    char text[100] = "";
    if (getaddrinfo(words[1], words[2], &wanted, &found)) return puts("unknown") < 0;
    int server = socket(found->ai_family, SOCK_STREAM, 0);
    if (connect(server, found->ai_addr, found->ai_addrlen)) return puts("refused") < 0;
    return read(server, text, sizeof text - 1) < 0 || puts(text) < 0;
}
"""


def test_musls_resolver_is_answered(world, tmp_path):
    command = ["musl-gcc", "-static", "-x", "c", "-o", tmp_path / "client", "-"]
    subprocess.run(command, input=MUSL_CLIENT, text=True, check=True)
    world.box.upload(tmp_path / "client", "/usr/local/bin/client")
    with servers.greeting() as server:
        script = f"for host in cache.test db.test other.test; do client $host {server.server_port}; done"
        assert run(world, script).split() == [PRIVATE, "refused", "unknown"]
