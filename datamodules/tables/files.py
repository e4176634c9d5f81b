"""Reading CSV, workbooks and Parquet as people save them."""

import codecs
import csv
import io
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import webencodings

from datamodules.errors import InputError, require_at_most
from datamodules.storage.items import Ids
from datamodules.storage.names import folded
from datamodules.tables.raw import MAX_CELLS, MAX_COLUMNS, RawTable, Reading, mixed_column

MAX_BYTES = 2**30
PARQUET, WORKBOOKS = (".parquet", ".pq"), (".xlsx", ".xlsm", ".xls", ".ods")
_HEADER_WITHIN_LINES, _HEADER_WITHIN_CHARACTERS = 50, 2**16


def idle_reading(path: Path) -> dict[str, str]:
    """The fields of `Reading` that this kind of file has no use for, each with the reason."""
    suffix = path.suffix.lower()
    idle = {"encoding": "this kind of file states its own"} if suffix in (*PARQUET, *WORKBOOKS) else {}
    return idle | ({} if suffix in WORKBOOKS else {"sheet": "only a workbook has sheets"})


def read_table(path: Path, required: Sequence[str], reading: Reading | None = None) -> RawTable:
    """Read a table that has the `required` columns, which also show where its header is."""
    if not path.is_file():
        raise InputError(f"{path} is not a file. Name a CSV file, a workbook or a Parquet table.")
    _require_small(path, path.stat().st_size)
    suffix = path.suffix.lower()
    read = _read_parquet if suffix in PARQUET else _read_workbook if suffix in WORKBOOKS else _read_csv
    table = read(path, set(map(folded, required)), reading or Reading())
    for name in required:
        table.place(name)
    if not len(table.rows):
        raise InputError(f"{path} has no rows of data.")
    return table


def _require_small(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of 1 GiB for a table. Keep fewer rows or columns.")


def _read_parquet(path: Path, required: set[str], reading: Reading) -> RawTable:
    from pyarrow.parquet import ParquetFile

    try:
        file = ParquetFile(path)
        columns = file.metadata.num_columns
        require_at_most(MAX_CELLS, cells=file.metadata.num_rows * columns)
        require_at_most(MAX_COLUMNS, columns=columns)
        table = RawTable.from_frame(file.read(), reading, path)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"{path} is truncated, corrupt or not Parquet. Save it again.") from error
    return replace(table, index=(file.schema_arrow.pandas_metadata or {}).get("index_columns", ()))


def _read_workbook(path: Path, required: set[str], reading: Reading) -> RawTable:
    from python_calamine import CalamineError, CalamineWorkbook

    def header_of(sheet: Any) -> tuple[bool, int]:
        """Whether a row has all the required names, and the first row that has most of them."""
        found = [len(required & set(map(folded, row))) for row in _cells(sheet, _HEADER_WITHIN_LINES)] or [0]
        return max(found) == len(required), int(np.argmax(found))

    knows_merges = path.suffix.lower() != ".ods"
    try:
        book = CalamineWorkbook.from_path(path)
        names = [name for name in book.sheet_names if reading.sheet is None or folded(name) == folded(reading.sheet)]
        sheets = [book.get_sheet_by_name(name, load_merged_cells=knows_merges) for name in names]
    except CalamineError as error:
        raise InputError(f"{path} is truncated, corrupt or not a workbook. Save it again.") from error
    if len(fitting := [sheet for sheet in sheets if header_of(sheet)[0]] or sheets) != 1:
        raise InputError(
            f"{path} has the sheets {', '.join(book.sheet_names)}. Name the one that holds the table by --data.sheet "
            "(in `predict` and `export`, --sheet)."
        )
    start = header_of(sheet := fitting[0])[1]
    # Over a row of data, or over the headers of several columns, a merged cell could mean several things.
    for (top, left), (bottom, _) in (knows_merges and sheet.merged_cell_ranges) or ():
        if bottom >= start:
            raise InputError(f"{path} has merged cells at row {top + 1}, column {left + 1}. Unmerge and fill them.")
    columns = [pa.chunked_array([mixed_column(cells)]) for cells in zip(*_cells(sheet)[start:], strict=True)]
    return _below_header(path, columns, [pc.struct_field(column, "text") for column in columns], start, reading)


