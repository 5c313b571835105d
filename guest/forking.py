"""Forks processes from a VM's control agent."""

import errno
import os
import signal
from collections.abc import Callable, Iterable, Sequence

_HIGHEST_FD = 1 << 20


def pipes(count: int) -> tuple[list[int], list[int]]:
    """The agent's descriptor for each of a job's lanes, and the child's."""
    (read_input, write_input), *outputs = (os.pipe() for _ in range(count))
    return [write_input, *(each[0] for each in outputs)], [read_input, *(each[1] for each in outputs)]


def fork(
    work: Callable[[], int],
    *,
    streams: Sequence[int],
    ours: Sequence[int] = (),
    keep: int = 2,
    oom_score: int | None = None,
) -> int:
    """Start a child that exits with what `work` gives, and give its pid.

    `streams` become its standard streams, and are closed here. If it fails, `ours` are closed too.
    """
    try:
        pid = os.fork()
    except OSError:
        for fd in {*ours, *streams}:
            os.close(fd)
        raise
    if pid == 0:
        status = errno.EIO
        try:
            for target, fd in enumerate(streams):
                os.dup2(fd, target)
            leave_the_agent([keep], oom_score)
            status = work()
        finally:
            os._exit(status)
    for fd in set(streams):
        os.close(fd)
    return pid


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
