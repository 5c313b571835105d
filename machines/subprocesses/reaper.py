"""`python reaper.py PARENT_PID COMMAND...` runs a command whose descendants cannot outlive it or the parent.

This is what leaves no QEMU and no half-done build behind after `kill -9`, of the program or of the keeper.
"""

import ctypes
import os
import signal
import sys
import time
from contextlib import suppress

_PR_SET_CHILD_SUBREAPER = 36
_LOOK_AT_PARENT_SECONDS = 0.2
_GRACE_SECONDS = 10
_SIGNALS = {signal.SIGCHLD, signal.SIGALRM, signal.SIGTERM, signal.SIGINT, signal.SIGHUP}


class _Reaper:
    def __init__(self, command: list[str]) -> None:
        self.status: int | None = None
        self.child = os.posix_spawnp(
            command[0],
            command,
            os.environ,
            setpgroup=0,
            setsigmask=(),
            setsigdef=(signal.SIGPIPE, signal.SIGINT),
        )

    def reap(self, patience: float) -> bool:
        """Reap the children that end within `patience` seconds. False if told to stop."""
        # Not `sigtimedwait`: after a pause that outlasts its timeout, Python's reports a signal that never came.
        signal.setitimer(signal.ITIMER_REAL, patience)
        received = signal.sigwait(_SIGNALS)
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self.child:
                    self.status = os.waitstatus_to_exitcode(ended[1])
        return received in (signal.SIGCHLD, signal.SIGALRM)


def main(parent: int, command: list[str]) -> int:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    reaper = _Reaper(command)
    # So that the parent sees the command's end of a socket close, before any descendant is killed.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    import psutil  # Only now, so that the command does not wait for it.

    while reaper.reap(_LOOK_AT_PARENT_SECONDS) and reaper.status is None and os.getppid() == parent:
        pass
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(reaper.child, signal.SIGTERM)
    deadline = time.monotonic() + _GRACE_SECONDS
    while reaper.status is None and time.monotonic() < deadline:
        reaper.reap(_LOOK_AT_PARENT_SECONDS)
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.Error):
                process.kill()
        reaper.reap(0.05)
    return 0 if reaper.status == 0 else 1


def under_reaper(command: list[str]) -> list[str]:
    """Run this in a session of its own, so that Ctrl-C reaches the program alone."""
    return [sys.executable, "-P", __file__, str(os.getpid()), *command]


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
