"""A support set from any number of folders and tables, of which some rows may have no label yet."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.errors import InputError
from datamodules.storage.image_files import class_folders, pages_of, visible
from datamodules.storage.names import SPLIT_NAMES, folded, respelling
from datamodules.tables.format import NUMBER, parse
from datamodules.tables.raw import RawTable, joined
from fewshot.serving.estimator import REASON
from fewshot.serving.files import Entry, Files, is_table

#: Starts the reason of a row that replaces an earlier example. That example's label follows it.
CORRECTED = "corrected from "


@dataclass
class Examples:
    """The entries, each of whose `label` is a class, several tags or a number.

    Attributes:
        reasons: Why `suggest` chose each, or "".
        table: Their rows, if they are rows of features.
        remarks: What was passed over.
    """

    entries: list[Entry] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    table: RawTable | None = None
    remarks: list[str] = field(default_factory=list)

    @property
    def inputs(self) -> Any:
        return self.table or [entry.input for entry in self.entries]

    @property
    def labels(self) -> list[Any]:
        return [entry.label for entry in self.entries]

    @property
    def names(self) -> list[str] | None:
        """What to call rows of features. Texts and paths name themselves."""
        if not self.table:
            return None
        if not self.table.parts:
            return [f"row {entry.key}" for entry in self.entries]
        return [f"{entry.source[0].source}, row {entry.key}" for entry in self.entries if entry.source]

    def tags(self, separator: str, also: Sequence[str], exact: bool) -> tuple[list[str], np.ndarray]:
        """The tags, with those in `also`, and the indicator matrix. A cell of the separator alone has no tag."""
        own = [{tag.strip() for tag in label.split(separator)} - {""} for label in self.labels]
        tags = sorted(set(also).union(*own))
        if len(tags) < 2:
            raise InputError(
                f"Splitting the labels at {separator!r} gives {len(tags)} tag(s), and there must be two or more."
            )
        if not exact and (pair := respelling(tags)):
            raise InputError(f"The tags {pair[0]!r} and {pair[1]!r} differ only in their spelling. Spell them alike.")
        return tags, np.array([[tag in row for tag in tags] for row in own], bool).reshape(-1, len(tags))


def read_examples(files: Files, paths: Sequence[Path], undecided: bool) -> Examples:
    """`undecided` says that a table holds features unless it has a column of paths."""
    found, layout, tables = Examples(), files.layout, list[RawTable]()
    for path in paths:
        if layout.kind == "image" and not is_table(path) and not (layout.numbers or layout.tags):
            entries, reasons = (own := _of_folder(path, files)), [""] * len(own)
        else:
            table = files.table(path, [layout.label, *([] if undecided else layout.input_columns)])
            if undecided:
                files.decide(table)
            if not len(table := _answered(table, files, found.remarks)):
                continue
            entries = list(
                files.entries(
                    table, table.rows if layout.kind == "features" else files.cells(table), _labels(table, files)
                )
            )
            given = table.texts(REASON) if table.has(REASON) else [""] * len(table)
            reasons = [given[entry.source[1]] for entry in entries if entry.source]
            tables.append(table)
        undecided = False
        found.entries += entries
        found.reasons += reasons
    if layout.kind == "features" and tables:
        found.table = _one_table(tables, layout.label, found.remarks)
    corrects = any(reason.startswith(CORRECTED) for reason in found.reasons)
    return _corrected(found, layout.input_columns) if corrects else found


def _of_folder(folder: Path, files: Files) -> list[Entry]:
    folders = visible(folder, "*/")
    splits = [path for path in folders if path.name.lower() in SPLIT_NAMES]
    if len(splits) > 1 and (splits == folders or all(visible(path, "*/") for path in splits)):
        first = min(splits, key=lambda path: SPLIT_NAMES[path.name.lower()] != "train")
        raise InputError(
            f"{folder} holds splits ({', '.join(path.name for path in splits)}), and not classes. "
            f"Name one of them, such as --support {first}."
        )
    classes = class_folders(folder, skipped=files.skipped, fewest=1)
    return [Entry(page, str(page), name) for name in classes for file in classes[name] for page in pages_of(file)]


def _answered(table: RawTable, files: Files, remarks: list[str]) -> RawTable:
    label = files.layout.label
    if files.layout.numbers:
        answered = ~np.isnan(parse(table, {label: NUMBER})[label])
    else:
        answered = np.array(list(map(bool, table.texts(label))))
    if answered.all():
        return table
    advice = f" To say that no tag applies, write {files.layout.tags!r}." if files.layout.tags else ""
    remarks.append(f"Passed over {(~answered).sum():,} row(s) of {table.source} with an empty {label!r}.{advice}")
    return table.take(np.flatnonzero(answered))


def _labels(table: RawTable, files: Files) -> list[Any]:
    layout = files.layout
    if layout.numbers:
        table.require_no_totals()
        return parse(table, {layout.label: NUMBER})[layout.label].tolist()
    return table.texts(layout.label) if layout.tags else table.labels(layout.label, layout.exact_labels)


def _one_table(tables: list[RawTable], label: str, remarks: list[str]) -> RawTable:
    table = tables[0]
    if len(tables) > 1:
        every = {folded(name): name for part in reversed(tables) for name in part.names if name != REASON}
        if odd := [name for name in every.values() if not all(part.has(name) for part in tables)]:
            remarks.append(f"Not every support table has these columns, so they are not used: {', '.join(odd[:20])}")
        table = joined(tables, [name for name in table.names if name != REASON and name not in odd])
    return replace(table, label=table.names[table.place(label)])


def _corrected(found: Examples, columns: Sequence[str]) -> Examples:
    """Less the examples that a later row corrects. That row takes their reason."""
    if found.table:
        names = columns or [name for name in found.table.names if name not in (found.table.label, REASON, "")]
        keys: list[object] = list(zip(*map(found.table.texts, names), strict=True))
    else:
        keys = [x.resolve() if isinstance(x, Path) else " ".join(x.split()) for x in found.inputs]
    earlier: dict[object, list[int]] = {}
    for row, key in enumerate(keys):
        own, reason = earlier.setdefault(key, []), found.reasons[row]
        wrong = [other for other in own if f"{CORRECTED}{found.entries[other].label}" == reason]
        # Equal rows may be separate observations, and equal texts or paths are copies.
        for other in wrong[:1] if found.table else wrong:
            found.reasons[row] = found.reasons[other]
            own.remove(other)
        own.append(row)
    kept = sorted(row for rows in earlier.values() for row in rows)
    if len(kept) == len(keys):
        return found
    remarks = [*found.remarks, f"Corrections replace {len(keys) - len(kept):,} earlier example(s)."]
    table = found.table.take(np.array(kept)) if found.table else None
    return Examples([found.entries[row] for row in kept], [found.reasons[row] for row in kept], table, remarks)


def read_classes(path: Path, files: Files) -> dict[str, str]:
    """Each class's description, or "". A table has `name` and `description`, and any other file `name: description`."""
    if path.suffix.lower() in (".txt", ".md", ""):
        try:
            lines = path.read_text(files.reading.encoding).splitlines()
        except UnicodeError as error:
            raise InputError(
                f"{path} is not in the encoding {files.reading.encoding}. Give its own with --encoding."
            ) from error
        pairs = [line.replace("\t", ": ", 1).partition(": ")[::2] for line in lines if line.strip()]
    else:
        table = files.table(path, ["name"])
        descriptions = table.texts("description") if table.has("description") else [""] * len(table)
        pairs = list(zip(table.labels("name", True), descriptions, strict=True))
    classes = {name.strip(): description.strip() for name, description in pairs}
    if not classes or "" in classes or len(classes) < len(pairs):
        raise InputError(f"{path} must have one class on each line, and none twice. A description follows a colon.")
    return classes
