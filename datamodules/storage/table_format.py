"""How a table's columns become a network's inputs. Training rows settle it, and checkpoints keep it."""

import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules.errors import InputError
from datamodules.storage.cells import Cells, Values, decimal_mark
from datamodules.storage.identifiers import named_as_identifier, why_no_feature
from datamodules.storage.items import Ids
from datamodules.storage.names import folded
from datamodules.storage.table_files import TableFile

MOST_CATEGORIES = 50
_PERIODS = {"year": 365.2425, "week": 7.0, "day": 1.0}


@dataclass(frozen=True)
class Column:
    """What one column holds.

    Attributes:
        kind: `number`, `date` or `category`.
        unit: A number's currency or percent sign.
        parts: A category's values, or the periods that a date has a sine and a cosine of.
        gaps: Whether training rows lacked a value, so that an input says when one is missing.
        day_first: The order of day and month in the training table.
    """

    kind: str = "number"
    unit: str = ""
    parts: list[str] = field(default_factory=list)
    gaps: bool = False
    day_first: bool | None = None

    def inputs(self, name: str) -> list[str]:
        if self.kind == "category":
            return [f"{name}={part}" for part in self.parts]
        waves = [f"{name}:{wave} of {period}" for period in self.parts for wave in ("sin", "cos")]
        return [name, *waves, *[f"{name}:missing"] * self.gaps]

    def values(self, cells: Cells, decimal: str, day_first: bool | None) -> Values:
        if self.kind == "date":
            return cells.days(self.day_first if day_first is None else day_first)
        values = cells.numbers(decimal)
        if cells.unit != self.unit and ("%" in cells.unit + self.unit or (cells.unit and self.unit)):
            cells.refuse(~np.isnan(values), f", but the training table had {self.unit or 'bare numbers'}. Spell it so.")
        return values

    def encoded(self, cells: Cells, decimal: str, day_first: bool | None) -> list[Any]:
        if self.kind == "category":
            names = _categories(cells)
            return [names == part for part in self.parts]
        values = self.values(cells, decimal, day_first)
        waves = [wave(2 * np.pi * values / _PERIODS[period]) for period in self.parts for wave in (np.sin, np.cos)]
        return [values, *waves, *([np.isnan(values)] if self.gaps else [])]


def _categories(cells: Cells) -> Any:
    """Each cell without regard to letter case, and empty where it is missing."""
    import pandas as pd

    codes = cells.lowered.fill_null("").combine_chunks().dictionary_encode()
    return pd.Categorical([folded(name).rstrip(".") for name in codes.dictionary.to_pylist()])[codes.indices.to_numpy()]


@dataclass(frozen=True)
class TableFormat:
    """Which columns a learner reads, and the scaling that its training rows gave them.

    Attributes:
        group: The label column or, in regression, the task column.
        target: The column to predict in regression, else `None`.
        mean: Of each of the `inputs`, followed by the target's.
        deviation: Likewise.
        columns: Those that do not hold bare numbers in every row.
    """

    features: list[str]
    group: str
    target: str | None
    mean: list[float]
    deviation: list[float]
    exact_labels: bool
    columns: dict[str, Column] = field(default_factory=dict)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "TableFormat":
        given = {key: value for key, value in record.items() if key not in ("kind", "inputs")}
        given["columns"] = {name: Column(**x) for name, x in record.get("columns", {}).items()}
        return cls(**given)

    def record(self) -> dict[str, Any]:
        return {"kind": "table", **asdict(self), "inputs": self.inputs}

    def _column(self, name: str) -> Column:
        return self.columns.get(name, Column())

    @property
    def inputs(self) -> list[str]:
        """What each of the network's inputs stands for."""
        return [part for name in self.features for part in self._column(name).inputs(name)]

    def encoded(self, table: TableFile, with_target: bool = False) -> Values:
        """The (rows, inputs) values in their own units, and then perhaps the target. NaN stands for a missing one."""
        names = [*self.features, *([self.target] if self.target and with_target else [])]
        _refuse_footnote(table, names)
        decimal = _decimal(table, [name for name in names if self._column(name).kind == "number"])
        parts = (self._column(name).encoded(table.column(name), decimal, table.reading.day_first) for name in names)
        columns = [x for part in parts for x in part]
        values = np.empty((len(table.rows), len(columns)))
        for rows in _blocks(len(values)):
            values[rows] = np.array([x[rows] for x in columns]).T
        return values

    def scaled(self, values: Values) -> Tensor:
        """Standardise the inputs and, if it follows them, the target. A missing value becomes the mean."""
        mean, deviation = (np.array(x[: values.shape[1]]) for x in (self.mean, self.deviation))
        scaled = torch.empty(values.shape, dtype=torch.float32)
        for rows in _blocks(len(values)):
            scaled[rows] = torch.from_numpy((values[rows] - mean) / deviation).nan_to_num_(0, np.inf, -np.inf)
        return scaled

    def note_surprises(self, table: TableFile, values: Values) -> None:
        """Say where rows that are to be answered hold what no training row did."""
        start = 0
        for name in self.features:
            column, cells = self._column(name), table.column(name)
            part = values[:, start : (start := start + len(column.inputs(name)))]
            unknown = column.kind == "category" and len(column.parts) < MOST_CATEGORIES
            if (odd := ~part.any(1) if unknown else np.isnan(part[:, 0]) & (not column.gaps)).any():
                what = "a new category, which counts as none" if unknown else "no value, so the mean is taken"
                warnings.warn(f"{cells.where(odd.argmax())} has {what} ({odd.sum():,} such cell(s)).", stacklevel=1)


