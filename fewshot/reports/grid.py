"""A paper's table: methods down, data sets and episode shapes across."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

from datamodules import InputError
from fewshot.reports.comparison import Entry, rank
from fewshot.reports.differences import OF_THE_COLUMN, Facts, described, is_major, is_pretrained, telling_keys
from fewshot.reports.results import Result
from fewshot.reports.statistics import Interval, decimals
from fewshot.reports.tabulate import Bold, Heading, Row

PRETRAINED, UNFINISHED, SHORT = "†", "‡", "§"


class Column(NamedTuple):
    data: str
    task: str


@dataclass
class Cell:
    """One experiment's score in one column. It is `short` if another there has more episodes."""

    column: Column
    entry: Entry
    rank: int
    short: bool
    #: The decimals of its score, which are the same throughout a column.
    places: int = 0
    label: str = ""

    @property
    def transductive(self) -> bool:
        return self.entry.first.transductive

    @property
    def pretrained(self) -> bool:
        return is_pretrained(self.entry.first)

    @property
    def quantity(self) -> str:
        return f"{self.entry.metric} (%)" if self.scale() > 1 else self.entry.metric

    def scale(self, metric: str | None = None) -> int:
        return 100 if self.entry.first.in_percent(metric or self.entry.metric) else 1

    def interval(self, value: Interval | None, metric: str | None = None) -> str:
        if value is None:
            return ""
        mean, half = (self.scale(metric) * x for x in value)
        places = decimals(half, mean) if metric else self.places
        return f"{mean:.{places}f} ± {half:.{places}f}" if half == half else f"{mean:.{places}f}"

    def number(self, value: float | None) -> str:
        """With the digits of the score."""
        return "" if value is None else f"{self.scale() * value:.{self.places}f}"

    def marked_score(self, after: str = "") -> str:
        marks = {PRETRAINED: self.pretrained, UNFINISHED: not self.entry.finished, SHORT: self.short}
        text = self.interval(self.entry.score) + "".join(mark for mark, holds in marks.items() if holds)
        return Bold(text, after) if self.entry.best else text + after


def cells_of(results: Mapping[str, Result], names: Mapping[str, str], metric: str | None) -> list[Cell]:
    """Ranked within each column, and never across. Both mappings are keyed by path; `names` has the user's."""
    groups: dict[tuple[Column, bool], dict[str, Result]] = defaultdict(dict)
    titles = _titles(results)
    for path, result in results.items():
        groups[Column(titles[result.data.fingerprint], result.task_name), result.transductive][path] = result
    cells = []
    for (column, _), group in groups.items():
        entries = rank(group, names, metric)
        first, most = entries[0].first, max(entry.episodes for entry in entries)
        if len({result.queries for result in results.values()} - {None}) > 1 and first.queries:
            column = Column(column.data, f"{column.task}, {first.queries}-query")
        cells += [Cell(column, entry, place, entry.episodes < most) for place, entry in enumerate(entries)]
    for column in {cell.column for cell in cells}:
        own = [cell for cell in cells if cell.column == column]
        scores = ((cell.scale() * x for x in cell.entry.score) for cell in own if not cell.short)
        wanted = [decimals(half, mean) for mean, half in scores]
        for cell in own:  # The widest interval gets two digits, and the narrowest at least one.
            cell.places = max(min(wanted), max(wanted) - 1)
    _label(cells)
    order = {path: i for i, path in enumerate(results)}
    return sorted(cells, key=lambda cell: order[cell.entry.paths[0]])


def _titles(results: Mapping[str, Result]) -> dict[str, str]:
    """What to call each data set, by its fingerprint. Under one title, the contents must be the same."""
    first: dict[str, str] = {}
    for path, result in results.items():
        first.setdefault(result.data.fingerprint, path)
    long = {key: results[path].data.source or results[path].data.name for key, path in first.items()}
    for a, b in combinations(long, 2):
        if long[a] == long[b]:
            raise InputError(
                f"{first[a]} and {first[b]} have different protocols, and cannot be ranked: both are of {long[a]}, "
                f"but their data (fingerprint) is {a} and {b}. Their files, split or environment differ. Test them "
                "on the same inputs, or compare them apart."
            )
    short = {key: re.sub(r".*/|\.(csv|tsv|xlsx|parquet)$", "", title) for key, title in long.items()}
    return short if len(set(short.values())) == len(short) else long


def _label(cells: list[Cell]) -> None:
    """The user's name or else the method's, followed by what differs among the experiments that go by it."""
    namesakes = defaultdict(list)
    for cell in cells:
        namesakes[cell.entry.name or cell.entry.method].append(cell)
    for name, own in namesakes.items():
        networks = {cell.entry.facts.get("model.network") for cell in own}
        for data in {cell.column.data for cell in own}:
            here = [cell for cell in own if cell.column.data == data]
            keys = telling_keys(_compared_facts(here))
            keys = list(dict.fromkeys(["model.network", *keys])) if len(networks) > 1 else keys
            for cell in here:
                details = described(cell.entry.facts, keys)
                cell.label = f"{name} ({details})" if details else name
    counts = Counter((cell.label, cell.column, cell.transductive) for cell in cells)
    for cell in cells:
        if counts[cell.label, cell.column, cell.transductive] > 1:
            cell.label += f" ({cell.entry.paths[0]})"


def _compared_facts(cells: list[Cell]) -> list[Facts]:
    """In one column every difference counts. Across columns, a user's name joins all but the major ones."""
    columns = {cell.column for cell in cells}
    varying = {key for x in columns for key in telling_keys([cell.entry.facts for cell in cells if cell.column == x])}

    def counts(key: str) -> bool:
        return key in varying or (key not in OF_THE_COLUMN and (is_major(key) or not cells[0].entry.name))

    return [{key: value for key, value in cell.entry.facts.items() if counts(key)} for cell in cells]


def columns_of(cells: list[Cell]) -> list[Column]:
    """Data sets in the order given, and each one's tasks from the smallest."""
    sources = list(dict.fromkeys(cell.column.data for cell in cells))

    def place(cell: Cell) -> tuple[object, ...]:
        result = cell.entry.first
        sizes = (n if isinstance(n, list) else [n or 0] for n in (result.ways, result.shots))
        return sources.index(cell.column.data), result.query_imbalance or 0, *sizes

    return list(dict.fromkeys(cell.column for cell in sorted(cells, key=place)))


def table(cells: list[Cell]) -> tuple[Row, list[Row]]:
    """The header and the rows."""
    columns, kinds = columns_of(cells), sorted({cell.transductive for cell in cells})
    rows: list[Row] = []
    for transductive in kinds:
        if any(kinds):
            rows.append(Heading(["Transductive" if transductive else "Inductive"]))
        lines: dict[str, dict[Column, str]] = defaultdict(dict)
        for cell in (cell for cell in cells if cell.transductive == transductive):
            before = cell.number(cell.entry.before)
            lines[cell.label][cell.column] = cell.marked_score(before and f" ({before})")
        rows += [[label, *(line.get(column, "") for column in columns)] for label, line in lines.items()]
    return ["Method", *(f"{column.data}\n{column.task}" for column in columns)], rows
