"""The start of a box under process isolation: `python -m boxwood.guest.process MAILBOX CONTROL SOURCE_DIR`."""

import os
import signal
import socket
import sys
import traceback

from boxwood.guest import agent


def main(mailbox: str, control: str, source_dir: str) -> None:
    try:
        agent.run(_connect(mailbox), _connect(control), source_dir, None)
    except Exception:
        traceback.print_exc()
    finally:
        os.killpg(0, signal.SIGKILL)  # The host is gone: take along whatever the box started.


def _connect(path: str) -> int:
    link = socket.socket(socket.AF_UNIX)
    link.connect(path)
    return link.detach()


if __name__ == "__main__":
    main(*sys.argv[1:])
