"""Fitting a `TableFormat`: what each column holds, which are features, and how they are scaled."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from datamodules.errors import InputError, option, require_at_most
from datamodules.storage.items import Ids
from datamodules.tables import identifiers
from datamodules.tables.cells import Cells, Values, blocks, category
from datamodules.tables.format import MOST_CATEGORIES, NUMBER, PERIODS, Column, TableFormat, parse, refuse_footnote
from datamodules.tables.raw import MAX_CELLS, RawTable

SETTLE = f"If it is an identifier, name it in {option('ignore')}. If it is a measurement, name it in --keep."
_ISSUED = "its values look like a counter, a serial number or a timestamp"
_CODE = "it numbers the classes"
_NO_FEATURE = "Name a measurement in --keep and a column of texts in --text, and call a column of images 'path'."
_COLUMNS_LISTED = 40


@dataclass(frozen=True)
class Declared:
    """What the user has said of the columns.

    Attributes:
        features: The only columns to use. They are taken as measurements or categories, whatever their values.
        categories: Columns whose numbers are only names.
        ignore: Columns that are no features.
        keep: Columns to use even if they look like identifiers.
    """

    features: Sequence[str] | None = None
    categories: Sequence[str] | None = None
    ignore: Sequence[str] | None = None
    keep: Sequence[str] | None = None


def fit_format(
    table: RawTable,
    start: TableFormat,
    declared: Declared,
    training: Ids,
    labels: Sequence[Any] | None,
    queries: RawTable | None = None,
    new_classes: bool = False,
    targets: Values | None = None,
) -> tuple[TableFormat, Values]:
    """Complete a format from the `training` rows, and encode the whole table.

    Args:
        start: Names the columns that hold the answers.
        labels: Each row's class, or `None` in regression.
        queries: The rows to be answered, which are only evidence of what is an identifier.
        new_classes: Whether other classes than these will be scored, for which a code of the label would be a leak.
        targets: In regression with no tasks, each row's. They show whether an evenly spaced column is a trend.
    """
    ignored, kept, stated = (
        {table.names[table.place(name)] for name in names or ()}
        for names in (declared.ignore, declared.keep, declared.categories)
    )
    answers = {table.names[table.place(name)] for name in (start.group, start.target, start.label) if name}
    if answers & {table.names[table.place(name)] for name in (*(declared.features or ()), *kept)} or ignored & kept:
        raise InputError("A column can be only one of the label, the task, the target, a feature and ignored.")
    left_out = dict.fromkeys(sorted(ignored - answers), "as asked")
    for name in set(table.names) - answers - kept - set(declared.features or ()):
        if not name or name.lower().startswith("unnamed: ") or name in table.index:
            left_out[name] = "it is a saved index"
    names = [name for name in declared.features or table.names if name not in answers and name not in left_out]
    refuse_footnote(table, every := [*names, start.target] if start.target else names)
    columns = _kinds(table, every, stated, start.target)
    parsed = parse(table, columns)
    classes = None if labels is None else np.unique(labels, return_inverse=True)[1]
    once = _distinct_rows(list(parsed.values()))  # A row that was pasted twice must not hide that an id is unique.
    for name in names:
        columns[name] = _described(columns[name], parsed[name][training])
        if not (declared.features or name in kept or name in stated):
            columns[name], reason = _judged(name, columns[name], parsed[name], once, classes, labels)
            if (
                reason == _ISSUED
                and targets is not None
                and identifiers.is_trend(parsed[name], targets, len(names) == 1)
            ):
                columns[name], reason = replace(columns[name], suspicion="", span=[]), ""
            if queries and columns[name].suspicion:
                columns[name], reason = _judged_again(name, columns[name], reason, parsed[name][once], queries)
            if reason := _CODE if new_classes and columns[name].suspicion == "code" else reason:
                left_out[name] = reason
    features = [name for name in names if name not in left_out]
    reasons = ", ".join(f"{name!r} ({left_out[name]})" for name in names if name in left_out)[:1000]
    if not features:
        raise InputError(
            f"{table.source} has no column to use as a feature. Left out: {reasons or 'none'}. {_NO_FEATURE}"
        )
    if reasons:
        warnings.warn(f"Not used as features: {reasons}. To use one, name it in {option('keep')}.", stacklevel=1)
    columns = {name: column for name, column in columns.items() if column != NUMBER}
    format = replace(start, features=features, columns=columns, left_out=left_out)
    require_at_most(MAX_CELLS, cells=len(table.rows) * len(format.inputs))
    values = format.assembled(parsed, [*features, start.target] if start.target else features)
    return _with_scaling(format, values[training], None if classes is None else classes[training]), values


def _judged_again(name: str, column: Column, reason: str, values: Values, queries: RawTable) -> tuple[Column, str]:
    """A column under suspicion and the reason to leave it out, in the light of the queries."""
    new, is_date = known_values(queries, name, column), column.kind == "date"
    if not is_date and identifiers.continue_one_count(values[~np.isnan(values)], new):
        return replace(column, suspicion=""), _ISSUED
    if reason and identifiers.judged_by_queries(new, column.span, is_date) == "measured":
        return replace(column, suspicion="distinct"), ""
    return column, reason


def known_values(table: RawTable, name: str, column: Column) -> Values:
    """Those that are not missing, and none if the table lacks the column or holds something else in it."""
    with suppress(InputError):
        values = parse(table, {name: column})[name]
        return values[~np.isnan(values)]
    return np.empty(0)


def _kinds(table: RawTable, names: list[str], stated: set[str], target: str | None) -> dict[str, Column]:
    kinds = {}
    for name in names:
        type = table.column(name).type
        if name == target:
            kinds[name] = "number"
        elif pa.types.is_dictionary(type) or table.names[table.place(name)] in stated:
            kinds[name] = "category"
        elif pa.types.is_timestamp(type):
            kinds[name] = "date"
    for cells in blocks(table, [name for name in names if name not in kinds]):
        kinds |= dict(zip(cells.names, cells.kinds(), strict=True))
    columns = {name: Column(kinds[name]) for name in names}
    for cells in blocks(table, [name for name in names if kinds[name] == "number"]):
        columns |= {name: Column(unit=unit) for name, unit in zip(cells.names, cells.units(), strict=True) if unit}
    for name in (name for name in names if kinds[name] == "date"):
        days, day_first = (cells := Cells(table, [name])).days(table.reading.day_first)
        cells.require_one_century(days[~np.isnan(days)].tolist() or [0])
        columns[name] = Column("date", day_first=day_first)
    return columns


def _distinct_rows(columns: list[Any]) -> Ids:
    """All the rows but those that were pasted again. Rows of one column, or of a few values, repeat of themselves."""
    import pandas as pd

    keys = np.zeros(len(columns[0]) if columns else 0, np.uint64)
    for column in columns[:50]:
        keys = keys * np.uint64(31) + pd.util.hash_array(column)
    first = np.sort(np.unique(keys, return_index=True)[1])
    return first if len(columns) > 1 and 3 * len(first) >= len(keys) else np.arange(len(keys))


def _described(column: Column, seen: Any) -> Column:
    """The column, with what its training values show."""
    if column.kind == "category":
        counts = Counter(seen)
        return replace(column, parts=sorted(counts, key=lambda x: (-counts[x], x))[:MOST_CATEGORIES])
    known = seen[~np.isnan(seen)]
    if column.kind == "date" and len(known):
        # A period that the rows do not go round, or always meet at one point of, would only mislead.
        periods = [x for x, days in PERIODS.items() if np.ptp(known) >= days and np.ptp(known % days) > 1e-6]
        column = replace(column, parts=periods, span=[known.min().item(), known.max().item()])
    return replace(column, gaps=True) if len(known) < len(seen) else column


def _judged(name: str, column: Column, values: Any, rows: Ids, classes: Ids | None, labels: Any) -> tuple[Column, str]:
    """The column with any suspicion of it, and the reason to leave it out, if there is one."""
    rows = rows[values[rows] != "" if column.kind == "category" else ~np.isnan(values[rows])]
    if not len(rows):
        return column, "it is empty"
    values, own = values[rows], None if classes is None else classes[rows]
    if column.kind == "category":
        codes = np.unique(values, return_inverse=True)[1].astype(float)
        if codes.max() + 1 >= 0.9 * len(rows) > (1 if own is None else len(np.unique(own))):
            is_prose = np.mean([text.count(" ") for text in values[:100]]) >= 3
            return (
                column,
                "it holds texts, which --text reads" if is_prose else "nearly every row has a value of its own",
            )
        if own is not None and all(x == category(str(labels[i])) for x, i in zip(values, rows, strict=True)):
            return column, "it repeats the label"
        values = codes
    elif found := identifiers.suspicion(values, own, column.kind == "date"):
        column = replace(column, suspicion=found, span=[values.min().item(), values.max().item()])
        if found in identifiers.LEFT_OUT:
            return column, _ISSUED
    if own is not None and identifiers.one_for_each_class(values, own):
        warnings.warn(f"{name!r} alone tells the classes apart. If it restates the label, leave it out.", stacklevel=1)
    return column, ""


def _with_scaling(format: TableFormat, rows: Values, classes: Ids | None) -> TableFormat:
    from sklearn.preprocessing import StandardScaler

    with warnings.catch_warnings(action="ignore"):
        scaler = StandardScaler().fit(rows)
    # Flags and waves stay as they are. Standardised, a rare category would outweigh everything else.
    measured = np.zeros(rows.shape[1], bool)
    measured[[start for name, start in format.starts.items() if format.column(name).kind != "category"]] = True
    lowest, highest = np.fmin.reduce(rows), np.fmax.reduce(rows)
    two_valued = ((rows == lowest) | (rows == highest) | np.isnan(rows)).all(0)  # A flag, whatever its two numbers.
    deviation = np.where(highest > lowest, np.where(two_valued, (highest - lowest) / 2, scaler.scale_), np.inf)
    if format.target:
        measured[-1], deviation[-1] = True, np.nan_to_num(scaler.scale_[-1], nan=1)
    for name, start in format.starts.items():
        # Later dates would pull every query the same way, so a trend counts only if the classes have one.
        if (
            format.column(name).kind == "date"
            and classes is not None
            and not identifiers.classes_differ(rows[:, start], classes)
        ):
            deviation[start] = np.inf
    mean, deviation = np.where(measured, np.nan_to_num(scaler.mean_), 0), np.where(measured, deviation, 1)
    return replace(format, mean=mean.tolist(), deviation=deviation.tolist())


def describe(format: TableFormat) -> str:
    """The schema, for people: each column, its kind, and why any was left out."""
    uses = {}
    for name, start in format.starts.items():
        column = format.column(name)
        uses[name] = f"category, {len(column.parts)} value(s)" if column.kind == "category" else column.kind
        if column.kind != "category":
            notes = [column.unit and f"in {column.unit}", column.gaps and "with missing values"]
            notes += [f"with the time of {period}" for period in column.parts]
            if format.deviation[start] == np.inf:
                notes.append("no trend" if column.kind == "date" else "constant, so it does not count")
            uses[name] = ", ".join([column.kind, *(note for note in notes if isinstance(note, str) and note)])
    uses |= {name or "(no name)": f"left out: {reason}" for name, reason in format.left_out.items()}
    if len(uses) > _COLUMNS_LISTED:
        alike = defaultdict(list)
        for name, use in uses.items():
            alike[use].append(name)
        more = {use: f" and {len(names) - 5:,} more" if len(names) > 5 else "" for use, names in alike.items()}
        uses = {", ".join(names[:5]) + more[use]: use for use, names in alike.items()}
    width = min(60, max(map(len, uses)))
    return "\n".join(["Columns:", *(f"  {name:<{width}}  {use}" for name, use in uses.items())])