def _cells(sheet: Any, most_rows: int | None = None) -> list[list[Any]]:
    rows = sheet.to_python(False, most_rows)
    return [
        [int(x) if isinstance(x, float) and x.is_integer() else x for x in row] for row in rows
    ]  # 7 is held as 7.0.


def _read_csv(path: Path, required: set[str], reading: Reading) -> RawTable:
    data, encoding = bytearray(), reading.encoding.removesuffix("-sig")
    csv.field_size_limit(MAX_BYTES)
    try:
        with pa.input_stream(str(path)) as stream:  # It unpacks what the suffix says is packed.
            while part := stream.read(2**22):
                data += part
                _require_small(path, len(data))
        text, _ = webencodings.decode(data, webencodings.Encoding("", codecs.lookup(encoding)), "strict")
        start, separator, header = _find_header(text, required)
        require_at_most(MAX_COLUMNS, columns=len(header))
        columns = _records(path, text, start, separator, len(header)) if header else []
    except (OSError, csv.Error, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path} as a CSV table: {error}.") from error
    except (UnicodeError, LookupError) as error:
        raise InputError(
            f"{path} is not {encoding} text. Save it as CSV (UTF-8), or name its encoding, such as cp1252, with "
            "--data.encoding (in `predict` and `export`, --encoding)."
        ) from error
    return replace(_below_header(path, columns, columns, start, reading), separator=separator)


def _find_header(text: str, required: set[str]) -> tuple[int, str, list[str]]:
    """The line, the separator and the cells under which most of the required names appear."""
    head = io.StringIO(text[: 2**22], newline="")
    lines = head.readlines(_HEADER_WITHIN_CHARACTERS)[: 2 * _HEADER_WITHIN_LINES]
    # A header's cell may be wrapped over several lines, so each candidate is parsed as a whole record.
    candidates = [
        (number, separator, next(csv.reader(lines[number:], delimiter=separator, skipinitialspace=True), []))
        for number in range(min(len(lines), _HEADER_WITHIN_LINES))
        for separator in ",;\t|"
    ]

    def merit(candidate: tuple[int, str, list[str]]) -> tuple[int, bool, int]:
        # Cells that hold a semicolon or a tab were split at decimal commas.
        cells = candidate[2]
        at_decimals = candidate[1] == "," and any(re.search(r"^\d+[;\t]|[;\t]-?\d+$", cell) for cell in cells)
        return len(required & set(map(folded, cells))), not at_decimals, len(cells)

    return max(candidates, key=merit, default=(0, ",", []))


def _quotes_are_text(path: Path, text: str, start: int, separator: str, width: int) -> bool:
    """Whether quotation marks belong to the cells, as in a file that was written without quoting."""
    if '"' not in text:
        return False
    mark, inside = re.escape(separator), r'(?:[^"{}]++|"")*+'
    within_lines = re.compile(r'(?:[^"]++|(?<=[^{}\r\n])"|"{}")*+'.format(mark, inside.format(r"\r\n")))
    across_lines = re.compile(rf'"{inside.format("")}" *(?={mark}|\r|\n|\Z)')
    at, spanning = 0, []
    while (at := within_lines.match(text, at).end()) < len(text) and (cell := across_lines.match(text, at)):  # type: ignore[union-attr]
        at = cell.end()
        spanning.append(cell)
    if at == len(text) and (width == 1 or not spanning):
        return False
    lines = list(filter(None, re.split(r"\r\n?|\n", text)[start:]))
    all_fit = all(line.count(separator) == width - 1 for line in lines)
    if at == len(text):
        endings = {line.rpartition(separator)[2].strip() for line in lines if '"' not in line} - {""}
        at = next((x.start() for x in spanning if _holds_rows(x[0], separator, width, endings, all_fit)), at)
    if at < len(text) and not all_fit:
        line = len(re.findall(r"\r\n?|\n", text[:at])) + 1
        raise InputError(
            f"{path}, line {line} opens a quotation that is never closed in its row. Remove the mark, or close it."
        )
    return at < len(text)


