"""The cell's end of one machine's links."""

from collections.abc import Callable

from boxwood.actors.host.box.backend import RunningMachine
from boxwood.actors.host.box.console import Console
from boxwood.actors.host.box.polling_inbox import PollingInbox
from boxwood.actors.host.mail.timers import Timers
from boxwood.actors.host.pykka_runtime import Action
from boxwood.transport.framing import Frame

_RETRY_SEND_SECONDS = 0.005


class Links:
    """Sending never blocks. Once closed it sends nothing, so what was meant for an old machine reaches no other."""

    def __init__(
        self,
        machine: RunningMachine,
        inbox: PollingInbox,
        timers: Timers,
        post: Callable[[Action], None],
        read_mailbox: Action,
        read_control: Action,
    ) -> None:
        self.machine = machine
        #: The mailbox link is not being read.
        self.paused = False
        self._inbox, self._timers, self._post, self._read_mailbox = inbox, timers, post, read_mailbox
        self._console = Console()
        self._closed = False
        self._retrying = False
        inbox.watch(machine.mailbox, read_mailbox)
        inbox.watch(machine.control, read_control)
        inbox.watch(machine.console.fileno(), self._read_console)

    def send(self, frame: Frame) -> None:
        """To the actor."""
        if not self._closed:
            self.machine.mailbox.send(frame)
            self._retry_later()

    def send_control(self, frame: Frame) -> None:
        """To the control agent."""
        if not self._closed:
            self.machine.control.send(frame)
            self._retry_later()

    def pause(self) -> None:
        self.paused = True
        self._inbox.unwatch(self.machine.mailbox)

    def resume(self) -> None:
        self.paused = False
        self._inbox.watch(self.machine.mailbox, self._read_mailbox)
        self._post(self._read_mailbox)

    def panic(self) -> str | None:
        """Why the guest's kernel panicked, if it has."""
        self._console.read(self.machine.console)
        return self._console.panic

    def close(self) -> None:
        self._closed = True
        for source in (self.machine.mailbox, self.machine.control, self.machine.console.fileno()):
            self._inbox.unwatch(source)

    def _read_console(self) -> None:
        if not self._console.read(self.machine.console):
            self._inbox.unwatch(self.machine.console.fileno())

    def _retry_later(self) -> None:
        if (self.machine.mailbox.unsent_bytes or self.machine.control.unsent_bytes) and not self._retrying:
            self._retrying = True
            self._timers.after(_RETRY_SEND_SECONDS, lambda: self._post(self._retry))

    def _retry(self) -> None:
        self._retrying = False
        if not self._closed:
            self.machine.mailbox.flush()
            self.machine.control.flush()
            self._retry_later()
