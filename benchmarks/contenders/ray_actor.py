"""A Ray actor that is restarted without limit, and whose calls are retried.

It runs in a network namespace of its own: with its usage statistics off, Ray still calls on cloud metadata addresses.
"""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import ray

from boxwood.guest.kernel import bring_up_loopback
from contenders import method

_TUNED = {
    "task_retry_delay_ms": 0,
    "task_actor_unavailable_retry_delay_base_ms": 0,
    "task_events_report_interval_ms": 0,
    "num_workers_soft_limit": 100,
    "idle_worker_killing_time_threshold_ms": 600_000,
}


@ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1, enable_task_events=False)
class Echo:
    def echo(self, message: str) -> str:
        return message

    def pid(self) -> int:
        return os.getpid()


def speed() -> method.Samples:
    with _actor("tuned") as actor:
        return {
            **method.calls(lambda: ray.get(actor.echo.remote(method.MESSAGE))),
            "rate": method.rates(lambda count: ray.get([actor.echo.remote(method.MESSAGE) for _ in range(count)])),
        }


def recovery(settings: str) -> method.Samples:
    with _actor(settings) as actor:
        seconds = method.restarts(lambda: ray.get(actor.pid.remote()), lambda: ray.get(actor.echo.remote("")))
        if settings != "tuned":
            return {"restart": seconds}
        idlers = [Echo.remote() for _ in range(method.IDLERS)]
        pids = ray.get([idler.pid.remote() for idler in idlers])
        time.sleep(method.SETTLE_SECONDS)
        return {"restart": seconds, "memory": [method.private_mib(pids) / method.IDLERS]}


@contextmanager
def _actor(settings: str) -> Iterator[Any]:
    assert not any(interface.isup for interface in psutil.net_if_stats().values()), "run it with no network"
    bring_up_loopback()
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    with tempfile.TemporaryDirectory(prefix="ray") as folder:
        ray.init(
            "local",
            # Ray starts a worker ahead for each CPU: its nearest thing to a spare machine.
            num_cpus=method.KILLS + 2 if settings == "warm" else None,
            include_dashboard=False,
            log_to_driver=False,
            _temp_dir=folder,
            _system_config={} if settings == "default" else _TUNED,
        )
        try:
            actor = Echo.remote()
            time.sleep(3 * method.SETTLE_SECONDS if settings == "warm" else method.SETTLE_SECONDS)
            yield actor
        finally:
            ray.shutdown()
