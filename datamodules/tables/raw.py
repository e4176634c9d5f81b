"""A table's columns, with the types that their file or frame gave them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from numbers import Number
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import InputError, require_at_most
from datamodules.storage.items import Ids
from datamodules.storage.names import folded, require_one_encoding, respelling

MAX_COLUMNS, MAX_CELLS = 50_000, 200_000_000
TEXT = pa.large_string()
_TOTALS = "total", "totals", "grand total", "sum"


@dataclass(frozen=True)
class Reading:
    """What a file may leave in doubt."""

    encoding: str = "utf-8-sig"
    decimal: Literal[".", ","] | None = None
    day_first: bool | None = None
    sheet: str | None = None


@dataclass
class RawTable:
    """Arrow columns by name. `rows` counts from 1 below the header, which a spreadsheet shows in `header_row`."""

    source: object
    names: list[str]
    columns: list[Any]
    rows: Ids
    reading: Reading
    header_row: int = 0
    separator: str = ","
    #: The columns that a Parquet file calls its index.
    index: Sequence[object] = ()
    #: The column of labels, where the table is handed on with it.
    label: str = ""
    #: Where it is several tables end to end, those tables.
    parts: Sequence["RawTable"] = ()

    @classmethod
    def from_frame(cls, frame: Any, reading: Reading, source: object = "The frame") -> "RawTable":
        """The columns of a pandas or Polars frame, or of an Arrow table."""
        require_at_most(MAX_COLUMNS, columns=frame.shape[1])
        try:
            if hasattr(frame, "iloc"):
                frame = pa.Table.from_arrays([_of_series(x) for _, x in frame.items()], list(map(str, frame.columns)))
            table = pa.table(frame)
        except pa.ArrowException as error:
            raise InputError(f"{source} has a column of a type that cannot be read ({error}). Convert it.") from error
        return cls(source, table.column_names, table.columns, np.arange(1, len(table) + 1), reading)

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def _places(self) -> dict[str, list[int]]:
        places = defaultdict(list)
        for place, name in enumerate(self.names):
            places[folded(name)].append(place)
        return dict(places)

    def has(self, name: str) -> bool:
        return folded(name) in self._places

    def place(self, name: str) -> int:
        """The position of the column with this name or, failing that, with this name in another letter case."""
        places = self._places.get(folded(name), [])
        if len(places := [i for i in places if self.names[i] == name] or places) != 1:
            raise InputError(
                f"{self.source} has {len(places) or 'no'} columns called {name!r}, and needs one. "
                f"Its columns are: {', '.join(self.names[:30])}."
            )
        return places[0]

    def column(self, name: str) -> Any:
        return self.columns[self.place(name)]

    def take(self, rows: Ids) -> "RawTable":
        """These rows, which keep their numbers."""
        if self.parts:
            starts = np.cumsum([0, *map(len, self.parts)])
            own = (rows[(start <= rows) & (rows < end)] - start for start, end in pairwise(starts))
            parts = [part.take(kept) for part, kept in zip(self.parts, own, strict=True)]
            return replace(joined(parts, self.names), label=self.label)
        return replace(self, columns=[column.take(rows) for column in self.columns], rows=self.rows[rows])

    def without(self, names: Sequence[str]) -> "RawTable":
        """Less those of these columns that it has."""
        gone = {self.place(name) for name in names if self.has(name)}
        kept = [place for place in range(len(self.names)) if place not in gone]
        return replace(self, names=[self.names[i] for i in kept], columns=[self.columns[i] for i in kept])

    def where(self, name: str, row: Any) -> str:
        row %= len(self)
        for part in self.parts:
            if row < len(part):
                return part.where(name, row)
            row -= len(part)
        return f"{self.source}, row {self.rows[row] + self.header_row}, column {name!r}"

    def text(self, name: str) -> Any:
        """A column as Arrow text, which is empty where a cell is."""
        column = self.column(name)
        if pa.types.is_struct(column.type) and column.type.get_field_index("text") >= 0:
            return pc.struct_field(column, "text")
        if not (is_text(column) or pa.types.is_integer(column.type)):
            column = pa.chunked_array([[str(x) if x == x and x is not None else "" for x in column.to_pylist()]], TEXT)
        return column.cast(TEXT).fill_null("")

    def texts(self, name: str) -> list[str]:
        """The cells as typed, less the spaces around them: `007` and `NA` are texts like any other."""
        return pc.utf8_trim_whitespace(self.text(name)).to_pylist()

    def require_no_totals(self) -> None:
        """Refuse a last row that sums the others, where no column of labels would show it."""
        last = self.take(np.array([len(self) - 1]))
        if folded(replace(last, names=["first"], columns=last.columns[:1]).texts("first")[0]) in _TOTALS:
            raise InputError(f"{self.where(self.names[0], -1)} looks like a row of totals. Remove it.")

    def labels(self, name: str, exact: bool = False) -> list[str]:
        """Texts that name classes or tasks. Unless `exact`, two that differ only in letter case are refused."""
        cells = self.texts(name)
        if "" in (labels := dict.fromkeys(cells)):
            raise InputError(f"{self.where(name, cells.index(''))} is empty. Fill it in.")
        if folded(cells[-1]) in _TOTALS and cells.count(cells[-1]) == 1:
            raise InputError(f"{self.where(name, -1)} looks like a row of totals. Remove it.")
        require_one_encoding(labels, f"{self.source}, column {name!r}")
        if not exact and (pair := respelling(labels)):
            raise InputError(
                f"{self.where(name, cells.index(pair[1]))} has {pair[1]!r}, and an earlier row has {pair[0]!r}. "
                "Spell them alike or, if they do differ, train with --data.exact_labels true."
            )
        return cells


def joined(tables: Sequence[RawTable], names: Sequence[str]) -> RawTable:
    """These columns of several tables, end to end. Where types differ, each cell keeps its text and any number."""
    columns = []
    for name in names:
        parts = [table.column(name) for table in tables]
        if len({part.type for part in parts}) > 1:
            parts = [_as_mixed(table, name) for table in tables]
        columns.append(
            pa.chunked_array([chunk for part in parts for chunk in getattr(part, "chunks", [part])], parts[0].type)
        )
    source, rows = " and ".join(str(table.source) for table in tables), np.concatenate([table.rows for table in tables])
    return replace(tables[0], source=source, names=list(names), columns=columns, rows=rows, parts=tables)


def _as_mixed(table: RawTable, name: str) -> Any:
    column = table.column(name)
    if pa.types.is_struct(column.type) and column.type.get_field_index("number") >= 0:
        return column
    is_number = pa.types.is_floating(column.type) or pa.types.is_integer(column.type)
    return mixed_column(
        ["" if x is None else x for x in column.to_pylist()] if is_number else table.text(name).to_pylist()
    )


def is_text(column: Any) -> bool:
    return column.type in (pa.string(), TEXT, pa.string_view())


def _of_series(series: Any) -> Any:
    if hasattr(series, "sparse"):
        series = series.sparse.to_dense()
    if hasattr(series, "cat"):
        return pa.array(series.astype("string").astype("category"))
    return mixed_column(series.where(series.notna(), "")) if series.dtype == object else pa.array(series)


def mixed_column(cells: Sequence[Any]) -> Any:
    """Python objects as an Arrow column of pairs: each cell's `text`, and its `number` if it has that type."""
    numbers = pa.array([float(x) if isinstance(x, Number) else None for x in cells], pa.float64())  # type: ignore[arg-type]
    return pa.StructArray.from_arrays([pa.array(list(map(str, cells)), TEXT), numbers], ["text", "number"])
