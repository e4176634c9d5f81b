"""Reading CSV and Parquet as people save them. Cells stay text until a column is asked for as numbers."""

import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from datamodules.errors import InputError
from datamodules.storage.names import folded, require_one_encoding, respelling

MAX_BYTES = 2**30
MAX_CELLS = 200_000_000
_HEADER_WITHIN_LINES = 50
_SEPARATORS = ",;\t|"


@dataclass
class TableFile:
    """A table whose index holds the row numbers that a spreadsheet would show."""

    path: Path
    frame: pd.DataFrame
    decimal: str | None = None
    separator: str = ","

    def has(self, name: str) -> bool:
        return folded(name) in map(folded, self.frame.columns)

    def column(self, name: str) -> pd.Series:
        """A column, whatever the letter case of its name."""
        matches = [i for i, column in enumerate(self.frame.columns) if folded(column) == folded(name)]
        if len(matches) != 1:
            raise InputError(
                f"{self.path} has {len(matches) or 'no'} columns called {name!r}, and needs one. "
                f"Its columns are: {', '.join(map(str, self.frame.columns[:30]))}."
            )
        return self.frame.iloc[:, matches[0]]

    def other_columns(self, *names: str) -> list[str]:
        """Every column but these and a saved index, whose order could give the answers away."""
        skipped = {"", *map(folded, [*names, *self.frame.attrs.get("index", ())])}
        return [
            str(c) for c in self.frame.columns if folded(c) not in skipped and not folded(c).startswith("unnamed: ")
        ]

    def texts(self, name: str, exact: bool = False) -> list[str]:
        """Labels as typed, less the spaces around them: `007` and `NA` are labels like any other."""
        cells = self.column(name).astype("str").fillna("").str.strip()
        if (cells == "").any():
            raise InputError(f"{self.path}, row {(cells == '').idxmax()}, column {name!r} is empty. Fill it in.")
        if folded(last := cells.iloc[-1]) in ("total", "totals", "grand total", "sum") and (cells == last).sum() == 1:
            raise InputError(f"{self.path}, row {cells.index[-1]} looks like a row of totals. Remove it.")
        require_one_encoding(labels := cells.unique(), f"{self.path}, column {name!r}")
        if not exact and (pair := respelling(labels)):
            raise InputError(
                f"{self.path}, column {name!r} has both {pair[0]!r} and, in row {(cells == pair[1]).idxmax()}, "
                f"{pair[1]!r}. Spell them alike or, if they do differ, train with --data.exact_labels true."
            )
        return cells.tolist()

    def numbers(self, names: Sequence[str]) -> NDArray[np.float64]:
        """The (rows, columns) values. Anything but a finite number is an error that names its cell."""
        columns = {name: self.column(name) for name in names}
        texts = {name: _bare(cells) for name, cells in columns.items() if cells.dtype.kind not in "biuf"}
        decimal = self.decimal or self._decimal_mark(texts)
        values = np.empty((len(self.frame), len(names)))
        for i, (name, cells) in enumerate(columns.items()):
            parsed = _parsed(texts[name], decimal) if name in texts else cells
            values[:, i] = parsed.to_numpy(np.float64, na_value=np.nan)
            if len(bad := cells.index[~np.isfinite(values[:, i])]):
                cell = "" if cells.isna()[bad[0]] else str(cells[bad[0]]).strip()
                problem = f"holds {cell[:40]!r}, not a number" if cell else "is empty"
                raise InputError(
                    f"{self.path}, row {bad[0]}, column {name!r} {problem} ({len(bad)} such cell(s) in it). "
                    "Correct it, or train on other columns with --data.features."
                )
        return values

    def _decimal_mark(self, texts: dict[str, pd.Series]) -> str:
        """The mark that some cell proves. `1,234` alone proves nothing."""
        proven = [mark for mark, other in (".,", ",.") if _first(texts, _proof_of(mark, other))]
        if len(proven) == 1:
            return proven[0]
        doubtful = r"[-+]?[\d.]*\d,\d" + (r"|[-+]?\d+\.\d{3}$" if self.separator != "," and not proven else "")
        if found := _first(texts, doubtful):
            raise InputError(
                f"{self.path}, {found}: cannot tell whether the decimal mark is a point or a comma. Use one "
                "throughout, or state it with --data.decimal (in `predict` and `export`, --decimal)."
            )
        return "."


def _bare(cells: pd.Series) -> pd.Series:
    """Numbers without grouping spaces or apostrophes, and with a plain minus sign."""
    cells = cells.map(str, na_action="ignore") if cells.dtype == object else cells
    cells = cells.astype("str").fillna("").str.strip().str.lower().str.replace("\u2212", "-")
    if cells.str.contains("[ \u00a0\u202f'\u2019]").any():
        cells = cells.str.replace("(?<=\\d)[ \u00a0\u202f'\u2019](?=\\d{3}(?!\\d))", "", regex=True)
    return cells.replace({"true": "1", "false": "0"})


