"""Tables as CSV, Markdown or LaTeX, in which users' text stays text."""

import codecs
import csv
import re
import shutil
import subprocess
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO, Self

from datamodules.errors import InputError

Row = Sequence[object]

_FORMULA = re.compile(r"\s*[=+\-@].|[\t\r]", re.DOTALL)
_NUMBER = re.compile(r"[-+](\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_GREEK = {
    x: unicodedata.name(x).split()[-1].lower().replace("lamda", "lambda") for x in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"
}
_SYMBOLS = {x: name.capitalize() if x.isupper() else name for x, name in _GREEK.items()}
_SYMBOLS |= {"≥": "geq", "≤": "leq", "≈": "approx", "×": "times", "→": "to", "∞": "infty", "∇": "nabla", "ℓ": "ell"}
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
    "–": "--",
    "−": "$-$",
    "†": r"$^\dagger$",
    "‡": r"$^\ddagger$",
    "§": r"$^\S$",
    "²": r"$^2$",
    '"': "''",
    **{letter: f"$\\{name}$" for letter, name in _SYMBOLS.items()},
    "\n": " ",
}

_FLOAT = r"""\begin{table}[tbp]
\centering
\caption{%(caption)s}
\label{tab:%(label)s}
\smallskip
\sbox0{\small\setlength{\tabcolsep}{4pt}%%
%(tabular)s\end{tabular}}
\ifdim\wd0>\linewidth\ifdefined\resizebox\resizebox{\linewidth}{!}{\usebox0}\else\makebox[\linewidth]{\usebox0}\fi
\else\usebox0\fi
\end{table}
"""
_DOCUMENT = r"""\documentclass{article}
\usepackage{booktabs,graphicx}
\pagestyle{empty}
\begin{document}
%s\end{document}
"""


class Bold(str):
    """A cell whose `main` text stands out, and whose `rest` does not."""

    main: str
    rest: str

    def __new__(cls, main: str, rest: str = "") -> Self:
        cell = super().__new__(cls, main + rest)
        cell.main, cell.rest = main, rest
        return cell


class Heading(list[object]):
    """A row of one cell, which starts a group of rows."""


def _spreadsheet_safe(cell: object) -> object:
    if isinstance(cell, float):
        return f"{cell:.15g}"
    is_formula = isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if is_formula else cell


def write_csv(file: BinaryIO, header: Row, rows: Iterable[Row]) -> int:
    """Stream rows to a file, and return their number."""
    count, writer = 0, csv.writer(codecs.getwriter("utf-8")(file, "surrogateescape"))
    writer.writerow(map(_spreadsheet_safe, header))
    for row in rows:
        writer.writerow(map(_spreadsheet_safe, row))
        count += 1
    return count


def markdown(header: Row, rows: Iterable[Row], caption: str = "") -> str:
    def text(cell: object) -> str:
        if isinstance(cell, Bold):
            return f"**{text(cell.main)}**{text(cell.rest)}"
        return re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", str(cell)).replace("\n", " ")

    def line(row: Row) -> str:
        cells = [f"*{text(row[0])}*", *[""] * (len(header) - 1)] if isinstance(row, Heading) else map(text, row)
        return f"| {' | '.join(cells)} |\n"

    below = f"\n{text(caption)}\n" if caption else ""
    return line(header) + f"|{'---|' * len(header)}\n" + "".join(map(line, rows)) + below


def latex(header: Row, rows: Iterable[Row], caption: str, label: str) -> str:
    """A float that needs only the booktabs package, and shrinks to the line's width if it has graphicx.

    A heading of two lines has its first above all the neighbours that share it.
    """

    def text(cell: object) -> str:
        if isinstance(cell, Bold):
            return f"\\textbf{{{text(cell.main)}}}{text(cell.rest)}"
        return re.sub(r"(?<![\w.-])-(?=\d)", "$-$", str(cell).translate(str.maketrans(_LATEX)))

    def line(row: Row) -> str:
        if isinstance(row, Heading):
            return f"\\midrule\n\\multicolumn{{{len(header)}}}{{l}}{{\\emph{{{text(row[0])}}}}} \\\\\n"
        return " & ".join(map(text, row)) + " \\\\\n"

    above, _, below = zip(*(str(cell).rpartition("\n") for cell in header), strict=True)
    spans, rules, column = [], "", 1
    for name, group in groupby(above):
        width = len(list(group))
        spans.append(f"\\multicolumn{{{width}}}{{c}}{{{text(name)}}}")
        if name:
            rules += f"\\cmidrule(lr){{{column}-{column + width - 1}}}"
        column += width
    top = f"{' & '.join(spans)} \\\\\n{rules}\n" if any(above) else ""
    body = "\\midrule\n" + "".join(map(line, rows)).removeprefix("\\midrule\n")
    tabular = f"\\begin{{tabular}}{{l{'c' * (len(header) - 1)}}}\n\\toprule\n{top}{line(below)}{body}\\bottomrule\n"
    return _FLOAT % {
        "caption": text(caption),
        "label": re.sub(r"[^\w-]", "-", label, flags=re.ASCII),
        "tabular": tabular,
    }


def compiled(table: str) -> bytes:
    """A PDF of one LaTeX table on a page."""
    if not (program := shutil.which("pdflatex")):
        raise InputError("A .pdf table needs pdflatex. Install TeX, or write a .tex file.")
    with TemporaryDirectory() as folder:
        Path(folder, "table.tex").write_text(_DOCUMENT % table, "utf-8", "replace")
        line = [program, "-no-shell-escape", "-halt-on-error", "-interaction=nonstopmode", "table.tex"]
        if (done := subprocess.run(line, cwd=folder, capture_output=True, text=True, errors="replace")).returncode:
            cause = done.stdout.partition("\n!")[2][:200].strip()
            raise InputError(f"pdflatex cannot set the table: {cause} Write a .tex file for another engine.")
        return Path(folder, "table.pdf").read_bytes()
