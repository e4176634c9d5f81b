"""Finding the columns that name a row, rather than describe it. In a sorted table they give the answer away."""

import re

import numpy as np
import pyarrow.compute as pc

from datamodules.storage.cells import Cells, Values
from datamodules.storage.items import Ids

_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid)$|^id[\W_]|^(index|idx|key|row|#|no\.?|nr\.?|serial)$)|[a-z]I[dD]$")
# In fewer rows, a measurement could have any of these patterns by chance.
_FEWEST_ROWS = 12


def named_as_identifier(name: str) -> bool:
    return bool(_NAME.search(name))


def why_no_feature(column: Cells, values: Values | None, groups: Ids, classifies: bool) -> str | None:
    """`values` are its numbers or dates, and `groups` numbers each row's class or task."""
    if (column.plain is None and column.lowered.null_count == len(groups)) or (
        values is not None and np.isnan(values).all()
    ):
        return "it is empty"
    may_name = named_as_identifier(column.name) or (values is None and len(groups) >= _FEWEST_ROWS)
    if may_name and 2 * pc.count_distinct(column.lowered).as_py() > len(groups):
        return "most rows have a value of their own"
    if values is None or len(groups) < _FEWEST_ROWS:
        return None
    steps, changes = np.diff(values), groups[1:] != groups[:-1]
    whole = column.holds() == "number" and (values[:100] % 1 == 0).all() and (values % 1 == 0).all()
    if whole and np.ptp(values) < 1.1 * len(values) and len(np.unique(values)) == len(values):
        return "it numbers the rows"
    sorted_by_group = changes.sum() == groups.max() > 0
    if (whole or classifies) and sorted_by_group and ((steps > 0).all() or (steps < 0).all()):
        return "it follows the order of the rows, which are sorted"
    if classifies and whole and 2 * groups.max() < len(groups):
        (of_group := np.empty(groups.max() + 1))[groups] = values
        if (of_group[groups] == values).all() and len(np.unique(of_group)) == len(of_group) > 2:
            return "it is the label under another name"
    return None
