"""Reading CSV, workbooks and Parquet as people save them. Cells stay as typed until a column is asked for."""

import codecs
import csv
import io
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import webencodings

from datamodules.errors import InputError
from datamodules.storage.cells import Cells
from datamodules.storage.items import Ids
from datamodules.storage.names import folded

MAX_BYTES = 2**30
MAX_CELLS = 200_000_000
PARQUET, WORKBOOKS = (".parquet", ".pq"), (".xlsx", ".xlsm", ".xls", ".ods")
SUFFIXES = (".csv", ".tsv", ".txt", ".gz", ".bz2", ".zst", *PARQUET, *WORKBOOKS)
_HEADER_WITHIN_LINES = 50
_SEPARATORS = ",;\t|"
_END = "\x03"


@dataclass(frozen=True)
class Reading:
    """What a file may leave in doubt."""

    encoding: str = "utf-8-sig"
    decimal: Literal[".", ","] | None = None
    day_first: bool | None = None
    sheet: str | None = None


def idle_reading(path: Path) -> dict[str, str]:
    """The fields of `Reading` that this kind of file has no use for, each with the reason."""
    suffix = path.suffix.lower()
    idle = {"encoding": "this kind of file states its own"} if suffix in (*PARQUET, *WORKBOOKS) else {}
    return idle | ({} if suffix in WORKBOOKS else {"sheet": "only a workbook has sheets"})


@dataclass
class TableFile:
    """Columns without their empty rows.

    Attributes:
        rows: Where each row stands below the header, counted from 1.
        index: The columns that hold a saved index.
    """

    path: Path
    columns: list[Cells]
    rows: Ids
    reading: Reading
    separator: str = ","
    index: Sequence[str] = ()

    def has(self, name: str) -> bool:
        return any(folded(name) == folded(column.name) for column in self.columns)

    def column(self, name: str) -> Cells:
        """A column, whatever the letter case of its name."""
        key = folded(name)
        if len(matches := [column for column in self.columns if column.key == key]) != 1:
            raise InputError(
                f"{self.path} has {len(matches) or 'no'} columns called {name!r}, and needs one. "
                f"Its columns are: {', '.join(column.name for column in self.columns[:30])}."
            )
        return matches[0]

    def other_columns(self, *names: str | None) -> list[str]:
        """Every column but these and a saved index, whose order could give the answers away."""
        skipped = {"", *map(folded, filter(None, [*names, *self.index]))}
        return [x.name for x in self.columns if x.key not in skipped and not x.key.startswith("unnamed: ")]


def read_table(path: Path, required: Sequence[str], reading: Reading | None = None) -> TableFile:
    """Read a table that has the `required` columns, which also show where its header is."""
    reading, suffix = reading or Reading(), path.suffix.lower()
    if not path.is_file():
        raise InputError(f"{path} is not a file. Name a CSV file, a workbook or a Parquet table.")
    _require_small(path, path.stat().st_size)
    if suffix in PARQUET:
        table = _read_parquet(path, reading)
    else:
        data = _sheet(path, required, reading.sheet) if suffix in WORKBOOKS else _unpacked(path)
        table = _read_csv(path, data, required, reading)
    if not len(table.rows):
        raise InputError(f"{path} has no rows of data.")
    return table


def _require_small(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of 1 GiB for a table. Keep fewer rows or columns.")


def _read_parquet(path: Path, reading: Reading) -> TableFile:
    from pyarrow.parquet import ParquetFile

    try:
        file = ParquetFile(path)
        if file.metadata.num_rows * file.metadata.num_columns > MAX_CELLS:
            raise InputError(f"{path} is over the limit of {MAX_CELLS:,} cells. Keep fewer rows or columns.")
        table = file.read()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is truncated, corrupt or not Parquet. Save it again.") from error
    index = [name for name in (table.schema.pandas_metadata or {}).get("index_columns", ()) if isinstance(name, str)]
    rows = np.arange(1, len(table) + 1)
    columns = [Cells(path, *named, rows) for named in zip(table.column_names, table.columns, strict=True)]
    return TableFile(path, columns, rows, reading, index=index)


def _unpacked(path: Path) -> bytearray:
    data = bytearray()
    try:
        with pa.input_stream(str(path)) as stream:  # It unpacks what the suffix says is packed.
            while part := stream.read(2**22):
                data += part
                _require_small(path, len(data))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error}.") from error
    return data


def _sheet(path: Path, required: Sequence[str], wanted: str | None) -> bytearray:
    """The sheet that has the required columns, as CSV."""
    from python_calamine import CalamineError, CalamineWorkbook

    def has_header(sheet: Any) -> bool:
        rows = sheet.to_python(False, _HEADER_WITHIN_LINES)
        return any(set(map(folded, required)) <= {folded(_typed(cell)) for cell in row} for row in rows)

    try:
        book = CalamineWorkbook.from_path(path)
        names = [name for name in book.sheet_names if wanted is None or folded(name) == folded(wanted)]
        sheets = list(map(book.get_sheet_by_name, names))
    except CalamineError as error:
        raise InputError(f"{path} is truncated, corrupt or not a workbook. Save it again.") from error
    if len(fitting := list(filter(has_header, sheets)) or sheets) != 1:
        raise InputError(
            f"{path} has the sheets {', '.join(book.sheet_names)}. Name the one with the columns "
            f"{', '.join(required)} by --data.sheet (in `predict` and `export`, --sheet)."
        )
    csv.writer(text := io.StringIO()).writerows(map(_typed, row) for row in fitting[0].to_python(False))
    return bytearray(text.getvalue(), "utf-8-sig")


