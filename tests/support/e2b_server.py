"""Runs `boxwood serve`, and points E2B's SDKs at it. Left to themselves they would aim at E2B's own hosts."""

import os
import re
import signal
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import httpx

from support.programs import BOXWOOD

KEY = "e2b_" + "5" * 40


@dataclass
class Served:
    process: subprocess.Popen
    url: str
    key: str
    log: Path
    http: httpx.Client

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(120)


def wait_until(holds, seconds=200):
    """For what only another process knows."""
    deadline = time.monotonic() + seconds
    while not (value := holds()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.05)
    return value


@contextmanager
def serving(folder, *options, key=KEY, port=0):
    """Its state, its log and its control socket are in `folder`."""
    log = folder / "log"
    command = [*BOXWOOD, "serve", "--lazy", "--port", port, "--state-dir", folder / "state", *options]
    control = {"BOXWOOD_CONTROL_DIR": str(folder / "control")}
    with log.open("w") as output:
        env = os.environ | control | {"BOXWOOD_API_KEY": key or ""}
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=env)

    def announced():
        assert process.poll() is None, log.read_text()
        return re.search(r"E2B_API_URL=(\S+) E2B_SANDBOX_URL=\1 E2B_API_KEY=(\S+)\n", log.read_text())

    try:
        url, printed_key = wait_until(announced).groups()
        addresses = dict.fromkeys(["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"], url)
        env = addresses | control | {"E2B_API_KEY": key or printed_key, "E2B_DOMAIN": "e2b.invalid", "no_proxy": "*"}
        with mock.patch.dict(os.environ, env), httpx.Client(base_url=url, timeout=100, trust_env=False) as http:
            yield Served(process, url, key or printed_key, log, http)
    finally:
        process.kill()
        process.wait()
    assert "a request failed" not in log.read_text(), log.read_text()


def headers_of(sandbox):
    return {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": sandbox._envd_access_token}
