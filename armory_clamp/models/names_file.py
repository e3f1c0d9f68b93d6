"""Files that list a detector's class names, as Darknet's `.names` do."""

from pathlib import Path

from armory_clamp._support.errors import InputError
from armory_clamp._support.files import reading


def read_names(path: Path) -> list[str]:
    """The names by label, one to a line."""
    with reading(path, "list of class names"):
        names = [line.strip() for line in path.read_text("utf-8-sig").strip().splitlines()]
    if not names:
        raise InputError(f"{path}: holds no class names")
    return names
