"""Reading and writing files, which stream through the server."""

import functools
import posixpath
import zlib
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from starlette.routing import Route

from boxwood.e2b.errors import Refusal
from boxwood.e2b.http.uploads import GZIP, Form, gunzipped
from boxwood.e2b.limits import MAX_FILES_PER_UPLOAD
from boxwood.e2b.routes.filesystem import METADATA_PREFIX
from boxwood.e2b.routes.gate import Gate, Visit
from boxwood.e2b.sandboxes.run import ROOT
from boxwood.e2b.sandboxes.threads import in_thread

_METADATA_HEADER = "x-metadata-"


def routes(gate: Gate) -> list[Route]:
    return [gate.to_sandbox("GET", "/files", _download), gate.to_sandbox("POST", "/files", _upload)]


async def _download(visit: Visit) -> None:
    exchange = visit.exchange
    path = await visit.run.resolve(exchange.query.get("path", ""), visit.user)
    # Whatever the file holds, a browser that follows a signed URL must not take it for a page of this server's.
    headers = {"content-type": "application/octet-stream", "x-content-type-options": "nosniff"}
    async with aclosing(visit.run.box.aio.read_chunks(path, user=ROOT)) as chunks:
        first = await anext(chunks, b"")
        # HTTP clients accept gzip among others unasked. An SDK that is told to compress names it alone.
        if not first or exchange.headers.get("accept-encoding") != "gzip":
            await exchange.begin(headers if first else headers | {"content-length": "0"})
            await exchange.write(first)
            async for chunk in chunks:
                await exchange.write(chunk)
            ending = b""
        else:
            deflater = zlib.compressobj(1, wbits=GZIP)
            await exchange.begin(headers | {"content-encoding": "gzip"})
            await exchange.write(deflater.compress(first))
            async for chunk in chunks:
                await exchange.write(await in_thread(functools.partial(deflater.compress, chunk)))
            ending = deflater.flush()
    await exchange.write(ending, last=True)


async def _upload(visit: Visit) -> None:
    exchange = visit.exchange
    path, content_type = exchange.query.get("path"), exchange.headers.get("content-type", "")
    encoding = exchange.headers.get("content-encoding", "identity").lower()
    if encoding not in ("identity", "gzip"):
        raise Refusal(400, f"An upload may be compressed with gzip, and not with {encoding}")
    body = gunzipped(exchange.chunks()) if encoding == "gzip" else exchange.chunks()
    if not content_type.lower().startswith("multipart/form-data"):
        return await exchange.reply([await _write(visit, path or "", body)])
    written: list[dict[str, Any]] = []
    async for name, content in Form(body, content_type).files():
        if len(written) >= (limit := 1 if path else MAX_FILES_PER_UPLOAD):
            raise Refusal(400, f"This upload may have {limit:,} of its files, and only that many were written")
        written.append(await _write(visit, path or name, content))
    return await exchange.reply(written)


async def _write(visit: Visit, name: str, content: AsyncIterator[bytes]) -> dict[str, Any]:
    if not name:
        raise Refusal(400, "An upload needs a path")
    path, headers = await visit.run.resolve(name, visit.user), visit.exchange.headers.items()
    metadata = {key.removeprefix(_METADATA_HEADER): v for key, v in headers if key.startswith(_METADATA_HEADER)}
    xattrs = {METADATA_PREFIX + key: value for key, value in metadata.items()}
    await visit.run.box.aio.write(path, content, user=ROOT, owner=visit.user, xattrs=xattrs)
    return {"name": posixpath.basename(path), "path": path, "type": "file"} | (
        {"metadata": metadata} if metadata else {}
    )
