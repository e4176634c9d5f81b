"""Tables as CSV, Markdown or LaTeX, in which users' text stays text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from datamodules.storage.files import atomic_write

Row = Sequence[object]

_FORMULA = re.compile(r"\s*[=+\-@].|[\t\r]", re.DOTALL)
_NUMBER = re.compile(r"[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
    "\n": " ",
}


def _spreadsheet_safe(cell: object) -> object:
    if isinstance(cell, float):
        return f"{cell:.15g}"
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def write_csv(path: Path, header: Row, rows: Iterable[Row]) -> int:
    """Stream rows to a file that appears only once it is whole, and return their number."""
    count = 0
    with atomic_write(path) as file:
        text = io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="", write_through=True)
        writer = csv.writer(text)
        writer.writerow(map(_spreadsheet_safe, header))
        for count, row in enumerate(rows, 1):  # noqa: B007
            writer.writerow(map(_spreadsheet_safe, row))
        text.detach()
    return count


def markdown(header: Row, rows: Iterable[Row]) -> str:
    def line(row: Row) -> str:
        cells = (re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", str(cell)).replace("\n", " ") for cell in row)
        return f"| {' | '.join(cells)} |\n"

    return line(header) + f"|{'---|' * len(header)}\n" + "".join(map(line, rows))


def latex(header: Row, rows: Iterable[Row]) -> str:
    def line(row: Row) -> str:
        return " & ".join(str(cell).translate(str.maketrans(_LATEX)) for cell in row) + " \\\\\n"

    body = f"\\hline\n{line(header)}\\hline\n{''.join(map(line, rows))}\\hline\n"
    return f"\\begin{{tabular}}{{{'l' * len(header)}}}\n{body}\\end{{tabular}}\n"
