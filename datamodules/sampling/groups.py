"""Tasks that are groups of a table's rows, such as a site's or a patient's."""

import warnings
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from datamodules.errors import InputError
from datamodules.sampling.classes import GroupTasks
from datamodules.storage.items import Ids
from datamodules.storage.names import respelling
from datamodules.tables.cells import Cells, category
from datamodules.tables.raw import RawTable

MOST_SHARED_LABELS = 1000


def answered_rows(table: RawTable, target: str, groups: dict[str, Ids], is_label: bool = False) -> dict[str, Ids]:
    """Each group's rows, less those that have no target. A label is missing only if it is empty: `None` may be one."""
    missing = (np.array(table.texts(target)) if is_label else Cells(table, [target]).categories()[0]) == ""
    if missing.all():
        raise InputError(f"{table.source} has no value in the column {target!r}.")
    if missing.any():
        where = table.where(target, missing.argmax())
        warnings.warn(f"{where} is empty. Left out {missing.sum():,} such row(s).", stacklevel=1)
    return {name: rows[~missing[rows]] for name, rows in groups.items() if not missing[rows].all()}


def shared_labels(table: RawTable, label: str, exact: bool) -> list[str]:
    """The distinct labels of a column in which some cells may be empty."""
    names = sorted(set(filter(None, table.texts(label))))
    if not exact and (pair := respelling(names)):
        raise InputError(
            f"{table.source} has the labels {pair[0]!r} and {pair[1]!r}. Spell them alike or, if they do differ, "
            "train with --data.exact_labels true."
        )
    if not 2 <= len(names) <= min(MOST_SHARED_LABELS, len(table) // 2):
        raise InputError(
            f"The column {label!r} has {len(names):,} different value(s) in {len(table):,} rows. Labels that tasks "
            f"share must recur, and number 2 to {MOST_SHARED_LABELS:,}. For a measurement, use --data.target."
        )
    return names


def class_numbers(table: RawTable, label: str, classes: Sequence[str]) -> Ids:
    """Each row's place in `classes`. An empty cell gets 0, and is for the caller to leave out."""
    places = {category(name): i for i, name in enumerate(classes) if category(name)}
    places |= {name: i for i, name in enumerate(classes)}
    cells = table.texts(label)
    for cell in dict.fromkeys(cells):
        if places.setdefault(cell, places.get(category(cell) or cell, -1) if cell else 0) < 0:
            known = ", ".join(classes[:20])
            raise InputError(f"{table.where(label, cells.index(cell))} has {cell!r}. The run's labels are: {known}.")
    return np.array([places[cell] for cell in cells], np.int64)


class LabelledGroups(GroupTasks):
    """The last column of an item is the number of its label."""

    def pair(self, items: Tensor) -> tuple[Tensor, Tensor]:
        return items[..., :-1], items[..., -1].long()


class RegressionTasks(GroupTasks):
    """The last column of an item is its target."""

    def pair(self, items: Tensor) -> tuple[Tensor, Tensor]:
        return items[..., :-1], items[..., -1:]
