"""Meta-learning with no network: does the gradient find the λ that a grid search finds?"""

from typing import Any

import lightning
import numpy as np
from common import options, report, trainer
from matplotlib.figure import Figure

import datamodules
import fewshot


class Path(lightning.Callback):
    def __init__(self) -> None:
        self.values: list[float] = []

    def on_train_batch_start(self, trainer: Any, learner: Any, *_: Any) -> None:
        self.values.append(learner.log_regulariser.exp().item())


def data() -> datamodules.Subspace:
    return datamodules.Subspace(shots=5, queries=10, tasks_per_step=4)


def query_loss(regulariser: float, episodes: int) -> float:
    """On training tasks, whose loss is what the gradient descends."""
    learner, tasks = fewshot.Logistic(regulariser=regulariser), data()
    return float(np.mean([learner.meta_loss(tasks.episode("train", i)).loss.item() for i in range(episodes)]))


def main() -> None:
    arguments = options(__doc__, steps=200)
    grid = np.logspace(-5, 2, 29)
    losses = [query_loss(value, arguments.steps) for value in grid]
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    curve, paths = figure.subplots(1, 2, sharex=True)
    curve.plot(grid, losses, "k-", label="grid search")
    best = grid[np.argmin(losses)]
    rows = [{"found by": "grid search", "λ": best, "query loss": min(losses)}]
    for start in (1e-5, 100.0):
        learner, path = fewshot.Logistic(regulariser=start, lr=0.3, schedule="cosine"), Path()
        trainer(arguments.steps, callbacks=[path]).fit(learner, data())
        end = learner.log_regulariser.exp().item()
        rows.append(
            {
                "found by": f"gradient, from {start:g}",
                "λ": end,
                "query loss": query_loss(end, arguments.steps),
            }
        )
        curve.plot(path.values, np.interp(np.log(path.values), np.log(grid), losses), ".", label=f"from {start:g}")
        paths.plot(path.values, range(len(path.values)))
    paths.axvline(best, color="black", linestyle=":")
    curve.set(xscale="log", xlabel="λ", ylabel="query loss")
    paths.set(xlabel="λ", ylabel="training step")
    curve.legend(frameon=False)
    report(rows, figure, arguments)


if __name__ == "__main__":
    main()
