"""Becomes a command, in a process forked from the control agent."""

import fcntl
import os
import signal
import termios

from boxwood.guest import accounts, image_defaults
from boxwood.guest.cgroups import Group
from boxwood.transport.control import Spawn

# As a shell reports them.
_CANNOT_RUN, _NOT_FOUND = 126, 127


def become(run: Spawn, group: Group) -> int:
    """Returns only if it fails, having said why on standard error."""
    users = (run.user, run.machine_user, image_defaults.user())
    what = f"the user {next((each for each in users if each is not None), 'root')}"
    try:
        group.join()
        if run.terminal:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        env = dict(os.environ)
        if account := accounts.chosen(run.user, run.machine_user):
            for fd in range(3):
                os.fchown(fd, account.uid, account.gid)  # So that it can open /dev/stdout.
            accounts.become(account)
            # An image that has set its own HOME means it for its own USER.
            keeps_home = run.user is None and run.machine_user is None and env.get("HOME") != "/root"
            env |= {"USER": account.name} | ({} if keeps_home else {"HOME": account.home})
        if run.cwd is not None:
            what = f"the folder {run.cwd}"
            os.chdir(run.cwd if run.cwd[0] == "/" else accounts.absolute(run.cwd, accounts.chosen(run.machine_user)))
        elif account or image_defaults.folder():
            what = f"the folder {(folder := accounts.start_folder(account))}"
            os.chdir(folder)
        what = run.argv[0]
        for number in (signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
        os.execvpe(run.argv[0], run.argv, env | run.env)
    except (OSError, accounts.NoSuchUser) as error:
        reason = getattr(error, "strerror", None) or "No such user"
        os.write(2, f"{what}: {reason}\n".encode(errors="replace"))
        return _NOT_FOUND if isinstance(error, FileNotFoundError) and what == run.argv[0] else _CANNOT_RUN
