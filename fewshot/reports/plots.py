"""Figures of a comparison, for print: told apart without colour, with room for long names."""

import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullLocator

from fewshot.reports.figures import COLOURS
from fewshot.reports.grid import Cell, columns_of

_MARKERS = "osD^vP"
_LINES = "-", "--", ":", "-."
_PANELS_ACROSS = 3


class Point(NamedTuple):
    x: float
    y: float
    error: float = 0.0


def _wrapped(name: str, width: int = 36) -> str:
    return textwrap.fill(name, width, max_lines=3, placeholder="…").replace("$", r"\$")


def _name(cell: Cell) -> str:
    return f"{cell.label} (transductive)" if cell.transductive else cell.label


def rankings(cells: list[Cell]) -> Figure:
    """For each column, the scores from best to worst, beside their paired differences from the best."""
    columns = {column: [cell for cell in cells if cell.column == column] for column in columns_of(cells)}
    lines = max(_wrapped(_name(cell)).count("\n") + 1 for cell in cells)
    heights = [1.1 + (0.16 + 0.16 * lines) * len(own) for own in columns.values()]
    figure = Figure(figsize=(9, sum(heights)), layout="constrained")
    grid = figure.subplots(len(columns), 2, sharey="row", squeeze=False, height_ratios=heights)
    for (scores, differences), (column, own) in zip(grid, columns.items(), strict=True):
        own.sort(key=lambda cell: (cell.transductive, cell.rank))
        for y, cell in enumerate(own):
            for axes, value, colour in ((scores, cell.entry.score, 0), (differences, cell.entry.difference, 1)):
                if value:
                    mean, half = cell.scale() * value.mean, cell.scale() * value.half_width
                    axes.errorbar(mean, y, xerr=half, fmt="os"[cell.transductive], color=COLOURS[colour], capsize=3)
            if len(seeds := cell.entry.scores.mean(1)) > 1:
                scores.plot(cell.scale() * seeds, [y + 0.25] * len(seeds), "|", color="0.4")
        ticks = ", with a tick for each seed" if any(len(cell.entry.seeds) > 1 for cell in own) else ""
        scores.set_yticks(range(len(own)), [_wrapped(_name(cell)) for cell in own])
        scores.set(xlabel=own[0].quantity + ticks, ylim=(len(own) - 0.5, -0.5), title=_wrapped(", ".join(column), 40))
        differences.axvline(0, color="0.6", linewidth=1)
        both = 0 < (inductive := sum(not cell.transductive for cell in own)) < len(own)
        differences.set_xlabel("paired difference from the best" + (" of its kind" if both else ""))
        for axes in (scores, differences):
            axes.locator_params("x", nbins=5)
            if both:
                axes.axhline(inductive - 0.5, color="0.6", linestyle="--", linewidth=1)
    return figure


def against_shots(cells: list[Cell]) -> Figure | None:
    """A panel for each data set and number of ways that was tested at several shots."""
    panels: dict[tuple[str, str], dict[str, list[Point]]] = defaultdict(lambda: defaultdict(list))
    for cell in cells:
        result, (mean, half) = cell.entry.first, cell.entry.score
        if isinstance(result.shots, int):
            task = result.task_name.replace(f"{result.shots}-{result.shot_unit}", f"K-{result.shot_unit}")
            point = Point(result.shots, cell.scale() * mean, cell.scale() * half)
            panels[f"{cell.column.data}, {task}", cell.quantity][_name(cell)].append(point)
    swept = {key: curves for key, curves in panels.items() if len(_places(curves.values())) > 1}
    if not swept:
        return None
    figure = _curves(swept, "shots", cells)
    for axes, curves in zip(figure.axes, swept.values(), strict=True):
        axes.set_xscale("log")
        axes.set_xticks(shots := _places(curves.values()), map(str, shots))
        axes.xaxis.set_minor_locator(NullLocator())
    return figure


def against_steps(cells: list[Cell]) -> Figure | None:
    """A panel for each column in which a method takes steps."""
    panels: dict[tuple[str, str], dict[str, list[Point]]] = defaultdict(dict)
    for cell in sorted(cells, key=lambda cell: columns_of(cells).index(cell.column)):
        if len(steps := cell.entry.first.curve["steps"]) > 1:
            curves = np.array([result.curve[cell.entry.metric] for result in cell.entry.seeds.values()], dtype=float)
            points = list(map(Point, steps, cell.scale() * curves.mean(0)))
            panels[", ".join(cell.column), cell.quantity][_name(cell)] = points
    return _curves(panels, "adaptation step", cells) if panels else None


def _places(curves: Iterable[list[Point]]) -> list[float]:
    return sorted({point.x for points in curves for point in points})


def _curves(panels: Mapping[tuple[str, str], Mapping[str, list[Point]]], x_name: str, cells: list[Cell]) -> Figure:
    """`panels` is keyed by title and quantity. A name has one style in all of them, and in every figure."""
    everyone = list(dict.fromkeys(map(_name, cells)))
    names = list(dict.fromkeys(name for curves in panels.values() for name in curves))
    across, down = min(len(panels), _PANELS_ACROSS), -(-len(panels) // _PANELS_ACROSS)
    legend_height = 0.3 + sum(0.08 + 0.16 * (_wrapped(name).count("\n") + 1) for name in names)
    figure = Figure(figsize=(4 * across + 3.2, max(3.3 * down, legend_height)), layout="constrained")
    handles = {}
    for place, ((title, quantity), curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(down, across, place)
        for name, points in curves.items():
            i, (x, y, error) = everyone.index(name), np.array(sorted(points)).T
            if error.any():  # A little apart, so that no interval hides another.
                x = x * (1 + 0.012 * (i - len(everyone) / 2))
            colour, line = COLOURS[i % len(COLOURS)], _LINES[i // len(COLOURS) % len(_LINES)]
            [handles[name]] = axes.plot(x, y, line, marker=_MARKERS[i % len(_MARKERS)], markersize=4, color=colour)
            axes.vlines(x, y - error, y + error, colour, linewidth=1)
        axes.set(title=_wrapped(title), xlabel=x_name, ylabel=quantity)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        [handles[name] for name in names],
        map(_wrapped, names),
        loc="outside right upper",
        frameon=False,
        fontsize=9,
        handlelength=3,
    )
    return figure
