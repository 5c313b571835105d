"""`python old_python.py PREFIX CACHE` installs conda-forge's Python 3.9, without the packages that it depends on."""

import asyncio
import os
import sys
from pathlib import Path

import rattler


async def install(prefix, cache):
    host, gateway = rattler.VirtualPackage.detect(), rattler.Gateway(cache / "index")
    records = await rattler.solve(["conda-forge"], ["python 3.9.* *_cpython"], gateway=gateway, virtual_packages=host)
    python = [record for record in records if record.name.normalized == "python"]
    await rattler.install(python, prefix, cache_dir=cache / "packages", show_progress=False)


if __name__ == "__main__":
    asyncio.run(install(*map(Path, sys.argv[1:])))
    os._exit(0)  # Rattler's own threads are still running, and must not meet an interpreter that is shutting down.
