"""The fitted transformer from a table's columns to inputs. Checkpoints, classifiers and exports keep its record."""

import warnings
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules.errors import InputError
from datamodules.tables.cells import Cells, Values, blocks, category, decimal_mark
from datamodules.tables.identifiers import Suspicion
from datamodules.tables.raw import RawTable

MOST_CATEGORIES = 50
PERIODS = {"year": 365.2425, "week": 7.0, "day": 1.0}
_ROWS_IN_CACHE = 2048


@dataclass(frozen=True)
class Column:
    """What one column holds.

    Attributes:
        kind: `number`, `date`, `duration` or `category`.
        unit: A number's currency or percent sign.
        parts: A category's values, or the periods that a date has a sine and a cosine of.
        gaps: Whether training rows lacked a value, so that an input says when one is missing.
        day_first: The order of day and month in the training table.
        span: The lowest and the highest training value of a date, or of a column under `suspicion`.
    """

    kind: str = "number"
    unit: str = ""
    parts: list[str] = field(default_factory=list)
    gaps: bool = False
    day_first: bool | None = None
    span: list[float] = field(default_factory=list)
    suspicion: Suspicion = ""

    def inputs(self, name: str) -> list[str]:
        if self.kind == "category":
            return [f"{name}={part}" for part in self.parts]
        waves = [f"{name}:{wave} of {period}" for period in self.parts for wave in ("sin", "cos")]
        return [name, *waves, f"{name}:missing"] if self.gaps else [name, *waves]


NUMBER = Column()


def parse(table: RawTable, columns: dict[str, Column]) -> dict[str, Any]:
    """Each column's categories, or else its numbers or days since 1970 with NaN for a missing value."""
    parsed, named = (
        {},
        {kind: [x for x in columns if columns[x].kind == kind] for kind in ("number", "category", "date", "duration")},
    )
    decimal = decimal_mark(table, numeric := blocks(table, named["number"]))
    for cells in numeric:
        for name, values, unit in zip(cells.names, cells.numbers(decimal), cells.units(), strict=True):
            parsed[name], known = values, columns[name].unit
            if unit != known and ("%" in unit + known or (unit and known)) and not np.isnan(values).all():
                where = table.where(name, np.isnan(values).argmin())
                raise InputError(f"{where} has {unit or 'bare numbers'}, and training had {known or 'bare numbers'}.")
    for cells in blocks(table, named["category"]):
        parsed |= dict(zip(cells.names, cells.categories(), strict=True))
    parsed |= {name: Cells(table, [name]).seconds() for name in named["duration"]}
    for name in named["date"]:
        cells, column, stated = Cells(table, [name]), columns[name], table.reading.day_first
        parsed[name], _ = cells.days(column.day_first if stated is None else stated)
        if column.span:
            cells.require_one_century([*column.span, *parsed[name][~np.isnan(parsed[name])]])
    return parsed


