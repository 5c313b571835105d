"""The box of brief.py."""

import os

from boxwood import Box


class Patient(Box):
    """Gives back its message, or dies of it."""

    def on_receive(self, message: object) -> object:
        if message == "an exception":
            raise RuntimeError("as asked")
        if message == "a kernel panic":
            os.write(os.open("/proc/sysrq-trigger", os.O_WRONLY), b"c")
        return message
