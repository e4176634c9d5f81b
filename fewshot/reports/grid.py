"""A paper's table: methods down, data sets and episode shapes across."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from datamodules import InputError
from fewshot.reports.comparison import Entry, rank
from fewshot.reports.results import Result, in_percent, task_name
from fewshot.reports.tabulate import Bold, Heading, Row


class Column(NamedTuple):
    data: str
    task: str


@dataclass
class Cell:
    """One configuration's score in one column.

    Attributes:
        results: One for each of the entry's names.
        best: Whether it leads, or is not significantly behind, among the inductive or the transductive ones.
    """

    column: Column
    entry: Entry
    results: list[Result]
    rank: int
    best: bool
    label: str = ""

    @property
    def transductive(self) -> bool:
        return self.results[0]["transductive"]

    @property
    def scale(self) -> int:
        return 100 if in_percent(self.results[0], self.entry.metric) else 1

    def __str__(self) -> str:
        mean, half = (self.scale * value for value in self.entry.score.values())
        return f"{mean:.2f} ± {half:.2f}" if self.scale > 1 else f"{mean:.4g} ± {half:.2g}"


def cells_of(results: Mapping[str, Result], chosen: Mapping[str, str], metric: str | None) -> list[Cell]:
    """Ranked within each column, and never across. Both mappings are keyed by path; `chosen` has the user's names."""
    groups: dict[tuple[Column, bool], dict[str, Result]] = defaultdict(dict)
    titles = _titles(results)
    for path, result in results.items():
        groups[Column(titles[result["data"]["fingerprint"]], task_name(result)), result["transductive"]][path] = result
    cells = []
    for (column, _), group in groups.items():
        entries = rank(group, metric)
        for place, entry in enumerate(entries):
            cells.append(Cell(column, entry, [group[name] for name in entry.names], place, entry.ties_with(entries[0])))
    _label(cells, chosen)
    order = {path: i for i, path in enumerate(results)}
    return sorted(cells, key=lambda cell: order[cell.entry.names[0]])


def _titles(results: Mapping[str, Result]) -> dict[str, str]:
    """What to call each data set, by its fingerprint. Under one title, the contents must be the same."""
    first: dict[str, str] = {}
    for path, result in results.items():
        first.setdefault(result["data"]["fingerprint"], path)
    long = {key: results[path]["data"]["source"] or results[path]["data"]["name"] for key, path in first.items()}
    for a, b in combinations(long, 2):
        if long[a] == long[b]:
            raise InputError(
                f"{first[a]} and {first[b]} have different protocols, and cannot be ranked: both are of {long[a]}, "
                f"but their data (fingerprint) is {a} and {b}. Test them on the same inputs, with the same options."
            )
    short = {key: title.rpartition("/")[2] for key, title in long.items()}
    return short if len(set(short.values())) == len(short) else long


def _label(cells: list[Cell], chosen: Mapping[str, str]) -> None:
    """The user's name or the method's, made longer only where two cells of a column would share it."""

    def label(cell: Cell, detail: int) -> str:
        path, method = cell.entry.names[0], cell.entry.method
        run = Path(path).parent.parent if Path(path).parent.name == "results" else Path(path)
        name = next((chosen[path] for path in cell.entry.names if path in chosen), None)
        if name:
            return (name, f"{name}, {method}", f"{name} ({path})")[detail]
        return (method, f"{method} ({run.name})", f"{method} ({path})")[detail]

    unsettled = cells
    for detail in range(3):
        for cell in unsettled:
            cell.label = label(cell, detail)
        counts = Counter((cell.label, cell.column) for cell in cells)
        shared = {label for (label, _), count in counts.items() if count > 1}
        unsettled = [cell for cell in cells if cell.label in shared]


def columns_of(cells: list[Cell]) -> list[Column]:
    """Data sets in the order given, and each one's tasks from the smallest."""
    sources = list(dict.fromkeys(cell.column.data for cell in cells))

    def place(cell: Cell) -> tuple[object, ...]:
        result = cell.results[0]
        sizes = (n if isinstance(n, list) else [n or 0] for n in (result["ways"], result["shots"]))
        return sources.index(cell.column.data), result["query_imbalance"] or 0, *sizes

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
            lines[cell.label][cell.column] = Bold(cell) if cell.best else str(cell)
        rows += [[label, *(line.get(column, "") for column in columns)] for label, line in lines.items()]
    return ["Method", *(f"{column.data}\n{column.task}" for column in columns)], rows


def caption(cells: list[Cell]) -> str:
    metrics = dict.fromkeys(cell.entry.metric + " (%)" * (cell.scale > 1) for cell in cells)
    seeds = sorted({len(cell.entry.scores) for cell in cells})
    return (
        f"Mean {' or '.join(metrics)} of {' or '.join(map(str, seeds))} seed(s), with 95% intervals over episodes. "
        "Bold: the best, and whatever is not significantly worse."
    )
