"""The tables and the plot of the pages with results, from the files in docs/results/."""

import dataclasses
import re
import statistics
from collections.abc import Callable
from pathlib import Path

from matplotlib.figure import Figure
from results.rows import FUNCTIONS, HEAD_ONLY, IMBALANCED, KERNELS, PUBLISHED, ROWS, Row, Size

from fewshot.reports.figures import COLOURS
from fewshot.reports.results import Result
from fewshot.reports.tabulate import markdown

DOCS = Path(__file__).parents[2] / "docs"
RESULTS, PAGES = DOCS / "results", (DOCS / "results.md", DOCS / "regression.md")
TITLES = {"cifarfs": "CIFAR-FS", "omniglot": "Omniglot"}
_MARKS = {True: " T", False: "", None: " ?"}
_SIZES: tuple[Size, ...] = (5, 1), (5, 5), (20, 1)


def _result(row: Row, size: Size, seed: int = 0, variant: str = "") -> Result | None:
    path = RESULTS / variant / row.file_name(*size, seed)
    return Result.read(path) if path.exists() else None


def _accuracy(result: Result | None) -> str:
    return (
        f"{100 * result.scores['accuracy']['mean']:.2f} ± {100 * result.scores['accuracy']['ci95']:.2f}"
        if result
        else ""
    )


def _accuracy_of_seeds(row: Row, size: Size) -> str:
    results = [result for seed in range(row.seeds) if (result := _result(row, size, seed))]
    if len(results) < 2:
        return _accuracy(results[0] if results else None)
    means = [100 * result.scores["accuracy"]["mean"] for result in results]
    return f"{statistics.mean(means):.2f} ({min(means):.1f} to {max(means):.1f})"


def _time(result: Result) -> str:
    hardware = result.training.hardware
    where = " and ".join(name for name, sign in (("CPU", "thread"), ("GPU", "×")) if sign in hardware)
    return f"{result.training.seconds / 60:.1f}" + ("" if where == "CPU" else f" ({where})")


def _classification(chosen: Callable[[Row], object], sizes: tuple[Size, ...], beside: bool = True) -> str:
    lines = []
    for row in filter(chosen, ROWS.values()):
        if not (first := _result(row, sizes[0])):
            continue
        paper = PUBLISHED.get(f"{row.data}-{row.method}")
        figures = [str(paper.accuracy[size]) for size in sizes if paper and size in {*paper.accuracy} & {*row.tests}]
        heads = (_result(row, size, variant=HEAD_ONLY) for size in sizes)
        others = [
            " / ".join(f"{100 * head.scores['accuracy']['mean']:.2f}" for head in heads if head),
            " / ".join(figures) + _MARKS[paper.transductive] if paper else "",
        ]
        name = dataclasses.replace(first, network_of=None).method_name + (" ¶" if row.test_options else "")
        preset = row.name if row.head else row.preset
        accuracies = (_accuracy_of_seeds(row, size) for size in sizes)
        cost = f"{first.training.steps:,}", _time(first)
        lines.append([name + _MARKS[first.transductive], preset, *accuracies, *(others if beside else ()), *cost])
    header = [f"{ways}-way {shots}-shot" for ways, shots in sizes] + (["Head alone", "Published"] if beside else [])
    return markdown(["Method", "Preset", *header, "Steps", "Minutes"], lines)


def _transductive() -> str:
    cases = [(size, variant) for variant in ("", IMBALANCED) for size in _SIZES[:2]]
    lines = [
        [f"fewshot.{row.head or 'SimpleShot, inductive'}", *(_accuracy(_result(row, s, variant=v)) for s, v in cases)]
        for row in ROWS.values()
        if row.variant == IMBALANCED
    ]
    return markdown(["Head", *(f"{shots}-shot, {variant or 'balanced'}" for (_, shots), variant in cases)], lines)


