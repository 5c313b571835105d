"""Commands for a parent's cell. They go through its mailbox, so that one given during its restart waits for it."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from boxwood.actors import futures
from boxwood.actors.errors import NoSuchActor
from boxwood.actors.host.mail.address import Address
from boxwood.actors.host.mail.mailbox import Letter
from boxwood.actors.host.mail.router import Router
from boxwood.supervisors.parent_cell import ParentCell

T = TypeVar("T")


def give(router: Router, parent: Address, command: Callable[[Any], Future[T]]) -> Future[T]:
    """`command` is called with the cell, on its thread. Cancelling the future drops one that has not begun."""
    answer: Future[T] = Future()
    router.send(parent, Letter(command, answer=answer))
    return answer


class Commands:
    def __init__(self, cell: ParentCell) -> None:
        self._cell, self._mailbox = cell, cell.address.mailbox

    def obey(self) -> None:
        """Carry out those that are there, and from now on each that comes."""
        while self._cell.outcome is None and (letter := self._mailbox.take(self._wake)):
            self._mailbox.settle(letter)
            assert callable(letter.delivery)
            assert letter.answer is not None
            if not letter.answer.cancelled():
                self._carry_out(letter.delivery, letter.answer)

    def close(self) -> None:
        self._mailbox.leave(self._wake)

    def _wake(self) -> None:
        self._cell.post(self.obey)

    def _carry_out(self, command: Callable[[Any], Future[Any]], answer: Future[Any]) -> None:
        try:
            job = command(self._cell)
        except (TypeError, ValueError) as error:
            futures.fail(answer, error)
        except BaseException as error:
            futures.fail(answer, NoSuchActor(f"{self._cell.address.name} has failed: {error!r}"))
            raise
        else:
            answer.add_done_callback(lambda done: done.cancelled() and job.cancel())
            futures.forward(job, answer, lambda value: value)
