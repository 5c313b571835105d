"""Runs one program on an earlier release and on today's code, so that they can be measured in turns."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_HERE = Path(__file__).parent


class Program(subprocess.Popen[str]):
    """A module that runs on the Boxwood in `site`, and prints a line for each line that it is sent."""

    def __init__(self, site: Path, module: str, *arguments: object) -> None:
        command = ["env", f"PYTHONPATH={site}:{_HERE}", sys.executable, "-P", "-m", module, *map(str, arguments)]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)

    def ask(self, line: str = "") -> str:
        print(line, file=self.stdin)
        return self.stdout.readline()


@contextmanager
def then_and_now(commit: str, module: str, *arguments: object) -> Iterator[tuple[Program, Program]]:
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(["git", "archive", commit], cwd=_HERE.parent, stdout=subprocess.PIPE, check=True)
        subprocess.run(["tar", "--extract", "--directory", folder], input=archive.stdout, check=True)
        with Program(Path(folder), module, *arguments) as old, Program(_HERE.parent, module, *arguments) as new:
            yield old, new
