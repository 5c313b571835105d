"""What a program and its keeper say to each other."""

from boxwood.machines.qemu.domain import Domain
from boxwood.machines.qemu.hypervisor import Account
from boxwood.transport.framing import Frame


class Open(Frame):
    """Become `account`, and open libvirt with its files in `root`. Other paths are relative to the cache."""

    root: str
    capabilities: str
    account: Account | None


class Create(Frame):
    """Start QEMU: running, or for a copy, waiting for its state. The answer is its pid."""

    domain: Domain


class Freeze(Frame):
    """Pause a domain, and write the state of its devices to the file `state`."""

    name: str
    state: str


class Thaw(Frame):
    """Load that state into a copy, and the pages in the file `changes` if one is given, and let it run."""

    name: str
    state: str
    changes: str | None = None


class Capture(Frame):
    """Pause a domain while the files `state`, `disk.qcow2` and either `changes` or `ram` in `folder` are filled.

    The answer is 1 if it was `ram`.
    """

    name: str
    overlay: str
    folder: str
    #: A folder with the domain's `ram`, `changes` and `state` at an earlier time. None for one that has booted.
    earlier: str | None
    #: That time was the latest `Capture`.
    is_latest: bool


Work = Create | Freeze | Thaw | Capture


class Order(Frame):
    id: int
    work: Open | Work


class Answer(Frame):
    id: int
    value: int = 0
    error: str | None = None
