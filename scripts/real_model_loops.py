"""The part of scripts/real-model that runs the two loops. It fails only if the model could not be asked."""

import json
import sys
import tempfile
from pathlib import Path

import boxwood
from boxwood import Supervisor
from boxwood.agents.compile_loop import Attempt, CompileLoop, compile_tool
from boxwood.agents.models import Model
from boxwood.agents.tools import run_agent

CHECK = "from primes import is_prime\nassert [n for n in range(20) if is_prime(n)] == [2, 3, 5, 7, 11, 13, 17, 19]\n"


def multiply(a: int, b: int) -> int:
    """Multiply two whole numbers."""
    return a * b


def show(attempt: Attempt) -> None:
    print(f"attempt {attempt.number}: {attempt.files!r}\n    {attempt.result!r}")


def main(name: str, url: str) -> bool:
    model = Model(name, base_url=url, max_tokens=250, temperature=0, concurrency=1)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "check.py").write_text(CHECK)
        loop = CompileLoop(
            "model", "python check.py", folder=folder, uploads=["check.py"], lang="python", max_iters=3, on_iter=show
        )
        with boxwood.start(Supervisor("real", [model.child("model"), loop.child("loop")])) as system:
            print("== The compile loop")
            report = compile_tool(system.ref("loop"))("Write a Python function is_prime(n).", "primes.py")
            print(report)
            print("== The tool loop")
            run = run_agent(system.ref("model"), "Use the tool to multiply 1234 by 5678.", [multiply], max_iterations=3)
    calls = [call for turn in run.messages for call in turn.tool_calls]
    print(f"ok={run.ok} error={run.error!r} calls={calls!r} text={run.text!r}")
    print(model.usage)
    return json.loads(report).get("failure_reason") != "llm_call" and run.num_turns > 0


if __name__ == "__main__":
    sys.exit(0 if main(*sys.argv[1:]) else 1)