def _typed(cell: object) -> object:
    """A workbook holds 7 as 7.0."""
    return int(cell) if isinstance(cell, float) and cell.is_integer() else cell


def _read_csv(path: Path, data: bytearray, required: Sequence[str], reading: Reading) -> TableFile:
    try:
        stated = webencodings.Encoding("", codecs.lookup(reading.encoding.removesuffix("-sig")))
        head, encoding = webencodings.iter_decode([bytes(data[: 2**20])], stated, "strict")  # A byte-order mark wins.
        # A header's cell may be wrapped over several lines, so each candidate is parsed as a whole record.
        lines = list(islice(io.StringIO(next(head, ""), newline=""), 2 * _HEADER_WITHIN_LINES))
        start, separator, header = _find_header(path, lines, required)
        table = _records(data, encoding.codec_info.name, start, separator, len(header))
    except (csv.Error, pa.ArrowException, UnicodeError, LookupError) as error:
        if isinstance(error, csv.Error | pa.ArrowException) and "UTF8" not in str(error):
            raise InputError(f"{path} is not a sound CSV table: {error}.") from error
        raise InputError(
            f"{path} is not {reading.encoding.removesuffix('-sig')} text. Save it as CSV (UTF-8), or name its "
            "encoding, such as cp1252, with --data.encoding (in `predict` and `export`, --encoding)."
        ) from error
    header = [name.strip() for name in header[: 1 + max(i for i, name in enumerate(header) if name.strip() or not i)]]
    rows = np.arange(len(table))
    for row in np.setdiff1d(rows, _rows_equal(table.columns[len(header) :], [""] * table.num_columns, rows))[:1]:
        raise InputError(f"{path}, row {row + start + 1} has more cells than the header. Quote or remove them.")
    idle = [0, *_rows_equal(table.columns, [""] * len(header), rows), *_rows_equal(table.columns, header, rows)]
    rows = np.delete(rows, idle)
    table = table.slice(1, len(rows)) if not len(rows) or rows[-1] == len(rows) else table.take(rows)
    shown = rows + start + 1
    columns = [Cells(path, name, cells, shown) for name, cells in zip(header, table.columns, strict=False)]
    return TableFile(path, columns, rows, reading, separator)


def _rows_equal(columns: Sequence[Any], values: Sequence[str], rows: Ids) -> Ids:
    for column, value in zip(columns, values, strict=False):
        rows = rows[pc.equal(pc.utf8_trim_whitespace(column.take(rows)), value).to_numpy()] if len(rows) else rows
    return rows


def _records(data: bytearray, encoding: str, skipped: int, separator: str, width: int) -> Any:
    """Every record as `width` + 1 texts, of which the last joins whatever lies beyond."""
    uneven: dict[int, str] = {}
    names = list(map(str, range(width + 1)))
    data += f"\n{_END}{separator * (width - 1)}".encode(encoding)  # An open quotation would swallow this row.
    table = pyarrow.csv.read_csv(
        pa.BufferReader(pa.py_buffer(data)),
        pyarrow.csv.ReadOptions(
            column_names=names[:-1], skip_rows=skipped, encoding=encoding, use_threads=False, block_size=2**21
        ),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=lambda row: uneven.update({row.number - 1 - skipped: row.text}) or "skip",
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    if not len(table) or table[0][-1].as_py() != _END:
        raise csv.Error("a quotation mark is never closed")
    table = table.slice(0, len(table) - 1)
    table = table.append_column(names[-1], pa.repeat("", len(table)))
    if uneven:
        records = (next(csv.reader([x], delimiter=separator, skipinitialspace=True)) for x in uneven.values())
        padded = ([*(cells + [""] * width)[:width], "".join(cells[width:])] for cells in records)
        places = np.r_[np.delete(np.arange(len(table) + len(uneven)), list(uneven)), list(uneven)]
        table = pa.concat_tables([table, pa.table(list(zip(*padded, strict=True)), names)]).take(places.argsort())
    if b'"' in data and f'{separator} "'.encode(encoding) in data:
        table = pa.table([pc.replace_substring_regex(x, '^ +"(.*)" *$', r"\1") for x in table.columns], names)
    return table


def _find_header(path: Path, lines: list[str], required: Sequence[str]) -> tuple[int, str, list[str]]:
    """The line, the separator and the cells under which most of the required names appear."""
    wanted = set(map(folded, required))
    candidates = [
        (number, separator, next(csv.reader(lines[number:], delimiter=separator, skipinitialspace=True), []))
        for number, line in enumerate(lines[:_HEADER_WITHIN_LINES])
        for separator in _SEPARATORS
        if len(line) < csv.field_size_limit() or separator in line
    ]
    best = max(candidates, key=lambda c: (len(wanted & set(map(folded, c[2]))), len(c[2])), default=(0, ",", []))
    for name in required:
        if folded(name) not in map(folded, best[2]):
            raise InputError(f"{path} has no column called {name!r}. Its header seems to be: {best[2][:30]}.")
    return best
