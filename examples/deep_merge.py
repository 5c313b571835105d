"""A parent agent hands a Lua task to the compile loop, which tries each of the coder's attempts in a clean VM.

    python examples/deep_merge.py FOLDER --parent anthropic:NAME --coder openai:NAME [--coder-url URL]

The parent sees a short report and never the code. The exit code is 0 only if FOLDER then has a
deep_merge.lua that passed.
"""

import argparse
import json
import sys
from pathlib import Path

import boxwood
from boxwood import BoxRef, BoxwoodError, Image, Machine, Supervisor
from boxwood.agents.compile_loop import Attempt, CompileLoop, RunResult, compile_tool
from boxwood.agents.models import Model, Reply, ToolResult
from boxwood.agents.tools import run_agent

LUA = Machine(image=Image.debian().apt("lua5.4"))
REQUEST = """\
Have deep_merge.lua written, with one call of the compile_loop tool, and then say in a sentence how that went.

The file defines a global Lua function deep_merge(base, override), which returns a new table. Where both have a
table under a key, those are merged in the same way. Otherwise the value in override wins, even if it is false.
Neither argument is changed, and the result shares no table with them."""
CHECKS = """\
dofile(arg[1])
local base = {name = "a", on = true, limits = {cpu = 1, disk = {size = 2}}, tags = {"x"}}
local override = {on = false, limits = {memory = 3, disk = {kind = "ssd"}}, name = {first = "b"}}
local merged = deep_merge(base, override)
assert(merged.limits.cpu == 1 and merged.limits.memory == 3, "nested tables must be merged")
assert(merged.limits.disk.size == 2 and merged.limits.disk.kind == "ssd", "tables must be merged at every depth")
assert(merged.on == false, "false in override must win")
assert(merged.name.first == "b", "a table must replace a plain value")
assert(base.on and base.limits.memory == nil and override.limits.cpu == nil, "the arguments must not change")
assert(merged.tags[1] == "x", "what is only in base must be kept")
assert(merged.tags ~= base.tags and merged.name ~= override.name, "the result must share no table")
print("ALL_PASS")
"""


def run_checks(box: BoxRef, paths: list[str]) -> RunResult:
    box.write("checks.lua", CHECKS)
    ran = box.exec(["lua5.4", "checks.lua", paths[0]], max_output=100_000)
    # The exit code is not enough: code that calls os.exit(0) never reaches the checks.
    return RunResult(ran.exit_code == 0 and b"ALL_PASS" in ran.stdout, ran.stdout, ran.stderr, ran.exit_code)


def show(who: str, text: object) -> None:
    """What a model or its code wrote must not control the terminal."""
    line = " ".join(str(text).split())[:600]
    print(f"{who}: {line if line.isprintable() else ascii(line)}", flush=True)


def show_turn(reply: Reply, results: list[ToolResult]) -> None:
    if reply.text:
        show("parent", reply.text)
    for call, result in zip(reply.turn.tool_calls, results, strict=True):
        show("parent was told", f"{call.name}: {result.content}")


def solve(folder: Path, parent: Model, coder: Model) -> bool:
    reports: list[str] = []

    def note_attempt(attempt: Attempt) -> None:
        show(f"attempt {attempt.number}", "passed" if attempt.result.ok else attempt.result.stderr or "no ALL_PASS")

    def note_turn(reply: Reply, results: list[ToolResult]) -> None:
        show_turn(reply, results)
        reports.extend(result.content for result in results if not result.is_error)

    loop = CompileLoop(
        "coder", run_checks, folder=folder, writable=["deep_merge.lua"], machine=LUA, lang="lua", on_iter=note_attempt
    )
    tree = Supervisor("deep_merge", [parent.child("parent"), coder.child("coder"), loop.child("loop")])
    with boxwood.start(tree) as system:
        tools = [compile_tool(system.ref("loop"))]
        run = run_agent(system.ref("parent"), REQUEST, tools, max_iterations=4, on_turn=note_turn)
    if run.error or not reports:
        show("error", run.error or "the parent never ran the compile loop")
    return any(json.loads(report)["ok"] for report in reports)  # The loop's word counts, and not the parent's.


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where deep_merge.lua goes")
    for role in ("parent", "coder"):
        parser.add_argument(f"--{role}", metavar="MODEL", required=True, help="anthropic:NAME or openai:NAME")
        parser.add_argument(f"--{role}-url", metavar="URL", help="its server, if that is not the provider's own")
    options = parser.parse_args()
    try:
        parent = Model(options.parent, base_url=options.parent_url, concurrency=1, budget_tokens=100_000)
        coder = Model(options.coder, base_url=options.coder_url, concurrency=1, budget_tokens=100_000)
        options.folder.mkdir(parents=True, exist_ok=True)
        return 0 if solve(options.folder, parent, coder) else 1
    except (ValueError, OSError, BoxwoodError) as error:
        print(f"deep_merge.py: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
