"""Servers on loopback, for the guests to reach."""

import functools
import http.server
import secrets
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


class Echo(http.server.SimpleHTTPRequestHandler):
    """Serves files under /files/. Anything else gets its own request back, a few bytes at a time."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        if self.path.startswith("/files/"):
            return super().do_GET()
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.path, self.headers, body))
        reply = f"{self.path}\n{self.headers}".encode()
        self.send_response(200)
        self.send_header("X-Echo", self.headers.get("Authorization", ""))
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for piece in [*(reply[start : start + 7] for start in range(0, len(reply), 7)), b""]:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        return None

    do_POST = do_GET

    def end_headers(self):
        self.send_header("Accept-Ranges", "bytes")
        super().end_headers()

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def server_bind(self):
        """Without a lookup of its own name."""
        socketserver.TCPServer.server_bind(self)
        self.server_port = self.server_address[1]


@contextmanager
def _running(server):
    thread = threading.Thread(target=server.serve_forever, args=[0.02])
    thread.start()
    try:
        yield server
    finally:
        server.shutdown()
        thread.join()


@contextmanager
def serving(folder, tls=None, address="127.0.0.1"):
    with Server((address, 0), functools.partial(Echo, directory=folder)) as server:
        server.requests = []
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        with _running(server):
            yield server


class Greeter(socketserver.BaseRequestHandler):
    """Speaks first, as ssh does, to say at which address it was reached. Then it repeats what it is sent."""

    def handle(self):
        self.server.visits += 1
        with suppress(OSError):
            self.request.sendall(self.server.text or self.request.getsockname()[0].encode())
            while data := self.request.recv(65536):
                self.request.sendall(data)


@contextmanager
def greeting(address="127.0.0.1", port=0, text=None):
    with Server((address, port), Greeter) as server, _running(server):
        server.visits, server.text = 0, text
        yield server


def free_port():
    """Below those that the kernel hands out, or any connection on this machine could take it before it is used."""
    while True:
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", 20_000 + secrets.randbelow(10_000)))
            return probe.getsockname()[1]
