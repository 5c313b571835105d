"""A command in a box of another process."""

import socket
from concurrent.futures import Future

from boxwood.actors import futures
from boxwood.actors.errors import BoxwoodError
from boxwood.supervisors.control import protocol
from boxwood.supervisors.control.client import Connection
from boxwood.transport import control

_ELSEWHERE = "a command in a box of another process can only be resized or killed"


class RemoteJob:
    """A `Job`, whose streams the system has handed over."""

    def __init__(self, connection: Connection, request: protocol.Exec) -> None:
        self._connection = connection
        self._replies = connection.replies()
        connection.send(request)
        next(self._replies)
        self.sockets = [socket.socket(fileno=each) for each in connection.descriptors]
        if len(self.sockets) != 3:
            raise BoxwoodError("the command's streams did not arrive; is this process out of descriptors?")
        self.timed_out = self.truncated = False
        self.answer: bytearray | None = None
        self.started: Future[control.Started] = futures.failed(BoxwoodError(_ELSEWHERE))
        self.ended = futures.in_background(self._await_end)

    def kill(self) -> None:
        self._connection.send(protocol.Kill())

    def steer(self, frame: control.Steering) -> None:
        if not isinstance(frame, control.Resize):
            raise BoxwoodError(_ELSEWHERE)
        self._connection.send(protocol.Resize(*frame.terminal))

    def _await_end(self) -> int:
        end = next(self._replies)
        self.timed_out, self.truncated = end["timed_out"], end["truncated"]
        return int(end["status"])
