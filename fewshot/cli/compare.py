"""Rank tested runs, with paired differences over the episodes that they share."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from rich.console import Console
from rich.table import Table

from datamodules import InputError
from fewshot import tabulate
from fewshot.cli.parsing import Parser
from fewshot.comparison import Entry, rank
from fewshot.runs.checkpoints import find_checkpoint
from fewshot.runs.results import file_hash, read_result

_WRITERS = {".md": tabulate.markdown, ".tex": tabulate.latex}


def main(command: str, arguments: Sequence[str]) -> int:
    parser = Parser(command, __doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="Run folders, or result files.")
    parser.add_argument("--output", type=Path, help="Write the table to a .md, .csv or .tex file.")
    parser.add_argument("--plot", type=Path, help="Where to save the plot (default: beside --output, or compare.png).")
    options = parser.parse_args(arguments)
    output = options.output
    if output and output.suffix.lower() not in (".csv", *_WRITERS):
        raise InputError(f"--output must end in .md, .csv or .tex, but is {output}.")
    plot = options.plot or (output.with_suffix(".png") if output else Path("compare.png"))
    if plot.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise InputError(f"--plot must end in .png, .pdf or .svg, but is {plot}.")
    results = {str(path): read_result(_result_file(path)) for path in options.runs}
    for path in filter(Path.is_dir, options.runs):
        scored = results[str(path)]["checkpoint"]
        if (path / "checkpoints").is_dir() and file_hash(find_checkpoint(path, scored["choice"])) != scored["sha256"]:
            raise InputError(f"{path} has trained on since its test. Run `fewshot test --run_dir {path}` again.")
    metric, entries = rank(results)

    first = next(iter(results.values()))
    ways = f"{first['ways']}-way " if first["ways"] else ""
    title = (
        f"{first['data']['name']}, {ways}{first['shots']}-shot, "
        f"{'transductive' if first['transductive'] else 'inductive'}: "
        f"95% intervals over {entries[0].scores.shape[1]} shared {first['split']} episodes"
    )
    header, rows = _cells(metric, entries)
    table = Table(*header)
    for row in rows:
        table.add_row(*row)
    print(title)
    Console(markup=False, emoji=False, highlight=False, width=max(200, Console().width)).print(table)
    if output and output.suffix.lower() == ".csv":
        tabulate.write_csv(output, *_numbers(metric, entries))
    elif output:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(_WRITERS[output.suffix.lower()](header, rows), "utf-8")
    plot.parent.mkdir(parents=True, exist_ok=True)
    _figure(metric, entries, title).savefig(plot)
    print(*(f"Wrote {path}" for path in (output, plot) if path), sep="\n")
    return 0


def _result_file(path: Path) -> Path:
    """A run's test under its own protocol or, failing that, its only other one."""
    if path.is_file():
        return path
    if (own := path / "results" / "test.json").is_file():
        return own
    found = sorted(path.glob("results/test*.json"))
    if not found:
        raise InputError(f"{path} has no test result. Run `fewshot test --run_dir {path}` first.")
    if len(found) > 1:
        raise InputError(f"{path} has several test results. Name one: {', '.join(map(str, found))}")
    return found[0]


def _cells(metric: str, entries: list[Entry]) -> tuple[list[str], list[list[str]]]:
    scale, digits = (100, ".2f") if metric == "accuracy" else (1, ".4g")

    def shown(value: dict[str, float] | None) -> str:
        return f"{value['mean'] * scale:{digits}} ± {value['ci95'] * scale:{digits}}" if value else ""

    header = ["Runs", "Method", "Seeds", "Accuracy (%)" if scale == 100 else "Loss", "SD over seeds"]
    rows = []
    for entry in entries:
        spread = "" if entry.seed_deviation is None else f"{entry.seed_deviation * scale:{digits}}"
        cells = entry.method, str(len(entry.names)), shown(entry.score), spread, shown(entry.difference)
        rows.append([", ".join(entry.names), *cells])
    return [*header, "Paired difference from the best"], rows


def _numbers(metric: str, entries: list[Entry]) -> tuple[list[str], list[list[object]]]:
    header = ["runs", "method", "seeds", metric, "ci95", "seed_sd", "difference", "difference_ci95"]
    rows: list[list[object]] = []
    for e in entries:
        difference = e.difference.values() if e.difference else (None, None)
        rows.append([", ".join(e.names), e.method, len(e.names), *e.score.values(), e.seed_deviation, *difference])
    return header, rows


def _figure(metric: str, entries: list[Entry], title: str) -> Figure:
    figure = Figure(figsize=(10, 1.4 + 0.45 * len(entries)), layout="constrained")
    scores, differences = figure.subplots(1, 2, sharey=True)
    for y, entry in enumerate(entries):
        scores.errorbar(entry.score["mean"], y, xerr=entry.score["ci95"], fmt="o", color="C0", capsize=3)
        if len(entry.names) > 1:
            scores.plot(entry.scores.mean(1), [y + 0.2] * len(entry.names), "|", color="0.4")
        if entry.difference:
            differences.errorbar(
                entry.difference["mean"], y, xerr=entry.difference["ci95"], fmt="o", color="C1", capsize=3
            )
    labels = [e.names[0][-40:] + (f" ({len(e.names)} seeds)" if len(e.names) > 1 else "") for e in entries]
    scores.set_yticks(range(len(entries)), labels, parse_math=False)
    scores.set(xlabel=metric, ylim=(len(entries) - 0.5, -0.5))
    differences.axvline(0, color="0.6", linewidth=1)
    differences.set_xlabel("paired difference from the best")
    figure.suptitle(title, parse_math=False, fontsize=11)
    return figure
