"""The commands of a VM, each of which belongs to one of the host's jobs or is detached."""

import errno
import math
import os
import signal
import termios
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from boxwood.guest import command
from boxwood.guest.backlogs import Backlog, Backlogs
from boxwood.guest.cgroups import Group, Groups
from boxwood.guest.forking import fork, pipes
from boxwood.guest.poller import Poller
from boxwood.transport import control
from boxwood.transport.answers import Running
from boxwood.transport.control import ERRORS, INPUT, OUTPUT, Data, Ended
from boxwood.transport.framing import Frame, pack
from boxwood.transport.lanes import CHUNK_BYTES, Lanes

#: Detached commands that have ended, and wait for someone to attach. The oldest is forgotten.
MAX_ENDED = 32

# The job of a detached command.
_NOBODYS = 0
_IUTF8 = 0o40000


@dataclass
class _Command:
    pid: int
    job: int
    #: These two are None once it is over.
    spawn: control.Spawn | None = None
    group: Group | None = None
    terminal: int | None = None
    #: Kept open while it is detached, so that it does not take that for its input's end.
    input: int | None = None
    #: The job that it was last detached from, some of whose input may still be on its way.
    earlier_job: int = _NOBODYS
    backlogs: dict[int, Backlog] = field(default_factory=dict)
    due: float = math.inf
    #: The host no longer keeps its time.
    timed_here: bool = False
    timed_out: bool = False
    killed: bool = False
    status: int | None = None


