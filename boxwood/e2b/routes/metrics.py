"""What a sandbox says of its own CPU, memory and disk."""

import math
import re
from typing import Any

from starlette.routing import Route

from boxwood.e2b.errors import Refusal
from boxwood.e2b.http.exchange import Exchange
from boxwood.e2b.limits import KIB
from boxwood.e2b.routes.gate import Gate
from boxwood.e2b.sandboxes.fleet import Fleet
from boxwood.e2b.sandboxes.records import now
from boxwood.e2b.sandboxes.run import ROOT, Run

_ASK = "cat /proc/stat /proc/meminfo; stat -f -c 'disk %S %b %a' /"
_ASK_SECONDS = 20


def routes(gate: Gate) -> list[Route]:
    return [gate.to_api("GET", "/sandboxes/{id}/metrics", _metrics)]


async def _metrics(fleet: Fleet, exchange: Exchange) -> None:
    """A sample is taken only when one is asked for, so that an idle sandbox stays idle."""
    run = fleet.find(exchange.request.path_params["id"]).run
    start, end = float(exchange.query.get("start", 0)), float(exchange.query.get("end", math.inf))
    if run:
        run.samples.append(await _sample(run))
    samples = run.samples if run else ()
    await exchange.reply([each for each in samples if start <= each["timestampUnix"] <= end])


async def _sample(run: Run) -> dict[str, Any]:
    time = now()
    answer = await run.box.aio.exec(_ASK, user=ROOT, timeout=_ASK_SECONDS, max_output=256 * KIB)
    lines = re.findall(r"^(\w+):?((?: +\d{1,18})+)", answer.stdout.decode(errors="replace"), re.MULTILINE | re.ASCII)
    rows = {name: [int(number) for number in numbers.split()] for name, numbers in lines}
    try:
        ticks, idle, (block, blocks, free) = sum(rows["cpu"][:8]), sum(rows["cpu"][3:5]), rows["disk"]
        total, available, cached = (rows[name][0] * KIB for name in ("MemTotal", "MemAvailable", "Cached"))
    except (KeyError, ValueError):
        raise Refusal(500, "The sandbox did not say what it uses; it needs `cat` and `stat` for that") from None
    (ticks_before, idle_before), run.ticks = run.ticks, (ticks, idle)
    return {
        "timestamp": time,
        "timestampUnix": int(time.timestamp()),
        "cpuCount": sum(name.startswith("cpu") for name in rows) - 1,
        "cpuUsedPct": round(100 * (1 - (idle - idle_before) / max(1, ticks - ticks_before)), 2),
        "memTotal": total,
        "memUsed": total - available,
        "memCache": cached,
        "diskTotal": block * blocks,
        "diskUsed": block * (blocks - free),
    }
