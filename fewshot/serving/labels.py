"""Labels and their shares, and refusing those that look like missing values, measurements or tags."""

import re
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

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
            raise InputError(f"The label {label!r} looks like several tags, which --tags takes. {_AS_WRITTEN}")
    bare = (re.sub(r"[\s$€£%]", "", label).replace(",", ".") for label in counts)
    if not all(numbers := [re.fullmatch(r"-?\d+(\.\d+)?", label) for label in bare]):
        return
    values = np.unique([float(number[0]) for number in numbers if number])
    fractions, singles = (values % 1).any(), [*counts.values()].count(1)
    scattered = of_rows and 2 * len(counts) > len(labels) and np.ptp(values) >= 1.2 * len(values)
    if len(counts) >= _FEWEST_MEASUREMENTS and (scattered or (fractions and singles)):
        raise InputError(
            f"The labels look like measurements, and not classes: {len(labels):,} examples have {len(counts):,} "
            f"different numbers, from {values[0]:g} to {values[-1]:g}. To predict a number, use --target. {_AS_WRITTEN}"
        )
    if len(values) > 2 and values[0] == -1 and values[1] >= 0:
        doubt = "The label -1 often marks an example that has no label. If so, leave those out."
        if values[-1] > 1:
            raise InputError(f"{doubt} {_AS_WRITTEN}")
        warnings.warn(f"{doubt} Here it is taken as a class.", stacklevel=1)


def indicator_of(y: Any) -> tuple[NDArray[np.bool_], NDArray[Any]] | None:
    """If `y` has a column for each of several tags: its flags, and the columns' names or positions."""
    columns, y = getattr(y, "columns", None), y.toarray() if hasattr(y, "toarray") else y
    rows = np.array(y, object) if isinstance(y, list) else np.asarray(y)
    if rows.ndim == 1 and len(rows) and isinstance(rows[0], list | set | tuple):
        raise InputError("Give tags as an indicator matrix, as scikit-learn's MultiLabelBinarizer makes it.")
    if rows.ndim != 2 or rows.shape[1] < 2:
        return None
    if not ((rows == 0) | (rows == 1)).all():
        raise InputError("Labels in several columns are tags, and each cell must be 0 or 1.")
    return rows.astype(bool), np.arange(rows.shape[1]) if columns is None else np.asarray(list(columns))


def log_priors(priors: Any, classes: NDArray[Any], y: Tensor) -> Tensor:
    """What to add to logits that take all classes as equally common. Classes that a mapping omits share the rest."""
    if isinstance(priors, str) and priors in ("equal", "support"):
        # Half an example of each keeps a class that is known only by its name possible.
        counts = y.bincount(minlength=len(classes)).double().clamp_min(0.5)
        return counts.log() if priors == "support" else torch.zeros(len(classes), dtype=torch.float64)
    if not isinstance(priors, Mapping):
        raise InputError(f"priors must be equal, support, or each class's share, but is {priors!r}.")
    given, names = {str(name): share for name, share in priors.items()}, list(map(str, classes))
    if unknown := given.keys() - set(names):
        raise InputError(f"priors names {min(unknown)!r}, which is none of the classes: {', '.join(names[:20])}.")
    rest = (1 - sum(given.values())) / max(1, len(names) - len(given))
    if not all(0 < share < np.inf for share in given.values()) or (len(given) < len(names) and rest <= 0):
        raise InputError(
            "Each class needs a share above 0 in priors. Those that it leaves out share what remains of 1."
        )
    return torch.tensor([given.get(name, rest) for name in names], dtype=torch.float64).log()