def _refuse_footnote(table: TableFile, names: Sequence[str]) -> None:
    """It would pass for a row of gaps."""
    first, *others = table.columns
    if len(others) > 1 and first.key not in map(folded, names) and all(x.cells[-1].as_py() == "" for x in others):
        raise InputError(f"{table.path}, row {first.rows[-1]} has only its first cell, like a footnote. Remove it.")


def _blocks(rows: int) -> Iterator[slice]:
    """Few enough rows to stay in the processor's cache."""
    return (slice(start, start + 2048) for start in range(0, rows, 2048))


def answered_rows(table: TableFile, target: str | None, groups: dict[str, Ids]) -> dict[str, Ids]:
    """Each group's rows, less those that have no target."""
    if not target:
        return groups
    cells = table.column(target)
    missing = np.asarray(cells.lowered.is_null()) if cells.plain is None else np.isnan(cells.plain)
    if missing.all():
        raise InputError(f"{table.path} has no value in the column {target!r}.")
    if missing.any():
        warnings.warn(
            f"{cells.where(missing.argmax())} is empty. Left out {missing.sum():,} such row(s).", stacklevel=1
        )
    return {name: rows[~missing[rows]] for name, rows in groups.items() if not missing[rows].all()}


def _decimal(table: TableFile, names: Sequence[str]) -> str:
    return table.reading.decimal or decimal_mark([table.column(name) for name in names], table.separator)


def settle_format(
    table: TableFile,
    start: TableFormat,
    training: Ids,
    categories: Collection[str] = (),
    unused: Sequence[str | None] = (),
) -> tuple[TableFormat, Values]:
    """Complete a format from the `training` rows, and encode the whole table.

    Args:
        start: Names the answers. If it names no features, they are all columns that describe a row.
        categories: Columns whose numbers are only names.
        unused: Columns that are no features.
    """
    names = start.features or table.other_columns(start.group, start.target, *unused)
    stated = {table.column(name).key for name in categories}
    kinds = {
        name: "text" if folded(name) in stated or (named_as_identifier(name) and not start.features) else holds
        for name in names
        for holds in [table.column(name).holds()]
    } | ({start.target: "number"} if start.target else {})
    decimal = _decimal(table, [name for name, kind in kinds.items() if kind == "number"])
    groups = np.asarray(_categories(table.column(start.group)).codes, np.int64)
    columns, left_out = {}, []
    for name, kind in kinds.items():
        column, values = _described(cells := table.column(name), kind, training, decimal, table.reading.day_first)
        declared = start.features or name == start.target or folded(name) in stated
        if reason := not declared and why_no_feature(cells, values, groups, None if start.target else start.group):
            left_out.append(f"{name!r} ({reason})")
        else:
            columns[name] = replace(column, gaps=False) if name == start.target else column
    if not (features := [name for name in columns if name != start.target]):
        raise InputError(
            f"{table.path} has no column left to use as a feature. Left out: {', '.join(left_out) or 'none'}."
        )
    if left_out:
        warnings.warn(
            f"Not used as features: {', '.join(left_out)}. To use one, list it in --data.features (in `predict`, "
            "--features, or --text if it holds the texts).",
            stacklevel=1,
        )
    format = replace(start, features=features, columns={name: x for name, x in columns.items() if x != Column()})
    values = format.encoded(table, with_target=True)
    return _with_scaling(format, values, training), values


def _described(
    cells: Cells, kind: str, training: Ids, decimal: str, day_first: bool | None
) -> tuple[Column, Values | None]:
    if kind == "text":
        counts = Counter(_categories(cells)[training])
        return Column("category", parts=sorted(sorted(counts), key=lambda x: -counts[x])[:MOST_CATEGORIES]), None
    column = Column(unit=cells.unit) if kind == "number" else Column("date", day_first=cells.day_comes_first(day_first))
    values = column.values(cells, decimal, day_first)
    known = (seen := values[training])[~np.isnan(seen)]
    if kind == "date" and len(known):
        # A period that the rows do not go round, or always meet at one point of, would only mislead.
        periods = [x for x, days in _PERIODS.items() if np.ptp(known) >= days and np.ptp(known % days) > 1e-6]
        column = replace(column, parts=periods)
    return replace(column, gaps=len(known) < len(seen)), values


def _with_scaling(format: TableFormat, values: Values, training: Ids) -> TableFormat:
    rows = values[training]
    with warnings.catch_warnings(action="ignore"):
        mean, deviation = rows.mean(0), rows.std(0)
        if (gaps := np.isnan(mean)).any():
            mean[gaps], deviation[gaps] = np.nanmean(rows[:, gaps], 0), np.nanstd(rows[:, gaps], 0)
    # Standardised, a rare category would outweigh everything else.
    measured = np.array([x in format.features for x in format.inputs] + [True] * bool(format.target))
    varies = np.fmax.reduce(rows) > np.fmin.reduce(rows)
    mean, deviation = np.where(measured, np.nan_to_num(mean), 0), np.where(measured & varies, deviation, 1)
    return replace(format, mean=mean.tolist(), deviation=deviation.tolist())
