"""Tells which files of its context a Dockerfile can read, so that no other file's change makes it build again."""

import glob
import json
import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

_CONTINUATION = re.compile(r"\\[ \t]*\n")
_BLANK_OR_COMMENT = re.compile(r"^[ \t]*(#.*)?\n", re.MULTILINE)
_COPY = re.compile(r"^[ \t]*(?:ONBUILD\s+)?(?:COPY|ADD)\s+((?:--\S+\s+)*)(.*)", re.MULTILINE | re.IGNORECASE)
# A mount of the context, or another character than the backslash to continue lines with.
_READS_ANYTHING = re.compile(r"--mount=(?!\S*(?:from=|type=(?:cache|tmpfs|secret|ssh)))|#\s*escape\s*=", re.IGNORECASE)
_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
_TOKEN = re.compile(r"\*\*/|\*\*|\[[^]]+]|\\?.")


def files(context: Path, dockerfile: str, dockerignore: str) -> list[Path]:
    """Folders too. Where it is in doubt it gives too many."""
    rules = list(_rules(dockerignore))
    has_exceptions = any(keep for _, keep in rules)

    def walk(path: Path) -> Iterator[Path]:
        name = str(path.relative_to(context))
        kept = path == context or next((keep for rule, keep in reversed(rules) if rule.fullmatch(name)), True)
        if kept:
            yield path
        if (kept or has_exceptions) and path.is_dir() and not path.is_symlink():
            for child in path.iterdir():
                yield from walk(child)

    matches = (glob.glob(source, root_dir=context, include_hidden=True) for source in _sources(dockerfile))
    roots = [context / name for names in matches for name in names]
    if any(Path(os.path.realpath(root)) != root for root in roots):  # A link may lead anywhere in the context.
        roots = [context]
    return sorted({path for root in roots for path in walk(root)})


def _sources(dockerfile: str) -> Iterator[str]:
    """The patterns that COPY and ADD take from the context. "." stands in for one that only the builder can read."""
    if _READS_ANYTHING.search(dockerfile):
        yield "."
    for options, arguments in _COPY.findall(_CONTINUATION.sub("", _BLANK_OR_COMMENT.sub("", dockerfile))):
        if "--from=" not in options:
            try:
                words = [str(word) for word in json.loads(arguments)]
            except (ValueError, TypeError):
                words = arguments.split()
            for word in words[:-1]:
                yield "." if re.search(r"""[$"'\\^]|\*\*""", word) else _clean(word)


def _rules(dockerignore: str) -> Iterator[tuple[re.Pattern[str], bool]]:
    """What each line matches, and whether it keeps that. Unlike in .gitignore, every pattern starts at the top."""
    for line in dockerignore.splitlines():
        if not line.startswith("#") and (pattern := line.strip().removeprefix("!").strip()):
            try:
                rule = re.compile(_TOKEN.sub(_translate, _clean(pattern)) + "(?:/.*)?", re.DOTALL)
            except re.error:
                raise ValueError(f"its .dockerignore has a pattern that is not valid: {line!r}") from None
            yield rule, line.lstrip().startswith("!")


def _translate(token: re.Match[str]) -> str:
    return _WILDCARDS.get(token[0]) or (token[0] if token[0].startswith("[") else re.escape(token[0][-1]))


def _clean(path: str) -> str:
    return posixpath.normpath(f"/{path}").lstrip("/") or "."
