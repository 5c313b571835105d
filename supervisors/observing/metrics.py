"""Serves a tree's metrics to Prometheus. All is read at the scrape, so a message pays for none of it."""

from __future__ import annotations

import re
from collections import Counter as Tally
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, get_args

from boxwood.actors.errors import StartFailed
from boxwood.actors.host.mail.router import Router
from boxwood.actors.host.reporting.journal import log
from boxwood.supervisors.observing import usage
from boxwood.supervisors.status import State, status_of
from boxwood.transport.text import printable

if TYPE_CHECKING:
    from prometheus_client import Metric

_ENDPOINT = re.compile(r"(?:(?:\[(?P<v6>[0-9a-fA-F:.]+)\]|(?P<host>[\w.-]+)):)?(?P<port>[0-9]{1,5})")
_STORED = {
    "stored": ("boxwood_stored_messages", "Messages on disk that have not settled."),
    "stored_age_seconds": ("boxwood_stored_message_age_seconds", "How long the oldest of those has been there."),
    "stored_dead_letters": ("boxwood_stored_dead_letters", "Dead letters on disk."),
    "keys_awake": ("boxwood_keys_awake", "Keys that are running or starting."),
    "keys_asleep": ("boxwood_keys_asleep", "Keys that are only on disk."),
}


def endpoint(text: str) -> tuple[str, int]:
    """Raises `TypeError` or `ValueError`."""
    complaint = f'metrics must be "PORT" or "HOST:PORT", such as "9464", not {text!r}'
    if not isinstance(text, str):
        raise TypeError(complaint)
    match = _ENDPOINT.fullmatch(text.strip())
    if not match or int(match["port"]) > 65_535:
        raise ValueError(complaint)
    return match["v6"] or match["host"] or "127.0.0.1", int(match["port"])


@contextmanager
def serving(router: Router, tree: str, host: str, port: int) -> Iterator[None]:
    try:
        import prometheus_client
    except ImportError:
        raise StartFailed("metrics need prometheus-client: pip install 'boxwood[metrics]'") from None
    registry = prometheus_client.CollectorRegistry()
    registry.register(_Collector(router, tree))
    prometheus_client.ProcessCollector(registry=registry)
    shown = f"[{host}]" if ":" in host else host
    try:
        server, thread = prometheus_client.start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        raise StartFailed(f"cannot serve metrics on {shown}:{port}: {getattr(error, 'strerror', error)}") from None
    log.info("metrics are at http://%s:%d/metrics", shown, server.server_port)
    try:
        yield
    finally:
        server.shutdown()
        server.server_close()
        thread.join()


class _Collector:
    def __init__(self, router: Router, tree: str) -> None:
        self._router = router
        self._tree = tree

    def collect(self) -> list[Metric]:
        from prometheus_client.core import CounterMetricFamily as Counter
        from prometheus_client.core import GaugeMetricFamily as Gauge

        who = ["tree", "actor", "kind"]
        state = Gauge("boxwood_state", "1 for the state that it is in.", labels=[*who, "state"])
        queued = Gauge("boxwood_queued_messages", "Messages waiting in its mailbox.", labels=who)
        handled = Counter("boxwood_handled_messages", "Messages and events that it has handled.", labels=who)
        dead = Counter("boxwood_dead_letters", "Messages for it that were dropped.", labels=who)
        restarts = Counter("boxwood_restarts", "Times that it has been restarted.", labels=who)
        crashes = Counter("boxwood_crashes", "Its crashes and failed starts.", labels=[*who, "cause"])
        cpu = Counter("boxwood_cpu_seconds", "The host's CPU time that this incarnation has used.", labels=who)
        memory = Gauge("boxwood_memory_bytes", "The host's memory that is this box's alone.", labels=who)

        stored = {field: Gauge(name, text, labels=who) for field, (name, text) in _STORED.items()}

        # Keys come and go without limit, so they are counted under their `Keyed`.
        everyone = list(self._router.addresses.values())
        addresses = [each for each in everyone if each.parent and not each.is_key]
        figures = {each: each.store.figures(each) for each in addresses if each.store}
        usages = usage.measure(addresses)
        for address in addresses:
            status, labels = status_of(address), [printable(self._tree), printable(address.name), address.kind]
            for each in get_args(State):
                state.add_metric([*labels, each], each == status.state)
            restarts.add_metric(labels, status.restarts)
            keys = [each for each in everyone if each.parent is address] if address.kind == "keyed" else []
            counted = [address, *keys]
            for cause, count in sum((Tally(each.crashes.copy()) for each in counted), Tally[str]()).items():
                crashes.add_metric([*labels, cause], count)
            if address.kind != "supervisor":
                queued.add_metric(labels, status.queued)
                dead.add_metric(labels, sum(each.dead_letters for each in counted))
            if address.kind in ("actor", "box", "keyed"):
                handled.add_metric(labels, sum(each.handled for each in counted))
            for field, value in figures[address].result().items() if address in figures else ():
                stored[field].add_metric(labels, value or 0)
            if used := usages.get(address.name):
                cpu.add_metric(labels, used.cpu_seconds)
                if used.memory_bytes is not None:
                    memory.add_metric(labels, used.memory_bytes)
        return [
            state,
            queued,
            handled,
            dead,
            restarts,
            crashes,
            cpu,
            memory,
            *(each for each in stored.values() if each.samples),
        ]
