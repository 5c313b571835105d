"""What of the host and the network a box may reach. By default: nothing."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from boxwood.actors import checks

_HOST_PATTERN = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<host>[a-z0-9_.*-]+))(?::(?P<port>\d{1,5}))?")


@dataclass(frozen=True)
class HostPattern:
    host: str
    port: int | None

    @classmethod
    def parse(cls, field: str, text: object) -> HostPattern:
        found = _HOST_PATTERN.fullmatch(checks.name(f"a pattern in {field}", text).lower())
        if not found or not 0 < int(found["port"] or 1) < 65536:
            raise ValueError(
                f"{field} takes hosts like 'example.com', '*.example.com', 'localhost:8080' or '[::1]', not {text!r}"
            )
        return cls((found["v6"] or found["host"]).rstrip("."), int(found["port"]) if found["port"] else None)

    @property
    def exact(self) -> bool:
        return "*" not in self.host

    def matches(self, host: str, port: int) -> bool:
        return self.port in (None, port) and fnmatchcase(host, self.host)


def _patterns(field: str, value: object) -> tuple[str, ...]:
    patterns = checks.sequence(field, value)
    for pattern in patterns:
        HostPattern.parse(field, pattern)
    return patterns


@dataclass(frozen=True)
class Network:
    """`allow` has patterns of the hosts that the box may reach, each with an optional `:port`.

    The host's own addresses and private ones are reached only by a pattern with no `*`.
    `ports` publishes ports of the guest on the host's loopback: a list, or `{guest: host}`.
    """

    allow: Sequence[str] = ()
    ports: Sequence[int] | Mapping[int, int] = field(default=(), hash=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "allow", _patterns("allow", self.allow))
        given = self.ports
        pairs = given.items() if isinstance(given, Mapping) else [(p, p) for p in checks.sequence("ports", given)]
        for pair in pairs:
            for port in pair:
                checks.count("a port in ports", port, minimum=1, maximum=65535)
        object.__setattr__(self, "ports", dict(pairs))


@dataclass(frozen=True)
class Mount:
    """Shows a folder of the host at `guest_path`, live."""

    host_path: str | os.PathLike[str]
    guest_path: str
    read_only: bool = True

    def __post_init__(self) -> None:
        checks.path("host_path", self.host_path)
        path = checks.path("guest_path", self.guest_path)
        if not path.startswith("/") or not posixpath.normpath(path).strip("/"):
            raise ValueError(f"guest_path must be an absolute path other than /, not {path!r}")
        object.__setattr__(self, "guest_path", "/" + posixpath.normpath(path).strip("/"))
        checks.instance("read_only", self.read_only, bool)


@dataclass(frozen=True)
class Secret:
    """The guest's variable `name` holds a placeholder. The host puts `value` in its place in the
    headers and URL of each request to `hosts`, which the box may therefore reach."""

    name: str
    value: str = field(repr=False)
    hosts: Sequence[str]

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z_]\w*", checks.name("name", self.name), re.ASCII):
            raise ValueError(f"a Secret's name must be the name of an environment variable, not {self.name!r}")
        # These two errors do not quote the value.
        if not isinstance(self.value, str):
            raise TypeError(f"the value of the secret {self.name} must be a string, not {type(self.value).__name__}")
        if not (self.value.isprintable() and self.value and self.value == self.value.strip()):
            raise ValueError(f"the value of the secret {self.name} is empty, or has a newline or spaces around it")
        object.__setattr__(self, "hosts", _patterns("hosts", self.hosts))
        if not self.hosts or any(not HostPattern.parse("hosts", host).host.strip("*.") for host in self.hosts):
            raise ValueError(f"the secret {self.name} needs hosts that it may go to, not {self.hosts!r}")

    @property
    def __pydantic_serializer__(self) -> object:
        """Pydantic would dump the value with the other fields, as when Inspect writes a `Machine` to its log."""
        from pydantic_core import SchemaSerializer, core_schema

        dump = core_schema.plain_serializer_function_ser_schema(lambda it: {"name": it.name, "hosts": it.hosts})
        return SchemaSerializer(core_schema.any_schema(serialization=dump))
