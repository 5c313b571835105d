"""`boxwood serve`, through E2B's SDK: its cost over the same work done directly, and whether it grows.

python benchmarks/serve.py [SANDBOXES [MEGABYTES]]
"""

import hashlib
import logging
import os
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
from e2b import Sandbox
from reporting import describe_host, judge, show, timed

import boxwood
from boxwood.e2b import templates

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.e2b_server import serving

CLIENTS = 20
STARTS, COMMANDS = 10, 50
#: What the SDK makes of `commands.run("true")`.
COMMAND = ["/bin/bash", "-l", "-c", "true"]
MACHINE = templates.all_templates(templates.TemplateFile(), ())[templates.BASE]
#: What each gauge may grow by, from the end of the first fifth of the sandboxes to the end of the last.
#: The SDK keeps idle connections open, up to about one for each client.
FLAT = {"MiB": 10, "connections": CLIENTS, "other descriptors": 8, "threads": 2, "VMs": 1}
# Long enough for a spare VM to be made, so that it slows neither side's next turn.
REST_SECONDS = 1


def start_directly() -> float:
    began = time.perf_counter()
    with boxwood.sandbox(MACHINE) as box:
        assert box.exec(COMMAND).exit_code == 0
        return time.perf_counter() - began


def start_by_sdk() -> float:
    began = time.perf_counter()
    with Sandbox.create(request_timeout=600) as sandbox:
        sandbox.commands.run("true")
        return time.perf_counter() - began


def compare_starts(runs: int) -> float:
    direct, served = [], []
    for _ in range(1 + runs):
        for times, start in ((direct, start_directly), (served, start_by_sdk)):
            times.append(start())
            time.sleep(REST_SECONDS)
    return show("Sandbox.create() and a command", served[1:]) / show("boxwood.sandbox() and exec", direct[1:])


def compare_commands(runs: int) -> float:
    with boxwood.sandbox(MACHINE) as box, Sandbox.create() as sandbox:
        calls = (lambda: sandbox.commands.run("true"), lambda: box.exec(COMMAND), lambda: box.exec("true"))
        rounds = [[timed(call) for call in calls] for _ in range(5 + runs)][5:]
    served, direct, bare = map(list, zip(*rounds, strict=True))
    ratio = show("commands.run('true')", served) / show("exec of the same login shell", direct)
    show("exec('true'), which needs no login shell", bare)
    return ratio


def gauges(server: psutil.Process) -> dict[str, float]:
    """The server's, once it is idle."""
    time.sleep(2 * REST_SECONDS)
    vms = 0
    for child in server.children(recursive=True):
        with suppress(psutil.Error):
            vms += child.name().startswith("qemu-system")
    connections = len(server.net_connections("tcp"))
    readings = (
        server.memory_info().rss / 2**20,
        connections,
        server.num_fds() - connections,
        server.num_threads(),
        vms,
    )
    return dict(zip(FLAT, readings, strict=True))


def churn(server: psutil.Process, count: int) -> list[bool]:
    def use(number: int) -> None:
        with Sandbox.create(retries=0) as sandbox:
            assert sandbox.commands.run(f"echo {number}").stdout == f"{number}\n"

    errors, readings, seconds = [], [], []
    with ThreadPoolExecutor(CLIENTS) as clients:
        for fifth in range(5):
            began = time.perf_counter()
            uses = [clients.submit(use, number) for number in range(fifth, count, 5)]
            errors += filter(None, [each.exception() for each in uses])
            seconds.append((time.perf_counter() - began) / len(uses))
            readings.append(gauges(server))
    print(f"{CLIENTS} clients made {1 / statistics.mean(seconds):.1f} sandboxes a second", *errors[:5], sep="\n")
    first, last = readings[0], readings[-1]
    return [judge(f"errors in {count} sandboxes", len(errors), 0)] + [
        judge(f"growth in {name}, from {first[name]:.0f} to {last[name]:.0f}", last[name] - first[name], allowed)
        for name, allowed in FLAT.items()
    ]


def transfer(server: psutil.Process, megabytes: int) -> float:
    """The MiB that the server's peak memory rises by."""
    sent, received = hashlib.sha256(), hashlib.sha256()

    def pieces() -> Iterator[bytes]:
        for _ in range(megabytes):
            sent.update(piece := os.urandom(1_000_000))
            yield piece

    def download() -> None:
        for piece in sandbox.files.read("big", format="stream"):
            received.update(piece)

    def peak_mib() -> float:
        return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[0]) / 1024

    with Sandbox.create(timeout=3600) as sandbox:
        Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # Resets the peak.
        before = peak_mib()
        show(f"upload of {megabytes} MB", [timed(lambda: sandbox.files.write("big", pieces()))])
        show(f"download of {megabytes} MB", [timed(download)])
        assert received.digest() == sent.digest()
        return peak_mib() - before


def main(sandboxes: int = 200, megabytes: int = 500) -> bool:
    logging.basicConfig(level=logging.ERROR)
    describe_host()
    with tempfile.TemporaryDirectory() as folder, serving(Path(folder)) as served:
        server = psutil.Process(served.process.pid)
        decisions = [
            judge("create and a first command / directly", compare_starts(min(STARTS, sandboxes)), 1.3),
            judge("a command / exec", compare_commands(COMMANDS), 1.3),
            # Before the churn, which leaves freed memory that a transfer could use unseen.
            judge("MiB that the server grows by during the transfers", transfer(server, megabytes), 50),
            *churn(server, max(5, sandboxes)),
        ]
        served.stop()
    return all(decisions)


if __name__ == "__main__":
    sys.exit(0 if main(*map(int, sys.argv[1:])) else 1)
