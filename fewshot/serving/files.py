"""Inputs as users keep them: folders of images, or tables of paths, texts or features."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import InputError
from datamodules.storage.image_files import SUFFIXES, file_and_page, image_files, pages_of, visible
from datamodules.storage.names import composed
from datamodules.tables.files import read_table
from datamodules.tables.raw import RawTable, Reading, is_text
from fewshot.serving.estimator import REASON

PATH = "path"


class Entry(NamedTuple):
    """One input, with the path or row number that stands for it in the output, and its label and id if it has them.

    Attributes:
        source: The table that it is a row of, and its position there.
    """

    input: Any
    key: str | int
    label: Any = None
    id: str | None = None
    source: tuple[RawTable, int] | None = None

    def cells(self) -> dict[str, str]:
        """Its whole row or, for a file in a folder, its path."""
        if not self.source:
            return {PATH: str(self.key)}
        row = self.source[0].take(np.array([self.source[1]]))
        cells = {
            name: replace(row, names=[name], columns=[x]).text(name)[0].as_py()
            for name, x in zip(row.names, row.columns, strict=True)
        }
        # A path from the table's own folder would not be found from another's.
        return cells | {row.names[row.place(PATH)]: str(self.input)} if isinstance(self.input, Path) else cells


@dataclass
class Layout:
    """Which columns of a table hold what. With no `text` and no `features`, the inputs are images.

    Attributes:
        label: The column of answers.
        features: An empty list stands for all the other columns.
        tags: What separates the tags in a label, if it may have several.
        numbers: Whether the answers are a regression's targets.
    """

    label: str = "label"
    text: str | None = None
    exact_labels: bool = False
    features: list[str] | None = None
    tags: str | None = None
    numbers: bool = False

    @property
    def kind(self) -> str:
        return "features" if self.features is not None else "text" if self.text else "image"

    @property
    def input_columns(self) -> list[str]:
        if self.features is None:
            return [self.text or PATH]
        return list(dict.fromkeys([*self.features, *filter(None, [self.text])]))


def is_table(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() not in SUFFIXES


@dataclass
class Files:
    """Reads tables and queries.

    Attributes:
        id: A column that names each row.
        skipped: The files in folders that were passed over.
    """

    layout: Layout
    reading: Reading
    id: str | None = None
    skipped: list[Path] = field(default_factory=list)

    def table(self, path: Path, required: Sequence[str]) -> RawTable:
        if not is_table(path):
            raise InputError(f"{path} is not a table. It should have the columns {', '.join(required)}.")
        table = read_table(path, required, self.reading)
        return _unguarded(table) if table.has(REASON) else table

    def decide(self, table: RawTable) -> None:
        """Take the table to hold features, unless it has a column of paths. A measurement may be called `path` too."""
        folder, cells = Path(str(table.source)).parent, table.texts(PATH)[:100] if table.has(PATH) else []
        files = (file_and_page(_located(Path(cell[:255]), folder))[0] for cell in cells)
        if not any(file.suffix.lower() in SUFFIXES or os.path.isfile(file) for file in files):
            self.layout.features = []

    def query_table(self, path: Path, columns: Sequence[str]) -> RawTable:
        return self.table(path, [*columns, *filter(None, [self.id])])

    def queries(
        self, path: Path, classes: Collection[str], values_of: Callable[[RawTable], Any]
    ) -> tuple[Iterator[Entry], int]:
        """The queries, and their number. They are labelled by a column, or by subfolders named as classes."""
        if self.layout.kind != "image" or is_table(path):
            table = self.query_table(path, self.layout.input_columns)
            labels = table.texts(self.layout.label) if table.has(self.layout.label) else None
            inputs = values_of(table) if self.layout.kind == "features" else self.cells(table)
            entries = list(self.entries(table, inputs, labels, table.texts(self.id) if self.id else None))
            return iter(entries), len(entries)
        if not path.is_dir():
            return (Entry(page, str(page)) for page in pages_of(path)), len(pages_of(path))
        if not (count := sum(len(pages_of(file)) for file in image_files(path, self.skipped))):
            raise InputError(f"There are no images under {path}.")
        labelled = {composed(folder.name) for folder in visible(path, "*/")} & set(map(composed, classes))

        def entry(page: Path) -> Entry:
            folder, *rest = page.relative_to(path).parts
            return Entry(page, str(page), folder if labelled and rest else None)

        return (entry(page) for file in image_files(path) for page in pages_of(file)), count

    def entries(
        self, table: RawTable, inputs: Any, labels: list[Any] | None, ids: list[str] | None = None
    ) -> Iterator[Entry]:
        nothing = [None] * len(table)
        rows = zip(inputs, table.rows.tolist(), labels or nothing, ids or nothing, strict=True)
        for place, (x, row, label, id) in enumerate(rows):
            label = None if label == "" else label
            if isinstance(x, Path):
                yield from (Entry(page, str(page), label, id, (table, place)) for page in pages_of(x))
            else:
                yield Entry(x, row, label, id, (table, place))

    def cells(self, table: RawTable) -> list[Any]:
        """Each row's text, or its image's path."""
        cells, folder = table.texts(self.layout.text or PATH), Path(str(table.source)).parent
        return cells if self.layout.text else [_located(Path(cell).expanduser(), folder) for cell in cells]


def _unguarded(table: RawTable) -> RawTable:
    """A table that `suggest` or the report wrote, less the `'` that kept a spreadsheet from running a cell."""

    def unguarded(column: Any) -> Any:
        if pa.types.is_struct(column.type) and column.type.get_field_index("number") >= 0:
            text, number = (pc.struct_field(column, name) for name in ["text", "number"])
            return pc.make_struct(unguarded(text), number, field_names=["text", "number"])
        return pc.replace_substring_regex(column, r"^'(\s*[=+\-@]|[\t\r])", r"\1") if is_text(column) else column

    return replace(table, columns=list(map(unguarded, table.columns)))


def _located(path: Path, folder: Path) -> Path:
    """Beside its table, or else from the working folder, as `predict` writes it."""
    beside = folder / path
    return beside if file_and_page(beside)[0].exists() or not file_and_page(path)[0].exists() else path
