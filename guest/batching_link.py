"""The actor's end of its mailbox link, on which the answers to a batch can share one write."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from boxwood.guest.timed_buffer import CAPACITY_BYTES, TimedBuffer
from boxwood.transport.blocking_link import BlockingLink
from boxwood.transport.frames import ToActor
from boxwood.transport.framing import Frame, pack_small
from boxwood.transport.limits import MAX_MAILBOX_FRAME_BYTES


class BatchingLink(BlockingLink[ToActor]):
    """Frames go out in the order that they were given, in whichever way."""

    def __init__(self, fd: int) -> None:
        super().__init__(fd, ToActor, MAX_MAILBOX_FRAME_BYTES)
        self._held: TimedBuffer | None = None
        self._is_batching = self._has_batched = False

    @contextmanager
    def batching(self) -> Iterator[None]:
        if not self._has_batched:
            with suppress(OSError):  # Each answer then has its own write.
                self._held = TimedBuffer(self.fd)
        self._is_batching = self._has_batched = True
        try:
            yield
        finally:
            with self._sending:
                self._is_batching = False
                self._before_writing()

    def send_soon(self, frame: Frame) -> None:
        """Like `send`, but within `batching` the frame may wait for the block's end, or for the buffer's timer."""
        packed = pack_small(frame)
        with self._sending:
            if self._is_batching and self._held and len(packed) <= CAPACITY_BYTES:
                self._held.write(packed)
            else:
                self._write(packed)

    def _before_writing(self) -> None:
        if self._held and self._held.size:
            self._held.flush()
