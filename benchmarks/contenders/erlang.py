"""An OTP gen_server under a supervisor. It is a process of Erlang's own, not of the operating system's."""

import subprocess
from pathlib import Path

from contenders import method


def everything() -> method.Samples:
    counts = map(str, (method.CALLS, method.QUEUED, method.KILLS))
    lines = subprocess.check_output(["escript", Path(__file__).with_suffix(".erl"), *counts], text=True)
    samples: method.Samples = {}
    for name, value in map(str.split, lines.splitlines()):
        samples.setdefault(name, []).append(float(value))
    return samples
