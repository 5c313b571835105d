"""The host's side of a box's jobs, with each step in an order that the test chooses."""

import errno
import os
import select
import socket
import threading
from types import SimpleNamespace

import pytest

from boxwood import AskTimeout, BoxwoodError
from boxwood.actors.host.box import guest_jobs
from boxwood.actors.host.mail.timers import Timer
from boxwood.transport import control
from boxwood.transport.answers import MAX_ANSWER_BYTES
from boxwood.transport.control import ERRORS, INPUT, OUTPUT, Ack, Data, Ended, Kill, Run, Transfer
from boxwood.transport.exit import Exit
from boxwood.transport.framing import ProtocolError
from boxwood.transport.lanes import CHUNK_BYTES, Lanes
from boxwood.transport.levels import LEVEL
from boxwood.transport.network import Connected

from support import servers


class Cell:
    """The inbox, the timers and the clock of one `GuestJobs`."""

    def __init__(self):
        self.now, self.sent, self.posted, self.timers, self.watched = 0, [], [], [], {}
        self.services = SimpleNamespace(
            env={},
            user=None,
            capacity_bytes=0,
            mounts=[],
            ports={},
            serve_proxy=lambda connection, _: connection.close(),
            certificate=b"",
        )
        self.bulk = socket.socketpair()
        self.jobs = guest_jobs.GuestJobs("box", self.services, self.sent.append, self, self, self.bulk[0], LEVEL)
        self.jobs.post = self.posted.append
        self.begun = []

    def watch(self, fd, action, events=select.POLLIN):
        self.watched[fd] = action

    def unwatch(self, fd):
        self.watched.pop(fd, None)

    def after(self, seconds, action):
        self.timers.append((self.now + seconds, timer := Timer(action)))
        return timer

    def advance(self, seconds=0):
        self.now += seconds
        for due, timer in list(self.timers):
            if due <= self.now and (action := timer.action):
                timer.cancel()
                action()
        while self.posted:
            self.posted.pop(0)()

    def begin(self, request=None, timeout=None):
        self.begun.append(self.jobs.begin(request or Run(0, ["true"], {}, None, None, None), timeout))
        return self.begun[-1]

    def end(self, job, status):
        for frame in (Data(job.number, OUTPUT, b""), Data(job.number, ERRORS, b""), Ended(job.number, status)):
            self.jobs.receive(frame)


@pytest.fixture
def cell(monkeypatch):
    before = len(os.listdir("/proc/self/fd"))
    cell = Cell()
    monkeypatch.setattr(guest_jobs, "time", SimpleNamespace(monotonic=lambda: cell.now))
    yield cell
    cell.jobs.close(Exit("shutdown"))
    for each in (*cell.bulk, *(end for job in cell.begun for end in job.sockets)):
        each.close()
    for thread in threading.enumerate():
        if thread.name == "boxwood-service":
            thread.join()
    assert len(os.listdir("/proc/self/fd")) <= before


def run_out(monkeypatch, of, after=0):
    owner, name = {
        "pairs": (socket, "socketpair"),
        "copies": (os, "dup"),
        "socket copies": (socket.socket, "dup"),
        "connections": (socket.socket, "accept"),
        "threads": (threading.Thread, "start"),
    }[of]
    real, left = getattr(owner, name), list(range(after))

    def fail(*arguments):
        if left:
            left.pop()
            return real(*arguments)
        raise (
            RuntimeError("can't start new thread") if of == "threads" else OSError(errno.EMFILE, "Too many open files")
        )

    monkeypatch.setattr(owner, name, fail)


def test_a_job_that_is_killed_while_queued_never_reaches_the_guest(cell):
    job = cell.begin()
    job.kill()
    cell.advance()
    assert (cell.sent, job.ended.result(0), job.sockets[OUTPUT].recv(1)) == ([], -9, b"")


def test_a_job_that_is_given_up_while_the_machine_is_copied_never_reaches_the_guest(cell):
    cell.jobs.hold()
    killed, late, wanted = cell.begin(), cell.begin(timeout=1), cell.begin(timeout=2)
    cell.advance()
    killed.kill()
    cell.advance(1)
    cell.jobs.release()
    cell.advance(1)
    assert ([(type(frame), frame.job) for frame in cell.sent], killed.ended.result(0)) == ([(Run, wanted.number)], -9)
    with pytest.raises(AskTimeout, match="the command was not run"):
        late.ended.result(0)


@pytest.mark.parametrize(("status", "timed_out"), [(-9, True), (0, False)])
def test_a_command_has_timed_out_only_if_the_kill_ended_it(cell, status, timed_out):
    job = cell.begin(timeout=5)
    cell.advance()
    cell.advance(5)
    assert cell.sent[-1] == Kill(job.number)
    cell.end(job, status)
    assert job.timed_out == timed_out


def test_after_a_pause_what_has_arrived_is_read_before_a_deadline_is_judged(cell):
    job = cell.begin(timeout=5)
    cell.advance()
    cell.advance(60)
    cell.end(job, -9)
    assert (job.timed_out, Kill(job.number) in cell.sent) == (False, False)
    assert not any(timer.action for _, timer in cell.timers)


def test_a_command_that_was_in_time_loses_no_output_to_a_slow_reader(cell):
    job = cell.begin(timeout=5)
    cell.advance()
    for _ in range(4):
        cell.jobs.receive(Data(job.number, OUTPUT, bytes(CHUNK_BYTES)))
    cell.jobs.receive(Ended(job.number, 0))
    for seconds in (5, 3, 3):
        cell.advance(seconds)
    assert (job.timed_out, job.truncated) == (False, False)


