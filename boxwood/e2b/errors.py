"""The errors that a client is told of."""

import errno
import logging

from boxwood import BoxwoodError

log = logging.getLogger("boxwood")

_STATUS_BY_ERRNO = {
    errno.ENOENT: 404,
    errno.EEXIST: 409,
    errno.ENOTEMPTY: 409,
    errno.EACCES: 403,
    errno.EPERM: 403,
    errno.EROFS: 403,
    errno.EINVAL: 400,
    errno.E2BIG: 400,
    errno.EISDIR: 400,
    errno.ENOTDIR: 400,
    errno.ELOOP: 400,
    errno.ENAMETOOLONG: 400,
    errno.ENOSPC: 507,
    errno.EDQUOT: 507,
}


class Refusal(Exception):
    """A request that fails. The SDKs choose their exception by its HTTP `status`."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def not_running(sandbox_id: str, why: str) -> Refusal:
    """The SDKs know this from other failures of a gateway by the words "was not found"."""
    return Refusal(502, f"A running sandbox {sandbox_id} was not found: {why}")


def not_served(what: str) -> Refusal:
    return Refusal(501, f"boxwood serve does not serve {what}")


def as_refusal(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case OSError():
            where = f": {error.filename}" if error.filename else ""
            return Refusal(_STATUS_BY_ERRNO.get(error.errno or 0, 500), f"{error.strerror or error}{where}")
        case ValueError():  # From a decoder, or from Boxwood's checks of its arguments.
            return Refusal(400, str(error))
        case BoxwoodError():
            return Refusal(500, str(error))
    log.error("a request failed", exc_info=error)
    return Refusal(500, f"The server failed with {type(error).__name__}; its log has more")
