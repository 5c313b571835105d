"""Moves files through standard input and output, in a process forked from the control agent."""

import errno
import math
import os
import shutil

from boxwood.guest.bulk import BulkPort
from boxwood.transport import archive
from boxwood.transport.control import Transfer


def carry_out(transfer: Transfer, bulk_fd: int) -> int:
    """Gives 0 or an errno."""
    path = transfer.path
    try:
        with open(0, "rb", closefd=False) as source, open(1, "wb", closefd=False) as output:
            match transfer.kind:
                case "read":
                    with open(path, "rb") as file:
                        shutil.copyfileobj(file, output)
                case "write":
                    if not os.path.lexists(folder := os.path.dirname(path) or "."):
                        os.makedirs(folder, exist_ok=True)
                    with open(path, "wb") as target:
                        shutil.copyfileobj(source, target)
                case "download":
                    archive.write_tree(path, output)
                case "upload" if transfer.bulk:
                    port = BulkPort(bulk_fd)
                    archive.read_tree(port, path, max_bytes=math.inf, trusted=True, copy=port.copy)
                case "upload":
                    archive.read_tree(source, path, max_bytes=math.inf, trusted=True)
    except OSError as error:
        return error.errno or errno.EIO
    except EOFError:
        return errno.EIO
    return 0
