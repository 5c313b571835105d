"""The cell of a durable key with `keep="machine"`: a message is committed together with the machine that handled it."""

from __future__ import annotations

import time
from typing import Any

from boxwood.actors.errors import BoxwoodError
from boxwood.actors.host.cells.worker import Turn
from boxwood.actors.host.mail.address import Address
from boxwood.actors.host.mail.mailbox import Letter
from boxwood.supervisors.durable.durable_cells import DurableWorker, mailbox_of
from boxwood.supervisors.durable.effects import Handled
from boxwood.supervisors.durable.records import StoredMachine
from boxwood.supervisors.keyed.machine_cell import RETRY_SECONDS, MachineCell
from boxwood.transport.exit import Exit

# Messages that are already waiting share one stored machine, up to these limits.
MAX_BATCH_MESSAGES = 100
MAX_BATCH_SECONDS = 1.0
MAX_BATCH_TELLS = 1000


class DurableMachineCell(DurableWorker, MachineCell):
    def __init__(self, *args: Any) -> None:
        #: Handled since the machine was last stored.
        self._batch: list[Handled] = []
        self._batch_began = 0.0
        super().__init__(*args)

    def take(self) -> Turn | None:
        if self._batch and not self._may_add_to_batch():
            if not (self.has_just_failed_to_store or self._storing):
                if self.on_idle and not len(self.address.mailbox):
                    self.on_idle()  # If its place is wanted, this one copy serves for its sleep too.
                self.store()
            return None
        return super().take()

    def settle(self, source: Address, letter: Letter, result: bytes | BoxwoodError) -> None:
        if self.exit or not self.runs_a_hook(letter):
            super().settle(source, letter, result)
            return
        self.state.in_hand.unmark(self)
        if not self._batch:
            self._batch_began = time.monotonic()
        self._batch.append(Handled(mailbox_of(source), letter, result))
        if self.stopped_by_message:
            self._record(None)

    def release(self, exit: Exit) -> None:
        """It goes back to its stored machine, so the whole batch is handled again. The last in it takes the blame.

        None does if the machine could not be stored, or the batch was still waiting for that.
        """
        batch, self._batch = self._batch, []
        blamed = batch.pop().letter if batch and not self.in_hand and self._failed_at is None else None
        super().release(exit)
        if blamed:
            self.had_message = True
            self._lose(self.address, blamed, exit)
        for mailbox, letter, _ in reversed(batch):
            letter.holder = None
            mailbox.put_back(letter)

    def _may_add_to_batch(self) -> bool:
        """An asker is not kept waiting for a later message, which might itself be waiting for that asker."""
        mailbox, last, _ = self._batch[-1]
        has_room = len(self._batch) < MAX_BATCH_MESSAGES and time.monotonic() - self._batch_began < MAX_BATCH_SECONDS
        is_tell = last.answer is None and mailbox.id_of(last) is not None
        told = self.context.effects.open.held if self.context.effects.open else []
        if len(told) >= MAX_BATCH_TELLS or any(each.is_half_full for each, _ in told):
            return False  # Only the commit frees the room that those tells hold.
        return has_room and is_tell and mailbox.next_is_stored() and not (self.stopping or self.retired)

    def _record(self, snapshot: str | None) -> None:
        batch, self._batch = self._batch, []
        if batch:
            self.commit(batch, StoredMachine(snapshot, self.context.life))
        else:
            super()._record(snapshot)

    def _life(self) -> int:
        return self.context.life

    def _carry_on(self, life: int) -> None:
        self.context.life = life

    def _fail_to_store(self, error: BaseException) -> None:
        super()._fail_to_store(error)
        self.router.timers.after(RETRY_SECONDS, self.wake)
