"""Rank tested runs, with paired differences over the episodes that they share."""

from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table

from datamodules import InputError
from datamodules.storage.files import atomic_write
from fewshot.cli.arguments import Parser
from fewshot.reports import figures, ranking, tabulate
from fewshot.reports.comparison import rank
from fewshot.runs.outputs import claim

_WRITERS = {".md": tabulate.markdown, ".tex": tabulate.latex}
# A table that the user has since set within other text is no longer only this command's.
_SIGNATURES = {
    ".csv": rb"\Aruns,method,seeds,",
    ".md": rb"\A\| Runs \| Method \| Seeds \|.*\n(\|.*\n)+\Z",
    ".tex": rb"(?s)\A\\begin\{tabular\}\S*\s+\\hline\s+Runs & Method & Seeds &.*\\end\{tabular\}\s*\Z",
}


def main(command: str, arguments: Sequence[str]) -> int:
    parser = Parser(command, __doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="Run folders, or result files.")
    parser.add_argument("--metric", help="What to rank by (default: what picked the first run's best checkpoint).")
    parser.add_argument("--output", type=Path, help="Write the table to a .md, .csv or .tex file.")
    parser.add_argument("--plot", type=Path, help="Where to save the plot (default: beside --output, or compare.png).")
    options = parser.parse_args(arguments)
    output = options.output
    if output and output.suffix.lower() not in _SIGNATURES:
        raise InputError(f"--output must end in .md, .csv or .tex, but is {output}.")
    plot = options.plot or (output.with_suffix(".png") if output else Path("compare.png"))
    if plot.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise InputError(f"--plot must end in .png, .pdf or .svg, but is {plot}.")
    if output:
        claim(output, _SIGNATURES[output.suffix.lower()], options.runs)
    claim(plot, figures.SIGNATURE, options.runs)
    results = {str(path): ranking.result_of(path) for path in options.runs}
    entries, first = rank(results, options.metric), next(iter(results.values()))

    title, (header, rows) = ranking.title_of(first, entries), ranking.cells(first, entries)
    table = Table(*header)
    for row in rows:
        table.add_row(*row)
    print(title)
    Console(markup=False, emoji=False, highlight=False, width=max(200, Console().width)).print(table)
    if output and output.suffix.lower() == ".csv":
        tabulate.write_csv(output, *ranking.numbers(entries))
    elif output:
        with atomic_write(output) as file:
            file.write(_WRITERS[output.suffix.lower()](header, rows).encode(errors="surrogateescape"))
    figures.save_figure(ranking.ranking_figure(entries, title), plot)
    print(*(f"Wrote {path}" for path in (output, plot) if path), sep="\n")
    return 0
