"""Gathers all that a `Machine` is given."""

from __future__ import annotations

import copy
import functools
import os
import socket
from collections.abc import Callable, Mapping

from boxwood.actors.access import HostPattern
from boxwood.actors.errors import StartFailed
from boxwood.actors.host.box.backend import Hardware
from boxwood.actors.host.box.services import Outlet, ServeProxy
from boxwood.actors.machine import Machine
from boxwood.machines.services import secrets
from boxwood.machines.services.direct import DirectOutlet
from boxwood.machines.services.egress import Egress
from boxwood.machines.services.mounts import fuse
from boxwood.machines.services.mounts.quota import WriteQuota
from boxwood.machines.services.proxy import Proxy
from boxwood.transport.limits import MIB
from boxwood.transport.network import CERTIFICATES_PATH, PROXY_PORT

_TRUST_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "PIP_CERT", "NODE_EXTRA_CA_CERTS")


class MachineServices:
    """`Services` for every incarnation of one declaration. Raises `StartFailed`."""

    def __init__(self, name: str, machine: Machine) -> None:
        self.capacity_bytes = (machine.disk_mib + machine.memory_mib) * MIB
        self.user = machine.user
        self.ports: Mapping[int, int] = (
            dict(machine.network.ports) if machine.network and isinstance(machine.network.ports, dict) else {}
        )
        self.certificate = secrets.authority().cert_pem.bytes() if machine.secrets else b""
        self.serve_proxy: ServeProxy | None = None
        self.outlet: Outlet | None = None
        self.mounts: list[tuple[str, bool, Callable[[socket.socket], None]]] = []
        env = {secret.name: secrets.placeholder(secret) for secret in machine.secrets}
        if machine.secrets:
            env |= dict.fromkeys(_TRUST_VARIABLES, CERTIFICATES_PATH)

        allowed = [HostPattern.parse("allow", host) for host in (machine.network.allow if machine.network else ())]
        if patterns := allowed + [HostPattern.parse("hosts", host) for s in machine.secrets for host in s.hosts]:
            egress = Egress(patterns)
            http_proxy = Proxy(name, egress, machine.secrets)
            self.serve_proxy, self.outlet = http_proxy.serve, DirectOutlet(egress, http_proxy, allowed)
            # A name for loopback means the guest's own, unless it is allowed: then it means the host's.
            own = [
                name for name in ("localhost", "127.0.0.1", "0.0.0.0") if all(name != each.host for each in patterns)
            ]
            proxy = dict.fromkeys(["http_proxy", "https_proxy"], f"http://127.0.0.1:{PROXY_PORT}")
            proxy["no_proxy"] = ",".join(own)
            env |= proxy | {key.upper(): value for key, value in proxy.items()}
            env["NODE_USE_ENV_PROXY"] = "1"
        self.env: Mapping[str, str] = env | dict(machine.env or {})

        quota = WriteQuota(machine.disk_mib * MIB)
        for mount in machine.mounts:
            folder = os.path.realpath(os.path.expanduser(mount.host_path))
            if not os.path.isdir(folder):
                problem = "is not a folder" if os.path.exists(folder) else "does not exist"
                raise StartFailed(f"{name} cannot mount {mount.host_path}, which {problem}")
            serve = functools.partial(fuse.serve, folder, None if mount.read_only else quota)
            self.mounts.append((mount.guest_path, mount.read_only, serve))

    def sized_for(self, hardware: Hardware) -> MachineServices:
        offer = copy.copy(self)
        offer.capacity_bytes = (hardware.disk_mib + hardware.memory_mib) * MIB
        return offer

    def without_ports(self) -> MachineServices:
        offer = copy.copy(self)
        offer.ports = {}
        return offer
