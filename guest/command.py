"""Becomes a command, in a process forked from the control agent."""

import fcntl
import os
import pwd
import signal
import termios

from boxwood.guest.cgroups import Group
from boxwood.transport.control import Run

# As a shell reports them.
_CANNOT_RUN, _NOT_FOUND = 126, 127


def become(run: Run, group: Group) -> int:
    """Returns only if it fails, having said why on standard error."""
    what = f"the user {run.user}"
    try:
        group.join()
        if run.terminal:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        env = dict(os.environ)
        if run.user is not None:
            env |= _switch_to(run.user)
        what = f"the folder {run.cwd}"
        if run.cwd is not None:
            os.chdir(run.cwd)
        elif run.user is not None:
            os.chdir(env["HOME"] if os.access(env["HOME"], os.X_OK) else "/")
        what = run.argv[0]
        for number in (signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execvpe(run.argv[0], run.argv, env | run.env)
    except (OSError, KeyError) as error:
        reason = getattr(error, "strerror", None) or "No such user"
        os.write(2, f"{what}: {reason}\n".encode(errors="replace"))
        return _NOT_FOUND if isinstance(error, FileNotFoundError) and what == run.argv[0] else _CANNOT_RUN


def _switch_to(user: str | int) -> dict[str, str]:
    try:
        account = pwd.getpwuid(user) if isinstance(user, int) else pwd.getpwnam(user)
        uid, gid, name, home = account.pw_uid, account.pw_gid, account.pw_name, account.pw_dir
    except KeyError:
        if not isinstance(user, int):
            raise
        uid, gid, name, home = user, user, str(user), "/"
    for fd in range(3):
        os.fchown(fd, uid, gid)  # So that it can open /dev/stdout.
    os.initgroups(name, gid)
    os.setgid(gid)
    os.setuid(uid)
    return {"HOME": home, "USER": name}
