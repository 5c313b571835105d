"""`stat` against `exec("true")`, and how `listdir` grows with its folder.

python benchmarks/file_calls.py
"""

import logging
import sys

from reporting import describe_host, judge, show, timed

import boxwood

ROUNDS = 10
STATS_IN_A_ROUND = 20
EXECS_IN_A_ROUND = 5
FEW, MANY = 1_000, 10_000


def main() -> bool:
    logging.basicConfig(level=logging.ERROR)
    describe_host()
    with boxwood.sandbox() as box:
        for count in (FEW, MANY):
            box.exec(f"mkdir {count}; cd {count}; seq -f file-%g.txt {count} | xargs touch; sync")
            assert len(box.listdir(str(count))) == count
        stats, execs, few, many = [], [], [], []
        for _ in range(ROUNDS):  # In turns, so that a busy spell of the host falls on both sides of each ratio.
            stats += [timed(lambda: box.stat("/etc/passwd")) for _ in range(STATS_IN_A_ROUND)]
            execs += [timed(lambda: box.exec("true")) for _ in range(EXECS_IN_A_ROUND)]
            few.append(timed(lambda: box.listdir(str(FEW))))
            many.append(timed(lambda: box.listdir(str(MANY))))
    stat_ratio = show("stat", stats) / show("exec('true')", execs)
    listdir_ratio = show(f"listdir of {MANY:,} files", many) / show(f"listdir of {FEW:,} files", few)
    print()
    decisions = [
        judge("stat / exec('true')", stat_ratio, 0.1),
        judge(f"listdir of {MANY:,} / of {FEW:,}", listdir_ratio, 12),
    ]
    return all(decisions)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