class Commands:
    def __init__(self, send: Callable[[Frame], None], poller: Poller, lanes: Lanes, groups: Groups) -> None:
        self._send = send
        self._lanes = lanes
        self._groups = groups
        self._backlogs = Backlogs(poller)
        self._running: dict[int, _Command] = {}
        self._ended: dict[int, _Command] = {}

    def start(self, run: control.Run) -> None:
        """Raises `OSError`, having done nothing."""
        if isinstance(run, control.Spawn):
            spawn = run
        else:
            spawn = control.Spawn(run.job, run.argv, run.env, run.cwd, run.user, run.terminal, False, None, None)
        group = self._groups.take()
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])  # Or an early one would be ignored, as it is here.
        try:
            ours, theirs = _terminal(spawn.terminal) if spawn.terminal else pipes(3)
            # When memory runs out, a command goes before the actor does, and Boxwood's own helpers after.
            pid = fork(lambda: command.become(spawn, group), streams=theirs, ours=ours, oom_score=1000)
        except OSError:
            self._groups.give_back(group)
            raise
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        self._forget(pid)
        self._running[pid] = _Command(pid, spawn.job, spawn, group, ours.pop() if spawn.terminal else None)
        if spawn.timeout is not None:
            self._running[pid].due = time.monotonic() + spawn.timeout
        self._lanes.sink(spawn.job, INPUT, ours[INPUT])
        for lane in (OUTPUT, ERRORS):
            self._lanes.source(spawn.job, lane, ours[lane])
        if spawn is run:
            self._send(control.Started(spawn.job, pid, terminal=bool(spawn.terminal), truncated=False))

    def attach(self, job: int, pid: int) -> None:
        """Raises `OSError`, having done nothing."""
        if (found := self._running.get(pid) or self._ended.get(pid)) is None:
            raise OSError(errno.ESRCH, "no such command")
        if (earlier := found.job) != _NOBODYS:
            self._detach(found, keep_input=True)
            if found.input is not None:
                self._lanes.abandon(earlier, INPUT)
        backlogs, found.backlogs, found.job = found.backlogs, {}, job
        truncated = any(each.truncated for each in backlogs.values())
        self._send(control.Started(job, pid, terminal=found.terminal is not None, truncated=truncated))
        self._lanes.sink(job, INPUT, _or_null(found.input))
        if found.input is None:
            self._lanes.abandon(job, INPUT)
        else:
            self._lanes.follow((job, INPUT), leader=(found.earlier_job, INPUT))
        found.input = None
        for lane, backlog in backlogs.items():
            self._lanes.source(job, lane, _or_null(self._backlogs.close(backlog)), first=backlog.data)
        if self._ended.pop(pid, None):
            self._report(found)

    def steer(self, frame: control.Kill | control.Resize | control.Signal | control.Detach) -> None:
        if (found := next((each for each in self._running.values() if each.job == frame.job), None)) is None:
            return
        match frame:
            case control.Kill():
                _kill(found)
            case control.Resize() if found.terminal is not None:
                with suppress(termios.error):
                    termios.tcsetwinsize(found.terminal, frame.terminal)
            case control.Signal() if found.status is None:
                _signal(found, frame.number)
            case control.Detach():
                self._detach(found, keep_input=frame.keep_input)

    def take_back(self, frame: control.HandBack) -> None:
        found = self._running.get(frame.pid) or self._ended.get(frame.pid)
        if found is None and frame.status is not None:
            found = _Command(frame.pid, _NOBODYS, timed_out=frame.timed_out, status=frame.status)
            self._keep_output(found)
            self._remember(found)
        if found and (backlog := found.backlogs.get(frame.lane)):
            self._backlogs.put_back(backlog, frame.data)
            backlog.truncated |= frame.truncated

    def list_all(self, job: int) -> None:
        for packed in map(pack, self._descriptions()):
            for start in range(0, len(packed), CHUNK_BYTES):
                self._send(control.Answer(job, bytes(packed[start : start + CHUNK_BYTES]), None))
        self._send(control.Answer(job, b"", 0))

    def reaped(self, pid: int, status: int) -> None:
        if found := self._running.get(pid):
            found.status = status
        # A killed command is reported only when the last of its descendants has gone too.
        for each in list(self._running.values()):
            if each.status is not None and not (each.killed and each.group and not each.group.empty):
                self._conclude(each)

    @property
    def need_patrol(self) -> bool:
        return bool(self._running or self._groups.lingering)

    def patrol(self) -> None:
        self._groups.patrol([each.group for each in self._running.values() if each.group])
        for each in self._running.values():
            if each.timed_here and not each.killed and time.monotonic() > each.due:
                each.timed_out = True
                _kill(each)
        self.reaped(0, 0)

    def disown(self) -> None:
        """This is a copy, whose host knows of no job. Call it before the lanes are disowned."""
        for each in self._running.values():
            each.earlier_job = _NOBODYS
            if each.job != _NOBODYS:
                each.input = self._lanes.share_sink(each.job, INPUT)
                self._keep_output(each)
                if not each.timed_here:
                    each.due = math.inf  # Its timeout was that of a call to the original.

    def _descriptions(self) -> Iterator[Running]:
        for each in self._running.values():
            if (spawn := each.spawn) and each.status is None:
                given = control.script_of(spawn.argv) if spawn.script else spawn.argv
                user = spawn.machine_user if spawn.user is None else spawn.user
                yield Running(each.pid, given, spawn.cwd, spawn.env, user, bool(spawn.terminal), each.job == _NOBODYS)

    def _detach(self, found: _Command, *, keep_input: bool) -> None:
        """The input that is on its way still arrives."""
        job = found.earlier_job = found.job
        found.timed_here = True
        if keep_input and self._lanes.is_unfinished(job, INPUT):
            found.input = self._lanes.share_sink(job, INPUT)
        open_lanes = [lane for lane in (OUTPUT, ERRORS) if self._lanes.is_open(job, lane)]
        self._keep_output(found)
        for lane in open_lanes:
            self._send(Data(job, lane, b""))
        self._send(control.Detached(job))

    def _keep_output(self, found: _Command) -> None:
        for lane in (OUTPUT, ERRORS):
            found.backlogs[lane] = self._backlogs.open(*self._lanes.take_source(found.job, lane))
        found.job = _NOBODYS

    def _conclude(self, found: _Command) -> None:
        del self._running[found.pid]
        if found.job != _NOBODYS:
            self._report(found)
        else:
            for backlog in found.backlogs.values():
                if (fd := self._backlogs.finish(backlog)) is not None:
                    self._lanes.discard(fd)
            self._remember(found)
        for fd in (found.terminal, found.input):
            if fd is not None:
                os.close(fd)
        assert found.group is not None
        self._groups.give_back(found.group, killed=found.killed)
        found.spawn = found.group = found.terminal = found.input = None

    def _report(self, found: _Command) -> None:
        assert found.status is not None
        self._lanes.abandon(found.job, INPUT)
        for lane in (OUTPUT, ERRORS):
            self._lanes.finish(found.job, lane)
        if found.timed_out:
            self._send(control.Overdue(found.job))
        self._send(Ended(found.job, found.status))

    def _remember(self, found: _Command) -> None:
        self._ended[found.pid] = found
        if len(self._ended) > MAX_ENDED:
            self._forget(next(iter(self._ended)))

    def _forget(self, pid: int) -> None:
        if found := self._ended.pop(pid, None):
            for backlog in found.backlogs.values():
                self._backlogs.close(backlog)


def _kill(found: _Command) -> None:
    found.killed = True
    if found.status is None:  # First, as it may not have joined its group yet.
        os.kill(found.pid, signal.SIGKILL)
    if found.group:
        found.group.kill()


def _signal(found: _Command, number: int) -> None:
    """A shell passes no signal on, so a script's goes to its whole process group, as a terminal's would."""
    if found.spawn and found.spawn.script:
        with suppress(ProcessLookupError):  # It may not have made its group yet.
            os.killpg(found.pid, number)
            return
    os.kill(found.pid, number)


def _or_null(fd: int | None) -> int:
    return os.open(os.devnull, os.O_RDWR) if fd is None else fd


def _terminal(size: tuple[int, int]) -> tuple[list[int], list[int]]:
    """The agent's descriptor for each lane and one more to resize by, and the child's."""
    master, slave = os.openpty()
    termios.tcsetwinsize(master, size)
    settings = termios.tcgetattr(slave)
    settings[0] |= _IUTF8  # So that a backspace takes away a whole character.
    termios.tcsetattr(slave, termios.TCSANOW, settings)
    return [master, os.dup(master), _or_null(None), os.dup(master)], [slave] * 3