def _over_seeds(values: list[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def _regression() -> str:
    lines = []
    for row in (row for row in ROWS.values() if row.data == "sinusoid"):
        if results := [result for seed in range(row.seeds) if (result := _result(row, row.tests[0], seed))]:
            medians, means = ([result.scores["loss"][name] for result in results] for name in ("median", "mean"))
            errors = _over_seeds(medians), "diverged" if None in means else _over_seeds(means)
            lines.append([row.preset, *errors, f"{results[0].training.steps:,}", _time(results[0])])
    return markdown(["Preset", "Median MSE", "Mean MSE", "Steps", "Minutes"], lines)


def _reinforcement() -> str:
    lines = []
    for row in (row for row in ROWS.values() if not row.tests and row.data not in FUNCTIONS):
        if results := [result for seed in range(row.seeds) if (result := _result(row, (None, 0), seed))]:
            curve = [statistics.mean(values) for values in zip(*(x.curve["return"] for x in results), strict=True)]
            steps = "" if row.method == "rl2" else " / ".join(f"{value:.1f}" for value in curve)
            final = (
                " / ".join(f"{x.scores['return']['mean']:.1f}" for x in results)
                + f" ± {results[0].scores['return']['ci95']:.1f}"
            )
            lines.append([row.preset, final, steps, f"{results[0].episodes:,}", _time(results[0])])
    return markdown(["Preset", "Return, by seed", "After 0, 1, … steps", "Tasks", "Minutes"], lines)


def _score(result: Result | None, metric: str, digits: int = 2) -> str:
    score = result and result.scores[metric]
    return f"{score['mean']:.{digits}f} ± {score['ci95']:.{digits}f}" if score else ""


def _functions(data: str) -> str:
    lines = []
    for row in (row for row in ROWS.values() if row.data == data):
        if not (result := _result(row, (None, 0))):
            continue
        if data == "gp":
            shifted = (_score(_result(row, (None, 0), variant=kernel), "log_likelihood") for kernel in KERNELS[1:])
            scores = [_score(result, "log_likelihood"), f"{result.scores['coverage']['mean']:.1%}", *shifted]
        else:
            scores = [_score(result, "psnr", 1)]
        lines.append([result.method_name, row.preset, *scores, f"{result.training.steps:,}", _time(result)])
    header = ["Log-likelihood", "Coverage", "On Matérn", "On periodic"] if data == "gp" else ["PSNR (dB)"]
    return markdown(["Method", "Preset", *header, "Training steps", "Minutes"], lines)


def _is_transductive_head(row: Row) -> bool:
    return bool(row.head) and row.variant == IMBALANCED


def page(path: Path) -> str:
    """The page as it stands, with each of its tables made anew."""
    tables = {
        "cifarfs": _classification(lambda row: row.data == "cifarfs" and not _is_transductive_head(row), _SIZES[:2]),
        "omniglot": _classification(lambda row: row.data == "omniglot" and not row.paper, _SIZES),
        "mini-imagenet": _classification(lambda row: row.data == "mini-imagenet", _SIZES[:2]),
        "papers": _classification(lambda row: row.paper, _SIZES[:1]),
        "transductive": _transductive(),
        "subspace": _classification(lambda row: row.data == "subspace", _SIZES[:2], beside=False),
        "sinusoid": _regression(),
        "reinforcement": _reinforcement(),
        **{data: _functions(data) for data in FUNCTIONS},
    }
    marked = r"(?s)(<!-- table: (\S+) -->\n).*?(<!-- end -->)"
    return re.sub(marked, lambda match: f"{match[1]}\n{tables[match[2]]}\n{match[3]}", path.read_text("utf-8"))


def _mean_accuracy(row: Row) -> float:
    results = (_result(row, (5, 1), seed) for seed in range(row.seeds))
    return statistics.mean(result.scores["accuracy"]["mean"] for result in results if result)


def accuracy_against_time() -> Figure:
    """Each preset's accuracy, and its minutes, which are orange on a GPU."""
    figure = Figure(figsize=(12, 4), layout="constrained")
    for half, (data, title) in zip(figure.subfigures(1, len(TITLES)), TITLES.items(), strict=True):
        rows = (row for row in ROWS.values() if row.data == data and not (row.paper or _is_transductive_head(row)))
        found = [(row, result) for row in rows if (result := _result(row, (5, 1))) and row.name != "omniglot-joint"]
        found.sort(key=lambda pair: _mean_accuracy(pair[0]))
        accuracy, time = half.subplots(1, 2, sharey=True, width_ratios=(3, 2))
        for y, (row, result) in enumerate(found):
            mean, half_width = _mean_accuracy(row), result.scores["accuracy"]["ci95"]
            accuracy.errorbar(100 * mean, y, xerr=100 * half_width, fmt="o", color=COLOURS[0], markersize=4)
            on_gpu = "×" in result.training.hardware
            time.barh(y, result.training.seconds / 60, color=COLOURS[on_gpu])
        accuracy.set_yticks(range(len(found)), [row.method for row, _ in found])
        accuracy.set(title=title, xlabel="5-way 1-shot test accuracy (%)")
        accuracy.grid(alpha=0.3)
        time.set_xlabel("minutes")
    return figure


def write_page() -> None:
    for path in PAGES:
        path.write_text(page(path), "utf-8")
    accuracy_against_time().savefig(DOCS / "figures" / "accuracy_against_time.png", dpi=90)
