"""The frames on a box's control link that set up its network and open its connections."""

from typing import Annotated

import msgspec

from boxwood.transport.framing import Frame

PROXY_PORT = 3128
CERTIFICATES_PATH = "/etc/ssl/certs/ca-certificates.crt"


class Equip(Frame):
    """Listen for connections to the host's proxy, and trust its certificate, if it has one."""

    job: int
    certificate: bytes


class Dial(Frame):
    """Connect to a port on the guest's loopback."""

    job: int
    port: int


class Connected(Frame):
    """A program in the guest has connected to the proxy's port."""

    job: Annotated[int, msgspec.Meta(lt=0)]


NetworkJob = Equip | Dial
FromNetwork = Connected
