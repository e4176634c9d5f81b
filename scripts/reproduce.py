"""Train and test rows of the results table, then rewrite docs/results.md. Run it again to resume."""

import argparse
import sys
from pathlib import Path

from results.page import RESULTS, write_page
from results.rows import IMAGES, ROWS, Row

from datamodules import InputError
from fewshot import configure_process
from fewshot.cli import run as run_command
from fewshot.cli.repeats import keep_last
from fewshot.reports.results import Result
from fewshot.runs.folder import RunFolder


def fewshot(*arguments: object) -> None:
    if status := run_command(keep_last(list(map(str, arguments)))):
        sys.exit(status)


def train(row: Row, seed: int, runs: Path, data: list[object]) -> Path:
    """The row's run folder, once it has finished."""
    if row.head:
        return train(ROWS[row.preset]._replace(bfloat16=row.bfloat16), seed, runs, data)
    run = runs / f"{row.name}-seed{seed}"
    folder, steps = RunFolder(run), row.settings()["trainer.max_steps"]
    # `fit` would extend a shorter run, whose schedule and test results are not this row's.
    if folder.last.exists() and (found := folder.read_config()["trainer"]["max_steps"]) != steps:
        raise InputError(f"{run} holds a run of {found} steps, and the row takes {steps}. Use another --runs.")
    fewshot("fit", *row.fit_options(), *data, "--seed_everything", seed, "--run_dir", run)
    return run


def reproduce(row: Row, runs: Path, root: Path | None) -> None:
    data: list[object] = ["--data.root", root] if root and row.data in IMAGES else []
    for seed in range(row.seeds):
        run = train(row, seed, runs, data)
        for name, options in row.evaluations(seed).items():
            publish(run, name, [*data, *options])


def publish(run: Path, name: str, options: list[object]) -> None:
    """Test the run, unless it has been, and copy the result into the docs."""
    if not (tested := run / "results" / name).exists():
        tested.parent.mkdir(exist_ok=True)
        fewshot("test", "--run_dir", run, *options, "--output", tested)
    result = Result.read(tested)
    # Four digits keep a committed file small. The summaries were computed before rounding.
    for values in result.per_episode.values():
        values[:] = [value and float(f"{value:.4g}") for value in values]
    (RESULTS / name).parent.mkdir(exist_ok=True)
    (RESULTS / name).write_bytes(result.to_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "rows",
        nargs="*",
        help=f"`all`, a data set such as `cifarfs`, or any of: {', '.join(ROWS)}. None: only the page.",
    )
    parser.add_argument("--root", type=Path, help="A folder with the data sets, as docs/data.md lays them out.")
    parser.add_argument("--runs", type=Path, default=Path("runs/reproduce"), help="Where the runs go.")
    parser.add_argument("--float32", action="store_true", help="For a CPU without bfloat16 instructions.")
    options = parser.parse_args()
    if unknown := set(options.rows) - {"all", *ROWS, *(row.data for row in ROWS.values())}:
        parser.error(f"unknown row(s): {', '.join(sorted(unknown))}")
    configure_process()
    try:
        for name, row in ROWS.items():
            if {"all", name, row.data} & set(options.rows):
                reproduce(row._replace(bfloat16=False) if options.float32 else row, options.runs, options.root)
    except InputError as error:
        sys.exit(f"fewshot: error: {error}".replace("--run_dir", "--runs"))
    finally:
        write_page()


if __name__ == "__main__":
    main()
