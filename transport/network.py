"""The frames on a box's control link that set up its network and open its connections."""

from typing import Annotated

import msgspec

from boxwood.transport.framing import Frame

PROXY_PORT = 3128
CERTIFICATES_PATH = "/etc/ssl/certs/ca-certificates.crt"

_GuestsNumber = Annotated[int, msgspec.Meta(lt=0)]
_Host = Annotated[str, msgspec.Meta(max_length=255)]


class Equip(Frame):
    """Listen for connections to the host's proxy, and trust its certificate, if it has one."""

    job: int
    certificate: bytes


class EquipDirect(Equip):
    """Also answer lookups, and catch the connections of programs that do not use the proxy."""

    level = 3

    #: The addresses and ports on the guest's loopback that stand for the host's.
    hosts_ports: list[tuple[str, int]]


class Verdict(Frame):
    """The answer to a `Lookup` or a `Reach`."""

    level = 3

    job: int
    granted: bool


class Dial(Frame):
    """Connect to a port on the guest's loopback."""

    job: int
    port: int


class Connected(Frame):
    """A program in the guest has connected to the proxy's port."""

    job: _GuestsNumber


class Lookup(Frame):
    """Is this name allowed, on any port?"""

    level = 3

    job: _GuestsNumber
    host: _Host


class Reach(Frame):
    """A program in the guest is connecting to a name or an address. The job's lanes are open, whatever the verdict."""

    level = 3

    job: _GuestsNumber
    host: _Host
    port: Annotated[int, msgspec.Meta(ge=1, le=65535)]


NetworkJob = Equip | EquipDirect | Verdict | Dial
FromNetwork = Connected | Lookup | Reach
