"""Support sets and queries as users keep them: folders of images, or tables of paths, texts or features."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from datamodules.errors import InputError
from datamodules.storage.image_files import SUFFIXES, class_folders, file_and_page, image_files, pages_of, visible
from datamodules.storage.names import SPLIT_NAMES, composed, folded

if TYPE_CHECKING:
    from datamodules.storage.table_files import TableFile

PATH = "path"


class Entry(NamedTuple):
    """One input, with the path or row number that stands for it in the output, and its label and id if it has them."""

    input: Any
    key: str | int
    label: str | None = None
    id: str | None = None


@dataclass
class Layout:
    """Which columns of a table hold what.

    Attributes:
        features: The record of a `TableFormat`. With neither this nor `text`, the inputs are images.
    """

    label: str = "label"
    text: str | None = None
    features: dict[str, Any] | None = None
    exact_labels: bool = False

    @property
    def kind(self) -> str:
        return "text" if self.text else "features" if self.features else "image"

    @property
    def input_columns(self) -> list[str]:
        return self.features["features"] if self.features else [self.text or PATH]


def is_table(path: Path) -> bool:
    return path.is_file() and path.suffix.lower() not in SUFFIXES


@dataclass
class Files:
    """Reads support sets and queries.

    Attributes:
        reading: The fields of a `Reading`.
        id: A column that names each row.
        features: The columns to settle a table's features from, if not all.
        categories: Those among them whose numbers are only names.
        skipped: The files in folders that were passed over.
    """

    layout: Layout
    reading: dict[str, Any] = field(default_factory=dict)
    id: str | None = None
    features: list[str] = field(default_factory=list)
    categories: list[str] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)

    def table(self, path: Path, required: Sequence[str]) -> "TableFile":
        from datamodules.storage.table_files import Reading, read_table

        if not is_table(path):
            raise InputError(f"{path} is not a table. It should have the columns {', '.join(required)}.")
        return read_table(path, required, Reading(**self.reading))

    def support(self, path: Path, undecided: bool) -> list[Entry]:
        """With `undecided`, a table that has no column of paths has its other columns settled as features."""
        if self.layout.kind == "image" and not is_table(path):
            _refuse_split_tree(path)
            classes = class_folders(path, skipped=self.skipped)
            return [Entry(page, str(page), name) for name in classes for x in classes[name] for page in pages_of(x)]
        table = self.table(path, [self.layout.label, *([] if undecided else self.layout.input_columns)])
        labels = table.column(self.layout.label).labels(self.layout.exact_labels)
        if undecided and (self.features or not table.has(PATH)):
            self.layout.features = self._settled(table)
        return list(self._entries(table, labels, None))

    def _settled(self, table: "TableFile") -> dict[str, Any]:
        from datamodules.storage.table_format import TableFormat, settle_format

        if folded(self.layout.label) in map(folded, self.features):
            raise InputError("The label cannot be a feature too.")
        start = TableFormat(self.features, self.layout.label, None, [], [], False)
        try:
            return settle_format(table, start, np.arange(len(table.rows)), self.categories, [self.id])[0].record()
        except InputError as error:
            raise InputError(f"{error} Name a column of texts with --text, and call one of images {PATH!r}.") from error

    def queries(self, path: Path, classes: Collection[str]) -> tuple[Iterator[Entry], int]:
        """The queries, and their number. They are labelled by a column, or by subfolders named as classes."""
        if self.layout.kind != "image" or is_table(path):
            table = self.table(path, [*self.layout.input_columns, *filter(None, [self.id])])
            labels = table.column(self.layout.label).texts() if table.has(self.layout.label) else None
            entries = list(self._entries(table, labels, table.column(self.id).texts() if self.id else None))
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

    def _entries(self, table: "TableFile", labels: list[str] | None, ids: list[str] | None) -> Iterator[Entry]:
        nothing = [None] * len(table.rows)
        for x, row, label, id in zip(
            self._inputs(table), table.rows.tolist(), labels or nothing, ids or nothing, strict=True
        ):
            if isinstance(x, Path):
                yield from (Entry(page, str(page), label or None, id) for page in pages_of(x))
            else:
                yield Entry(x, row, label or None, id)

    def _inputs(self, table: "TableFile") -> Any:
        if self.layout.features:
            from datamodules.storage.table_format import TableFormat

            format = TableFormat.from_record(self.layout.features)
            format.note_surprises(table, values := format.encoded(table))
            return values
        cells = table.column(self.layout.text or PATH).texts()
        return cells if self.layout.text else [_located(Path(cell).expanduser(), table.path.parent) for cell in cells]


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