def test_a_guest_that_reports_an_end_and_leaves_its_lanes_open_holds_nobody(cell):
    job = cell.begin()
    cell.advance()
    cell.jobs.receive(Ended(job.number, 0))
    job.kill()
    cell.advance()
    cell.advance(3)
    assert ([each.recv(1, socket.MSG_DONTWAIT) for each in job.sockets], job.truncated) == ([b""] * 3, True)


@pytest.mark.parametrize(("of", "after"), [("pairs", 0), ("pairs", 1), ("socket copies", 0)])
def test_running_out_of_descriptors_fails_only_that_call(cell, monkeypatch, of, after):
    with monkeypatch.context() as patch:
        run_out(patch, of, after)
        with pytest.raises(OSError, match="Too many open files"):
            cell.begin(Transfer(0, "upload", "a"))
    cell.begin(request := Transfer(0, "upload", "b"))
    cell.advance()
    assert (cell.sent, request.bulk) == ([request], True)


@pytest.mark.parametrize("of", ["pairs", "copies", "threads"])
def test_running_out_refuses_only_that_connection_to_the_proxy(cell, monkeypatch, of):
    with monkeypatch.context() as patch:
        run_out(patch, of)
        cell.jobs.receive(Connected(-1))
    for frame in (Data(-1, OUTPUT, b"already on its way"), Data(-1, OUTPUT, b""), Connected(-2)):
        cell.jobs.receive(frame)
    assert (cell.sent, len(cell.watched)) == ([Ack(-1, OUTPUT, 0), Data(-1, INPUT, b"")], 1)


@pytest.mark.parametrize("of", ["pairs", "copies", "threads"])
def test_running_out_while_mounting_is_an_error_that_says_so(cell, monkeypatch, of):
    cell.services.serve_proxy, cell.services.mounts = None, [("/shared", True, socket.socket.close)]
    with monkeypatch.context() as patch:
        run_out(patch, of)
        equipped = cell.jobs.equip()
        cell.advance()
    with pytest.raises(BoxwoodError, match=r"cannot mount /shared: (Too many open files|can't start new thread)"):
        equipped.result(0)


@pytest.mark.parametrize("of", ["connections", "copies"])
def test_a_published_port_rests_while_descriptors_are_short_and_then_works(cell, monkeypatch, of):
    cell.services.serve_proxy, cell.services.ports = None, {80: (port := servers.free_port())}
    cell.jobs.equip()
    (accept,) = cell.watched.values()
    with socket.create_connection(("127.0.0.1", port)), socket.create_connection(("127.0.0.1", port)):
        with monkeypatch.context() as patch:
            run_out(patch, of)
            accept()
        assert (cell.sent, cell.watched) == ([], {})
        cell.advance(1)
        (accept,) = cell.watched.values()
        accept()
    assert [frame.port for frame in cell.sent] == [80]


def test_an_endless_answer_is_cut_off_and_let_go(cell):
    job = cell.begin(control.FileCall(0, "listdir", "/", None))
    cell.advance()
    answer, part = job.answer, control.Answer(job.number, bytes(CHUNK_BYTES), None)
    for _ in range(2 * MAX_ANSWER_BYTES // CHUNK_BYTES):
        cell.jobs.receive(part)
    cell.advance()
    assert (len(answer), cell.sent[-1]) == (MAX_ANSWER_BYTES + 1, Kill(job.number))
    cell.advance(3)
    cell.jobs.receive(part)
    assert (job.ended.result(0), job.answer, cell.jobs.in_use) == (-9, b"", False)


def test_news_that_does_not_fit_its_job_is_a_protocol_error(cell):
    command = cell.begin(control.Attach(0, 5)).number
    call = cell.begin(control.ListCommands(0)).number
    cell.advance()
    for frame in (
        control.Answer(command, b"", 0),
        control.Detached(command),
        control.Overdue(call),
        control.Overdue(9),
    ):
        with pytest.raises(ProtocolError):
            cell.jobs.receive(frame)
    cell.jobs.receive(started := control.Started(command, 5, terminal=False, truncated=False))
    with pytest.raises(ProtocolError, match="out of turn"):
        cell.jobs.receive(started)


def test_a_box_is_in_use_until_the_last_output_of_its_callers_has_come(cell):
    cell.begin(control.MountAt(0, "/mount", read_only=True))
    assert not cell.jobs.in_use
    job = cell.begin()
    assert cell.jobs.in_use
    cell.advance()
    cell.jobs.receive(Ended(job.number, 0))
    assert cell.jobs.in_use
    for lane in (OUTPUT, ERRORS):
        cell.jobs.receive(Data(job.number, lane, b""))
    assert not cell.jobs.in_use


def test_sinks_that_share_a_pipe_write_in_their_turn(cell):
    lanes, (reader, writer) = Lanes(cell.sent.append, cell), os.pipe()
    lanes.sink(1, INPUT, os.dup(writer))
    lanes.sink(2, INPUT, writer)
    lanes.follow((2, INPUT), leader=(1, INPUT))
    for job, data in [(2, b"second"), (2, b""), (1, b"first, "), (1, b"")]:
        lanes.receive(Data(job, INPUT, data))
    with open(reader, "rb") as pipe:
        assert pipe.read() == b"first, second"
