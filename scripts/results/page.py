"""The tables and the plot of docs/results.md, from the files in docs/results/."""

import re
import statistics
from pathlib import Path

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter

from fewshot.reports.results import Result, read_result
from fewshot.reports.tabulate import markdown
from results.rows import HEAD_ONLY, PUBLISHED, ROWS, Row

DOCS = Path(__file__).parents[2] / "docs"
RESULTS, PAGE = DOCS / "results", DOCS / "results.md"
TITLES = {"omniglot": "Omniglot", "mini-imagenet": "Mini-ImageNet"}
_COST = "Training time", "Options of fewshot fit"
_YES_NO = {True: "transductive", False: "inductive", None: "not stated"}


def _results(row: Row) -> list[Result]:
    paths = (RESULTS / row.file_name(*size, seed) for size in row.tests for seed in range(row.seeds))
    return [read_result(path) for path in paths if path.exists()]


def _cost(row: Row, results: list[Result]) -> list[str]:
    """The steps, the time on its hardware, and the command."""
    training, paper = results[0]["training"], PUBLISHED.get(f"{row.data}-{row.method}")
    steps = f"{training['steps']:,}" + (f" ({paper.steps or 'not stated'})" if paper else "")
    minutes = f"{statistics.median(result['training']['seconds'] for result in results) / 60:.1f}"
    options = row._replace(bfloat16="trainer.precision" in training["settings"]).fit_options()
    if before := training["pretraining"]:
        steps += f", after {before['steps']:,} of {before['method']}"
        minutes += f" + {before['seconds'] / 60:.1f}"
        options += ["--init_from", f"runs/reproduce/{row.start_from}-seed0"]
    return [steps, f"{minutes} min, {training['hardware']}", " ".join(options)]


def _head_only(row: Row, result: Result) -> str:
    path = RESULTS / HEAD_ONLY / row.file_name(result["ways"], result["shots"])
    return f"{100 * read_result(path)['accuracy']['mean']:.2f}" if path.exists() else ""


def _classification(data: str) -> str:
    lines = []
    for row in (row for row in ROWS.values() if row.data == data):
        results, paper = _results(row), PUBLISHED.get(f"{row.data}-{row.method}")
        for result in results:
            accuracy, first = result["accuracy"], result is results[0]
            figure = paper.accuracy.get((result["ways"], result["shots"])) if paper else None
            lines.append(
                [
                    (row.method + ", pre-trained" * bool(row.start_from) + ", as in its paper" * bool(row.paper))
                    * first,
                    f"{result['ways']}-way {result['shots']}-shot{' †' if row.test_options else ''}",
                    f"{100 * accuracy['mean']:.2f} ± {100 * accuracy['ci95']:.2f}, {_YES_NO[result['transductive']]}",
                    _head_only(row, result),
                    f"{figure}, {_YES_NO[paper.transductive]}" if paper and figure else "",
                    *(_cost(row, results) if first else [""] * 3),
                ]
            )
    return markdown(["Method", "Task", "Accuracy (%)", "Head alone", "Published", "Steps (the paper's)", *_COST], lines)


def _over_seeds(values: list[float]) -> str:
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def _regression() -> str:
    lines = []
    for row in (row for row in ROWS.values() if row.data == "sinusoid"):
        if results := _results(row):
            medians = [result["loss"]["median"] for result in results]
            means = [result["loss"]["mean"] for result in results]
            lines.append(
                [
                    row.method,
                    len(results),
                    _over_seeds(medians),
                    "diverged" if None in means else _over_seeds(means),
                    *_cost(row, results),
                ]
            )
    return markdown(["Method", "Seeds", "Median MSE", "Mean MSE", "Steps", *_COST], lines)


def page() -> str:
    """The page as it stands, with its tables made anew."""
    tables = {title: _classification(data) for data, title in TITLES.items()} | {"Sinusoids": _regression()}
    sections = "".join(f"\n## {title}\n\n{table}" for title, table in tables.items())
    before, _, after = re.split("<!-- generated -->\n|<!-- end -->", PAGE.read_text("utf-8"))
    return f"{before}<!-- generated -->\n{sections}<!-- end -->{after}"


def accuracy_against_time() -> Figure:
    methods = list(dict.fromkeys(row.method for row in ROWS.values()))
    figure = Figure(figsize=(7 * len(TITLES), 4.2), layout="constrained")
    for axes, (data, title) in zip(figure.subplots(1, len(TITLES)), TITLES.items(), strict=True):
        for row in (row for row in ROWS.values() if row.data == data and row.method != "joint" and not row.paper):
            for result in _results(row)[:1]:
                training = result["training"]
                before = training["pretraining"]["seconds"] if training["pretraining"] else 0
                points = [((before + v["seconds"]) / 60, 100 * v["accuracy"]) for v in training["validations"]]
                label = row.method + ", pre-trained" * bool(before)
                colour = colormaps["tab20"](methods.index(row.method))
                axes.plot(*zip(*points, strict=True), marker="o", markersize=4, color=colour, label=label)
        axes.set(
            title=title,
            xscale="log",
            xlabel="minutes of training",
            ylabel="5-way 1-shot validation accuracy (%)",
        )
        axes.xaxis.set_major_formatter(FormatStrFormatter("%g"))
        axes.xaxis.set_minor_formatter(lambda x, _: f"{x:g}" if f"{x:e}"[0] in "235" else "")
        axes.legend(frameon=False, fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def write_page() -> None:
    PAGE.write_text(page(), "utf-8")
    accuracy_against_time().savefig(DOCS / "figures" / "accuracy_against_time.png", dpi=90)
