"""Keeps the processes that carry out file calls. A fork costs more than a call, and the agent may never block."""

import errno
import os
import signal
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from boxwood.guest import file_calls
from boxwood.guest.forking import fork
from boxwood.guest.poller import Poller
from boxwood.transport.control import Answer, FileCall
from boxwood.transport.framing import Frame, pack

#: Further calls wait their turn.
MAX_WORKERS = 16

# A worker's message is a byte, and then some of its answer. The byte is the call's status, or `_MORE`.
_MESSAGE_BYTES = 32 * 1024
_MORE = 255

_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(FileCall).decode


@dataclass(eq=False)
class _Worker:
    pid: int
    channel: socket.socket
    job: int | None = None


class FileWorkers:
    """The first call starts the first worker. Another starts whenever all are busy."""

    def __init__(self, send: Callable[[Frame], None], poller: Poller) -> None:
        self._send = send
        self._poller = poller
        self._workers: list[_Worker] = []
        self._waiting: deque[FileCall] = deque()

    def start(self, call: FileCall) -> None:
        self._waiting.append(call)
        self._assign()

    def kill(self, job: int) -> None:
        for call in [each for each in self._waiting if each.job == job]:
            self._waiting.remove(call)
            self._send(Answer(job, b"", errno.EINTR))
        for worker in [each for each in self._workers if each.job == job]:
            self._lose(worker, errno.EINTR)

    def patrol(self) -> None:
        """One idle worker is enough."""
        for worker in [each for each in self._workers if each.job is None][1:]:
            self._dismiss(worker)

    def disown(self) -> None:
        self._waiting.clear()
        for worker in [each for each in self._workers if each.job is not None]:
            self._dismiss(worker)

    def _assign(self) -> None:
        while self._waiting:
            worker = next((each for each in self._workers if each.job is None), None)
            if worker is None and len(self._workers) == MAX_WORKERS:
                return
            call = self._waiting.popleft()
            try:
                taker = worker or self._hire()
                taker.channel.send(_encode(call))
                taker.job = call.job
            except OSError as error:
                if worker:  # It was killed while idle.
                    self._dismiss(worker)
                    self._waiting.appendleft(call)
                else:
                    self._send(Answer(call.job, b"", error.errno or errno.EIO))

    def _hire(self) -> _Worker:
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with ours, theirs:
            pid = fork(lambda: _serve(theirs), streams=[], keep=theirs.fileno())
            worker = _Worker(pid, socket.socket(fileno=ours.detach()))
        self._workers.append(worker)
        self._poller.watch(worker.channel.fileno(), lambda: self._hear(worker))
        return worker

    def _hear(self, worker: _Worker) -> None:
        try:
            message = worker.channel.recv(_MESSAGE_BYTES)
        except ConnectionError:
            message = b""
        if not message or worker.job is None:
            self._lose(worker, errno.EIO)
        elif message[0] == _MORE:
            self._send(Answer(worker.job, message[1:], None))
        else:
            self._send(Answer(worker.job, message[1:], message[0]))
            worker.job = None
            self._assign()

    def _lose(self, worker: _Worker, status: int) -> None:
        self._dismiss(worker)
        if worker.job is not None:
            self._send(Answer(worker.job, b"", status))
        self._assign()

    def _dismiss(self, worker: _Worker) -> None:
        self._workers.remove(worker)
        self._poller.unwatch(worker.channel.fileno())
        worker.channel.close()
        with suppress(ProcessLookupError):
            os.kill(worker.pid, signal.SIGKILL)


def _serve(channel: socket.socket) -> int:
    unsent = bytearray()

    def answer(frame: Frame) -> None:
        unsent.extend(pack(frame))
        while len(unsent) >= _MESSAGE_BYTES:
            channel.send(bytes([_MORE]) + unsent[: _MESSAGE_BYTES - 1])
            del unsent[: _MESSAGE_BYTES - 1]

    while request := channel.recv(_MESSAGE_BYTES):
        status = file_calls.carry_out(_decode(request), answer)
        channel.send(bytes([status]) + unsent)
        unsent.clear()
    return 0
