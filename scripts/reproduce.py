"""Train and test rows of the results table, then rewrite docs/results.md. Run it again to resume."""

import argparse
import subprocess
import sys
from pathlib import Path

from results.page import RESULTS, write_page
from results.rows import ROWS, Row

from fewshot.runs.results import read_result, write_result


def fewshot(*arguments: object) -> None:
    if status := subprocess.run([sys.executable, "-m", "fewshot", *map(str, arguments)]).returncode:
        sys.exit(status)


def reproduce(row: Row, runs: Path, root: Path | None, results: Path) -> None:
    data = ["--data.root", root] if root and row.data != "sinusoid" else []
    for seed in range(row.seeds):
        run = runs / f"{row.preset}-seed{seed}"
        fewshot("fit", *row.fit_options(), *data, "--seed_everything", seed, "--run_dir", run)
        for ways, shots in row.tests:
            tested = run / "results" / row.file_name(ways, shots, seed)
            if not tested.exists():
                size = [*(["--data.ways", ways] if ways else []), "--data.shots", shots]
                fewshot("test", "--run_dir", run, *data, *size, "--output", tested)
            result = read_result(tested)
            # Four digits keep a committed file small. The summaries were computed before rounding.
            for values in result["per_episode"].values():
                values[:] = [value and float(f"{value:.4g}") for value in values]
            write_result(results / tested.name, result)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=f"`all`, or any of: {', '.join(ROWS)}. None: only the page.")
    parser.add_argument("--root", type=Path, help="A folder with omniglot/ and mini-imagenet/.")
    parser.add_argument("--runs", type=Path, default=Path("runs/reproduce"), help="Where the runs go.")
    options = parser.parse_args()
    names = list(ROWS) if options.rows == ["all"] else options.rows
    if unknown := set(names) - ROWS.keys():
        parser.error(f"unknown row(s): {', '.join(sorted(unknown))}")
    for name in names:
        reproduce(ROWS[name], options.runs, options.root, RESULTS)
    write_page()


if __name__ == "__main__":
    main()
