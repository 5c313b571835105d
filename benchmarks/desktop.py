"""How soon a desktop is ready, what a step costs, and whether memory stays flat over a long run.

python benchmarks/desktop.py
"""

import itertools
import re
import sys
import tempfile
import time
from pathlib import Path

import psutil
from reporting import describe_host, judge, show, timed

from boxwood.agents.desktop import Decision, Desktop, Press, Situation, TraceFolder, TypeText, run_desktop

GAME = Path(__file__).parent.parent / "examples" / "ice_game.py"
COMMAND = ["python3", GAME.name, "benchmark"]
STEPS, WARM_UP_STEPS = 200, 50
MIB = 2**20


def time_to_ready(folder: str) -> float:
    began = time.perf_counter()
    with Desktop(state_dir=folder):
        return time.perf_counter() - began


def anonymous_mib(process: psutil.Process) -> float:
    """Unlike its unshared memory, this does not depend on who else has mapped the same libraries."""
    memory = process.memory_info()
    return (memory.rss - memory.shared) / MIB


def memory_mib(desktop: Desktop) -> dict[str, float]:
    program = psutil.Process()
    available_kib = re.findall(r"MemAvailable:\s*(\d+)", desktop.box.read("/proc/meminfo").decode())[0]
    return {
        "the program": anonymous_mib(program),
        "its VMs": sum(map(anonymous_mib, program.children(recursive=True))),
        "inside the guest": -int(available_kib) / 1024,
    }


def long_run(folder: str) -> tuple[list[float], dict[str, float]]:
    """The time of each step, with its trace, and the growth in memory."""
    desktop = Desktop(uploads=[GAME], state_dir=folder)
    times, memory = [], []

    def to_and_fro(situation: Situation) -> Decision:
        taken = len(situation.steps)
        if taken in (WARM_UP_STEPS, WARM_UP_STEPS + STEPS):
            memory.append(memory_mib(desktop))
        times.append(time.perf_counter())
        return Decision("To and fro.", Press("LEFT" if taken % 2 else "RIGHT"), done=len(memory) == 2)

    run_desktop(desktop, to_and_fro, TraceFolder(folder), command=COMMAND, task="Move.", max_steps=1000)
    steps = [later - earlier for earlier, later in itertools.pairwise(times[:-1])]
    return steps[WARM_UP_STEPS:], {name: memory[1][name] - memory[0][name] for name in memory[0]}


def main() -> bool:
    describe_host()
    with tempfile.TemporaryDirectory() as folder:
        show("the first desktop, which makes the snapshot", [time_to_ready(folder)])
        ready = show("a later one, which unpacks it", [time_to_ready(folder) for _ in range(7)])
        with Desktop(uploads=[GAME], state_dir=folder) as desktop:
            again = show("another start within a `with` block, back to back", [timed(desktop.start) for _ in range(7)])
            show("launching a Tk program", [timed(lambda: desktop.launch(COMMAND))])
            show("a screenshot", [timed(desktop.screenshot) for _ in range(20)])
            show("typing 100 characters", [timed(lambda: desktop.send(TypeText("Crème, 水. " * 10))) for _ in range(5)])
        steps, growth = long_run(folder)
    step = show("a key, an 800x600 screenshot and their trace", steps)
    print()
    return all(
        [
            judge("an action and a screenshot, seconds", step, 0.5),
            judge("a desktop from its stored snapshot, seconds", ready, 2),
            judge("another within a `with` block, seconds", again, 2),
            *(judge(f"MiB of growth over {STEPS} steps: {name}", mib, 10) for name, mib in growth.items()),
        ]
    )


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
