"""The frames on a box's control link, between its cell and its control agent.

Besides the heartbeat, the link carries jobs: commands, file transfers, mounts and connections.
A job's bytes move in lanes, which lanes.py pumps. The host numbers its jobs upwards from 1, and
the guest its connections downwards from -1.
"""

from typing import Annotated, Literal

import msgspec

from boxwood.transport.answers import Pid
from boxwood.transport.framing import Frame
from boxwood.transport.limits import MIB
from boxwood.transport.network import FromNetwork, NetworkJob

INPUT, OUTPUT, ERRORS = 0, 1, 2
#: The largest frame that an agent of level 2 takes. One of level 1 takes `MAX_CONTROL_FRAME_BYTES`.
MAX_TO_AGENT_BYTES = 2 * MIB
#: In place of an errno: a transfer's path is a device, a socket or a pipe.
NOT_A_FILE = 200
#: In place of an errno.
NO_SUCH_USER = 201
#: How much of each of its streams a detached command keeps.
BACKLOG_BYTES = MIB

#: A name, a number or `user:group`. None leaves it to the image.
User = str | int | None
FileCallKind = Literal["stat", "follow", "listdir", "mkdir", "remove", "remove_tree", "rename", "add_user"]


class Begin(Frame):
    """What makes a copy of a template a machine of its own. No user code runs before it."""

    entropy: bytes
    time_ns: int
    hostname: str
    #: In a copy of a suspended machine: end the actor process, and start one that waits for `Load`.
    new_actor: bool = False


class Suspend(Frame):
    """Stop every process but the agent's own, and write out the disk. The machine is about to be copied."""


class Proceed(Frame):
    """Let the processes run, if they were suspended."""

    time_ns: int


class Ping(Frame):
    time_ns: int


class Locate(Frame):
    """A hook is overdue. Interrupt the actor's process, which sends `Located` and then does nothing more."""

    level = 2

    #: That of the `Assign`, if it came in one.
    number: int | None


class Run(Frame):
    job: int
    argv: list[str]
    env: dict[str, str]
    cwd: str | None
    user: str | int | None
    #: Rows and columns, to run it on a terminal.
    terminal: tuple[int, int] | None


class Spawn(Run):
    """Takes the place of `Run`. The guest answers `Started`."""

    level = 3

    #: `argv` has a shell run a string.
    script: bool
    #: Whom it runs as if `user` is None.
    machine_user: User
    #: The guest enforces it once the command has been detached.
    timeout: float | None


def script_of(argv: list[str]) -> str:
    """A script is the word after `sh -c` or, if it is too long for one, the arguments of that word."""
    return "".join(argv[4:]) or argv[2]


class Attach(Frame):
    """Give this job the streams of a command. The guest answers `Started`, or else `Ended` with an errno."""

    level = 3

    job: int
    pid: int


class ListCommands(Frame):
    """Its answer is a `Running` for each."""

    level = 3

    job: int


class FileCall(Frame):
    """Its answer, if it has one, is `Page`s."""

    level = 3

    job: int
    kind: FileCallKind
    path: str
    user: User
    new_path: str = ""
    #: Of the folders that it makes.
    owner: User = None


class WatchFolder(Frame):
    """Its output is `Changed` and `CaughtUp`. It ends with its input."""

    level = 3

    job: int
    path: str
    user: User
    recursive: bool


class Transfer(Frame):
    """Move a file's bytes, or a tree of files as archive.py encodes it."""

    job: int
    kind: Literal["read", "write", "download", "upload"]
    path: str
    #: An upload's bytes come on the bulk port, not in its lane.
    bulk: bool = False


class ExtentTransfer(Transfer):
    """A write comes as extents, so that one which is cut short can be told from a whole one. A tree may have holes."""

    level = 2


class UserTransfer(ExtentTransfer):
    level = 3

    user: User = None
    #: A read may be of any size.
    unlimited: bool = False
    #: Of the file that is written, and of the folders that are made for it.
    owner: User = None
    #: None keeps those that the file has.
    xattrs: dict[bytes, bytes] | None = None


class MountAt(Frame):
    """Mount a filesystem whose FUSE requests go to the host. `Ended` says that it is mounted."""

    job: int
    path: str
    read_only: bool


class Kill(Frame):
    job: int


class Resize(Frame):
    job: int
    terminal: tuple[int, int]


class Signal(Frame):
    level = 3

    job: int
    number: int


class Detach(Frame):
    """The guest ends the job's output, and answers `Detached`, unless the command has already ended."""

    level = 3

    job: int
    #: The end of the job's input is not to be the end of the command's.
    keep_input: bool


class HandBack(Frame):
    """After `Detach`: output that was sent, but that nobody read."""

    level = 3

    job: int
    pid: int
    lane: int
    data: bytes
    truncated: bool
    #: If the command had ended, the guest has forgotten it, and must be told these too.
    status: int | None
    timed_out: bool


class Data(Frame):
    """Empty at the lane's end."""

    job: int
    lane: int
    data: bytes


class Ack(Frame):
    """So many more bytes may be sent; or with 0, nobody reads this lane any more."""

    job: int
    lane: int
    size: Annotated[int, msgspec.Meta(ge=0)]


Transfers = Transfer | ExtentTransfer | UserTransfer
Job = Run | Spawn | Attach | ListCommands | FileCall | WatchFolder | Transfers | MountAt | NetworkJob
Steering = Resize | Signal | Detach | HandBack
ToAgent = Begin | Suspend | Proceed | Ping | Locate | Job | Kill | Steering | Data | Ack


class Booted(Frame):
    """The guest is idle and may be frozen into a template. A copy of a suspended machine says it after `Begin`."""


class Suspended(Frame):
    """The agent sends nothing more until it is sent something."""


class Pong(Frame):
    pass


class Idle(Pong):
    """In place of `Pong`: no command is running, nor anything that one left behind, so pings may be few."""

    level = 3


class Output(Frame):
    data: Annotated[bytes, msgspec.Meta(min_length=1)]


class Exited(Frame):
    """The actor process is over, and all that it printed has been sent."""

    # The exit status, or minus the signal's number. None if it sent `Finished`.
    status: Annotated[int, msgspec.Meta(ge=-64, le=255)] | None
    out_of_memory: bool = False


class Ended(Frame):
    """A job's process is over. For anything but `Run`, the status is 0 or an errno."""

    job: int
    status: Annotated[int, msgspec.Meta(ge=-64, le=255)]


class Started(Frame):
    level = 3

    job: int
    pid: Pid
    terminal: bool
    #: It was detached, and some of its output was dropped.
    truncated: bool


class Overdue(Frame):
    """Before `Ended`: the guest has killed the command at its timeout."""

    level = 3

    job: int


class Detached(Frame):
    """In place of `Ended`: the command goes on without this job."""

    level = 3

    job: int


class Answer(Frame):
    """Part of the result of a job that has no lanes. The last has a status, and takes the place of `Ended`."""

    level = 3

    job: int
    data: bytes
    status: Annotated[int, msgspec.Meta(ge=0, le=255)] | None


OfJobs = Data | Ack | Answer | Started | Ended | Overdue | Detached | FromNetwork
FromAgent = Booted | Suspended | Pong | Idle | Output | Exited | OfJobs
