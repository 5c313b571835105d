"""Passes bytes between a guest's connection and a server's."""

import select
import socket

READ_BYTES = 64 * 1024
IDLE_SECONDS = 3600


def wait(guest: socket.socket, sockets: list[socket.socket]) -> list[socket.socket]:
    """Those of `sockets` that can be read. Raises if the box has ended, so that its threads end too."""
    return _poll({guest: 0} | dict.fromkeys(sockets, select.POLLIN))


def splice(guest: socket.socket, server: socket.socket) -> None:
    """Until both have ended. Neither direction waits for the other, since a server may answer as it reads."""
    other = {guest: server, server: guest}
    # For each end that may send more: what it has sent that the other has not yet taken.
    held = dict.fromkeys(other, b"")
    for each in other:
        each.setblocking(False)
    while held:
        # What the guest sent last is delivered even if it has hung up.
        wanted = {} if held.get(guest) else {guest: 0}
        for source, data in held.items():
            end, event = (other[source], select.POLLOUT) if data else (source, select.POLLIN)
            wanted[end] = wanted.get(end, 0) | event
        _poll(wanted)
        for source in list(held):
            try:
                if data := held[source] or source.recv(READ_BYTES):
                    held[source] = data
                    held[source] = data[other[source].send(data) :]
                else:
                    del held[source]
                    other[source].shutdown(socket.SHUT_WR)
            except BlockingIOError:
                pass
            except BrokenPipeError:  # It reads no more, but its last words may be still to come.
                del held[source]


def _poll(wanted: dict[socket.socket, int]) -> list[socket.socket]:
    """A hang-up is reported unasked, and raises if it is all that there is. So does a long silence."""
    poll = select.poll()
    for each, events in wanted.items():
        poll.register(each, events)
    found = dict(poll.poll(IDLE_SECONDS * 1000))
    if ready := [each for each, events in wanted.items() if events and each.fileno() in found]:
        return ready
    raise ConnectionAbortedError
