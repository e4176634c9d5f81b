"""Training a preset on a table's groups, and predicting for the held-out ones."""

import contextlib
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
import yaml

import datamodules
import fewshot.cli


def command(*words: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        assert not fewshot.cli.run(list(map(str, words)))


def train(table: pd.DataFrame, answer: str, preset: str, run: Path, options: Sequence[str]) -> list[str]:
    """The names of the test groups. The table's columns are the group, the features and the `target` or `label`."""
    run.parent.mkdir(parents=True, exist_ok=True)
    if not (file := run.parent / "table.csv").exists():
        table.to_csv(file, index=False)
    columns = ["--data.task", table.columns[0], f"--data.{answer}", table.columns[-1]]
    columns += ["--data.features", str(list(table.columns[1:-1]))]
    quiet = ["--trainer.enable_progress_bar", "false"]
    command("fit", "--preset", preset, "--data.root", file, *columns, "--run_dir", run, *quiet, *options)
    data = datamodules.Table(**yaml.safe_load((run / "config.yaml").read_text())["data"]["init_args"])
    return list(data.tasks("test").classes)


def episodes(table: pd.DataFrame, shots: int, first: bool, repeats: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Support rows and queries, in which each repeat of a group has a name of its own."""
    rng, support, queries = np.random.default_rng(0), [], []
    for repeat in range(1 if first else repeats):
        for name, rows in table.groupby(table.columns[0]):
            rows = rows.assign(**{table.columns[0]: f"{name} #{repeat}"})
            rows = rows if first else rows.iloc[rng.permutation(len(rows))]
            support.append(rows[:shots])
            queries.append(rows[shots:])
    return pd.concat(support), pd.concat(queries)


def predict(run: Path, support: pd.DataFrame, queries: pd.DataFrame, *options: object) -> pd.DataFrame:
    files = {name: run.parent / f"{name}.csv" for name in ("support", "query", "output")}
    support.to_csv(files["support"], index=False)
    queries.iloc[:, :-1].to_csv(files["query"], index=False)
    named = (word for name, file in files.items() if len(support) or name != "support" for word in (f"--{name}", file))
    command("predict", "--run_dir", run, *named, *options, "--overwrite")
    return pd.read_csv(files["output"], dtype=dict.fromkeys(["label", *(f"label_{i}" for i in range(2, 20))], str))
