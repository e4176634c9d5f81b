"""Parsing cells as numbers, dates or categories, however people have spelled them."""

import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from datamodules.errors import InputError, option
from datamodules.storage.names import folded
from datamodules.tables.raw import TEXT, RawTable, is_text

Values = NDArray[np.float64]

_MISSING = pa.array("|na|n/a|#n/a|n.a.|<na>|nan|nat|null|none|missing|-|--|–|—|?|.".split("|"), TEXT)  # noqa: SIM905
_UNIT = r"%|(?:us|[acr])?\p{Sc}|usd|eur|gbp|chf|jpy|cad|aud|inr|cny|kr|zł"
_NUMERAL = r"^[-+]?([\d.,]*\d[.,]?(e[-+]?\d+)?|inf|infinity)$"
_NUMERIC_DATE = r"^(\d{1,2})([-/.])(\d{1,2})([-/.](?:\d{4}|\d\d)\b)"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = (
    rf"^\d{{4}}[-/.]\d\d?[-/.]\d\d?($|[t ])|^(19|20)\d\d[-/](0[1-9]|1[0-2])$|{_NUMERIC_DATE}"
    rf"|^([a-z]+,? )?(\d\d?(st|nd|rd|th|\.)?[- ]{_MONTH}[-, ]+\d\d|{_MONTH}[- ](\d\d?(st|nd|rd|th)?,? )?\d{{4}})"
)
_DURATION = r"^-?(\d+ days?,? \+?)?\d+:[0-5]\d(:[0-5]\d(\.\d+)?)?$"
_SAMPLE, _CELLS_PER_BLOCK = 2000, 2**16


