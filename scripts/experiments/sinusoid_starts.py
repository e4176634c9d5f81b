"""Which starting point adapts to a new sine wave in five gradient steps?"""

import copy
from typing import Any

import lightning
import numpy as np
import torch
from common import options, report, test, trainer
from matplotlib.figure import Figure

import datamodules
import fewshot

DIVERGED = 100.0  # Far above the 12.5 that predicting zero costs on the largest wave.
WAVES = 2000
ROWS = [
    ("random", 0.01),
    ("joint", 0.01),
    ("MAML", 0.01),
    ("joint", 0.001),
    ("FOMAML", 0.01),
    ("Reptile", 0.003),
]


def starts(seed: int, steps: int) -> dict[str, torch.nn.Module]:
    """One random network, and what each method makes of it."""
    lightning.seed_everything(seed, verbose=False)
    networks: dict[str, Any] = {"random": fewshot.MLP(1, 1, init="he")}
    methods: dict[str, Any] = {"joint": fewshot.Joint, "MAML": fewshot.MAML, "FOMAML": fewshot.FOMAML}
    for name, method in methods.items():
        networks[name] = copy.deepcopy(networks["random"])
        trainer(steps).fit(method(networks[name], inner_lr=0.01, lr=0.001), datamodules.Sinusoid(tasks_per_step=8))
    # The same 20 points a task, passed over twice in mini-batches of 10.
    networks["Reptile"] = copy.deepcopy(networks["random"])
    reptile = fewshot.Reptile(networks["Reptile"], inner_steps=4, inner_batch=10, inner_lr=0.003)
    trainer(steps).fit(reptile, datamodules.Sinusoid(tasks_per_step=8, train_shots=20, train_queries=0))
    return networks


def waves(frequency: float = 1.0) -> datamodules.Sinusoid:
    return datamodules.Sinusoid(frequency=(frequency, frequency), queries=200, query_grid=True, test_episodes=WAVES)


def errors(network: torch.nn.Module, rate: float, frequency: float) -> np.ndarray:
    """(waves, steps) errors of plain fine-tuning."""
    table = test(fewshot.Joint(network, inner_steps=5, inner_lr=rate), waves(frequency)).values["loss"]
    return table.nan_to_num(np.inf, np.inf).numpy()


def main() -> None:
    arguments = options(__doc__, steps=5000, seeds=5)
    seeds = [starts(seed, arguments.steps) for seed in range(arguments.seeds)]
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    curves, shapes = figure.subplots(1, 2)
    rows = []
    for name, rate in ROWS:
        inside, outside = (np.stack([errors(s[name], rate, f) for s in seeds]) for f in (1.0, 2.0))
        medians = np.median(inside, axis=1)
        # What one training seed and one set of 100 waves would report.
        low, high = np.percentile(np.median(inside[..., -1].reshape(-1, 100), axis=1), [2.5, 97.5])
        rows.append(
            {
                "start": name,
                "step": rate,
                "median before": float(np.median(medians[:, 0])),
                "median after": float(np.median(medians[:, -1])),
                "after, lowest seed": float(medians[:, -1].min()),
                "after, highest seed": float(medians[:, -1].max()),
                "after, on 100 waves (95%)": f"{low:.2f} to {high:.2f}",
                "improved of 100": 100 * float((inside[..., -1] < inside[..., 0]).mean()),
                "diverged of 100": 100 * float((inside[..., -1] > DIVERGED).mean()),
                "after, at frequency 2": float(np.median(np.median(outside[..., -1], axis=1))),
            }
        )
        curves.plot(np.median(medians, axis=0), marker=".", label=f"{name}, {rate}")
        curves.fill_between(range(6), medians.min(0), medians.max(0), alpha=0.15)
    curves.set(xlabel="gradient step", ylabel="median MSE (band: seeds)", yscale="log")
    curves.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    grid = torch.linspace(-5, 5, 200)[:, None]
    for i, networks in enumerate(seeds):
        shapes.plot(grid, networks["joint"](grid).detach(), color="C1", alpha=0.6, label=None if i else "joint")
    shapes.plot(grid, 2.55 * 2 / np.pi * grid.cos(), "k--", label="the family's mean, 1.62·cos x")
    shapes.set(xlabel="x", ylabel="prediction before adapting")
    shapes.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    report(rows, figure, arguments)


if __name__ == "__main__":
    main()
