"""The cells of durable actors and boxes: a letter is settled by a commit."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future

from boxwood.actors.errors import BoxwoodError
from boxwood.actors.host.box.copyable_cell import CopyableCell
from boxwood.actors.host.cells.thread_cell import ThreadCell
from boxwood.actors.host.cells.worker import Turn, Worker
from boxwood.actors.host.mail.address import Address
from boxwood.actors.host.mail.mailbox import Letter
from boxwood.actors.host.reporting.report import LostMessage
from boxwood.supervisors.durable.durable_context import DurableContext
from boxwood.supervisors.durable.durable_mailbox import DurableMailbox
from boxwood.supervisors.durable.effects import Handled
from boxwood.supervisors.durable.records import StoredMachine
from boxwood.supervisors.durable.tree_state import TreeState
from boxwood.transport.exit import Exit
from boxwood.transport.frames import Refusal
from boxwood.transport.limits import MIB

# It goes on to the next message while the last is being committed, so that many share one sync. It is never more
# than this far ahead of the disk, and each message counts as at least the second figure.
_MAX_UNCOMMITTED_BYTES = 8 * MIB
_MESSAGE_BYTES = 32 * 1024


class DurableWorker(Worker):
    context: DurableContext

    _uncommitted_bytes = 0
    _is_told_to_stop = False

    @property
    def state(self) -> TreeState:
        assert isinstance(self.address.store, TreeState)
        return self.address.store

    def make_context(self) -> DurableContext:
        return DurableContext(self.router, self.address, self)

    def stop_after(self, flushed: Future[None] | None, seconds: float) -> None:
        self._is_told_to_stop = True
        super().stop_after(flushed, seconds)

    def take(self) -> Turn | None:
        if self._uncommitted_bytes > _MAX_UNCOMMITTED_BYTES:
            for source in self._sources:
                source.mailbox.leave(self.wake)
            return None
        turn = super().take()
        with self.lock:
            if turn and not self.exit and self.runs_a_hook(turn.letter):
                self.context.effects.begin()
                self.state.in_hand.mark(self, mailbox_of(turn.source).id_of(turn.letter) or 0)
        return turn

    def conclude(self, number: int, outcome: bytes | Refusal | BoxwoodError, *, last: bool = False) -> None:
        with self.lock:  # A kill must find the letter either in hand, or committed with all its effects.
            super().conclude(number, outcome, last=last)

    def settle(self, source: Address, letter: Letter, result: bytes | BoxwoodError) -> None:
        if self.runs_a_hook(letter):
            self.commit([Handled(mailbox_of(source), letter, result)])
        else:
            super().settle(source, letter, result)

    def commit(self, handled: Sequence[Handled], machine: StoredMachine | None = None) -> None:
        with self.lock:
            self._uncommitted_bytes += _MESSAGE_BYTES + self.context.effects.commit(handled, machine, self._note_commit)

    def release(self, exit: Exit) -> None:
        self.state.in_hand.unmark(self)
        super().release(exit)

    def _lose(self, source: Address, letter: Letter, exit: Exit) -> LostMessage:
        is_stopped = exit.cause in ("killed", "shutdown") and (self._is_told_to_stop or self.router.stopping)
        if is_stopped and not self.context.has_stopped_itself and mailbox_of(source).id_of(letter):
            letter.attempts -= 1  # A stop that had no time for it is no fault of the message's.
        return super()._lose(source, letter, exit)

    def _note_commit(self, size: int) -> None:
        with self.lock:
            was_held_up = self._uncommitted_bytes > _MAX_UNCOMMITTED_BYTES
            self._uncommitted_bytes -= _MESSAGE_BYTES + size
        if was_held_up:
            self.wake()


class DurableThreadCell(DurableWorker, ThreadCell):
    pass


class DurableBoxCell(DurableWorker, CopyableCell):
    pass


def mailbox_of(address: Address) -> DurableMailbox:
    assert isinstance(address.mailbox, DurableMailbox)
    return address.mailbox
