"""Reads the files in a request's body as they come, without keeping them."""

import asyncio
import re
import zlib
from collections import deque
from collections.abc import AsyncIterator

from python_multipart import MultipartParser
from python_multipart.multipart import parse_options_header

from boxwood.e2b.errors import Refusal
from boxwood.e2b.limits import KIB

GZIP = zlib.MAX_WBITS | 16

_PIECE_BYTES = 256 * KIB
# All that a form escapes in a file's name: a quote, and control characters.
_ESCAPE = re.compile("%(22|[01][0-9A-F])")


async def gunzipped(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """In pieces of a bounded size, however well it was compressed."""
    inflater = zlib.decompressobj(GZIP)
    try:
        async for chunk in chunks:
            while chunk:
                if inflater.eof:  # Several gzip files in a row are one.
                    inflater = zlib.decompressobj(GZIP)
                yield inflater.decompress(chunk, _PIECE_BYTES)
                chunk = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
                await asyncio.sleep(0)
        yield inflater.flush()
    except zlib.error as error:
        raise Refusal(400, f"The body is not gzip: {error}") from None
    if not inflater.eof:
        raise Refusal(400, "The body's gzip is cut short")


class Form:
    """A multipart form. Starlette's own reader would first copy each file to the host's disk."""

    def __init__(self, chunks: AsyncIterator[bytes], content_type: str) -> None:
        boundary = parse_options_header(content_type)[1].get(b"boundary")
        if not boundary:
            raise Refusal(400, "A multipart body needs a boundary")
        self._chunks = chunks
        self._events: deque[tuple[str, bytes]] = deque()
        note = self._events.append
        self._parser = MultipartParser(
            boundary,
            {
                "on_header_field": lambda data, start, end: note(("field", data[start:end])),
                "on_header_value": lambda data, start, end: note(("value", data[start:end])),
                "on_header_end": lambda: note(("header", b"")),
                "on_headers_finished": lambda: note(("content", b"")),
                "on_part_data": lambda data, start, end: note(("data", data[start:end])),
                "on_part_end": lambda: note(("part", b"")),
                "on_end": lambda: note(("end", b"")),
            },
        )

    async def files(self) -> AsyncIterator[tuple[str, AsyncIterator[bytes]]]:
        """The name and the content of each part called `file`. Read the content before asking for the next."""
        field = value = disposition = b""
        while True:
            match await self._next():
                case "field", text:
                    field += text
                case "value", text:
                    value += text
                case "header", _:
                    disposition = value if field.lower() == b"content-disposition" else disposition
                    field = value = b""
                case "content", _:
                    options, disposition = parse_options_header(disposition)[1], b""
                    if options.get(b"name") == b"file":
                        name = options.get(b"filename", b"").decode()
                        yield _ESCAPE.sub(lambda found: chr(int(found[1], 16)), name), self._content()
                case "end", _:
                    return

    async def _content(self) -> AsyncIterator[bytes]:
        while (event := await self._next())[0] == "data":
            yield event[1]

    async def _next(self) -> tuple[str, bytes]:
        while not self._events:
            chunk = await anext(self._chunks, None)
            if chunk is None:
                raise Refusal(400, "The multipart body is cut short")
            self._parser.write(chunk)
        return self._events.popleft()
