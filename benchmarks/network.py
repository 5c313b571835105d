"""A download over plain TCP against the same through the proxy, from a server on the host's loopback.

python benchmarks/network.py [MEGABYTES]
"""

import http.client
import http.server
import os
import sys
import threading
import time

import boxwood
from boxwood import Box, Child, Machine, Network, Supervisor

MEGABYTE = bytes(1_000_000)
DOWNLOADS, SMALL_REQUESTS = 9, 30
DIRECT, PROXIED, TUNNELLED = ROUTES = "over plain TCP", "through the proxy", "through the proxy's CONNECT"


class Downloader(Box):
    def on_receive(self, request: tuple[str, str, int]) -> float:
        """Seconds from before the connection to the last byte."""
        route, server, megabytes = request
        proxy = os.environ["http_proxy"].removeprefix("http://")
        connection = http.client.HTTPConnection(server if route == DIRECT else proxy)
        if route == TUNNELLED:
            connection.set_tunnel(server)
        buffer, received, began = bytearray(256 * 1024), 0, time.perf_counter()
        connection.request("GET", f"http://{server}/{megabytes}" if route == PROXIED else f"/{megabytes}")
        with connection.getresponse() as response:
            while size := response.readinto(buffer):
                received += size
        seconds = time.perf_counter() - began
        connection.close()
        assert (response.status, received) == (200, megabytes * len(MEGABYTE))
        return seconds


class Zeros(http.server.BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        megabytes = int(self.path[1:])
        self.send_response_only(200)
        self.send_header("Content-Length", str(megabytes * len(MEGABYTE)))
        self.end_headers()
        for _ in range(megabytes):
            self.wfile.write(MEGABYTE)


def main(megabytes: int = 50) -> bool:
    from reporting import describe_host, judge, show

    describe_host()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Zeros) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"127.0.0.1:{server.server_port}"
        child = Child("box", Downloader, machine=Machine(network=Network(allow=[address])))
        with boxwood.start(Supervisor("bench", [child])) as system:

            def measure(what: str, size: int, runs: int) -> dict[str, float]:
                """The routes take turns, so that the machine's noise falls on them alike."""
                box = system.ref("box")
                turns = [{each: box.ask((each, address, size), timeout=300) for each in ROUTES} for _ in range(runs)]
                return {route: show(f"{what} {route}", [turn[route] for turn in turns]) for route in ROUTES}

            measure("an empty response", 0, SMALL_REQUESTS)
            seconds = measure(f"{megabytes} MB", megabytes, DOWNLOADS)
        server.shutdown()
    print()
    decisions = [
        judge(f"plain TCP's rate / that {route}", seconds[route] / seconds[DIRECT], at_least=0.9)
        for route in (PROXIED, TUNNELLED)
    ]
    return all(decisions)


if __name__ == "__main__":
    sys.exit(0 if main(*map(int, sys.argv[1:])) else 1)
