"""Boxwood beside Ray, xoscar, pykka and Erlang, and beside bare VMs.

scripts/compare > report.md    installs the peers, and runs this

The report is Markdown, and progress goes to standard error. A peer that is missing or fails is named in the report,
and the rest is measured. The exit status is 1 if a target is missed or a run fails.
"""

import argparse
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil
from comparison_report import Results, Target, print_report

from boxwood import BoxwoodError
from boxwood.machines.qemu import accelerator

VM, PROCESS, RAY, BARE = "Boxwood, VM", "Boxwood, process", "Ray, no retry delay", "bare VM"
RAY_OTHERS = {"Ray, its defaults": "default", "Ray, no delay, workers ready": "warm"}
WITH_NUMPY, WITHOUT_NUMPY = "numpy's image, importing it", "numpy's image, not importing it"
TEN, HUNDRED, HUNDRED_BARE = "10 boxes", "100 boxes", "100 bare VMs"
CONTENDERS = ("vm", "process", "bare", "numpy", "ray", "xoscar", "pykka", "erlang")
#: What 100 boxes need.
CROWD_GIB = 5


class Run(NamedTuple):
    contender: str
    #: Under which its samples are reported.
    name: str
    #: A module of contenders/, a function in it, and its arguments.
    order: str


_ERLANG = Run("erlang", "Erlang", "erlang everything")
# The host's speed drifts, so these take turns, and their samples are pooled.
_ROUNDS = 3
_SPEED = [
    Run("vm", VM, "boxes speed vm"),
    Run("pykka", "pykka", "pykka_actor speed"),
    Run("ray", RAY, "ray_actor speed"),
    Run("bare", BARE, "floor speed"),
    Run("process", PROCESS, "boxes speed process"),
    Run("xoscar", "xoscar", "xoscar_actor speed"),
]
PARTS = {
    "calls": [*_SPEED * _ROUNDS, _ERLANG],
    "restarts": [
        _ERLANG,
        Run("process", PROCESS, "boxes recovery process"),
        Run("bare", BARE, "floor recovery"),
        Run("vm", VM, "boxes recovery vm"),
        Run("ray", RAY, "ray_actor recovery tuned"),
        *(Run("ray", name, f"ray_actor recovery {settings}") for name, settings in RAY_OTHERS.items()),
        Run("xoscar", "xoscar", "xoscar_actor recovery"),
    ],
    "pristine": [
        Run("bare", BARE, "floor turnover"),
        Run("vm", VM, "boxes turnover"),
        Run("numpy", WITHOUT_NUMPY, "numpy_boxes turnover without"),
        Run("numpy", WITH_NUMPY, "numpy_boxes turnover with"),
    ],
    "start": [Run("vm", VM, "boxes first_answer")],
    "crowd": [
        Run("vm", TEN, "boxes crowd 10"),
        Run("vm", HUNDRED, "boxes crowd 100"),
        Run("bare", HUNDRED_BARE, "floor crowd 100"),
    ],
    "profile": [
        Run("vm", "QEMU's CPU for a new box", "profile box"),
        Run("bare", "QEMU's CPU for a bare VM", "profile bare"),
    ],
}


def targets(results: Results) -> dict[str, list[Target]]:
    """By part. A value raises `KeyError` if what it needs was not measured."""

    def typical(name: str, measure: str) -> float:
        return median(results[name][measure])

    def ratio(measure: str, one: str, other: str, others_measure: str = ""):
        return lambda: typical(one, measure) / typical(other, others_measure or measure)

    def against_rays_best() -> float:
        return typical(VM, "restart") / min(min(results[name]["restart"]) for name in (RAY, *RAY_OTHERS))

    many = "rate, concurrency=32"
    return {
        "calls": [
            Target("ask into a VM / Ray's call", ratio("call", VM, RAY), 1),
            Target("ask into a VM / raw echo", ratio("call", VM, BARE), 2.5),
            Target("ask into a process box / Ray's call", ratio("call", PROCESS, RAY), 0.4),
            Target("the program's CPU for an ask into a VM / for pykka's", ratio("CPU of a call", VM, "pykka"), 3),
            Target("queued asks / Ray's pipelined calls", ratio("rate", VM, RAY), at_least=1),
            Target("the same with concurrency=32", ratio(many, VM, RAY, "rate"), at_least=2),
            Target("the same into a process box / xoscar's", ratio(many, PROCESS, "xoscar", "rate"), at_least=2),
        ],
        "restarts": [
            Target("kill to answer / Ray's quickest of all", against_rays_best, 0.5),
            Target("kill to answer / bare restore", ratio("restart", VM, BARE), 2),
            Target("memory of an idle box / a Ray actor's", ratio("memory", VM, RAY), 0.75),
            Target("MiB of an idle box", lambda: typical(VM, "memory"), 40),
        ],
        "pristine": [
            Target("pristine boxes / bare VMs, per second", ratio("turnover", VM, BARE), at_least=0.5),
            Target("a pristine box's time with numpy / without", ratio("turnover", WITHOUT_NUMPY, WITH_NUMPY), 1.5),
        ],
        "start": [Target("boxwood run to first answer / cold boot", ratio("run", VM, VM, "cold boot"), 0.4)],
        "crowd": [
            Target("boxes of 100 that answer", lambda: typical(HUNDRED, "answered"), at_least=100),
            Target("start of 100 boxes / of 10", ratio("start", HUNDRED, TEN), 12),
            Target("memory of 100 boxes / of 10", ratio("memory", HUNDRED, TEN), 12),
            Target("idle CPU of 100 boxes / of 100 bare VMs", ratio("idle", HUNDRED, HUNDRED_BARE), 1.15),
            Target("an event to 50 boxes / to 5", ratio("event to 50", HUNDRED, HUNDRED, "event to 5"), 12),
        ],
        "profile": [],
    }


