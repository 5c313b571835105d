"""Routes TCP for the outside world back to the loopback device, from a source address that marks it as such.

With `ip`, for IPv4, that would be:

    ip address add 198.18.0.1 dev lo
    ip route add local default dev lo src 198.18.0.1 table 100
    ip rule add priority 40000 ipproto tcp table 100
    ip rule add priority 10 to 127.0.0.1 ipproto tcp dport PORT table 100    # For each port of the host's.

Other protocols have no route, so they fail at once.
"""

import os
import socket
import struct

#: The guest's own addresses. Both end in the same four bytes, which are all that the kernel's filters compare.
SOURCES = {socket.AF_INET: "198.18.0.1", socket.AF_INET6: "fd62:6f78::c612:1"}
SOURCE_ENDING = socket.inet_aton(SOURCES[socket.AF_INET])

_NEW_ADDRESS, _NEW_ROUTE, _NEW_RULE, _DELETE_RULE = 20, 24, 32, 33
_REQUEST_WITH_ACK, _CREATE = 0x5, 0x400
_IFA_LOCAL, _IFA_F_NODAD = 2, 2
_RTA_OIF, _RTA_PREFSRC, _RTPROT_BOOT, _RTN_LOCAL, _SCOPE_HOST = 4, 7, 3, 2, 254
_FRA_DST, _FRA_PRIORITY, _FRA_IP_PROTO, _FRA_DPORT_RANGE, _TO_TABLE = 1, 6, 22, 24, 1
_LOOPBACK_INDEX = 1
_OUTSIDE_TABLE, _LOCAL_TABLE = 100, 255
_HOSTS_PORT_PRIORITY, _LOCAL_PRIORITY, _LAST_PRIORITY = 10, 20, 40_000
_ONLY_TCP = {_FRA_IP_PROTO: bytes([socket.IPPROTO_TCP])}


def catch_outside() -> None:
    for family, text in SOURCES.items():
        source = socket.inet_pton(family, text)
        address = struct.pack("4BI", family, 8 * len(source), _IFA_F_NODAD, _SCOPE_HOST, _LOOPBACK_INDEX)
        _request(_NEW_ADDRESS, address, {_IFA_LOCAL: source})
        route = struct.pack("B3x4B4x", family, _OUTSIDE_TABLE, _RTPROT_BOOT, _SCOPE_HOST, _RTN_LOCAL)
        _request(_NEW_ROUTE, route, {_RTA_OIF: struct.pack("I", _LOOPBACK_INDEX), _RTA_PREFSRC: source})
        _rule(_NEW_RULE, family, _LAST_PRIORITY, _OUTSIDE_TABLE, _ONLY_TCP)
        # The rule for local addresses is the very first, and the host's ports must come before it.
        _rule(_NEW_RULE, family, _LOCAL_PRIORITY, _LOCAL_TABLE, {})
        _rule(_DELETE_RULE, family, 0, _LOCAL_TABLE, {})


def set_hosts_port(address: str, port: int, *, caught: bool) -> None:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    where = {_FRA_DST: socket.inet_pton(family, address), _FRA_DPORT_RANGE: struct.pack("HH", port, port)}
    _rule(_NEW_RULE if caught else _DELETE_RULE, family, _HOSTS_PORT_PRIORITY, _OUTSIDE_TABLE, _ONLY_TCP | where)


def _rule(kind: int, family: int, priority: int, table: int, selectors: dict[int, bytes]) -> None:
    header = struct.pack("BB2xB2xB4x", family, 8 * len(selectors.get(_FRA_DST, b"")), table, _TO_TABLE)
    _request(kind, header, selectors | {_FRA_PRIORITY: struct.pack("I", priority)})


def _request(kind: int, body: bytes, attributes: dict[int, bytes]) -> None:
    for key, value in attributes.items():
        body += struct.pack("HH", 4 + len(value), key) + value + bytes(-len(value) % 4)
    flags = _REQUEST_WITH_ACK | (0 if kind == _DELETE_RULE else _CREATE)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as kernel:
        kernel.send(struct.pack("IHH8x", 16 + len(body), kind, flags) + body)
        if error := -struct.unpack_from("i", kernel.recv(4096), 16)[0]:
            raise OSError(error, os.strerror(error))
