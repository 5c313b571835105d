"""The process in which a box's class runs."""

import _thread
import faulthandler
import gc
import io
import os
import random
import shutil
import socket
import sys
import threading
from contextlib import nullcontext, suppress
from typing import NoReturn

from boxwood.actors import crash, location
from boxwood.actors.actor import Binding, Box
from boxwood.actors.calls.handlers import Handlers
from boxwood.actors.message import encode
from boxwood.actors.runner import Runner
from boxwood.actors.signatures import decode_arguments
from boxwood.guest import loader, log_forwarding
from boxwood.guest.context import GuestContext
from boxwood.guest.locator import Locator
from boxwood.guest.preloading import Libraries, OwnModules
from boxwood.transport.blocking_link import BlockingLink
from boxwood.transport.frames import Assign, Batch, Deliver, Finished, Hold, Load, Preload, Start, Stop, ToActor
from boxwood.transport.framing import pack
from boxwood.transport.limits import MAX_MAILBOX_FRAME_BYTES

_WARM_UP_FILE = "warm_up.py"
_WARM_UP_SOURCE = b"""
from boxwood import Box, Message
class Line(Message):
    text: str
class WarmUp(Box):
    def on_receive(self, message: Line | str):
        return message
"""
_WARM_UP_ASKS = 30


def run(mailbox_fd: int, channel: socket.socket, output_fd: int, source_dir: str, *, warm_up: bool) -> NoReturn:
    try:
        location.in_box = True
        _take_standard_streams(output_fd)
        stream: BlockingLink[ToActor] = BlockingLink(mailbox_fd, ToActor, MAX_MAILBOX_FRAME_BYTES)

        def finish(finished: Finished) -> NoReturn:
            try:
                context.leave_if_forked()
                finishing.acquire()  # Only one thread has the last word.
                for output in (sys.stdout, sys.stderr):
                    with suppress(Exception):
                        output.flush()
                stream.send(finished)
                channel.send(b"d")
                if not _thread._count():  # The host now destroys the machine, so taking the process apart is a waste.
                    channel.recv(1)
            finally:
                os._exit(1)

        finishing = threading.Lock()
        context = GuestContext(stream, finish)
        locator = Locator(channel, stream.send)
        if warm_up:
            _warm_up(source_dir)
        _await_begin(channel)
        try:
            finished = _live(context, source_dir, locator, channel)
        except BaseException as error:
            finished = crash.describe(error)
        finish(finished)
    finally:
        os._exit(1)  # Never return into the agent's code, and wait for none of the user's threads.


def _await_begin(channel: socket.socket) -> None:
    channel.send(b"i")
    if not channel.recv(1):  # A template is frozen in this wait.
        os._exit(1)
    random.seed()  # Until a library is preloaded, OpenSSL needs no telling: it notices a fork.


def _preload(preload: Preload, source_dir: str, channel: socket.socket) -> Load:
    """It returns in each copy of the template that this machine becomes."""
    loader.install(preload.load, source_dir)
    libraries = Libraries(preload)
    sys.meta_path.insert(0, OwnModules(preload, source_dir))
    # A collection would write to every object, and so copy the template's pages into each box.
    gc.collect()
    gc.freeze()
    _await_begin(channel)
    if libraries.are_new:
        _reseed()
        libraries.renew()
    return preload.load


def _warm_up(source_dir: str) -> None:
    """Run a stand-in actor before the template freezes, so that no copy pays for first calls."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        asks = [Deliver(None, encode("line"), True)] * _WARM_UP_ASKS
        script = [
            Load({_WARM_UP_FILE: _WARM_UP_SOURCE}, "warm_up", _WARM_UP_FILE, {}),
            Start("", "WarmUp", encode(((), {}))),
        ]
        theirs.sendall(b"".join(map(pack, [*script, *asks, Stop()])))
        _live(
            GuestContext(BlockingLink(ours.fileno(), ToActor, MAX_MAILBOX_FRAME_BYTES), lambda _: os._exit(1)),
            source_dir,
        )
    sys.path.remove(source_dir)
    sys.path_importer_cache.pop(source_dir, None)
    del sys.modules["warm_up"]
    shutil.rmtree(source_dir)


def _rehearse(context: GuestContext) -> None:
    """A copy is slow the first time that it runs any code. So a spare goes through most of a start before it waits."""

    class StandIn(Box):
        def on_receive(self, message: str) -> None: ...

    decode_arguments(StandIn, encode(((), {})))
    Runner(Binding("", context), context).close()
    Handlers(StandIn)


def _reseed() -> None:
    """Copies of a machine would otherwise repeat each other."""
    random.seed()
    if seed := getattr(sys.modules.get("numpy.random"), "seed", None):
        seed()
    if add := getattr(sys.modules.get("_ssl"), "RAND_add", None):
        add(os.urandom(32), 32)
    with suppress(KeyError, AttributeError):  # Its wheels have an OpenSSL of their own.
        sys.modules["cryptography.hazmat.bindings._rust"]._openssl.lib.RAND_add(os.urandom(32), 32, 32)


def _take_standard_streams(output_fd: int) -> None:
    nothing = os.open(os.devnull, os.O_RDONLY)
    for source, target in [(nothing, 0), (output_fd, 1), (output_fd, 2)]:
        os.dup2(source, target)
    os.close(nothing)
    os.close(output_fd)
    for output in (sys.stdout, sys.stderr):
        assert isinstance(output, io.TextIOWrapper)
        output.reconfigure(encoding="utf-8", errors="backslashreplace")
    log_forwarding.install()
    faulthandler.enable()  # A segfault then prints where it happened.


def _live(
    context: GuestContext, source_dir: str, locator: Locator | None = None, channel: socket.socket | None = None
) -> Finished:
    load, preloaded = context.next_frame(), False
    if isinstance(load, Preload) and channel:
        load, preloaded = _preload(load, source_dir, channel), True
    assert isinstance(load, Load)
    module = None if load.after_start else loader.load(load, source_dir, preloaded=preloaded)
    _rehearse(context)
    start = context.next_frame()  # A spare machine waits here.
    module = module or loader.load(load, source_dir, preloaded=preloaded)
    assert isinstance(start, Start)
    if isinstance(module, Finished):
        return module
    cls = loader.find_class(module, start.qualname)
    runner = Runner(Binding(start.name, context), context)
    context.steer = lambda frame: runner.assignments.steer(frame)
    if locator:
        locator.runner = runner
    arguments = decode_arguments(cls, start.arguments)
    del load, start  # They may be large, and this frame lasts as long as the actor.
    finished = runner.start(cls, *arguments)
    del arguments
    hooks, next_frame = runner.loop, context.next_frame
    while finished is None:
        if hooks.has_loop and (finished := runner.idle(lambda: context.has_frame(hooks.wake))):
            break
        delivery = next_frame()
        if type(delivery) is Assign:
            with nullcontext() if delivery.concurrent else context.listening():
                finished = runner.assign(delivery)
        elif type(delivery) is Batch:
            finished = runner.begin(delivery.orders)
        elif type(delivery) is not Hold:
            finished = runner.handle(delivery)  # type: ignore[arg-type]  # The host sends no other frame now.
        elif resume := context.hold():
            _reseed()
            loader.set_environment(resume.env)
            finished = runner.resume(resume.name)
        del delivery  # It may be a quarter of the machine's memory.
    return finished