def _proof_of(mark: str, other: str) -> str:
    """Numbers in which `mark` cannot be grouping thousands, or `other` must be."""
    not_three_after = rf"\d*[{mark}](\d{{1,2}}|\d{{4,}}|\d+e[-+]?\d+)"
    not_a_group_before = rf"(0?|\d{{4,}}|[\d{other}]+[{other}]\d{{3}})[{mark}]\d+"
    other_repeats = rf"\d{{1,3}}([{other}]\d{{3}}){{2,}}"
    return rf"[-+]?({not_three_after}|{not_a_group_before}|{other_repeats})$"


def _first(texts: dict[str, pd.Series], pattern: str) -> str | None:
    for name, cells in texts.items():
        if (found := cells.str.match(pattern)).any():
            return f"row {found.idxmax()}, column {name!r}, {cells[found].iloc[0]!r}"
    return None


def _parsed(cells: pd.Series, decimal: str) -> pd.Series:
    group = "," if decimal == "." else "."
    grouped = cells.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}([{group}]\d{{3}})+([{decimal}]\d*)?")
    cells = cells.mask(grouped, cells.str.replace(group, ""))
    cells = cells.mask(cells.str.contains(group, regex=False), "").str.replace(decimal, ".")
    return cells.where(cells.str.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]+)?")).astype("float64")


def read_table(
    path: Path, required: Sequence[str], encoding: str = "utf-8-sig", decimal: str | None = None
) -> TableFile:
    """Read a table that has the `required` columns, which also show where its header is."""
    if not path.is_file():
        raise InputError(f"{path} is not a file. Name a CSV or Parquet table.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of 1 GiB for a table. Keep fewer rows or columns.")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise InputError(f"{path} is a workbook. Save its sheet as CSV (UTF-8).")
    if path.suffix.lower() in (".parquet", ".pq"):
        table = TableFile(path, _read_parquet(path), decimal)
    else:
        frame, separator = _read_csv(path, required, encoding)
        table = TableFile(path, frame, decimal, separator)
    if table.frame.empty:
        raise InputError(f"{path} has no rows of data.")
    return table


def _read_parquet(path: Path) -> pd.DataFrame:
    import pyarrow.parquet

    try:
        layout = pyarrow.parquet.read_metadata(path)
        if layout.num_rows * layout.num_columns <= MAX_CELLS:
            frame = pd.read_parquet(path)
            index = [name for name in frame.index.names if name and name not in frame.columns]
            frame = (frame.reset_index(index) if index else frame).set_axis(range(1, len(frame) + 1))
            frame.attrs["index"] = index
            return frame
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is truncated, corrupt or not Parquet. Save it again.") from error
    raise InputError(f"{path} is over the limit of {MAX_CELLS:,} cells. Keep fewer rows or columns.")


def _read_csv(path: Path, required: Sequence[str], encoding: str) -> tuple[pd.DataFrame, str]:
    try:
        text = path.read_text(encoding)
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"{path} is not {encoding.removesuffix('-sig')} text. Save it as CSV (UTF-8), or name its encoding, "
            "such as cp1252 or utf-16, with --data.encoding (in `predict` and `export`, --encoding)."
        ) from error
    start, separator, header = _find_header(path, text, required)
    body = "".join(islice(io.StringIO(text), start, None)).encode()
    # Spare columns catch a row that has too many cells, and tolerate trailing separators.
    names = range(len(header) + 8)
    try:
        frame = pd.read_csv(
            io.BytesIO(body),
            sep=separator,
            header=None,
            names=names,
            dtype="str",
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        ).fillna("")
    except pd.errors.ParserError as error:
        raise InputError(f"{path} has a broken row, counting from the header: {str(error).strip()}") from error
    frame = frame.set_axis(frame.index + start + 1)
    filled = frame.apply(lambda cells: cells.str.strip() != "")
    repeats_header = (frame == frame.iloc[0]).all(axis=1)
    last_named = max(i for i, name in enumerate(header) if name.strip())
    if (overlong := filled.iloc[:, last_named + 1 :].any(axis=1)).any():
        raise InputError(f"{path}, row {overlong.idxmax()} has more cells than the header. Quote or remove them.")
    used = filled.any(axis=1)
    if len(header) == 1:  # With one column, an empty line above the last value is a missing value.
        used = used[::-1].cummax()[::-1]
    frame = frame[used & ~repeats_header].iloc[:, : len(header)]
    return frame.set_axis([name.strip() for name in header], axis=1), separator


def _find_header(path: Path, text: str, required: Sequence[str]) -> tuple[int, str, list[str]]:
    """The line, the separator and the cells under which most of the required names appear."""
    wanted = set(map(folded, required))
    # A header's cell may be wrapped over several lines, so each candidate is parsed as a whole record.
    lines = list(islice(io.StringIO(text[: 2**24]), 2 * _HEADER_WITHIN_LINES))
    try:
        candidates = [
            (number, separator, next(csv.reader(lines[number:], delimiter=separator, skipinitialspace=True), []))
            for number, line in enumerate(lines[:_HEADER_WITHIN_LINES])
            for separator in _SEPARATORS
            if len(line) < csv.field_size_limit() or separator in line
        ]
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV table: {error}.") from error
    best = max(candidates, key=lambda c: (len(wanted & set(map(folded, c[2]))), len(c[2])), default=(0, ",", []))
    for name in required:
        if folded(name) not in map(folded, best[2]):
            raise InputError(f"{path} has no column called {name!r}. Its header seems to be: {best[2][:30]}.")
    return best