def why_not(run: Run) -> str | None:
    if run.contender in ("ray", "xoscar", "numpy") and not importlib.util.find_spec(run.contender):
        return f"{run.contender} is missing: `pip install '.[bench]'`"
    if run.contender == "erlang" and not shutil.which("escript"):
        return "Erlang is missing: `apt-get install erlang-base`"
    if run.name in (HUNDRED, HUNDRED_BARE) and psutil.virtual_memory().available < CROWD_GIB * 2**30:
        return f"a crowd of 100 needs {CROWD_GIB} GiB of free memory"
    return None


def measure(run: Run) -> dict[str, list[float]]:
    """In a process of its own. Raises `CalledProcessError`, with its output."""
    module, function, *arguments = run.order.split()
    no_network = ["unshare", "--map-root-user", "--net"] if run.contender == "ray" else []
    with tempfile.NamedTemporaryFile() as samples, tempfile.TemporaryFile("w+", errors="replace") as log:
        command = [*no_network, sys.executable, "-m", "contenders", module, function, samples.name, *arguments]
        if status := subprocess.run(command, cwd=Path(__file__).parent, stdout=log, stderr=log).returncode:
            log.seek(0)
            raise subprocess.CalledProcessError(status, command, log.read()[-3000:].strip() or f"status {status}")
        return json.load(samples)


def choose_runs(parts: list[str], contenders: list[str]) -> list[Run]:
    runs = [run for part in parts for run in PARTS[part] if run.contender in contenders]
    if runs.count(_ERLANG) > 1:  # One run gives its figures for both parts.
        runs.remove(_ERLANG)
    # So that no measure includes the building of an image or a template.
    return [Run("vm", VM, "boxes prepare")] * any(run.contender == "vm" for run in runs) + runs


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; by default, all")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS, help="leave the others out")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, to see that it runs")
    options = parser.parse_args()
    if unknown := [part for part in options.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}: choose from {', '.join(PARTS)}")
    options.parts = [part for part in PARTS if part in (options.parts or PARTS)]
    return options


def main() -> bool:
    options = parse_arguments()
    accelerator.choose()
    os.environ["CONTENDERS_SMOKE"] = "1" * options.smoke
    notes = ["**This is a smoke run, at tiny sizes. Its figures mean nothing.**"] * options.smoke
    runs, began, whole = choose_runs(options.parts, options.only), time.monotonic(), True
    pooled = defaultdict(lambda: defaultdict(list))
    try:
        for number, run in enumerate(runs, 1):
            reason = why_not(run)
            step = f"[{number}/{len(runs)}, {time.monotonic() - began:.0f} s] {run.order}"
            print(f"{step}: {reason}" if reason else step, file=sys.stderr)
            if reason:
                notes.append(f"Not measured, since {reason}.")
                continue
            try:
                for what, samples in measure(run).items():
                    pooled[run.name][what] += samples
            except subprocess.CalledProcessError as error:
                print(error.output, file=sys.stderr)
                notes.append(f"`{run.order}` failed: `` {error.output.splitlines()[-1]} ``")
                whole = False
    except KeyboardInterrupt:
        notes.append("**The run was interrupted.**")
        whole = False
    results = {name: dict(measures) for name, measures in pooled.items()}
    chosen = [target for part in options.parts for target in targets(results)[part]]
    return print_report(results, chosen, notes, time.monotonic() - began) and whole


if __name__ == "__main__":
    try:
        sys.exit(0 if main() else 1)
    except BoxwoodError as error:
        sys.exit(str(error))
