"""The process in which a box's class runs."""

import faulthandler
import io
import os
import random
import socket
import sys
from contextlib import suppress
from typing import NoReturn

from boxwood.actors import crash, location
from boxwood.actors.actor import Binding
from boxwood.actors.runner import Runner
from boxwood.actors.signatures import decode_arguments
from boxwood.guest import loader
from boxwood.guest.context import GuestContext
from boxwood.transport.frames import Continue, Finished, Hold, Load, Result, Resume, Start, ToActor
from boxwood.transport.limits import MAX_MAILBOX_FRAME_BYTES
from boxwood.transport.stream import Stream


def run(mailbox_fd: int, leash: socket.socket, output_fd: int, source_dir: str) -> NoReturn:
    try:
        location.in_box = True
        _take_standard_streams(output_fd)
        stream: Stream[ToActor] = Stream(mailbox_fd, ToActor, MAX_MAILBOX_FRAME_BYTES)
        context = GuestContext(stream)
        leash.send(b"i")
        if leash.recv(1):  # A template is frozen in this wait.
            _reseed()
            try:
                finished = _live(context, source_dir)
            except BaseException as error:
                finished = crash.describe(error)
            context.leave_if_forked()
            for output in (sys.stdout, sys.stderr):
                with suppress(Exception):
                    output.flush()
            stream.send(finished)
            leash.send(b"d")
    finally:
        os._exit(1)  # Never return into the agent's code, and wait for none of the user's threads.


def _reseed() -> None:
    """Copies of a machine would otherwise repeat each other."""
    random.seed()
    if seed := getattr(sys.modules.get("numpy.random"), "seed", None):
        seed()
    if add := getattr(sys.modules.get("_ssl"), "RAND_add", None):
        add(os.urandom(32), 32)


def _take_standard_streams(output_fd: int) -> None:
    nothing = os.open(os.devnull, os.O_RDONLY)
    for source, target in [(nothing, 0), (output_fd, 1), (output_fd, 2)]:
        os.dup2(source, target)
    os.close(nothing)
    os.close(output_fd)
    for output in (sys.stdout, sys.stderr):
        assert isinstance(output, io.TextIOWrapper)
        output.reconfigure(encoding="utf-8", errors="backslashreplace")
    faulthandler.enable()  # A segfault then prints where it happened.


def _live(context: GuestContext, source_dir: str) -> Finished:
    load = context.next_frame()
    assert isinstance(load, Load)
    module = None if load.after_start else loader.load(load, source_dir)
    start = context.next_frame()  # A spare machine waits here.
    module = module or loader.load(load, source_dir)
    assert isinstance(start, Start)
    if isinstance(module, Finished):
        return module
    cls = loader.find_class(module, start.qualname)
    runner = Runner(Binding(start.name, context), context)
    finished = runner.start(cls, *decode_arguments(cls, start.arguments))
    while finished is None:
        delivery = runner.loop.idle(context.next_frame)
        assert not isinstance(delivery, Load | Start | Result | Continue | Resume)
        if not isinstance(delivery, Hold):
            finished = runner.handle(delivery)
        elif resume := context.hold():
            _reseed()
            os.environ.update(resume.env)
            finished = runner.resume(resume.name)
        del delivery  # It may be a quarter of the machine's memory.
    return finished
