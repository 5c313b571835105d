"""Makes text from a guest safe to show."""

from boxwood.transport.limits import MAX_TEXT_CHARS


def printable(text: str) -> str:
    """Spell out every character that a terminal would act on, except newline and tab."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def clip(text: str, limit: int = MAX_TEXT_CHARS) -> str:
    """Cut the middle out of a text longer than `limit`, and escape what UTF-8 cannot hold."""
    if len(text) > 2 * limit:
        text = text[:limit] + text[-limit:]
    text = text.encode(errors="backslashreplace").decode()
    if len(text) <= limit:
        return text
    half = (limit - 5) // 2
    return f"{text[:half]} ... {text[-half:]}"