@dataclass(frozen=True)
class TableFormat:
    """Which columns a learner reads, and the scaling that its training rows gave them.

    Attributes:
        group: The task column or, where there is none, the label column.
        target: The column to predict in regression, else `None`.
        mean: Of each of the `inputs`, followed by the target's.
        deviation: Likewise. It is infinite for an input that is not to count.
        columns: Those that are not simply numbers in every row.
        left_out: Why each of the other columns is no feature.
        label: The label column, where `group` names tasks that share their labels.
        classes: Those labels.
    """

    features: list[str]
    group: str = ""
    target: str | None = None
    mean: list[float] = field(default_factory=list)
    deviation: list[float] = field(default_factory=list)
    exact_labels: bool = False
    columns: dict[str, Column] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    label: str | None = None
    classes: list[str] = field(default_factory=list)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "TableFormat":
        given = {key: value for key, value in record.items() if key not in ("kind", "inputs")}
        given["columns"] = {name: Column(**x) for name, x in record.get("columns", {}).items()}
        return cls(**given)

    def record(self) -> dict[str, Any]:
        return {"kind": "table", **asdict(self), "inputs": self.inputs}

    def column(self, name: str) -> Column:
        return self.columns.get(name, NUMBER)

    @cached_property
    def inputs(self) -> list[str]:
        """What each input stands for."""
        return [part for name in self.features for part in self.column(name).inputs(name)]

    @cached_property
    def starts(self) -> dict[str, int]:
        """The position of each feature's first input."""
        widths = [len(self.column(name).inputs(name)) for name in self.features]
        return dict(zip(self.features, np.cumsum([0, *widths]).tolist(), strict=False))

    def encoded(self, table: RawTable, with_target: bool = False) -> Values:
        """The (rows, inputs) values in their own units, and then perhaps the target. NaN stands for a missing one."""
        names = [*self.features, self.target] if self.target and with_target else self.features
        refuse_footnote(table, names)
        return self.assembled(parse(table, {name: self.column(name) for name in names}), names)

    def assembled(self, parsed: dict[str, Any], names: Sequence[str]) -> Values:
        """The same, from columns that are parsed already."""
        inputs, flags = [], iter(self._one_hot(parsed))
        for name in names:
            if (column := self.column(name)).kind == "category":
                inputs += [next(flags) for _ in column.parts]
                continue
            angles = [2 * np.pi * parsed[name] / PERIODS[period] for period in column.parts]
            inputs += [parsed[name], *(wave(angle) for angle in angles for wave in (np.sin, np.cos))]
            inputs += [np.isnan(parsed[name])] if column.gaps else []
        values = np.empty((len(inputs[0]), len(inputs)))
        for start in range(0, len(values), _ROWS_IN_CACHE):
            rows = slice(start, start + _ROWS_IN_CACHE)
            values[rows] = np.array([x[rows] for x in inputs]).T
        return values

    def _one_hot(self, parsed: dict[str, Any]) -> Any:
        if not (names := [name for name in self.features if self.column(name).kind == "category"]):
            return []
        from sklearn.preprocessing import OneHotEncoder

        known = [list(map(category, self.columns[name].parts)) for name in names]
        encoder = OneHotEncoder(categories=known, handle_unknown="ignore", dtype=bool)
        cells = np.stack([parsed[name] for name in names], 1)
        return encoder.fit(cells[:1]).transform(cells).T.toarray()

    def scaled(self, values: Tensor) -> Tensor:
        """Standardise the inputs and, if it follows them, the target. A missing value becomes the mean."""
        mean, deviation = (values.new_tensor(x[: values.shape[1]]) for x in (self.mean, self.deviation))
        return torch.where(values.isnan(), 0, (values - mean) / deviation)

    def network_inputs(self, values: Values) -> Tensor:
        """`scaled` in float32, without a second copy of a large table."""
        scaled = torch.empty(values.shape, dtype=torch.float32)
        for part, rows in zip(
            scaled.split(_ROWS_IN_CACHE), torch.from_numpy(values).split(_ROWS_IN_CACHE), strict=True
        ):
            part.copy_(self.scaled(rows))
        return scaled

    def note_surprises(self, table: RawTable, values: Values) -> None:
        """Say where rows that are to be answered hold what no training row did."""
        notes = []
        for name, start in self.starts.items():
            column = self.column(name)
            if column.kind == "category" and len(column.parts) < MOST_CATEGORIES:
                odd = ~values[:, start : start + len(column.parts)].any(1)
                what = "a new category, which no example has, so it is ignored"
            else:
                odd, what = np.isnan(values[:, start]) & (not column.gaps), "no value, so the mean is taken"
            if odd.any():
                notes.append(f"{table.where(name, odd.argmax())} has {what} ({odd.sum():,} such cell(s)).")
        for note in notes[:10] + ([f"So do {len(notes) - 10:,} more columns."] if len(notes) > 10 else []):
            warnings.warn(note, stacklevel=1)


def refuse_footnote(table: RawTable, names: Sequence[str]) -> None:
    """A last row with only its first cell would pass for a row of missing values."""
    first_is_unused = table.header_row and len(table.names) > 2 and all(table.place(name) for name in names)
    if first_is_unused and all(
        column[-1].as_py() in ("", {"text": "", "number": None}) for column in table.columns[1:]
    ):
        raise InputError(f"{table.where(table.names[0], -1)} is alone in its row, like a footnote. Remove it.")
