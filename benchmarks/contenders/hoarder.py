"""A box that fills its memory."""

import os

from boxwood import Box


class Hoarder(Box):
    def on_receive(self, mib: int) -> None:
        noise = os.urandom(4088)  # With its number in front, each page differs from all others.
        self.hoard = [b"".join((each << 8 | page).to_bytes(8) + noise for page in range(256)) for each in range(mib)]
