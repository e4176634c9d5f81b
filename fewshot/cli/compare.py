"""Put tested runs side by side: a ranking of one protocol, or a paper's table of several."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from datamodules import InputError
from fewshot.cli.arguments import Parser
from fewshot.reports import figures, grid, plots, ranking, tabulate
from fewshot.reports.caption import caption
from fewshot.reports.gathering import results_of, results_of_sweep
from fewshot.reports.results import Result
from fewshot.runs.outputs import OVERWRITE_HELP, Outputs
from fewshot.runs.sweep import Sweep


def main(command: str, arguments: Sequence[str]) -> int:
    parser = Parser(command, __doc__)
    parser.add_argument("runs", nargs="+", help="Run folders, sweeps or result files. NAME=PATH gives one a name.")
    parser.add_argument("--metric", help="What to rank by (default: what picked the first run's best checkpoint).")
    parser.add_argument("--output", type=Path, help="Write the table to a .md, .csv, .tex or .pdf file.")
    parser.add_argument("--plot", type=Path, help="Where to save the plot (default: beside --output, or compare.png).")
    parser.add_argument("--all", action="store_true", help="Show a sweep's every setting, and not only the chosen.")
    parser.add_argument("--overwrite", action="store_true", help=OVERWRITE_HELP)
    options = parser.parse_args(arguments)
    output = options.output
    if output and output.suffix.lower() not in (".md", ".csv", ".tex", ".pdf"):
        raise InputError(f"--output must end in .md, .csv, .tex or .pdf, but is {output}.")
    plot = options.plot or (output.with_suffix(".png") if output else Path("compare.png"))
    if plot.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise InputError(f"--plot must end in .png, .pdf or .svg, but is {plot}.")
    results, names, notes = _gather(options.runs, options.all)
    if options.metric == "mse":
        results = {path: result.with_mse() for path, result in results.items()}
    cells = grid.cells_of(results, names, options.metric)
    drawn = {"": plots.rankings(cells), "-shots": plots.against_shots(cells), "-steps": plots.against_steps(cells)}
    pictures = {
        # Beside paper.tex, paper.pdf is the user's.
        plot.with_name(plot.stem + (name or ("" if suffix == plot.suffix else "-ranking")) + suffix): figure
        for name, figure in drawn.items()
        for suffix in (plot.suffix, ".pdf")
        if figure
    }
    outputs = Outputs(results, options.overwrite)
    outputs.claim(*filter(None, [output]), *pictures)

    single = len({(cell.column, cell.transductive) for cell in cells}) == 1
    (header, rows), text = ranking.table(cells) if single else grid.table(cells), caption(cells, notes)
    _show(text, header, rows)
    if (suffix := output.suffix.lower() if output else None) == ".csv":
        with outputs.open(output) as file:
            tabulate.write_csv(file, *ranking.numbers(cells, text))
    elif suffix == ".md":
        outputs.write(output, tabulate.markdown(header, rows, text).encode(errors="surrogateescape"))
    elif suffix:
        latex = tabulate.latex(header, rows, text, output.stem)
        outputs.write(output, tabulate.compiled(latex) if suffix == ".pdf" else latex.encode(errors="surrogateescape"))
    for path, figure in pictures.items():
        figures.save_figure(figure, path, outputs)
    print(*(f"Wrote {path}" for path in (output, *pictures) if path), sep="\n")
    return 0


def _gather(words: Sequence[str], every_setting: bool) -> tuple[dict[str, Result], dict[str, str], list[str]]:
    """The results and the names that the user gave them, by path, and what the caption must say of any sweep."""
    results: dict[str, Result] = {}
    names: dict[str, str] = {}
    notes: list[str] = []
    for word in words:
        # A name or a path may hold = too.
        splits = [("", word), *((word[:i], word[i + 1 :]) for i, char in enumerate(word) if char == "=")]
        name, path = next((split for split in splits if Path(split[1]).exists()), splits[:2][-1])
        if (sweep := Sweep(path)).exists():
            found = results_of_sweep(sweep, every_setting, print, notes.append)
        else:
            found = results_of(Path(path), print)
        for source, result in found.items():
            if name and names.setdefault(str(source), name) != name:
                raise InputError(f"{source} is named both {names[str(source)]} and {name}. Give it one name.")
            results[str(source)] = result
    return results, names, notes


def _show(title: str, header: tabulate.Row, rows: Sequence[tabulate.Row]) -> None:
    table = Table(*map(str, header))
    for row in rows:
        if heading := isinstance(row, tabulate.Heading):
            table.add_section()
        styles = ("italic" if heading else "bold" if isinstance(cell, tabulate.Bold) else "" for cell in row)
        table.add_row(*map(Text, map(str, row), styles))
    Console(markup=False, emoji=False, highlight=False, width=max(200, Console().width)).print(table)
    print(textwrap.fill(title, 120))
