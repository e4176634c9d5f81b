"""Ranked results in full: one protocol's for people, and any number's for programs."""

from fewshot.reports.grid import Cell
from fewshot.reports.statistics import decimals, mean_interval
from fewshot.reports.tabulate import Row


def _ranked(cells: list[Cell]) -> list[Cell]:
    """Each column's from best to worst."""
    groups = list(dict.fromkeys((cell.column, cell.transductive) for cell in cells))
    return sorted(cells, key=lambda cell: (groups.index((cell.column, cell.transductive)), cell.rank))


def table(cells: list[Cell]) -> tuple[Row, list[Row]]:
    """The header and the rows of one protocol, without the columns that would be empty."""
    top = cells[0]

    def heading(metric: str) -> str:
        name = metric.capitalize() if metric in ("loss", "accuracy", "return") else metric
        return f"{name} (%)" if top.scale(metric) > 1 else name

    metric, *others = top.entry.metrics
    if top.entry.first.objective.name == "reinforcement":  # Its loss is minus its return.
        others = []
    header = ["Method", "Seeds", "Before adapting", heading(metric), "SD of seeds", "Gap to the best"]
    rows = []
    for cell in _ranked(cells):
        entry = cell.entry
        spread = cell.scale() * (entry.seed_deviation or 0)
        deviation = f"{spread:.{decimals(spread, 0)}f}" if len(entry.seeds) > 1 else ""
        found = [cell.number(entry.before), cell.marked_score(), deviation]
        rest = [cell.interval(entry.difference), *(cell.interval(mean_interval(entry.table(x)), x) for x in others)]
        rows.append([cell.label, len(entry.seeds), *found, *rest])
    columns = [column for column in zip([*header, *map(heading, others)], *rows, strict=True) if any(column[1:])]
    filled_header, *filled_rows = zip(*columns, strict=True)
    return filled_header, list(filled_rows)


def numbers(cells: list[Cell], caption: str) -> tuple[Row, list[Row]]:
    """The header, and a row for each cell."""
    metrics = {cell.entry.metric for cell in cells}
    others = list(dict.fromkeys(name for cell in cells for name in cell.entry.metrics[1:]))
    rows: list[Row] = []
    for cell in _ranked(cells):
        e = cell.entry
        found = [e.difference, *(mean_interval(e.table(name)) if name in e.metrics else None for name in others)]
        pairs = (x for pair in found for x in pair or (None, None))
        place = cell.label, *cell.column, e.metric, cell.transductive, e.best
        about = e.before, e.episodes, cell.pretrained, e.finished, caption
        rows.append([", ".join(e.paths), e.method, len(e.seeds), *e.score, e.seed_deviation, *pairs, *place, *about])
    header = ["runs", "method", "seeds", min(metrics) if len(metrics) == 1 else "score", "ci95", "seed_sd"]
    header += ["difference", "difference_ci95", *(name + end for name in others for end in ("", "_ci95"))]
    header += ["name", "data", "task", "metric", "transductive", "best"]
    return [*header, "before", "episodes", "pretrained", "finished", "caption"], rows
