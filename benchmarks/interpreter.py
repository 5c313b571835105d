"""A cell and an MCP command against `exec`, and a new interpreter against a cold boot.

python benchmarks/interpreter.py [cell] [start] [mcp]
"""

import asyncio
import logging
import os
import sys
import time

from reporting import describe_host, judge, show, timed

import boxwood
from boxwood.agents.interpreter import Interpreter, prepare

RUNS = 100
WARM_UP = 10


def cell() -> bool:
    with Interpreter() as python:
        pairs = [(timed(lambda: python.run("1 + 1")), timed(lambda: python.box.exec("true"))) for _ in range(RUNS)]
    cells, commands = zip(*pairs[WARM_UP:], strict=True)
    return judge("a trivial cell / exec", show("run('1 + 1')", cells) / show("exec('true')", commands), 0.5)


def start() -> bool:
    from contenders.boxes import cold_boots

    def first_result() -> float:
        began = time.perf_counter()
        with Interpreter() as python:
            assert str(python.run("1 + 1")) == "2"
            return time.perf_counter() - began

    prepare()
    ours = show("a new interpreter to its first result", [first_result() for _ in range(5)])
    return judge("that / a cold boot", ours / show("a cold boot to its first answer", cold_boots(3)), 0.15)


def mcp() -> bool:
    from mcp import Client, StdioServerParameters

    async def measure(box: boxwood.BoxRef) -> list[tuple[float, float]]:
        server = StdioServerParameters(command=sys.executable, args=["-m", "boxwood", "mcp"], env=dict(os.environ))
        pairs = []
        async with Client(server) as client:
            for _ in range(RUNS):
                began = time.perf_counter()
                result = await client.call_tool("run_command", {"command": "true"})
                pairs.append((time.perf_counter() - began, timed(lambda: box.exec("true"))))
                assert not result.is_error, result
        return pairs

    with Interpreter() as python:  # The server's machine is the same.
        calls, commands = zip(*asyncio.run(measure(python.box))[WARM_UP:], strict=True)
    return judge("an MCP command / exec", show("run_command over stdio", calls) / show("exec('true')", commands), 1.2)


def main() -> bool:
    logging.basicConfig(level=logging.ERROR)
    describe_host()
    rows = {row.__name__: row for row in (cell, start, mcp)}
    return all([rows[name]() for name in sys.argv[1:] or rows])  # noqa: C419 - every row runs


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
