"""A table's columns, with the types that their file or frame gave them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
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

    def where(self, name: str, row: Any) -> str:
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

    def labels(self, name: str, exact: bool = False) -> list[str]:
        """Texts that name classes or tasks. Unless `exact`, two that differ only in letter case are refused."""
        cells = self.texts(name)
        if "" in (labels := dict.fromkeys(cells)):
            raise InputError(f"{self.where(name, cells.index(''))} is empty. Fill it in.")
        if folded(cells[-1]) in ("total", "totals", "grand total", "sum") and cells.count(cells[-1]) == 1:
            raise InputError(f"{self.where(name, -1)} looks like a row of totals. Remove it.")
        require_one_encoding(labels, f"{self.source}, column {name!r}")
        if not exact and (pair := respelling(labels)):
            raise InputError(
                f"{self.where(name, cells.index(pair[1]))} has {pair[1]!r}, and an earlier row has {pair[0]!r}. "
                "Spell them alike or, if they do differ, train with --data.exact_labels true."
            )
        return cells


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
