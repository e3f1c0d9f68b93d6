"""The error for anything that the user can put right."""


class InputError(ValueError):
    """Bad input. The message is one line that names the file or key, and the cause."""
