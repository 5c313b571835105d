"""Runs a tree as the whole of a program."""

import signal
from types import FrameType

from boxwood.supervisors.declarations import Supervisor
from boxwood.supervisors.system import Isolation, start


def run(tree: Supervisor, isolation: Isolation, state_dir: str | None, cluster: str | None = None) -> int:
    """Until the tree ends or a signal comes, and give the exit status. A second signal kills the tree."""
    received = [signal.SIGINT]

    def interrupt(number: int, _: FrameType | None) -> None:
        received.append(signal.Signals(number))
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, interrupt)
    try:
        with start(tree, isolation=isolation, state_dir=state_dir, cluster=cluster) as system:
            return system.wait().code
    except KeyboardInterrupt:
        return 128 + received[-1]
