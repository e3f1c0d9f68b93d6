"""The error for anything that the user can put right."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """Bad input. The message is one line that names the file or key, and the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


def unknown_setting(key: str, known: Iterable[str], noun: str = "setting") -> str:
    """Says that `key` is unknown, with the nearest name in `known` if one is close."""
    close = get_close_matches(key, list(known), n=1)
    return f"unknown {noun} {key!r}" + (f"; did you mean {close[0]!r}?" if close else "")


def printable(text: str) -> str:
    """`text` with control characters escaped, so that a name cannot command a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
