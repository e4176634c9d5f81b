"""Refusing labels that are more likely to be gaps, measurements or sets of tags than classes."""

import re
import warnings
from collections import Counter
from typing import Any

import numpy as np

from datamodules.errors import InputError
from datamodules.storage.names import respelling

_AS_WRITTEN = "If each label is a class as it stands, give --exact_labels (exact_labels=True in Python)."
_FEWEST_MEASUREMENTS = 10


def require_no_gaps(labels: Any) -> None:
    cells = np.array(labels, object) if isinstance(labels, list) else np.asarray(labels)
    for position, label in enumerate(cells.ravel().tolist() if cells.ndim else []):
        if not str(label).strip() or (not isinstance(label, str) and str(label) in ("None", "nan", "<NA>", "NaT")):
            raise InputError(f"Label {position + 1} is empty ({label!r}). Fill it in, or leave that example out.")


def require_classes(labels: list[Any], of_rows: bool) -> None:
    """`of_rows` says that they label a table's rows, where even whole numbers are often measurements."""
    counts = Counter(map(str, labels))
    if pair := respelling(counts):
        raise InputError(f"The labels {pair[0]!r} and {pair[1]!r} differ only in their spelling. {_AS_WRITTEN}")
    tags = {label: [tag.strip() for tag in re.split(r"[;|]|,(?![ \d])", label)] for label in counts}
    uses = Counter(tag for parts in tags.values() for tag in set(parts))
    for label, parts in tags.items():
        if len(parts) > 1 and any(uses[tag] > 1 for tag in parts):
            raise InputError(f"The label {label!r} looks like several tags, and an input has one class. {_AS_WRITTEN}")
    bare = (re.sub(r"[\s$€£%]", "", label).replace(",", ".") for label in counts)
    if not all(numbers := [re.fullmatch(r"-?\d+(\.\d+)?", label) for label in bare]):
        return
    values = np.unique([float(number[0]) for number in numbers if number])
    fractions, singles = (values % 1).any(), [*counts.values()].count(1)
    scattered = of_rows and 2 * len(counts) > len(labels) and np.ptp(values) >= 1.2 * len(values)
    if len(counts) >= _FEWEST_MEASUREMENTS and (scattered or (fractions and singles)):
        raise InputError(
            f"The labels look like measurements, and not classes: {len(labels):,} examples have {len(counts):,} "
            f"different numbers, from {values[0]:g} to {values[-1]:g}. {_AS_WRITTEN}"
        )
    if len(values) > 2 and values[0] == -1 and values[1] >= 0:
        doubt = "The label -1 often marks an example that has no label. If so, leave those out."
        if values[-1] > 1:
            raise InputError(f"{doubt} {_AS_WRITTEN}")
        warnings.warn(f"{doubt} Here it is taken as a class.", stacklevel=1)
