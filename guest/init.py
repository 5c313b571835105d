"""Process 1 of a VM: makes the machine usable, then becomes its control agent.

As process 1 the agent cannot be killed from inside the guest, and if it ends, so does the VM.
"""

import gc
import importlib
import json
import os
import resource
import time
from contextlib import suppress
from pathlib import Path

from boxwood.guest import agent, image_defaults, kernel

# Imported once in the template and not in every box. The first row is what `traceback` imports
# late, when the box may have deleted it.
_PRELOADED = (
    *("ast", "encodings.unicode_escape", "linecache", "tokenize", "unicodedata"),
    *("argparse", "copy", "dataclasses", "datetime", "gzip", "hashlib", "json", "logging", "math"),
    *("pathlib", "queue", "random", "re", "shutil", "string", "subprocess", "tempfile", "textwrap"),
)
# Each of these timers would wake an idle machine. The heartbeat is its watchdog.
_QUIET = {"kernel/watchdog": "0", "vm/compaction_proactiveness": "0", "vm/stat_interval": "60"}
# No device needs low addresses, so none are held back for one.
_ALL_MEMORY = {"vm/lowmem_reserve_ratio": "0 0 0 0 0"}
# Soft and hard. Some programs close every descriptor up to the soft limit as they start, so it is no higher.
_OPEN_FILES = (65_536, 1_048_576)
_PORT_WAIT_SECONDS = 30
# Busybox, whose shell has the usual tools built in.
_SPARE_SHELL = Path("/run/boxwood/sh")


def main() -> None:
    for kind, target in [("proc", "/proc"), ("sysfs", "/sys"), ("devpts", "/dev/pts"), ("tmpfs", "/dev/shm")]:
        kernel.mount(kind, target)
    for name, target in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")]:
        os.symlink(f"/proc/self/fd{target}", f"/dev/{name}")
    kernel.bring_up_loopback()
    for setting, value in (_QUIET | _ALL_MEMORY).items():
        with suppress(OSError):
            Path("/proc/sys", setting).write_text(value)
    resource.setrlimit(resource.RLIMIT_NOFILE, _OPEN_FILES)
    Path("/proc/sys/fs/file-max").write_text(str(_OPEN_FILES[1]))  # It binds all but root, and goes by the memory.
    for module in _PRELOADED:
        with suppress(ImportError):
            importlib.import_module(module)
    os.environ.clear()
    os.environ.update(json.loads(Path("/run/boxwood/environment.json").read_text()))
    os.chdir("/root")
    with suppress(OSError):  # After a reboot, the disk is as the box left it.
        _provide_shell()
    if folder := image_defaults.folder():
        with suppress(OSError):
            os.makedirs(folder, exist_ok=True)
            os.chdir(folder)
    mailbox, control = _open_port("mailbox"), _open_port("control")
    machine = kernel.Kernel(_open_port("bulk"))
    os.sync()
    # A collection would write to every object, and so copy the template's pages into each box.
    gc.collect()
    gc.freeze()
    agent.run(mailbox, control, "/run/app", machine)


def _provide_shell() -> None:
    """Much names /bin/sh by that path, so an image with no shell gets a link there."""
    shell = Path("/bin").resolve() / "sh"
    if not shell.exists():
        shell.parent.mkdir(parents=True, exist_ok=True)
        shell.unlink(missing_ok=True)
        shell.symlink_to(_SPARE_SHELL)
    elif not shell.samefile(_SPARE_SHELL):
        _SPARE_SHELL.unlink()  # It takes memory.


def _open_port(name: str) -> int:
    """The host announces ports after the driver has loaded, and there is no udev to wait on."""
    deadline = time.monotonic() + _PORT_WAIT_SECONDS
    while time.monotonic() < deadline:
        for label in Path("/sys/class/virtio-ports").glob("*/name"):
            if label.read_text().strip() == name:
                return os.open(f"/dev/{label.parent.name}", os.O_RDWR)
        time.sleep(0.01)
    raise TimeoutError(f"the port {name!r} did not appear")
