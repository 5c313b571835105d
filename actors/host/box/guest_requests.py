"""Passes a guest's requests on to the host, within the quotas that bound the host's memory."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import CancelledError, Future

from boxwood.actors.errors import ActorCrashed, BadMessage, BoxwoodError, NotAllowed
from boxwood.actors.host.cells.host_context import HostContext
from boxwood.actors.host.pykka_runtime import Action
from boxwood.transport import requests
from boxwood.transport.frames import Call, Failure, Refusal, Result
from boxwood.transport.framing import ProtocolError
from boxwood.transport.large_frame import LargeFrame
from boxwood.transport.limits import MAX_OPEN_CALLS, MAX_PAYLOAD_BYTES, MAX_VALUES, MIB
from boxwood.transport.value_count import holds_more_than

# With this much waiting for room in mailboxes or for the disk, the guest's link is not read.
_MAX_WAITING_BYTES = 8 * MIB
_SMALL_RESULT_BYTES = 4096
_TOO_MANY_VALUES = f"what a box sends may hold at most {MAX_VALUES:,} values; send bulk data as bytes"


def screen(outcome: bytes | Refusal) -> bytes | Refusal:
    if isinstance(outcome, bytes) and len(outcome) > MAX_VALUES and holds_more_than(MAX_VALUES, outcome):
        return Refusal("BadMessage", _TOO_MANY_VALUES)
    return outcome


class GuestRequests:
    """Runs on the cell's thread. `backlog` gives the bytes that the guest has yet to read."""

    def __init__(
        self,
        context: HostContext,
        post: Callable[[Action], None],
        send: Callable[[Result], None],
        backlog: Callable[[], int],
    ) -> None:
        self._context = context
        self._post = post
        self._send = send
        self._backlog = backlog
        self._open = 0  # Counted apart, since a guest may use one id twice.
        self._answers: dict[int, Future[bytes]] = {}
        self._waiting_bytes = 0
        self._large: LargeFrame | None = None
        # For the tell that is arriving, which found no room.
        self._refusal: BaseException | None = None

    @property
    def saturated(self) -> bool:
        return self._waiting_bytes >= _MAX_WAITING_BYTES

    def may_read(self, large: LargeFrame) -> bool:
        """A large tell waits for room in its sender, and not in the host. An ask cannot: its timeout comes last."""
        if large is not self._large and large.payload_bytes >= _MAX_WAITING_BYTES:
            self._large = large
            match large.words:
                case ["Call", "Tell" | "TellMethod", to]:
                    self._waiting_bytes += large.payload_bytes
                    room = self._context.room_for(to, large.payload_bytes)
                    room.add_done_callback(lambda _: self._post(lambda: self._read_on(large, room.exception())))
        return not self.saturated

    def take(self, call: Call) -> None:
        call_id, request = call.id, call.request
        if refusal := self._refusal:
            self._refusal = None
            self._answer(call_id, refusal)
            return
        if isinstance(request, requests.Withdraw):
            self._send(Result(call_id, b"yes" if self._withdraw(request) else b""))
            return
        if self._open >= MAX_OPEN_CALLS:
            raise ProtocolError(f"it has more than {MAX_OPEN_CALLS} requests open")
        payload = getattr(request, "payload", b"")
        try:
            if not isinstance(request, requests.SaveCheckpoint) and holds_more_than(MAX_VALUES, payload):
                raise BadMessage(_TOO_MANY_VALUES)
            answer = self._context.call(request)
        except BoxwoodError as error:
            self._answer(call_id, error)
            return
        self._open += 1
        self._answers[call_id] = answer
        answer.add_done_callback(lambda _: self._post(lambda: self._conclude(call_id, answer)))
        accepted = self._context.acceptance(answer)
        if not accepted.done() or isinstance(request, requests.LoadCheckpoint):
            weight = _MAX_WAITING_BYTES if isinstance(request, requests.LoadCheckpoint) else len(payload)
            self._waiting_bytes += weight
            accepted.add_done_callback(lambda _: self._post(lambda: self._unburden(weight)))

    def _read_on(self, large: LargeFrame, refusal: BaseException | None) -> None:
        self._unburden(large.payload_bytes)
        if refusal and large.missing:
            large.discard()
            self._refusal = refusal

    def _withdraw(self, request: requests.Withdraw) -> bool:
        if (answer := self._answers.get(request.call)) is None:
            return False
        withdrawn = self._context.withdraw(answer)
        if request.abandon:
            answer.cancel()
        return withdrawn

    def _conclude(self, call_id: int, answer: Future[bytes]) -> None:
        self._open -= 1
        self._answers.pop(call_id, None)
        if answer.cancelled():
            self._answer(call_id, CancelledError())
        else:
            self._answer(call_id, answer.exception() or answer.result())

    def _unburden(self, weight: int) -> None:
        self._waiting_bytes -= weight

    def _answer(self, call_id: int, outcome: bytes | BaseException) -> None:
        if isinstance(outcome, bytes):
            if len(outcome) <= _SMALL_RESULT_BYTES or self._backlog() + len(outcome) <= MAX_PAYLOAD_BYTES + MIB:
                self._send(Result(call_id, outcome))
                return
            outcome = NotAllowed(f"this box already has {self._backlog():,} bytes of replies that it has not read")
        exit = outcome.exit if isinstance(outcome, ActorCrashed) else None
        self._send(Result(call_id, Failure(type(outcome).__name__, str(outcome), exit)))
