"""What a host needs in order to run VMs, and the command that provides it."""

import getpass
import importlib.util
import os
import platform
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from boxwood.actors.errors import StartFailed
from boxwood.machines.subprocesses.tools import search_path

DEBIAN_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")

QEMU = "qemu-system-x86_64"

_LIBRARY_FOLDERS = ("/usr/lib", "/usr/lib64", "/usr/lib/x86_64-linux-gnu", "/usr/local/lib")


@dataclass(frozen=True)
class Requirement:
    what: str
    met: bool
    #: Debian's and Ubuntu's names.
    packages: tuple[str, ...] = ()
    remedy: str = ""


def to_run() -> list[Requirement]:
    driver = "libvirt/connection-driver/libvirt_driver_qemu.so"
    return [
        Requirement(
            "Linux on x86-64",
            sys.platform == "linux" and platform.machine() == "x86_64",
            remedy="use --isolation process, which is no sandbox",
        ),
        _program(QEMU, "qemu-system-x86"),
        _program("qemu-img", "qemu-utils"),
        Requirement(
            "libvirt's QEMU driver",
            any(Path(folder, driver).exists() for folder in _LIBRARY_FOLDERS),
            ("libvirt-daemon", "libvirt-daemon-driver-qemu"),
        ),
        Requirement(
            "libvirt-python",
            importlib.util.find_spec("libvirt") is not None,
            remedy=f"{sys.executable} -m pip install libvirt-python",
        ),
    ]


def to_build() -> list[Requirement]:
    needs = [
        _program("mmdebstrap", "mmdebstrap"),
        _program("dpkg-deb", "dpkg"),
        _program("mke2fs", "e2fsprogs"),
        Requirement("Debian's signing keys", DEBIAN_KEYRING.exists(), ("debian-archive-keyring",)),
    ]
    if os.geteuid():
        user = getpass.getuser()
        needs += [
            _program("newuidmap", "uidmap"),
            Requirement(
                f"subordinate ids for {user}",
                all(_lists(Path("/etc", name), user) for name in ("subuid", "subgid")),
                remedy=f"sudo usermod --add-subuids 500000-565535 --add-subgids 500000-565535 {user}",
            ),
        ]
    return needs


def for_oci() -> list[Requirement]:
    return [_program("skopeo", "skopeo"), _program("umoci", "umoci")]


def for_dockerfile() -> list[Requirement]:
    return [_program("buildah", "buildah"), *for_oci()]


def remedies(needs: list[Requirement]) -> list[str]:
    missing = [need for need in needs if not need.met]
    commands = [need.remedy for need in missing if need.remedy]
    if packages := " ".join(package for need in missing for package in need.packages):
        if Path("/etc/debian_version").exists():
            sudo = "sudo " if os.geteuid() else ""
            commands.insert(0, f"{sudo}apt-get install --no-install-recommends {packages}")
        else:
            commands.insert(0, f"install what Debian calls {packages}")
    return commands


def insist(needs: list[Requirement], otherwise: str = "boxes cannot run in VMs") -> None:
    if missing := [need.what for need in needs if not need.met]:
        raise StartFailed(f"{otherwise} here without {', '.join(missing)}. To mend that: {'; '.join(remedies(needs))}")


def _program(name: str, package: str) -> Requirement:
    return Requirement(name, shutil.which(name, path=search_path()) is not None, (package,))


def _lists(table: Path, user: str) -> bool:
    lines = table.read_text().splitlines() if table.exists() else []
    return any(line.partition(":")[0] in (user, str(os.getuid())) for line in lines)
