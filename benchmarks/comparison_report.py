"""The report of compare.py, in Markdown."""

import importlib.metadata
import math
import os
import platform
import subprocess
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil
from reporting import accelerator_name, cpu_name

from boxwood.machines.qemu.hypervisor import qemu_path

#: The samples of each measure, of each contender.
Results = dict[str, dict[str, list[float]]]

#: By a measure's name, up to any comma. Any other is a time.
_UNITS = {"rate": "per s", "turnover": "per s", "memory": "MiB", "idle": "cores", "answered": "boxes"}


class Target(NamedTuple):
    what: str
    value: Callable[[], float]
    at_most: float = math.inf
    at_least: float = -math.inf


def print_report(results: Results, targets: list[Target], notes: list[str], seconds: float) -> bool:
    """False if a target is missed."""
    print("# Boxwood beside its peers\n")
    for line in [*_host(), f"The run took {seconds / 60:.1f} minutes.", *dict.fromkeys(notes)]:
        print("-", line)
    verdicts = [_judge(target) for target in targets]
    _table("Targets", ["measure", "result", "target", "verdict"], verdicts)
    _table("Figures", ["contender", "measure", "median", "99th percentile", "least", "unit", "n"], _figures(results))
    return not any(row[-1] == "**MISSED**" for row in verdicts)


def _host() -> list[str]:
    cores, gib = len(os.sched_getaffinity(0)), psutil.virtual_memory().total / 2**30
    qemu = _output(qemu_path(), "--version").removeprefix("QEMU emulator version ")
    commit = _output("git", "describe", "--always", "--dirty")
    erlang = _output("erl", "-noshell", "-eval", "io:put_chars(erlang:system_info(otp_release)), halt().")
    peers = [f"{name} {_version(name)}" for name in ("Ray", "xoscar", "pykka")]
    return [
        f"CPU: {cpu_name()}, {cores} cores, {gib:.0f} GiB of memory",
        f"Accelerator: **{accelerator_name()}**",
        f"Linux {platform.release()}, QEMU {qemu or 'missing'}, Python {platform.python_version()}",
        f"Boxwood {_version('boxwood')}" + (f" at {commit}" if commit else ""),
        f"Peers: {', '.join(peers)}, Erlang/OTP {erlang or 'missing'}",
    ]


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "missing"


def _output(*command: str) -> str:
    """Its first line, or nothing if the program is missing."""
    try:
        ended = subprocess.run(command, cwd=Path(__file__).parent, stdin=subprocess.DEVNULL, capture_output=True)
    except FileNotFoundError:
        return ""
    return ended.stdout.decode().partition("\n")[0]


def _judge(target: Target) -> list[str]:
    bound = f"at most {target.at_most:g}" if target.at_most < math.inf else f"at least {target.at_least:g}"
    try:
        value = target.value()
    except KeyError:
        return [target.what, "", bound, "not measured"]
    return [target.what, _number(value), bound, "met" if target.at_least <= value <= target.at_most else "**MISSED**"]


def _figures(results: Results) -> Iterator[list[str]]:
    for name, measures in results.items():
        for measure, samples in measures.items():
            unit = _UNITS.get(measure.partition(",")[0], "ms")
            ordered = sorted(value * (1000 if unit == "ms" else 1) for value in samples)
            figures = (median(ordered), ordered[math.ceil(0.99 * len(ordered)) - 1], ordered[0])
            yield [name, measure, *map(_number, figures), unit, str(len(samples))]


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _table(title: str, heads: list[str], rows: Iterable[list[str]]) -> None:
    rows = [heads, *rows]
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    if len(rows) > 1:
        print(f"\n## {title}\n")
        for row in [heads, ["-" * width for width in widths], *rows[1:]]:
            print("|", " | ".join(map(str.ljust, row, widths)), "|")
