"""The socket on which a server waits for clients."""

import socket

from boxwood import BoxwoodError


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise BoxwoodError(f"cannot listen on port {port} of {host}: {error.strerror}") from None
    # Each connection inherits these. The second finds out a client that has vanished.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return listener