def _holds_rows(cell: str, separator: str, width: int, endings: set[str], all_fit: bool) -> bool:
    """Whether a quoted cell of several lines is more likely to be rows between two stray quotation marks.

    Args:
        endings: The last cells of the file's other rows.
        all_fit: Whether every line of the file has as many cells as the header.
    """
    *lines, _ = cell.splitlines()
    ending_as_rows = [x for x in lines if separator in x and x.rpartition(separator)[2].strip() in endings]
    if all_fit:
        is_prose = f"{separator} " in cell or (len(lines) == 1 and separator in lines[0])
        return separator in "\t|" or bool(ending_as_rows) or not is_prose
    rows = [line for line in lines if line.count(separator) == width - 1]
    return len(rows if separator == "\t" else set(rows) & set(ending_as_rows)) > max(1, len(lines) / 2)


def _records(path: Path, text: str, start: int, separator: str, width: int) -> list[Any]:
    """`width` + 1 columns of text from the header down, of which the last joins whatever lies beyond the header."""
    uneven: dict[int, str] = {}
    names, data = list(map(str, range(width + 1))), f"{text}\n".encode()
    literal = _quotes_are_text(path, text, start, separator, width)
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(column_names=names[:-1], skip_rows=start, use_threads=False, block_size=len(data)),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            quote_char=False if literal else '"',
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=lambda row: uneven.update({row.number - 1 - start: row.text}) or "skip",
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
    )
    table = table.append_column(names[-1], pa.repeat("", len(table)))
    if uneven:
        records = (next(csv.reader([x], delimiter=separator, skipinitialspace=True)) for x in uneven.values())
        padded = ([*(cells + [""] * width)[:width], "".join(cells[width:])] for cells in records)
        places = np.r_[np.delete(np.arange(len(table) + len(uneven)), list(uneven)), list(uneven)]
        table = pa.concat_tables([table, pa.table(list(zip(*padded, strict=True)), names)]).take(places.argsort())
    if literal or ('"' in text and f'{separator} "' in text):
        quoted = '^ *"([^"]*)" *$' if literal else '^ +"(.*)" *$'
        return [pc.replace_substring_regex(column, quoted, r"\1") for column in table.columns]
    return table.columns


def _below_header(path: Path, columns: list[Any], texts: list[Any], start: int, reading: Reading) -> RawTable:
    """The table whose header is the first row of `columns`, without empty rows or repeats of the header."""
    header = [column[0].as_py().strip() for column in texts]
    header = header[: max((i + 1 for i, name in enumerate(header) if name), default=0)]
    rows, blank = np.arange(len(texts[0]) if texts else 1), [""] * len(texts)
    if header and len(long := np.setdiff1d(rows, _rows_equal(texts[len(header) :], blank, rows))):
        raise InputError(f"{path}, row {long[0] + start + 1} has more cells than the header. Quote or remove them.")
    rows = np.delete(rows, [0, *_rows_equal(texts, blank, rows), *_rows_equal(texts, header, rows)])
    unbroken = not len(rows) or rows[-1] == len(rows)
    columns = [column.slice(1, len(rows)) if unbroken else column.take(rows) for column in columns[: len(header)]]
    return RawTable(path, header, columns, rows, reading, start + 1)


def _rows_equal(columns: Sequence[Any], values: Sequence[str], rows: Ids) -> Ids:
    for column, value in zip(columns, values, strict=False):
        if not len(rows := rows[pc.equal(pc.utf8_trim_whitespace(column.take(rows)), value).to_numpy()]):
            break
    return rows
