"""The output of a command or a cell, of which only the two ends are kept."""

import codecs

from boxwood import Process
from boxwood.agents.text import Ends
from boxwood.mcp.tool import MAX_TEXT_CHARS, Progress


class Output:
    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._streams = {name: Ends(MAX_TEXT_CHARS) for name in ("stdout", "stderr")}

    def add(self, name: str, text: str) -> None:
        self._streams[name].add(text)
        self._progress.report(text)

    def read(self, process: Process) -> None:
        """Blocks until its output ends."""
        decoders = {name: codecs.getincrementaldecoder("utf-8")("replace") for name in self._streams}
        for name, data in process:
            self.add(name, decoders[name].decode(data))
        for name, decoder in decoders.items():
            self.add(name, decoder.decode(b"", final=True))

    def parts(self) -> list[str | Ends]:
        stdout, stderr = self._streams.values()
        return [stdout, "[stderr]", stderr] if str(stderr) else [stdout]
