"""What the experiments share: their options, a quiet Trainer, and the report."""

import argparse
import json
import logging
import sys
import warnings
from collections.abc import Collection
from pathlib import Path
from typing import Any

import lightning
from matplotlib.figure import Figure

import fewshot
from datamodules import EpisodicDataModule
from fewshot import Scores


def options(
    description: str | None, steps: int, seeds: int | None = None, omniglot: bool = False, names: Collection[str] = ()
) -> Any:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=int, default=steps, help="Training steps of each model.")
    parser.add_argument("--output", type=Path, help="Write the table to this JSON file.")
    parser.add_argument("--figure", type=Path, default=Path(sys.argv[0]).with_suffix(".png").name)
    if seeds:
        parser.add_argument("--seeds", type=int, default=seeds)
    if names:
        parser.add_argument("--only", nargs="+", choices=list(names), help="Run only these rows.")
    if omniglot:
        parser.add_argument("--root", help="The folder that holds Omniglot.")
        parser.add_argument("--episodes", type=int, default=300, help="Test episodes of each model.")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", ".*LeafSpec")
    return parser.parse_args()


def trainer(steps: int = -1, **settings: Any) -> lightning.Trainer:
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return lightning.Trainer(max_steps=steps, devices=1, limit_val_batches=0, **quiet, **settings)


def test(learner: fewshot.MetaLearner, data: EpisodicDataModule) -> Scores:
    trainer().test(learner, data, verbose=False)
    assert learner.scores is not None
    return learner.scores


def accuracy(learner: fewshot.MetaLearner, data: EpisodicDataModule) -> dict[str, float]:
    """Test accuracy and its 95% interval, in percent."""
    summary = test(learner, data).summary()["accuracy"]
    return {"accuracy": 100 * summary["mean"], "ci95": 100 * summary["ci95"]}


def report(rows: list[dict[str, Any]], figure: Figure, arguments: Any) -> None:
    """Print the table as Markdown, save the figure, and write the JSON if it was asked for."""
    print("|", " | ".join(rows[0]), "|\n" + "|---" * len(rows[0]) + "|")
    for row in rows:
        print("|", " | ".join(f"{x:.3g}" if isinstance(x, float) else str(x) for x in row.values()), "|")
    figure.savefig(arguments.figure, dpi=90)
    print(f"Wrote {arguments.figure}")
    if arguments.output:
        arguments.output.write_text(json.dumps({"steps": arguments.steps, "rows": rows}, indent=1) + "\n")
