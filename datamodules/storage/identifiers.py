"""Finding the columns that name a row, rather than describe it. In a sorted table they give the answer away."""

import re
import warnings

import numpy as np

from datamodules.storage.cells import Cells, Values
from datamodules.storage.items import Ids
from datamodules.storage.names import folded

_NAME = re.compile(r"(?i:(^|[\W_])(id|uuid|guid)$|^id[\W_]|^(index|idx|key|row|#|no\.?|nr\.?|serial)$)|[a-z]I[dD]$")
_MAY_NUMBER_ROWS = re.compile(
    r"(?i)(^|[\W_])(sample|specimen|record|case|entry|obs|patient|subject|serial|no\.?|nr\.?|number)$"
)
_MAY_RESTATE = re.compile(r"(?i)code|label|class|target|index|(^|[\W_])(id|y)$")
# In fewer rows, a measurement could have any of these patterns by chance.
_FEWEST_ROWS = 12
_NEARLY_ALL = 0.9


def named_as_identifier(name: str) -> bool:
    return bool(_NAME.search(name))


def why_no_feature(column: Cells, values: Values | None, groups: Ids, label: str | None) -> str | None:
    """`values` are its numbers or dates. `groups` numbers the rows by their `label`, or else by their task."""
    if column.lowered.null_count == len(groups) if values is None else np.isnan(values).all():
        return "it is empty"
    if values is None:
        values = np.asarray(column.lowered.fill_null("").combine_chunks().dictionary_encode().indices, np.float64)
        if 2 * (values.max() + 1) > len(groups) and (len(groups) >= _FEWEST_ROWS or named_as_identifier(column.name)):
            return "most rows have a value of their own"
        return _restated(column, values, groups, label)
    if len(groups) < _FEWEST_ROWS:
        return None
    whole = column.holds() == "number" and (values[:100] % 1 == 0).all() and (values % 1 == 0).all()
    counts = (
        whole
        and np.ptp(values) >= _NEARLY_ALL * len(values) - 1
        and len(np.unique(values)) >= _NEARLY_ALL * len(values)
    )
    if counts and (_NEARLY_ALL * np.ptp(values) < len(values) or _MAY_NUMBER_ROWS.search(column.name)):
        return "it numbers the rows"
    steps = np.diff(values)
    ordered = ((steps >= 0).all() or (steps <= 0).all()) and np.count_nonzero(steps) > groups.max()
    if (counts or label) and ordered and np.count_nonzero(np.diff(groups)) == groups.max() > 0:
        return "it follows the order of the rows, which are sorted"
    return _restated(column, values, groups, label) if whole else None


def _restated(column: Cells, values: Values, groups: Ids, label: str | None) -> str | None:
    """A column with one value for each class may be a code for it, or a real trait such as the number of legs."""
    (of_group := np.empty(groups.max() + 1))[groups] = values
    one_each = (of_group[groups] == values).all() and 1 < len(np.unique(of_group)) == len(of_group)
    if not (label and one_each and 2 * groups.max() < len(groups)):
        return None
    if _MAY_RESTATE.search(column.name) or folded(label) in column.key:
        return "it is the label under another name"
    warnings.warn(
        f"{column.name!r} alone tells the classes apart. If it only restates the label, leave it out.", stacklevel=1
    )
    return None
