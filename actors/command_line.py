"""Fits a command within the limits of Boxwood and of Linux."""

from collections.abc import Mapping, Sequence

#: Room for 1 MiB of arguments and the rest, within the 2 MiB that Linux and a control frame each allow.
MAX_COMMAND_BYTES = 1536 * 1024
#: Linux's MAX_ARG_STRLEN, less the NUL. A variable counts as NAME=VALUE.
MAX_WORD_BYTES = 128 * 1024 - 1

_MAX_BYTES_PER_CHARACTER = 4
_ADVICE = "pass more through stdin or a file"


def shell_words(script: str) -> list[str]:
    """A script that is too long for one word goes in several, which the shell joins again."""
    if len(script.encode()) <= MAX_WORD_BYTES:
        return ["/bin/sh", "-c", script]
    step = MAX_WORD_BYTES // _MAX_BYTES_PER_CHARACTER
    parts = [script[start : start + step] for start in range(0, len(script), step)]
    joined = "".join(f"${{{number}}}" for number in range(1, len(parts) + 1))
    return ["/bin/sh", "-c", f'eval "set --; {joined}"', "/bin/sh", *parts]


def check_total(words: Sequence[str], env: Mapping[str, str]) -> None:
    size = sum(len(text.encode()) for texts in (words, env, env.values()) for text in texts)
    if size > MAX_COMMAND_BYTES:
        raise ValueError(
            f"a command with its environment may be at most {MAX_COMMAND_BYTES / 2**20:g} MiB, "
            f"and this one is {size:,} bytes; {_ADVICE}"
        )


def check_words(words: Sequence[str], env: Mapping[str, str]) -> None:
    for index, word in enumerate(words):
        _check_word(f"command[{index}]", word)
    for name, value in env.items():
        _check_word(f"the variable {name}", f"{name}={value}")


def _check_word(what: str, word: str) -> None:
    if (size := len(word.encode())) > MAX_WORD_BYTES:
        raise ValueError(f"{what} is {size:,} bytes, and Linux takes only less than 128 KiB in one word; {_ADVICE}")
