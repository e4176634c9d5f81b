"""The encoder of a table's rows, whether they come from a file, a frame or a matrix."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from sklearn.utils import check_array
from torch import Tensor

from datamodules import InputError
from datamodules.errors import require_at_most
from datamodules.tables.cells import Values
from datamodules.tables.format import TableFormat
from datamodules.tables.identifiers import judged_by_queries, lie_beyond, never_repeats
from datamodules.tables.raw import MAX_COLUMNS, RawTable, Reading
from datamodules.tables.schema import SETTLE, Declared, describe, fit_format, known_values
from fewshot.serving.choosing import choose, trial_rows
from fewshot.serving.copies import Copies
from fewshot.serving.encoders import Encoder
from fewshot.serving.head import Calibration, Head

_FEWEST_IN_AN_EMBEDDING, _UNLIKE_SCALES = 32, 10
_MOST_CHANGED, _QUERIES_TRIED = 0.1, 2000


def table_of(matrix: Values, names: Sequence[str] = ()) -> RawTable:
    """A matrix's columns, under these names or else under their positions."""
    require_at_most(MAX_COLUMNS, columns=matrix.shape[1])
    columns = [pa.chunked_array([column]) for column in np.ascontiguousarray(matrix.T)]
    names = list(names or map(str, range(len(columns))))
    return RawTable("The matrix", names, columns, np.arange(1, len(matrix) + 1), Reading())


def rows_of(X: Any, reading: Reading) -> RawTable | Values:
    """A frame as a table, and anything else, or a frame of numbers whose columns have no names, as a matrix."""
    if isinstance(X, RawTable):
        return X
    if hasattr(X, "columns") and not (hasattr(X, "iloc") and _is_bare(X)):
        return RawTable.from_frame(X, reading)
    return check_array(X, dtype=np.float64, ensure_all_finite="allow-nan", input_name="X", estimator="fewshot")


def _is_bare(frame: Any) -> bool:
    return frame.columns.tolist() == list(range(frame.shape[1])) and all(x.kind in "biuf" for x in frame.dtypes)


class RowEncoder(Encoder):
    """A `TableFormat`, whose scaling gives a row a mean squared length of about 1.

    Args:
        format: Its record.
        names: The columns that it was fitted on, in their order, which a matrix must follow.
        embedding: Whether the columns are an embedding's, and no measurements.
    """

    kind = "features"

    def __init__(self, format: dict[str, Any], names: Sequence[str], embedding: bool = False) -> None:
        self.format, self.names = TableFormat.from_record(format), list(names)
        self._embedding = embedding

    @classmethod
    def fitted(
        cls, table: RawTable, declared: Declared, labels: Any, queries: RawTable | None, targets: Values | None = None
    ) -> tuple[Self, Values]:
        """The encoder of a support table, with each column on its own scale, and that table's values."""
        format, values = fit_format(
            table, TableFormat([], table.label), declared, np.arange(len(table)), labels, queries, targets=targets
        )
        if not queries and (names := [x for x in format.features if format.column(x).suspicion == "ordering"]):
            warnings.warn(
                f"Sorting the rows by {' or '.join(map(repr, names[:5]))} sorts them by class. {SETTLE}", stacklevel=1
            )
        counting = max(1, sum(format.deviation[start] < np.inf for start in format.starts.values()))
        encoder = cls({"features": []}, [name for name in table.names if name != table.label])
        encoder.format = replace(format, deviation=(np.array(format.deviation) * counting**0.5).tolist())
        return encoder, values

    def consider_one_scale(self, values: Values, y: Tensor | None, always: bool) -> None:
        """Put all columns on one scale if they are an embedding's, whose relative sizes mean something."""
        own, deviation = self.format, np.array(self.format.deviation)
        counting = np.isfinite(deviation)
        if not (always or counting.sum() >= _FEWEST_IN_AN_EMBEDDING) or not counting.any():
            return
        common = np.where(counting, np.sqrt(np.mean(deviation[counting] ** 2)), np.inf)
        formats = {"own": own, "common": replace(own, deviation=common.tolist())}
        alike = deviation[counting].max() < _UNLIKE_SCALES * np.median(deviation[counting])
        order = ["common", "own"] if alike or always else ["own", "common"]
        if not always and y is not None and len(rows := trial_rows(y)):
            sample = torch.from_numpy(values[rows])
            order = [choose({name: formats[name].scaled(sample) for name in order}, y[rows]).name]
        self.format, self._embedding = formats[order[0]], order[0] == "common"

    @property
    def has_columns(self) -> bool:  # type: ignore[override]
        return not self._embedding

    @property
    def columns(self) -> list[str]:
        """Those that a table of queries needs."""
        return self.format.features

    def record(self) -> dict[str, Any]:
        return {"format": self.format.record(), "names": self.names, "embedding": self._embedding}

    def remarks(self) -> list[str]:
        return [describe(self.format)]

    def values(self, rows: RawTable | Values, estimator: str = "Classifier") -> tuple[Values, RawTable | None]:
        """The inputs in their own units, and the table that they came from unless a matrix holds them already."""
        format = self.format
        if isinstance(rows, np.ndarray):
            width, plain = rows.shape[1], self.names == format.inputs and not format.columns
            if width == len(format.inputs) and (plain or width != len(self.names)):
                return rows, None
            if width != len(self.names):
                expected = len(self.names)
                raise InputError(f"X has {width} features, but {estimator} is expecting {expected} features as input.")
            rows = table_of(rows, self.names)
        format.note_surprises(rows, values := format.encoded(rows))
        return values, rows

    def require_no_identifier(
        self, table: RawTable, values: Values, examples: int, labels_of: Callable[[Values], NDArray[Any]]
    ) -> None:
        """Stop where the queries contradict what the examples showed of a column, and the answer depends on it."""
        sample = values[:: 1 + len(values) // _QUERIES_TRIED]
        for name, column in self.format.columns.items():
            if column.suspicion == "telling" and table.has(name):
                if (
                    judged_by_queries(known_values(table, name, column), column.span, column.kind == "date")
                    != "identifier"
                ):
                    raise InputError(
                        f"{name!r} tells the classes apart, and its values look like a counter or a timestamp. But the "
                        f"queries' values lie among the examples', as a measurement's do. {SETTLE}"
                    )
            elif column.suspicion and (start := self.format.starts.get(name)) is not None:
                queries = values[~np.isnan(values[:, start]), start]
                if lie_beyond(queries, column.span, examples, column.suspicion):
                    evidence = "mostly lie beyond the examples', as new serial numbers or timestamps do"
                elif column.kind == "number" and (queries % 1 == 0).all() and never_repeats(queries):
                    evidence = "lie close together and never repeat, as a counter's do"
                else:
                    continue
                (blanked := sample.copy())[:, start] = np.nan
                if (changed := np.mean(labels_of(sample) != labels_of(blanked))) > _MOST_CHANGED:
                    raise InputError(
                        f"The queries' values of {name!r} {evidence}, and {changed:.0%} of the labels depend on it. "
                        + SETTLE
                    )

    def head(self, x: Tensor, y: Tensor, calibration: Calibration | None = None, copies: Copies | None = None) -> Head:
        return Head(x, y, calibration, copies, None if self._embedding else self.kind)

    def identity(self, item: Values) -> bytes:
        return item.tobytes()

    def features(self, items: Sequence[Any]) -> Tensor:
        return self.format.scaled(torch.from_numpy(np.array(items, np.float64)))

    def exported(self) -> tuple[dict[str, Any], Callable[[Tensor], Tensor]]:
        return self.format.record(), Tensor.double
