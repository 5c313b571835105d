"""Completes names from the running systems. Whatever goes wrong, the shell just gets no suggestions."""

import re

import typer

from boxwood.actors.errors import BoxwoodError

_PATIENCE_SECONDS = 0.5
# The shell's script puts suggestions on the command line unquoted, and a program may name a child after its input.
_PLAIN = re.compile(r"[\w.,+@%/-]+")


def systems(incomplete: str) -> list[str]:
    from boxwood.supervisors.control import client

    try:
        found = client.running(_PATIENCE_SECONDS)
    except BoxwoodError:
        return []
    trees = [each.tree for each in found]
    words = [each.tree if each.tree and trees.count(each.tree) == 1 else each.id for each in found]
    return _matching(words, incomplete)


def names(context: typer.Context, incomplete: str) -> list[str]:
    return _of_kinds(context, incomplete, "actor", "box", "pool", "keyed", "supervisor")


def recipients(context: typer.Context, incomplete: str) -> list[str]:
    return _of_kinds(context, incomplete, "actor", "box", "pool")


def keyed(context: typer.Context, incomplete: str) -> list[str]:
    return _of_kinds(context, incomplete, "keyed")


def boxes(context: typer.Context, incomplete: str) -> list[str]:
    return _of_kinds(context, incomplete, "box")


def _of_kinds(context: typer.Context, incomplete: str, *kinds: str) -> list[str]:
    from boxwood.supervisors.control import client, protocol

    try:
        rows = client.choose(context.params.get("system"), _PATIENCE_SECONDS).call(protocol.Status(usage=False))
    except BoxwoodError:
        return []
    return _matching([row["name"] for row in rows if row["kind"] in kinds], incomplete)


def _matching(words: list[str], incomplete: str) -> list[str]:
    return [word for word in words if word.startswith(incomplete) and _PLAIN.fullmatch(word)]
