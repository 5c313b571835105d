"""The restart time and the idle memory of a default box, against an earlier release. They are measured in turns.

python benchmarks/default_box.py [RELEASE [BOXES [KILLS]]]
"""

import os
import signal
import statistics
import sys
import time

from contenders import method
from releases import Program, then_and_now
from reporting import describe_host, judge, show, timed


def restart(program: Program) -> float:
    """From SIGKILL on the VM to the next answer."""
    pid = int(program.ask("0"))
    time.sleep(method.REST_SECONDS)
    seconds = timed(lambda: (os.kill(pid, signal.SIGKILL), program.ask("0")))
    assert int(program.ask("0")) != pid
    return seconds


def main(release: str = "053e4c4", boxes: str = "6", kills: str = "21") -> bool:
    describe_host()
    with then_and_now(release, "contenders.idlers", boxes) as programs:
        vms = [[int(program.ask(str(number))) for number in range(int(boxes))] for program in programs]
        time.sleep(method.SETTLE_SECONDS)
        old_mib, new_mib = (statistics.median(method.private_mib([pid]) for pid in pids) for pids in vms)
        rounds = [[restart(program) for program in programs] for _ in range(int(kills))]
    old = show(f"SIGKILL to next answer on {release}", [then for then, _ in rounds])
    new = show("SIGKILL to next answer today", [now for _, now in rounds])
    print(f"an idle VM's private memory: {old_mib:.1f} MiB on {release}, and {new_mib:.1f} MiB today\n")
    verdicts = [
        judge(f"restart / restart on {release}", new / old, 1.1),
        judge(f"idle memory / idle memory on {release}", new_mib / old_mib, 1.1),
    ]
    return all(verdicts)


if __name__ == "__main__":
    sys.exit(0 if main(*sys.argv[1:]) else 1)
