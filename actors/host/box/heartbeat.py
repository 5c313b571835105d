"""Notices a machine that has stopped answering."""

import time
from collections.abc import Callable

from boxwood.actors.host.mail.timers import Timer, Timers
from boxwood.actors.host.pykka_runtime import Action
from boxwood.transport.control import Idle, Ping, Pong
from boxwood.transport.exit import Exit

_BEAT_SECONDS = 1.0
# Counted in beats, not on the clock: a host that was suspended has not missed any.
_MISSED_BEATS = 5
# An idle machine rests: after this many beats with no work, they come only every `_REST_SECONDS`.
_QUIET_BEATS = 5
_REST_SECONDS = 30.0
PATIENCE_SECONDS = _MISSED_BEATS * _BEAT_SECONDS
SILENCE = Exit("unresponsive", 1, f"its machine gave no heartbeat for {PATIENCE_SECONDS:g} s")


class Heartbeat:
    """Pings one machine. It runs on the cell's thread, through `post`.

    Before it counts a beat as missed it calls `listen`, since an answer may be waiting behind other work.
    A machine rests only if the host is not `busy` with it and the guest says that it is `Idle`, because pings are
    also what makes a guest look after its detached commands. An older guest never says so.
    """

    def __init__(
        self,
        timers: Timers,
        post: Callable[[Action], None],
        send: Callable[[Ping], None],
        listen: Action,
        on_silence: Action,
        busy: Callable[[], bool],
    ) -> None:
        self._timers, self._post = timers, post
        self._send, self._listen, self._on_silence, self._busy = send, listen, on_silence, busy
        self._next: Timer | None = None
        self._running = False
        self._missed = 0
        self._pongs_owed = 0
        self._quiet_beats = 0
        self.resting = False

    def start(self) -> None:
        self.stop()
        self._running, self._missed, self._quiet_beats = True, 0, 0
        self._beat()

    def stop(self) -> None:
        self._running = self.resting = False
        if self._next:
            self._next.cancel()

    def stir(self) -> None:
        """Call this before giving the machine work. If it rests, it is pinged now, which also corrects its clock."""
        self._quiet_beats = 0
        if self.resting:
            self._beat()

    def hear(self) -> None:
        """Any frame is a sign of life."""
        self._missed = 0

    def accept_pong(self, pong: Pong) -> bool:
        """False for one that answers no ping."""
        self._pongs_owed -= 1
        is_quiet = self._running and self._pongs_owed == 0 and self._quiet_beats > _QUIET_BEATS
        if is_quiet and isinstance(pong, Idle) and not self._busy():
            self.resting = True
            self._beat_after(_REST_SECONDS)
        return self._pongs_owed >= 0

    def _beat(self) -> None:
        if self._running and self._missed:
            self._listen()
        if not self._running:
            return
        if self._missed >= _MISSED_BEATS:
            self._on_silence()
            return
        self.resting = False
        self._beat_after(_BEAT_SECONDS)
        self._quiet_beats += 1
        self._missed += 1
        self._pongs_owed += 1
        self._send(Ping(time.time_ns()))

    def _beat_after(self, seconds: float) -> None:
        def beat() -> None:
            if not timer.cancelled:  # It may have been, while this waited in the cell's inbox.
                self._beat()

        if self._next:
            self._next.cancel()
        self._next = timer = self._timers.after(seconds, lambda: self._post(beat))
