"""Makes an image into a disk."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from boxwood.actors.errors import StartFailed
from boxwood.actors.image import USE_CONFIG, Step, describe
from boxwood.machines.cache import folders
from boxwood.machines.cache.workspace import Workspace
from boxwood.machines.images import interpreter, oci, own_python, rootfs
from boxwood.machines.images.interpreter import Python
from boxwood.machines.images.steps import build_image
from boxwood.transport.limits import MIB

_USABLE_SHARE = 0.8


@dataclass(frozen=True)
class Disk:
    """A sparse ext4 file that holds an image, and after it Boxwood's own Python if need be. Boxes only read it."""

    path: Path
    #: An overlay fits only the very build of the disk that it was made on.
    id: str
    python: Python


def disk(workspace: Workspace, steps: tuple[Step, ...], disk_mib: int) -> Disk:
    image = build_image(workspace, steps)

    def build(folder: Path) -> None:
        archive, python = image / rootfs.ARCHIVE, interpreter.find(image)
        if (image_mib := archive.stat().st_size // MIB) >= disk_mib * _USABLE_SHARE:
            raise StartFailed(f"the image holds {image_mib} MiB, too much for a Machine with disk_mib={disk_mib}")
        if not python and disk_mib > own_python.MAX_DISK_MIB:
            raise StartFailed(f"disk_mib may be at most {own_python.MAX_DISK_MIB} for an image that has no Python")
        rootfs.make_filesystem(workspace, archive, folder / "disk.raw", disk_mib)
        python = python or own_python.add_to(workspace, folder / "disk.raw", interpreter.environment(image))
        (folder / "python.json").write_bytes(msgspec.json.encode(python))

    what = f"a disk with disk_mib={disk_mib} of {describe(steps)}"
    folder = folders.cached(workspace, "disks", folders.digest(image.name, disk_mib), what, build)
    python = msgspec.json.decode((folder / "python.json").read_bytes(), type=Python)
    if _uses_config(steps, python):
        python = msgspec.structs.replace(python, defaults=oci.defaults(workspace, steps[0], image))
    return Disk(folder / "disk.raw", folders.identity(folder), python)


def _uses_config(steps: tuple[Step, ...], python: Python) -> bool:
    """Programs rely on root and /root in a container image that has a fit Python, so there it takes asking for."""
    choices = [step == USE_CONFIG for step in steps if step.kind == USE_CONFIG.kind]
    usual = steps[0].kind == "dockerfile" or python.path == own_python.EXECUTABLE
    return steps[0].kind != "debian" and (choices[-1] if choices else usual)
