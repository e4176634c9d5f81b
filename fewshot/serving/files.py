"""Support sets and queries as users keep them: folders of images, or tables of paths, texts or features."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from datamodules.errors import InputError
from datamodules.storage.image_files import SUFFIXES, class_folders, file_and_page, image_files, pages_of, visible
from datamodules.storage.names import SPLIT_NAMES, composed
from datamodules.tables.files import read_table
from datamodules.tables.raw import RawTable, Reading

PATH = "path"


class Entry(NamedTuple):
    """One input, with the path or row number that stands for it in the output, and its label and id if it has them."""

    input: Any
    key: str | int
    label: str | None = None
    id: str | None = None


@dataclass
class Layout:
    """Which columns of a table hold what. With no `text` and no `features`, the inputs are images."""

    label: str = "label"
    text: str | None = None
    exact_labels: bool = False
    features: list[str] | None = None

    @property
    def kind(self) -> str:
        return "text" if self.text else "image" if self.features is None else "features"

    @property
    def input_columns(self) -> list[str]:
        return [self.text or PATH] if self.features is None else self.features


def is_table(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() not in SUFFIXES


@dataclass
class Files:
    """Reads support sets and queries.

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
        return read_table(path, required, self.reading)

    def support(self, path: Path, undecided: bool) -> tuple[list[Entry], RawTable | None]:
        """The examples and, where they are rows of features, their table.

        Args:
            undecided: Whether a table holds features unless it has a column of paths.
        """
        if self.layout.kind == "image" and not is_table(path):
            _refuse_split_tree(path)
            classes = class_folders(path, skipped=self.skipped)
            pages = ((page, name) for name in classes for file in classes[name] for page in pages_of(file))
            return [Entry(page, str(page), name) for page, name in pages], None
        table = self.table(path, [self.layout.label, *([] if undecided else self.layout.input_columns)])
        labels = table.labels(self.layout.label, self.layout.exact_labels)
        if undecided and not _holds_paths(table):
            self.layout.features = []
        if self.layout.kind != "features":
            return list(self._entries(table, self._cells(table), labels, None)), None
        table = replace(table, label=table.names[table.place(self.layout.label)])
        return list(self._entries(table, table.rows, labels, None)), table

    def query_table(self, path: Path, columns: Sequence[str]) -> RawTable:
        return self.table(path, [*columns, *filter(None, [self.id])])

    def queries(
        self, path: Path, classes: Collection[str], values_of: Callable[[RawTable], Any]
    ) -> tuple[Iterator[Entry], int]:
        """The queries, and their number. They are labelled by a column, or by subfolders named as classes."""
        if self.layout.kind != "image" or is_table(path):
            table = self.query_table(path, self.layout.input_columns)
            labels = table.texts(self.layout.label) if table.has(self.layout.label) else None
            inputs = values_of(table) if self.layout.kind == "features" else self._cells(table)
            entries = list(self._entries(table, inputs, labels, table.texts(self.id) if self.id else None))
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

    def _entries(
        self, table: RawTable, inputs: Any, labels: list[str] | None, ids: list[str] | None
    ) -> Iterator[Entry]:
        nothing = [None] * len(table)
        for x, row, label, id in zip(inputs, table.rows.tolist(), labels or nothing, ids or nothing, strict=True):
            if isinstance(x, Path):
                yield from (Entry(page, str(page), label or None, id) for page in pages_of(x))
            else:
                yield Entry(x, row, label or None, id)

    def _cells(self, table: RawTable) -> list[Any]:
        cells, folder = table.texts(self.layout.text or PATH), Path(str(table.source)).parent
        return cells if self.layout.text else [_located(Path(cell).expanduser(), folder) for cell in cells]


def _holds_paths(table: RawTable) -> bool:
    """A measurement or a category may be called `path` too."""
    if not table.has(PATH):
        return False
    folder = Path(str(table.source)).parent
    files = (file_and_page(_located(Path(cell[:255]), folder))[0] for cell in table.texts(PATH)[:100])
    return any(file.suffix.lower() in SUFFIXES or os.path.isfile(file) for file in files)


def _located(path: Path, folder: Path) -> Path:
    """Beside its table, or else from the working folder, as `predict` writes it."""
    beside = folder / path
    return beside if file_and_page(beside)[0].exists() or not file_and_page(path)[0].exists() else path


def _refuse_split_tree(folder: Path) -> None:
    folders = visible(folder, "*/")
    splits = [path for path in folders if path.name.lower() in SPLIT_NAMES]
    if len(splits) > 1 and (splits == folders or all(visible(path, "*/") for path in splits)):
        first = min(splits, key=lambda path: SPLIT_NAMES[path.name.lower()] != "train")
        raise InputError(
            f"{folder} holds splits ({', '.join(path.name for path in splits)}), and not classes. "
            f"Name one of them, such as --support {first}."
        )
