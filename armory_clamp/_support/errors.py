"""The error for anything that the user can put right."""


class InputError(ValueError):
    """Bad input. The message is one line that names the file or key, and the cause."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


def printable(text: str) -> str:
    """`text` with control characters escaped, so that a name cannot command a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
