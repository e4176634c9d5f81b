"""Ranked results in full: one protocol's for people, and any number's for programs."""

from collections.abc import Mapping

from fewshot.reports.comparison import Entry
from fewshot.reports.grid import Cell
from fewshot.reports.results import in_percent
from fewshot.reports.tabulate import Bold, Row
from fewshot.training.scores import interval


def _ranked(cells: list[Cell]) -> list[Cell]:
    """Each column's from best to worst."""
    groups = list(dict.fromkeys((cell.column, cell.transductive) for cell in cells))
    return sorted(cells, key=lambda cell: (groups.index((cell.column, cell.transductive)), cell.rank))


def _others(entry: Entry) -> list[str]:
    return [name for name in entry.tables if name != entry.metric]


def table(cells: list[Cell], names: Mapping[str, str]) -> tuple[str, Row, list[Row]]:
    """The title, the header and the rows of one protocol. `names` has those that the user gave to paths."""
    top, first = cells[0].entry, cells[0].results[0]

    def number(value: float, metric: str) -> str:
        return f"{100 * value:.2f}" if in_percent(first, metric) else f"{value:.4g}"

    def shown(value: dict[str, float] | None, metric: str) -> str:
        return f"{number(value['mean'], metric)} ± {number(value['ci95'], metric)}" if value else ""

    def heading(metric: str) -> str:
        return {"loss": "Loss", "accuracy": "Accuracy"}.get(metric, metric) + " (%)" * in_percent(first, metric)

    rows: list[Row] = []
    for cell in _ranked(cells):
        e = cell.entry
        runs, score = ", ".join(dict.fromkeys(names.get(name, name) for name in e.names)), shown(e.score, e.metric)
        spread = "" if e.seed_deviation is None else number(e.seed_deviation, e.metric)
        others = (shown(interval(e.tables[name].mean(0)), name) for name in _others(e))
        ranked = Bold(score) if cell.best else score, spread, shown(e.difference, e.metric)
        rows.append([runs, e.method, len(e.scores), *ranked, *others])
    title = (
        f"{', '.join(cells[0].column)}, {'transductive' if first['transductive'] else 'inductive'}: "
        f"95% intervals over {top.scores.shape[1]} shared {first['split']} episodes"
    )
    header = ["Runs", "Method", "Seeds", heading(top.metric), "SD over seeds", "Paired difference from the best"]
    return title, [*header, *map(heading, _others(top))], rows


def numbers(cells: list[Cell]) -> tuple[Row, list[Row]]:
    """The header, and a row for each cell."""
    metrics = {cell.entry.metric for cell in cells}
    others = list(dict.fromkeys(name for cell in cells for name in _others(cell.entry)))
    rows: list[Row] = []
    for cell in _ranked(cells):
        e = cell.entry
        found = [e.difference, *(interval(e.tables[name].mean(0)) if name in e.tables else None for name in others)]
        pairs = (x for pair in found for x in (pair.values() if pair else (None, None)))
        place = cell.label, *cell.column, e.metric, cell.transductive, cell.best
        rows.append([", ".join(e.names), e.method, len(e.scores), *e.score.values(), e.seed_deviation, *pairs, *place])
    header = ["runs", "method", "seeds", min(metrics) if len(metrics) == 1 else "score", "ci95", "seed_sd"]
    header += ["difference", "difference_ci95", *(name + end for name in others for end in ("", "_ci95"))]
    return [*header, "name", "data", "task", "metric", "transductive", "best"], rows
