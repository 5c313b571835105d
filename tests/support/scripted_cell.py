"""A box's cell on the test's own thread, with a clock that the test moves and links that it scripts."""

import socket
from collections import deque
from concurrent.futures import Future
from unittest import mock

from boxwood.actors import futures
from boxwood.actors.allow import ANY_ORDINARY
from boxwood.actors.broker import BROKER
from boxwood.actors.host.box import box_cell
from boxwood.actors.host.box.backend import Occupant
from boxwood.actors.host.cells.host_context import HostContext
from boxwood.actors.host.cells.worker import WorkerOptions
from boxwood.actors.host.mail.address import Address
from boxwood.actors.host.mail.router import Router
from boxwood.actors.host.mail.timers import Timers
from boxwood.actors.message import encode
from boxwood.transport.control import Locate, Ping, Pong
from boxwood.transport.frames import Done, Located, Ready, Start


class Clock:
    def __init__(self):
        self.now = self.cpu = 0.0
        self.timers = Timers(lambda: self.now, lambda: self.cpu)

    def run(self, seconds, meanwhile=lambda: None):
        """Time passes with the program awake. Timers fire."""
        for _ in range(round(seconds * 16)):
            self.now += 1 / 16
            self.timers.run_due()
            meanwhile()

    def pause(self, seconds):
        self.now += seconds
        self.timers.run_due()


class ScriptedLink:
    """What the test puts in `arrived` is there for the cell to read."""

    unsent_bytes = 0
    peer_gone = False
    arriving = None

    def __init__(self):
        self.arrived = deque()
        self.sent = []
        self.answers_pings = True
        self.pong = Pong()

    def send(self, frame):
        self.sent.append(frame)
        if isinstance(frame, Ping) and self.answers_pings:
            self.arrived.append(self.pong)

    def receive(self):
        while self.arrived:
            yield self.arrived.popleft()


class ScriptedMachine:
    pid, node, lost, level = 1, None, None, 2

    def __init__(self):
        self.mailbox, self.control = ScriptedLink(), ScriptedLink()
        self.console = mock.Mock(socket.socket)
        self.killed = False

    def kill(self, *, wait=False):
        self.killed = True


class Inbox:
    def __init__(self):
        self.posted, self.watched = deque(), {}

    def put(self, envelope):
        self.posted.append(envelope.message)

    def watch(self, source, action):
        self.watched[source] = action

    def unwatch(self, source):
        self.watched.pop(source, None)


class ScriptedCell:
    """The cell does what is posted to it only in `work`, and reads of its own accord only in `say`."""

    says_where = True

    def __init__(self, concurrency=1, **options):
        self.clock = Clock()
        self.router = Router(None, self.clock.timers)
        self.address = Address("box", "box", 10, allow=ANY_ORDINARY)
        self.address.concurrency = concurrency
        #: An actor that takes nothing.
        self.idler = Address("idler", "actor", 1)
        self.router.register([self.address, self.idler, Address(BROKER, "actor", 10)])
        self.ref = HostContext(self.router).ref("box")
        self.machine, self.inbox = ScriptedMachine(), Inbox()
        options = {"start_timeout": 2, "shutdown_timeout": 2, "handler_timeout": None, **options}
        launched: Future = futures.resolved(self.machine)
        actor_start = box_cell.ActorStart(Start("box", "Box", b""), Occupant("", "", ""), None)
        with mock.patch.object(box_cell, "PollingInbox", return_value=self.inbox):
            self.cell = box_cell.BoxCell(
                self.router,
                self.address,
                WorkerOptions(**options, redeliver=0, max_messages=None),
                lambda: launched,
                actor_start,
            )
        with mock.patch.object(self.cell, "begin", self.cell.on_start):
            self.cell.launch()
        self.work()

    def started(self):
        self.say(Ready(), Done())
        return self

    def work(self):
        while self.inbox.posted and not self.cell.exit:
            self.cell.on_receive(self.inbox.posted.popleft())
        if self.says_where and not self.cell.exit and any(type(each) is Locate for each in self.machine.control.sent):
            self.say(Located("here"))

    def run(self, seconds):
        self.clock.run(seconds, self.work)

    def ask(self, timeout=None):
        answer = self.ref.submit("question", timeout=timeout)
        self.work()
        return answer

    def arrive(self, *frames):
        self.machine.mailbox.arrived += frames

    def say(self, *frames):
        self.arrive(*frames)
        self.cell.on_receive(self.inbox.watched[self.machine.mailbox])


def reply(value):
    return Done(encode(value))
