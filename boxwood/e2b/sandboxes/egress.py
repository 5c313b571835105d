"""Narrows the network that the operator allows to what a client asks for."""

import dataclasses
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

import msgspec

from boxwood import Machine, Network
from boxwood.e2b.errors import Refusal

_EVERYWHERE = "0.0.0.0/0"


class Egress(msgspec.Struct, frozen=True):
    """As in E2B, all is open that `deny` does not close, and `allow` makes exceptions to `deny`."""

    internet: bool | None = None
    allow: list[str] | None = None
    deny: list[str] | None = None


def narrowed(machine: Machine, egress: Egress) -> Machine:
    """It never reaches a host that `machine` could not. A rule that cannot be kept is refused."""
    granted = machine.network.allow if machine.network else ()
    wanted = [each.lower().removesuffix("/32") for each in egress.allow or ()]
    if not (granted or machine.secrets) or _EVERYWHERE in wanted:
        return machine
    if egress.internet is not False and _EVERYWHERE not in (egress.deny or ()):
        if egress.deny:
            raise Refusal(400, f"Hosts are allowed by name here, so denyOut takes only {_EVERYWHERE}, with allowOut")
        return machine
    if ranges := [each for each in wanted if "/" in each]:
        raise Refusal(400, f"allowOut takes names and single addresses here, not the range {ranges[0]}")
    # A secret's hosts are allowed without being listed.
    secrets = [
        dataclasses.replace(secret, hosts=hosts)
        for secret in machine.secrets
        if (hosts := list(_common(secret.hosts, wanted)))
    ]
    return dataclasses.replace(machine, network=Network(allow=list(_common(granted, wanted))), secrets=secrets)


def _common(granted: Sequence[str], wanted: Sequence[str]) -> Iterator[str]:
    """Patterns for the hosts that both lists match."""
    patterns = [_split(each) for each in granted]
    for name in wanted:
        within = [host + port for host, port in patterns if fnmatchcase(host.strip("[]"), name)]
        around = [(host, port) for host, port in patterns if "*" in host and host != name and fnmatchcase(name, host)]
        # A pattern with no `*` may lead to a private address, which one with a `*` may not.
        if around and "*" not in name and not within:
            raise Refusal(
                400,
                f"allowOut cannot name {name} alone, since this server allows it only as {around[0][0]}. "
                "Give a pattern with a '*', or have the operator allow that name",
            )
        yield from within
        yield from (name + port for _, port in around if "*" in name)


def _split(pattern: str) -> tuple[str, str]:
    host, colon, port = pattern.lower().rpartition(":")
    return (host, colon + port) if colon and port.isdigit() else (pattern.lower(), "")
