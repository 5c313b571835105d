"""The host's end of one transfer of files."""

import errno
import os
from collections.abc import AsyncGenerator, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from typing import BinaryIO

from boxwood.actors import futures, lane_files
from boxwood.actors.errors import BoxwoodError
from boxwood.actors.job import Job, SourceFailed
from boxwood.transport import archive
from boxwood.transport.control import INPUT, NO_SUCH_USER, NOT_A_FILE, OUTPUT, FileCall, Transfer, WatchFolder
from boxwood.transport.framing import ProtocolError
from boxwood.transport.limits import MAX_PAYLOAD_BYTES, MIB


class Streams:
    """What goes to the guest, and what comes from it."""

    def __init__(self, job: Job, request: Transfer, box: str) -> None:
        self._job, self._request, self._box = job, request, box
        self._cancelled = False
        #: It raises `ConnectionError` if the guest has stopped reading.
        self.target = lane_files.as_file(job.sockets[INPUT], "w")
        self._output = lane_files.as_file(job.sockets[OUTPUT], "r")

    def read(self, size: int, /) -> bytes:
        data = self._output.read(size)
        if self._cancelled:  # What has already arrived must not go on to replace files.
            raise CancelledError
        return data

    def cancel(self) -> None:
        self._cancelled = True
        self._job.kill()

    @contextmanager
    def carrying_out(self) -> Iterator[None]:
        """Raises the guest's `OSError` at the block's end. If the block fails, the job ends before that is raised."""
        cut_short = False
        with futures.on_cancel(self.cancel):
            try:
                try:
                    yield
                except (EOFError, ConnectionError):
                    cut_short = True  # The job's status says why.
                self._close()
                self._job.ended.result()
            except BaseException as error:
                self._job.kill()
                self._close()
                if not isinstance(error, GeneratorExit):  # The collector may close a generator on the cell's thread.
                    self._job.ended.exception()
                if isinstance(error, SourceFailed):
                    raise error.args[0] from None
                raise
        self._check(cut_short)

    async def chunks(self) -> AsyncGenerator[bytes, None]:
        """Carry out a read on an event loop."""
        try:
            while (data := lane_files.read_now(self._output)) != b"":
                if data:
                    yield data
                await lane_files.readable([self._output], None)
            await futures.settled(self._job.ended)
        finally:
            self._job.kill()
            self._close()
        self._check(cut_short=False)

    def _close(self) -> None:
        lane_files.close_input(self.target)
        self._output.close()

    def _check(self, cut_short: bool) -> None:
        status, request = self._job.ended.result(), self._request
        if status == errno.EFBIG and request.kind == "read" and not getattr(request, "unlimited", False):
            raise too_large(request.path)
        check_status(status or (errno.EIO if cut_short or self._job.truncated else 0), request, self._box)


def check_status(status: int, request: Transfer | FileCall | WatchFolder, box: str) -> None:
    """Raise the `OSError` that a job on files ended with."""
    if status == NOT_A_FILE:
        raise OSError(errno.EINVAL, f"Not a file or a folder in {box}", request.path)
    if status == NO_SUCH_USER:
        named = [str(each) for field in ("user", "owner") if (each := getattr(request, field, None)) is not None]
        raise OSError(errno.EINVAL, f"No such user or group in {box}", " or ".join(named) or "the image's user")
    if status:
        number = status if status > 0 else errno.EIO
        second = getattr(request, "new_path", "") or None
        raise OSError(number, f"{os.strerror(number)} in {box}", request.path, None, second)


def refused(box: str, error: ProtocolError) -> BoxwoodError:
    return BoxwoodError(f"{box} sent an answer that is refused: {error}")


def too_large(path: str) -> OSError:
    return OSError(errno.EFBIG, f"Over {MAX_PAYLOAD_BYTES // MIB} MiB; use download()", path)


def extents(source: BinaryIO, size: int = archive.COPY_BYTES) -> Iterator[tuple[int, bytes]]:
    """All of the caller's file, as `archive.write_extents` takes it."""
    offset = 0
    while True:
        try:
            data = source.read(size)
        except (EOFError, ConnectionError) as error:
            raise SourceFailed(error) from None
        yield offset, data
        if not data:
            return
        offset += len(data)
