"""A remote ask against a local ask and a Ray call, what reaches a node, and what each box and message costs a driver.

python benchmarks/cluster.py [BOXES]

The cluster is a head and two workers on this host, whose homes start empty.
"""

import itertools
import logging
import sys
import time
from contextlib import suppress
from pathlib import Path

import boxwood
from boxwood import ActorCrashed, Box, Child, Supervisor

ROUNDS = 10
ASKS = 100
IDLE_SECONDS = 10
GATEWAY = "boxwood.machines.cluster.gateway_main"

_numbers = itertools.count(1)


class Echo(Box):
    def on_receive(self, message: object) -> object:
        if message == "crash":
            raise RuntimeError
        return message


class Transfers(logging.Handler):
    sent_bytes = 0

    def emit(self, record: logging.LogRecord) -> None:
        self.sent_bytes += getattr(record, "sent_bytes", 0)


def tree() -> Supervisor:
    return Supervisor("bench", [Child("echo0", Echo)], max_restarts=10_000)


def boxes_on(system: boxwood.System, node: str, count: int) -> list[boxwood.Ref]:
    """Ray chooses, so the boxes that it puts elsewhere are kept until there are enough on this node."""
    bench, there, strays = system.supervisor("bench"), [], []
    while len(there) < count:
        box = bench.start_child(Child(f"echo{next(_numbers)}", Echo))
        (there if system.status()[box.name].node == node else strays).append(box)
    for box in strays:
        bench.stop_child(box.name)
        bench.delete_child(box.name)
    return there


def compare_asks(wired: boxwood.Ref, ray_only: boxwood.Ref, address: str) -> bool:
    import ray
    from reporting import judge, show, timed

    @ray.remote(num_cpus=1)  # The head has none, so it is on a worker too.
    class RayEcho:
        def echo(self, message: object) -> object:
            return message

    with ray.init(address, logging_level=logging.ERROR), boxwood.start(tree()) as here:
        actor, local = RayEcho.remote(), here.ref("echo0")
        asks = {
            "a Ray call": lambda: ray.get(actor.echo.remote("hello")),
            "an ask to a local box": lambda: local.ask("hello"),
            "an ask to a remote box": lambda: wired.ask("hello"),
            "the same with BOXWOOD_RAY_ONLY": lambda: ray_only.ask("hello"),
        }
        met = True
        for manner, pause, count in (("one after another", 0, ASKS), ("10 ms apart", 0.01, ASKS // 4)):
            times: dict[str, list[float]] = {what: [] for what in asks}
            for _ in range(ROUNDS):  # In turns, so that noise falls on all alike.
                for what, ask in asks.items():
                    times[what] += [time.sleep(pause) or timed(ask) for _ in range(count)]
            call, near, far, slow = (show(f"{what}, {manner}", seconds) for what, seconds in times.items())
            met &= judge("what a remote ask adds, in Ray calls", (far - near) / call, 1.5)
            print(f"{'the same with BOXWOOD_RAY_ONLY':58} {(slow - near) / call:9.3f}")
    return met


def measure_driver(system: boxwood.System, boxes: int, transfers: Transfers) -> bool:
    import psutil
    from reporting import judge, timed

    from support.ray_cluster import running

    program = psutil.Process()
    (gateway,) = running(GATEWAY, program.children(recursive=True))
    processes = {"the program": program, "its gateway": gateway}

    def usage() -> list[tuple[float, ...]]:
        return [
            (sum(each.cpu_times()[:2]), each.memory_info().rss / 1024, each.num_fds(), each.num_threads())
            for each in processes.values()
        ]

    def idle() -> list[tuple[float, ...]]:
        before = usage()
        time.sleep(IDLE_SECONDS)
        return [((now[0] - then[0]) / IDLE_SECONDS, *now[1:]) for then, now in zip(before, usage(), strict=True)]

    alone, sent = idle(), transfers.sent_bytes
    refs = boxes_on(system, "w1", boxes)
    met = judge(f"bytes of image sent for {boxes} more boxes", transfers.sent_bytes - sent, 0)
    for who, one, many in zip(processes, alone, idle(), strict=True):
        cpu, kib, fds, threads = ((b - a) / boxes for a, b in zip(one, many, strict=True))
        print(f"an idle box costs {who}: {cpu:.3%} of a core, {kib:.0f} KiB, {fds:.0f} files, {threads:.0f} threads")

    before = usage()
    seconds = timed(lambda: [each.result() for each in [ref.submit(n) for n in range(ASKS * 3) for ref in refs]])
    count = ASKS * 3 * boxes
    print(f"asks to {boxes} boxes at once: {count / seconds:,.0f} a second")
    for who, then, now in zip(processes, before, usage(), strict=True):
        print(f"each costs {who} {(now[0] - then[0]) / count * 1000:.3f} ms of CPU")
    return met


def main(boxes: int) -> bool:
    from reporting import describe_host, show, timed

    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.ray_cluster import ray_cluster

    describe_host()
    log, transfers = logging.getLogger("boxwood"), Transfers()
    log.addHandler(transfers)
    log.setLevel(logging.INFO)
    log.propagate = False
    with (
        ray_cluster(cpus=boxes + 4, memory_mib=(boxes + 4) * 256) as cluster,
        boxwood.start(tree(), cluster=cluster.address) as system,
    ):
        print(f"sent to each worker for the first box: {transfers.sent_bytes / len(cluster.workers) / 2**20:.0f} MiB")
        echo = system.ref("echo0")

        def crash_and_ask() -> None:
            with suppress(ActorCrashed):
                echo.ask("crash")
            echo.ask("hello")

        show("from a crash to the next answer", [time.sleep(2) or timed(crash_and_ask) for _ in range(ROUNDS)])
        (echo,), (ray_only,) = boxes_on(system, "w1", 1), boxes_on(system, "w2", 1)
        show("an ask and its answer of 16 MiB each", [timed(lambda: echo.ask(bytes(16 << 20))) for _ in range(3)])
        return compare_asks(echo, ray_only, cluster.address) & measure_driver(system, boxes, transfers)


if __name__ == "__main__":
    sys.exit(not main(max(3, int(sys.argv[1])) if sys.argv[1:] else 20))
