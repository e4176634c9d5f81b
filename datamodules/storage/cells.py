"""One column of a table, as labels, numbers or dates, however people have spelled them."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from datamodules.errors import InputError
from datamodules.storage.items import Ids
from datamodules.storage.names import folded, require_one_encoding, respelling

Values = NDArray[np.float64]

_GAPS = (
    "",
    "na",
    "n/a",
    "#n/a",
    "n.a.",
    "<na>",
    "nan",
    "nat",
    "null",
    "none",
    "missing",
    "-",
    "--",
    "–",
    "—",
    "?",
    ".",
)
_UNIT = r"%|(?:us|[acr])?\p{Sc}|usd|eur|gbp|chf|jpy|cad|aud|inr|cny|kr|zł"
_NUMERAL = r"^[-+]?([\d.,]*\d[.,]?(e[-+]?\d+)?|inf|infinity)$"
_NUMERIC_DATE = r"^(\d{1,2})([-/.])(\d{1,2})([-/.](?:\d{4}|\d\d)\b)"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = (
    rf"^\d{{4}}[-/.]\d\d?[-/.]\d\d?($|[t ])|^(19|20)\d\d[-/](0[1-9]|1[0-2])$|{_NUMERIC_DATE}"
    rf"|^([a-z]+,? )?(\d\d?(st|nd|rd|th|\.)?[- ]{_MONTH}[-, ]+\d\d|{_MONTH}[- ](\d\d?(st|nd|rd|th)?,? )?\d{{4}})"
)
_SAMPLE = 2000


class Cells:
    """`rows` holds the row numbers that a spreadsheet would show."""

    def __init__(self, path: Path, name: str, cells: Any, rows: Ids) -> None:
        self.path, self.name, self.key, self.cells, self.rows = path, name, folded(name), cells, rows

    def where(self, index: Any) -> str:
        return f"{self.path}, row {self.rows[index]}, column {self.name!r}"

    def refuse(self, bad: NDArray[np.bool_], problem: str) -> None:
        if bad.any():
            cell = str(self.cells[int(bad.argmax())].as_py()).strip()[:40]
            raise InputError(f"{self.where(bad.argmax())} holds {cell!r}{problem.format(count=bad.sum())}")

    @cached_property
    def _strings(self) -> Any:
        if self.cells.type != pa.string():
            typed = self.cells.to_pandas()
            return pc.utf8_trim_whitespace(pa.chunked_array([typed.map(str).mask(typed.isna(), "")], pa.string()))
        return pc.utf8_trim_whitespace(self.cells.fill_null(""))

    def texts(self) -> list[str]:
        """As typed, less the spaces around them: `007` and `NA` are texts like any other."""
        return self._strings.to_pylist()

    def labels(self, exact: bool = False) -> list[str]:
        """Texts that name classes or tasks."""
        cells = self.texts()
        if "" in (names := dict.fromkeys(cells)):
            raise InputError(f"{self.where(cells.index(''))} is empty. Fill it in.")
        if folded(cells[-1]) in ("total", "totals", "grand total", "sum") and cells.count(cells[-1]) == 1:
            raise InputError(f"{self.path}, row {self.rows[-1]} looks like a row of totals. Remove it.")
        require_one_encoding(names, f"{self.path}, column {self.name!r}")
        if not exact and (pair := respelling(names)):
            row = self.rows[cells.index(pair[1])]
            raise InputError(
                f"{self.path}, column {self.name!r} has both {pair[0]!r} and, in row {row}, "
                f"{pair[1]!r}. Spell them alike or, if they do differ, train with --data.exact_labels true."
            )
        return cells

    @cached_property
    def lowered(self) -> Any:
        """In lower case, and null where a value is missing."""
        cells = pc.utf8_lower(pc.utf8_normalize(self._strings, "NFKC"))
        return pc.if_else(pc.is_in(cells, pa.array(_GAPS)), None, cells)

    @cached_property
    def plain(self) -> Values | None:
        """The values, if they are spelled as a program would. That is quick to find out."""
        if self.cells.type == pa.string() or not pa.types.is_temporal(self.cells.type):
            for cells in (lambda: self.cells, lambda: self.lowered):
                with suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
                    return pc.cast(cells(), pa.float64(), safe=False).to_numpy()
        return None

    @cached_property
    def unit(self) -> str:
        """The currency or percent sign that the numbers carry."""
        if self.plain is not None or not _found(self.lowered[:_SAMPLE], r"[^-\d.,]").any():
            return ""
        units = pc.struct_field(pc.extract_regex(self.lowered, f"(?P<unit>{_UNIT})"), 0)
        found = pc.unique(units.drop_null()).to_pylist()
        if len(found) > 1:
            self.refuse(_mask(pc.equal(units, found[1])), f", and other cells are in {found[0]}. Use one unit.")
        if found == ["%"]:
            self.refuse(_mask(units.is_null()) & _found(self.lowered, "[1-9]"), ", and other cells are percentages.")
        return "".join(found)

    @cached_property
    def _numerals(self) -> Any:
        """Only a sign, digits and marks, in cells that hold numbers."""
        return _bare(self.lowered) if _found(self.lowered, r"[^-\d.,]|-$").any() else self.lowered

    def holds(self) -> str:
        """`number`, `date` or `text`: what most of its cells are."""
        if self.plain is not None:
            return "number"
        sample = self.lowered.drop_null()
        sample = sample.take(np.arange(0, len(sample), 1 + len(sample) // _SAMPLE))
        if _found(sample, _DATE).mean() > 0.5:
            return "date"
        return "number" if _found(_bare(sample), _NUMERAL).mean() > 0.5 else "text"

    def first_numeral(self, pattern: str, marks: str) -> str | None:
        """Where a number that has one of `marks` first matches."""
        if self.cells.type == pa.string() and (self.plain is None or "." in marks):
            cells = self._numerals if self.plain is None else self._strings
            marked = any(pc.any(pc.match_substring(cells, mark)).as_py() for mark in marks)
            for part in (cells[:_SAMPLE], cells) if marked else ():
                if (found := _found(part, pattern)).any():
                    return f"{self.where(found.argmax())}, {cells[int(found.argmax())].as_py()!r}"
        return None

    def numbers(self, decimal: str = ".") -> Values:
        """NaN where a value is missing."""
        values = self.plain if decimal == "." or self.cells.type != pa.string() else None
        if values is None:
            cells, group = self._numerals, "," if decimal == "." else "."
            if pc.any(pc.match_substring(cells, group)).as_py():
                grouped = rf"^[-+]?[1-9]\d{{0,2}}([{group}]\d{{2,3}})*[{group}]\d{{3}}([{decimal}]\d*)?$"
                kept = pc.replace_substring(cells, group, "?")
                cells = pc.if_else(
                    pc.match_substring_regex(cells, grouped), pc.replace_substring(cells, group, ""), kept
                )
            cells = pc.replace_substring(cells, decimal, ".")
            try:
                values = pc.cast(cells, pa.float64()).to_numpy()
            except pa.ArrowInvalid:
                sound = _found(cells, r"^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$")
                values = np.where(sound | _mask(cells.is_null()), 0, np.inf)
        self.refuse(
            np.isinf(values),
            ", not a number ({count} such cell(s) in it). Correct it, or in training name the column in "
            "--data.categories, or others in --data.features.",
        )
        return values

    def day_comes_first(self, stated: bool | None) -> bool | None:
        """Whether 03/04/2024 is in April: as a cell proves, or else as stated. `None` if no cell is spelled so."""
        if not (numeric := _found(self.lowered, _NUMERIC_DATE)).any():
            return stated
        above_12 = r"(1[3-9]|[23]\d)[-/.]"
        day, month = (_found(self.lowered, x) & numeric for x in (f"^{above_12}", rf"^\d\d?[-/.]{above_12}"))
        if day.any():
            self.refuse(month, ", with its month first, and other cells have the day first. Spell them alike.")
        if day.any() or month.any():
            return bool(day.any())
        if stated is None and not _found(self.lowered, r"^\d\d?\.").any():  # No country puts points after a month.
            self.refuse(
                numeric,
                ": cannot tell the day from the month. Give --data.day_first true or false (in `predict` and "
                "`export`, --day_first).",
            )
        return stated is not False

    def days(self, day_first: bool | None) -> Values:
        """Days since 1970, or NaN. A time with a zone is taken in UTC."""
        import pandas as pd

        cells = self.lowered
        if self.day_comes_first(day_first):
            cells = pc.replace_substring_regex(cells, _NUMERIC_DATE, r"\3\2\1\4")
        with warnings.catch_warnings(action="ignore"):
            dates = pd.to_datetime(pc.utf8_upper(cells).to_pandas(), format="mixed", utc=True, errors="coerce")
        days = ((dates - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)).to_numpy(np.float64)
        unread = (np.isnan(days) | ~_found(cells, _DATE)) & _mask(cells.is_valid())
        self.refuse(unread, ", not a date ({count} such cell(s) in it). Correct it.")
        return days


def decimal_mark(columns: Sequence[Cells], separator: str) -> str:
    """The mark that some cell proves. `1,234` alone proves nothing."""

    def first(pattern: str, marks: str) -> str | None:
        return next(filter(None, (column.first_numeral(pattern, marks) for column in columns)), None)

    if separator == "," and all(column.plain is not None for column in columns):
        return "."
    proven = [
        mark
        for mark, other in (".,", ",.")
        if first(_not_grouping(mark, other), mark) or first(rf"^[-+]?\d{{1,3}}([{other}]\d{{2,3}}){{2,}}$", other)
    ]
    if len(proven) == 1:
        return proven[0]
    grouping_points = separator != "," and not proven and first(r"^[-+]?\d+\.\d{3}$", ".")
    if found := first(r"\d,\d", ",") or grouping_points:
        raise InputError(
            f"{found}: cannot tell whether the decimal mark is a point or a comma. Use one throughout, or state it "
            "with --data.decimal (in `predict` and `export`, --decimal)."
        )
    return "."


def _not_grouping(mark: str, other: str) -> str:
    not_three_after = rf"\d*[{mark}](\d{{1,2}}|\d{{4,}}|\d+[eE][-+]?\d+)"
    not_a_group_before = rf"(0?|\d{{4,}}|[\d{other}]+[{other}]\d{{3}})[{mark}]\d+"
    return rf"^[-+]?({not_three_after}|{not_a_group_before})$"


def _bare(cells: Any) -> Any:
    for pattern, replacement in (
        (r"\x{2212}", "-"),
        (rf"\s*({_UNIT})\s*", ""),
        (r"[\s'\x{2019}](\d{3})", r"\1"),
        (r"^\((.*)\)$", r"-\1"),  # An accountant's negative.
        (r"^([\d.,]+)-$", r"-\1"),
        ("^true$", "1"),
        ("^false$", "0"),
    ):
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    return cells


def _mask(flags: Any) -> NDArray[np.bool_]:
    return np.asarray(flags.fill_null(False))


def _found(cells: Any, pattern: str) -> NDArray[np.bool_]:
    return _mask(pc.match_substring_regex(cells, pattern))
