"""What a process that is forked from a VM's control agent must give up."""

import os
import signal
from collections.abc import Iterable

_HIGHEST_FD = 1 << 20


def leave_the_agent(keep: Iterable[int], oom_score: int | None) -> None:
    """Of the agent's descriptors, only the standard streams and `keep` stay open."""
    signal.set_wakeup_fd(-1)
    os.setsid()
    first = 3
    for fd in [*sorted(keep), _HIGHEST_FD]:
        os.closerange(first, fd)
        first = fd + 1
    if oom_score is not None:
        with open("/proc/self/oom_score_adj", "wb", 0) as score:
            score.write(b"%d" % oom_score)
