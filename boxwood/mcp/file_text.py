"""Shows and edits a file's content for a model, which sees neither a byte order mark nor carriage returns."""

import re

from boxwood.mcp.tool import ToolError

_IMAGE_MARKS = {
    "image/png": rb"\x89PNG\r\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s)RIFF....WEBP",
}
IMAGE_TYPES = tuple(_IMAGE_MARKS)


def image_type(data: bytes) -> str | None:
    return next((mime for mime, mark in _IMAGE_MARKS.items() if re.match(mark, data)), None)


def lines_of(data: bytes, first: int, count: int | None) -> tuple[str, str]:
    """Those lines, and a note of which they are, unless they are the whole file."""
    if b"\0" in data:
        raise ToolError(f"This file of {len(data):,} bytes is neither UTF-8 text nor an image. Use a command on it.")
    text = data.decode("utf-8-sig", "replace").replace("\r\n", "\n")
    if first == 1 and count is None:
        return text, "" if text else "[The file is empty]"
    lines = text.removesuffix("\n").split("\n") if text else []
    if not (chosen := lines[first - 1 :][:count]):
        raise ToolError(f"The file has only {len(lines):,} lines.")
    return "\n".join(chosen) + "\n", f"[Lines {first:,} to {first + len(chosen) - 1:,} of {len(lines):,}]"


def replaced(data: bytes, old_text: str, new_text: str, everywhere: bool) -> tuple[bytes, int]:
    """The new content, and how many places changed. Every other byte stays, and new lines end as the file's do."""
    old, new = (text.replace("\r\n", "\n").encode() for text in (old_text, new_text))
    if 2 * data.count(b"\r\n") > data.count(b"\n"):
        new = new.replace(b"\n", b"\r\n")
    edited, count = re.subn(rb"\r?\n".join(map(re.escape, old.split(b"\n"))), lambda _: new, data)
    if count == 0:
        raise ToolError("Nothing was changed: old_text is not in the file. It must match exactly, spaces included.")
    if count > 1 and not everywhere:
        raise ToolError(f"Nothing was changed: old_text is there {count:,} times. Give more of it, or set replace_all.")
    return edited, count