def blocks(table: RawTable, names: Sequence[str]) -> list["Cells"]:
    """The columns in groups of a similar number of cells, so that a wide table costs no more than a long one."""
    width = max(1, _CELLS_PER_BLOCK // max(1, len(table.rows)))
    return [Cells(table, names[start : start + width]) for start in range(0, len(names), width)]


def _typed_numbers(column: Any) -> Any:
    """The cells that a file or a frame holds as numbers, with null for the rest. `None` for a column of text."""
    if pa.types.is_struct(column.type):
        return pc.struct_field(column, "number") if column.type.get_field_index("number") >= 0 else None
    numeric = (pa.types.is_floating, pa.types.is_integer, pa.types.is_decimal, pa.types.is_boolean)
    return (
        column.cast(pa.float64(), safe=False) if not is_text(column) and any(f(column.type) for f in numeric) else None
    )


class Cells:
    """Some columns of a table, end to end. Arrays that it returns have a row for each column."""

    def __init__(self, table: RawTable, names: Sequence[str]) -> None:
        self.table, self.names, self.shape = table, names, (len(names), len(table.rows))
        self._typed: dict[int, Values] = {}
        parts, nothing = [], pa.chunked_array([pa.nulls(len(table.rows), TEXT)])
        for i, name in enumerate(names):
            if (typed := _typed_numbers(column := table.column(name))) is None:
                parts.append(table.text(name))
                continue
            self._typed[i] = typed.to_numpy()
            mixed = pa.types.is_struct(column.type)
            parts.append(pc.if_else(typed.is_valid(), nothing, table.text(name)) if mixed else nothing)
        #: The cells that are spelled out, rather than typed as numbers.
        self._text = pa.chunked_array([chunk for part in parts for chunk in part.chunks], TEXT).combine_chunks()

    def _refuse(self, bad: NDArray[np.bool_], problem: str) -> None:
        if bad.any():
            column, row = divmod(int(bad.argmax()), self.shape[1])
            cell, count = self.table.texts(self.names[column])[row][:40], bad.reshape(self.shape)[column].sum()
            raise InputError(f"{self.table.where(self.names[column], row)} holds {cell!r}{problem.format(count=count)}")

    @cached_property
    def _plain(self) -> Values | None:
        """The numbers, if all are spelled as a program would. That is quick to find out."""
        for cells in (lambda: self._text, lambda: self._lowered):
            with suppress(pa.ArrowInvalid):
                return cells().cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)
        return None

    @cached_property
    def _lowered(self) -> Any:
        return _lowered(self._text)

    @cached_property
    def _numerals(self) -> Any:
        """Only a sign, digits and marks, in cells that hold numbers."""
        if self._plain is not None:
            return self._text
        return _bare(self._lowered) if _found(self._lowered, r"[^-\d.,]|-$").any() else self._lowered

    def kinds(self) -> list[str]:
        """For each column, `number`, `date`, `duration` or `category`: what most of its cells are."""
        if self._plain is not None:
            return ["number"] * len(self.names)
        present = np.flatnonzero(self._lowered.is_valid())
        present = present[:: (step := 1 + len(present) // (_SAMPLE * len(self.names)))]
        sample, owners = self._lowered.take(present), present // self.shape[1]
        numeral, codes = _found(_bare(sample), _NUMERAL), np.asarray(sample.dictionary_encode().indices)
        first = np.isin(np.arange(len(owners)), np.unique(owners * len(codes) + codes, return_index=True)[1])
        total, dates, durations, numbers, distinct = (
            np.bincount(owners, flags, len(self.names)).astype(float)
            for flags in (None, _found(sample, _DATE), _found(sample, _DURATION), numeral, numeral & first)
        )
        for i, typed in self._typed.items():
            count, distinct[i] = np.isfinite(typed).sum() / step, distinct[i] + len(np.unique(typed))
            numbers[i], total[i] = numbers[i] + count, total[i] + count
        codes_only = (distinct <= 4) & (3 * distinct <= numbers) & (numbers < total)  # Such as 1, 2 and 3+.
        numeric = ((2 * numbers > total) & ~codes_only) | (total == 0)
        return np.select(
            [2 * dates > total, 2 * durations > total, numeric], ["date", "duration", "number"], "category"
        ).tolist()

    def units(self) -> list[str]:
        """For each column, the currency or percent sign that its numbers carry."""
        if self._plain is not None or not _found(self._lowered, _UNIT).any():
            return [""] * len(self.names)
        signs = pc.struct_field(pc.extract_regex(self._lowered, f"(?P<unit>{_UNIT})"), 0).fill_null("")
        signs = np.asarray(signs).reshape(self.shape)
        first = np.take_along_axis(signs, (signs != "").argmax(1)[:, None], 1)
        self._refuse((signs != "") & (signs != first), ", and other cells are in another unit. Use one unit.")
        bare = (signs == "") & _found(self._lowered, "[1-9]").reshape(self.shape)
        for i, typed in self._typed.items():
            bare[i] |= np.abs(typed) > 0
        self._refuse(bare & (first == "%"), ", and other cells are percentages.")
        return first[:, 0].tolist()

    def first_numeral(self, pattern: str, marks: str) -> str | None:
        """Where a number that has one of `marks` first matches."""
        if (self._plain is None or "." in marks) and _found(self._numerals, f"[{marks}]").any():
            for part in (self._numerals[:_SAMPLE], self._numerals):
                if (found := _found(part, pattern)).any():
                    column, row = divmod(int(found.argmax()), self.shape[1])
                    return f"{self.table.where(self.names[column], row)}, {part[int(found.argmax())].as_py()!r}"
        return None

    def numbers(self, decimal: str) -> Values:
        """NaN where a value is missing."""
        values = self._plain if decimal == "." else None
        if values is None:
            cells, group = self._numerals if self._plain is None else self._lowered, "," if decimal == "." else "."
            if _found(cells, f"[{group}]").any():
                grouped = rf"^[-+]?[1-9]\d{{0,2}}([{group}]\d{{2,3}})*[{group}]\d{{3}}([{decimal}]\d*)?$"
                joined, broken = (pc.replace_substring(cells, group, mark) for mark in ("", "?"))
                cells = pc.if_else(pc.match_substring_regex(cells, grouped), joined, broken)
            cells = pc.replace_substring(cells, decimal, ".")
            try:
                values = cells.cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)
            except pa.ArrowInvalid:
                sound = _found(cells, r"^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$") | np.asarray(cells.is_null())
                values = np.where(sound, 0, np.inf)
        values = values.reshape(self.shape)
        for i, typed in self._typed.items():
            values[i] = np.where(np.isnan(typed), values[i], typed)
        advice = f"Correct it, or name the column in --categories or in {option('ignore')}."
        self._refuse(np.isinf(values), ", not a number ({count} such cell(s) in it). " + advice)
        return values

    def categories(self) -> NDArray[Any]:
        """Each cell in one spelling, and empty where it is missing."""
        texts = [chunk for name in self.names for chunk in self.table.text(name).chunks]
        codes = pa.chunked_array(texts, TEXT).combine_chunks().dictionary_encode()
        names = np.array([category(name or "") for name in _lowered(codes.dictionary).to_pylist()], object)
        return names[codes.indices].reshape(self.shape)

    def seconds(self) -> Values:
        """Of a column of durations or of times of day, with NaN where one is missing."""
        import pandas as pd

        if pa.types.is_duration((column := self.table.column(self.names[0])).type):
            return column.to_pandas().dt.total_seconds().to_numpy()
        present = np.asarray(self._lowered.is_valid())
        self._refuse(
            present & ~_found(self._lowered, _DURATION), ", not a time ({count} such cell(s) in it). Correct it."
        )
        whole = pc.replace_substring_regex(self._lowered, r"^([^:]*:\d\d)$", r"\1:00")
        return pd.to_timedelta(whole.to_pandas()).dt.total_seconds().to_numpy()

    def days(self, day_first: bool | None) -> tuple[Values, bool | None]:
        """Days since 1970, or NaN, and whether 03/04/2024 is in April. A time with a zone is taken in UTC."""
        import pandas as pd

        if pa.types.is_timestamp((column := self.table.column(self.names[0])).type):
            dates, unread = pd.to_datetime(column.to_pandas(), utc=True), np.zeros(len(column), bool)
        else:
            cells = _lowered(self.table.text(self.names[0]))
            if day_first := self._day_comes_first(cells, day_first):
                cells = pc.replace_substring_regex(cells, _NUMERIC_DATE, r"\3\2\1\4")
            with warnings.catch_warnings(action="ignore"):
                dates = pd.to_datetime(pc.utf8_upper(cells).to_pandas(), format="mixed", utc=True, errors="coerce")
            unread = (dates.isna().to_numpy() | ~_found(cells, _DATE)) & np.asarray(cells.is_valid())
        self._refuse(unread, ", not a date ({count} such cell(s) in it). Correct it.")
        since = dates.dt.tz_localize(None).to_numpy("datetime64[us]") - np.datetime64(0, "us")
        return since / np.timedelta64(1, "D"), day_first

    def _day_comes_first(self, cells: Any, stated: bool | None) -> bool | None:
        """As a cell proves, or else as stated."""
        if not (numeric := _found(cells, _NUMERIC_DATE)).any():
            return stated
        above_12 = r"(1[3-9]|[23]\d)[-/.]"
        day, month = (_found(cells, x) & numeric for x in (f"^{above_12}", rf"^\d\d?[-/.]{above_12}"))
        self._refuse(month & day.any(), ", with its month first, and other cells have the day first. Spell them alike.")
        if day.any() or month.any():
            return bool(day.any())
        if stated is None and not _found(cells, r"^\d\d?\.").any():  # No country puts points after a month.
            self._refuse(numeric, f": cannot tell the day from the month. Set {option('day_first')}.")
        return stated is not False

    def require_one_century(self, days: Sequence[float]) -> None:
        """Refuse two-digit years if these `days`, the column's earliest and latest, lie on both sides of 2000."""
        if min(days) < 10_957 <= max(days) and not pa.types.is_temporal(self.table.column(self.names[0]).type):
            short = _found(self._lowered, _DATE) & ~_found(self._lowered, r"^[^:]*\d{4}")
            self._refuse(short, ": the century of these two-digit years is unclear. Write the years in full.")


def category(cell: str) -> str:
    """One spelling of a category. A missing value turns a frame's 1 into 1.0, so those are the same."""
    name = folded(cell).rstrip(".")
    return name[:-2] if name.endswith(".0") and name[:-2].lstrip("-").isdigit() else name


def decimal_mark(table: RawTable, columns: Sequence[Cells]) -> str:
    """The mark that the user stated, or that some cell proves. `1,234` alone proves nothing."""

    def first(pattern: str, marks: str) -> str | None:
        return next(filter(None, (cells.first_numeral(pattern, marks) for cells in columns)), None)

    def proves(mark: str, other: str) -> bool:
        not_three_after = rf"\d*[{mark}](\d{{1,2}}|\d{{4,}}|\d+[eE][-+]?\d+)"
        not_a_group_before = rf"(0?|\d{{4,}}|[\d{other}]+[{other}]\d{{3}})[{mark}]\d+"
        groups = rf"^[-+]?\d{{1,3}}([{other}]\d{{2,3}}){{2,}}$"
        return bool(first(rf"^[-+]?({not_three_after}|{not_a_group_before})$", mark) or first(groups, other))

    if table.reading.decimal or (table.separator == "," and all(cells._plain is not None for cells in columns)):
        return table.reading.decimal or "."
    if len(proven := [mark for mark, other in (".,", ",.") if proves(mark, other)]) == 1:
        return proven[0]
    if found := first(r"\d,\d", ",") or (table.separator != "," and not proven and first(r"^[-+]?\d+\.\d{3}$", ".")):
        raise InputError(
            f"{found}: cannot tell whether the decimal mark is a point or a comma. Use one throughout, or state it "
            f"with {option('decimal')}."
        )
    return "."


def _lowered(cells: Any) -> Any:
    """In lower case, and null where a value is missing."""
    cells = pc.utf8_lower(pc.utf8_normalize(pc.utf8_trim_whitespace(cells), "NFKC"))
    return pc.if_else(pc.is_in(cells, _MISSING), None, cells)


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


def _found(cells: Any, pattern: str) -> NDArray[np.bool_]:
    return np.asarray(pc.match_substring_regex(cells, pattern).fill_null(False))
