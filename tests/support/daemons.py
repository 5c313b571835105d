"""Redis, PostgreSQL and `git daemon`, each on a free port of loopback. Each yields its port."""

import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from support.servers import free_port


@contextmanager
def _daemon(command, ready, **options):
    """Until it prints `ready`. It prints too little after that to fill the pipe."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options) as process:
        try:
            said = ""
            while ready not in said:
                line = process.stdout.readline()
                assert line, said
                said += line
            yield
        finally:
            process.terminate()


@contextmanager
def redis():
    port = free_port()
    with _daemon(["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""], "Ready to accept"):
        yield port


@contextmanager
def postgresql():
    """Its user `postgres` needs no password."""
    port, programs = free_port(), max(Path("/usr/lib/postgresql").glob("*/bin/initdb")).parent
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        options = {"cwd": folder, "env": {"LC_ALL": "C"}}
        if os.geteuid() == 0:  # It will not run as root.
            shutil.chown(folder, "nobody")
            options["user"] = "nobody"
        initdb = [programs / "initdb", "--no-sync", "--auth=trust", "--username=postgres", "data"]
        subprocess.run(initdb, check=True, stdout=subprocess.DEVNULL, **options)
        command = [programs / "postgres", "-D", "data", "-F", "-h", "127.0.0.1", "-p", str(port), "-k", ""]
        with _daemon(command, "ready to accept connections", **options):
            yield port


@contextmanager
def git(folder):
    """Serves the repositories in `folder`, for pushes too."""
    port = free_port()
    options = ["--verbose", "--export-all", "--enable=receive-pack", "--listen=127.0.0.1", f"--port={port}"]
    programs = Path(subprocess.check_output(["git", "--exec-path"], text=True).strip())
    with _daemon([programs / "git-daemon", *options, f"--base-path={folder}"], "Ready to rumble"):
        yield port
