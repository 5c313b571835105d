"""The programs by which the kernel picks out connections to the outside: those from, and not to, the guest's address.

They are assembled here, since an image need have no compiler and no library for it.
"""

import ctypes
import os
import socket
import struct

from boxwood.guest.network.routes import SOURCE_ENDING

#: The mark on a packet that the control agent has sent.
MARK = 0xB0C5

_SYS_BPF = 321
_MAP_CREATE, _MAP_UPDATE, _PROG_LOAD, _LINK_CREATE = 0, 2, 5, 28
_SOCKMAP, _SK_LOOKUP_PROGRAM, _SK_LOOKUP_HOOK = 15, 30, 36
_SO_ATTACH_FILTER = 26
_SYN, _RESET = 0x02, 0x04
# In a jump: to the program's ending, however far that is.
_OUT = -1

_libc = ctypes.CDLL(None, use_errno=True)


def steer_to(listener: socket.socket) -> None:
    """Give the listener every such connection, whatever its address and port, for as long as this process lives."""
    sockets = _bpf(_MAP_CREATE, struct.pack("4I", _SOCKMAP, 4, 8, 1))
    key, value = ctypes.c_uint32(0), ctypes.c_uint64(listener.fileno())
    _bpf(_MAP_UPDATE, struct.pack("I3Q", sockets, ctypes.addressof(key), ctypes.addressof(value), 0))
    instructions = _steering(sockets)
    code, licence = ctypes.create_string_buffer(instructions), ctypes.create_string_buffer(1)
    pointers = ctypes.addressof(code), ctypes.addressof(licence)
    load = struct.pack("IIQQ44xI", _SK_LOOKUP_PROGRAM, len(instructions) // 8, *pointers, _SK_LOOKUP_HOOK)
    with open("/proc/self/ns/net", "rb") as namespace:
        _bpf(_LINK_CREATE, struct.pack("4I", _bpf(_PROG_LOAD, load), namespace.fileno(), _SK_LOOKUP_HOOK, 0))


def _steering(sockets: int) -> bytes:
    """An `sk_lookup` program. In its context, the addresses of the family that is not in use read as 0."""
    load, store, move, move_value, add, either, load_map = 0x61, 0x62, 0xBF, 0xB7, 0x07, 0x4F, 0x18
    if_equal, if_unequal, if_null, call, leave = 0x16, 0x56, 0x15, 0x85, 0x95
    protocol, source_v4, source_v6_ending, target_v4, target_v6_ending = 12, 16, 32, 40, 56
    map_lookup_elem, sk_release, sk_assign = 1, 86, 124
    (own,) = struct.unpack("i", SOURCE_ENDING)
    # The operation, its destination and source registers, an offset and a value.
    steps = [
        (move, 6, 1, 0, 0),
        (load, 2, 6, protocol, 0),
        (if_unequal, 2, 0, _OUT, socket.IPPROTO_TCP),
        *((load, 2, 6, source_v4, 0), (load, 3, 6, source_v6_ending, 0), (either, 2, 3, 0, 0)),
        (if_unequal, 2, 0, _OUT, own),
        *((load, 2, 6, target_v4, 0), (load, 3, 6, target_v6_ending, 0), (either, 2, 3, 0, 0)),
        (if_equal, 2, 0, _OUT, own),
        # listener = sockets[0], with the key on the stack. Loading a map takes two instructions.
        *((store, 10, 0, -4, 0), (move, 2, 10, 0, 0), (add, 2, 0, 0, -4)),
        *((load_map, 1, 1, 0, sockets), (0, 0, 0, 0, 0), (call, 0, 0, 0, map_lookup_elem)),
        (if_null, 0, 0, _OUT, 0),
        (move, 7, 0, 0, 0),
        *((move, 1, 6, 0, 0), (move, 2, 7, 0, 0), (move_value, 3, 0, 0, 0), (call, 0, 0, 0, sk_assign)),
        *((move, 1, 7, 0, 0), (call, 0, 0, 0, sk_release)),
    ]
    ending = [(move_value, 0, 0, 0, 1), (leave, 0, 0, 0, 0)]  # SK_PASS
    return b"".join(
        struct.pack("BBhi", operation, to | source << 4, len(steps) - 1 - n if offset == _OUT else offset, value)
        for n, (operation, to, source, offset, value) in enumerate(steps + ending)
    )


def _bpf(command: int, attributes: bytes) -> int:
    result: int = _libc.syscall(ctypes.c_long(_SYS_BPF), command, attributes, len(attributes))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


# A socket's filter is in classic BPF: an operation, how far to jump if true and if false, and a value.
_WORD, _BYTE, _IF_EQUAL, _IF_ANY, _RETURN = 0x20, 0x30, 0x15, 0x45, 0x06
_ITS_MARK, _IP_HEADER = -0x1000 + 20, -0x100000
_FLAGS_OFFSET = 13


def drop_unmarked_syns(listener: socket.socket) -> None:
    """A client then hears nothing until the agent repeats its first packet."""
    steps = [
        *((_BYTE, 0, 0, _FLAGS_OFFSET), (_IF_ANY, 0, 2, _SYN)),
        *((_WORD, 0, 0, _ITS_MARK), (_IF_EQUAL, 0, _OUT, MARK)),
    ]
    _filter(listener, steps)


def keep_syns_and_resets(raw: socket.socket) -> None:
    """Of the clients of such connections. A raw socket's packets begin with their IP header only in IPv4."""
    source, target, tcp = (12, 16, 20) if raw.family == socket.AF_INET else (20, 36, 0)
    own = int.from_bytes(SOURCE_ENDING, "big", signed=True)
    steps = [
        *((_BYTE, 0, 0, tcp + _FLAGS_OFFSET), (_IF_ANY, 0, _OUT, _SYN | _RESET)),
        *((_WORD, 0, 0, _IP_HEADER + source), (_IF_EQUAL, 0, _OUT, own)),
        *((_WORD, 0, 0, _IP_HEADER + target), (_IF_EQUAL, _OUT, 0, own)),
        *((_WORD, 0, 0, _ITS_MARK), (_IF_EQUAL, _OUT, 0, MARK)),
    ]
    _filter(raw, steps)


def _filter(filtered: socket.socket, steps: list[tuple[int, int, int, int]]) -> None:
    """A packet is kept unless a step jumps out."""
    ending = [(_RETURN, 0, 0, -1), (_RETURN, 0, 0, 0)]
    instructions = b"".join(
        struct.pack("HBBi", operation, *(len(steps) - n if jump == _OUT else jump for jump in jumps), value)
        for n, (operation, *jumps, value) in enumerate(steps + ending)
    )
    code = ctypes.create_string_buffer(instructions)
    program = struct.pack("HP", len(instructions) // 8, ctypes.addressof(code))
    filtered.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, program)
