"""Describes every name in a tree, for `ps`, `tree` and `top`."""

import time
from collections import defaultdict
from typing import Any

from boxwood.actors.host.mail.address import Address
from boxwood.actors.host.mail.router import Router
from boxwood.actors.host.reporting.secrecy import Secrecy
from boxwood.supervisors.observing import usage
from boxwood.supervisors.status import status_of

_ERROR_CHARS = 500


def of(router: Router, *, with_usage: bool) -> list[dict[str, Any]]:
    """Depth first, children in the order that they were added, and the broker last."""
    addresses = list(router.addresses.values())
    children: dict[Address | None, list[Address]] = defaultdict(list)
    for address in addresses:
        children[address.parent].append(address)
    stored = {each: each.store.figures(each) for each in addresses if each.store}
    usages = usage.measure(addresses) if with_usage else {}
    secrecy = router.secrecy.with_environment()
    rows, unvisited = [], [each for top in children[None] for each in children[top]]
    while unvisited:
        address = unvisited.pop()
        row = _row(address, children[address], usages.get(address.name), secrecy)
        rows.append(row | stored[address].result() if address in stored else row)
        unvisited += reversed(children[address])
    return rows


def _row(address: Address, members: list[Address], used: usage.Usage | None, secrecy: Secrecy) -> dict[str, Any]:
    status, cell = status_of(address), address.cell
    started_at = cell.started_at if cell and not cell.exit else None
    exit = status.exit
    return vars(status) | {
        "exit": exit
        and {"cause": exit.cause, "code": exit.code, "error": exit.error and secrecy.cut(exit.error, _ERROR_CHARS)},
        "handled": address.handled + sum(each.handled for each in members if address.kind in ("pool", "keyed")),
        "crashes": sum(address.crashes.copy().values()),
        "uptime_seconds": started_at and round(time.monotonic() - started_at, 3),
        "cpu_seconds": used and round(used.cpu_seconds, 3),
        "memory_bytes": used and used.memory_bytes,
    }
