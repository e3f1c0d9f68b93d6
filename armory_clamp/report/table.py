"""A table, and the formats that it is written in. Names stay text in each."""

import csv
import io
import re
from dataclasses import dataclass
from typing import IO

from rich import box
from rich.console import Console
from rich.table import Column
from rich.table import Table as RichTable
from rich.text import Text

from armory_clamp._support.errors import printable

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a row's end, these two would be its arguments
    "*": "{*}",
} | {special: f"\\{special}" for special in "&%$#_{}"}


@dataclass(frozen=True)
class Table:
    """The first `names` columns hold names, and the rest formatted figures.

    `caption` says what the figures rest on, wherever the table may be copied on its own.
    """

    title: str
    header: list[str]
    rows: list[list[str]]
    names: int = 1
    caption: str = ""

    def print(self, console: Console | None = None) -> None:
        columns = (
            Column(Text(printable(title)), justify="left" if index < self.names else "right")
            for index, title in enumerate(self.header)
        )
        table = RichTable(*columns, box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
        for row in self.rows:
            table.add_row(*(Text(printable(cell), overflow="fold") for cell in row))
        (console or plain_console()).print(Text(printable(self.title)), table)

    def markdown(self) -> str:
        lines = [[markdown_text(cell) for cell in row] for row in [self.header, *self.rows]]
        lines.insert(1, ["---" if i < self.names else "--:" for i in range(len(self.header))])
        body = "".join(f"| {' | '.join(line)} |\n" for line in lines)
        caption = f"\n{markdown_text(self.caption)}\n" if self.caption else ""
        return f"**{markdown_text(self.title)}**\n\n{body}{caption}"

    def csv(self) -> str:
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(map(_not_a_formula, self.header))
        for row in self.rows:
            writer.writerow([*map(_not_a_formula, row[: self.names]), *row[self.names :]])
        return text.getvalue()

    def latex(self) -> str:
        header, *rows = (
            " & ".join(map(_latex_text, row)) + r" \\" for row in [self.header, *self.rows]
        )
        columns = "l" * self.names + "r" * (len(self.header) - self.names)
        caption = f"{self.title}. {self.caption}" if self.caption else self.title
        lines = [r"\begin{table}", rf"\caption{{{_latex_text(caption)}}}"]
        lines += [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline", *rows]
        return "\n".join([*lines, r"\hline", r"\end{tabular}", r"\end{table}", ""])


def plain_console(file: IO[str] | None = None) -> Console:
    """On standard output, or `file`, without colours of its own."""
    console = Console(file=file, highlight=False, force_jupyter=False)
    if not console.is_terminal:
        console.width = 200  # a log has no edge, so no figure needs cutting
    return console


def figure(value: float | None, style: str, absent: str = "n/a") -> str:
    """`value` in a format such as ".3f", or `absent` for None."""
    return absent if value is None else format(value, style)


def interval_text(interval: tuple[float, float] | None) -> str:
    """Its two ends, or why there is none."""
    return "{:.3f} to {:.3f}".format(*interval) if interval else "too few scenes"


def markdown_text(text: str) -> str:
    """Escaped, so that it shows as it is typed."""
    return re.sub(r"([\\`*_\[\]<>|&~$@]|:(?=/)|(?<=www)\.)", r"\\\1", printable(text))


def _not_a_formula(text: str) -> str:
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def _latex_text(text: str) -> str:
    return "".join(_LATEX.get(character, character) for character in printable(text))
