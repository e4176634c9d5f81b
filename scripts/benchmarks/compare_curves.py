"""Train a preset beside a plain twin, from the same weights and on the same episodes, and plot both query losses.

A method that scores under its published figure because of a fault in the fast path would part from its twin.
"""

import argparse
import copy
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from lightning import Callback, Trainer
from matplotlib.figure import Figure
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import Tensor

import fewshot.cli
from datamodules import Batch, Episode
from fewshot import configure_process
from fewshot.cli.repeats import keep_last
from fewshot.networks.block import ConvBlock
from fewshot.reports.tabulate import markdown
from scripts.benchmarks import peers
from scripts.benchmarks.workloads import FIXED_HEAD

PRESETS = [f"omniglot-{method}" for method in ("maml", "fomaml", "reptile")]
PEERS = {"MAML": "learn2learn", "FOMAML": "learn2learn", "Reptile": "plain loop", "ProtoNet": "EasyFSL"}
WINDOW = 10


def stock_layers(learner: Any) -> tuple[fewshot.MetaLearner, peers.Step]:
    """For a method with no peer: its own equations, one task at a time, in stock layers and plain autograd."""
    twin = copy.deepcopy(learner, {id(learner.trainer): None})
    for block in twin.modules():
        if isinstance(block, ConvBlock):
            block.fused = False

    def step(episodes: Episode) -> list[Tensor]:
        twin.progress.copy_(learner.progress)
        losses, tasks = [], len(episodes.support_x)
        for i in range(tasks):
            outcome = twin.meta_loss(episodes.select(i))
            (outcome.loss / tasks).backward()
            losses.append(outcome.metrics["loss"])
        return losses

    return twin, step


class Twin(Callback):
    """Takes each step of a real `fewshot fit` a second time, on weights of its own."""

    latest: ClassVar["Twin"]

    def on_fit_start(self, trainer: Trainer, learner: Any) -> None:
        Twin.latest = self
        self.losses: list[float] = []
        if peer := PEERS.get(type(learner).__name__):
            module = peers.stock_network(learner.network)
            self.name, self.step = peer, peers.PEERS[peer](module, learner)
            weights = list(module.parameters())
            self.optimizer = learner.outer_loop.build(weights, learner.lr, decayed=[w for w in weights if w.ndim > 1])
        else:
            self.name, (module, self.step) = "stock layers", stock_layers(learner)
            self.optimizer = module.configure_optimizers()

    def on_train_batch_end(self, trainer: Trainer, learner: Any, outputs: Any, batch: Batch, batch_idx: int) -> None:
        self.optimizer.zero_grad()
        self.losses.append(torch.stack(self.step(batch.episodes)).mean().item())
        for group in self.optimizer.param_groups:
            group["lr"] = trainer.optimizers[0].param_groups[0]["lr"]
        self.optimizer.step()


def curves(preset: str, steps: int, precision: str, root: str | None) -> dict[str, np.ndarray]:
    """Our query loss and the twin's, as means over each window of steps."""
    options = f"--preset {preset} --trainer.max_steps {steps} --trainer.log_every_n_steps {WINDOW}"
    options += " --trainer.limit_val_batches 0 --data.train_queries 3 --trainer.callbacks+ __main__.Twin"
    options += f" --trainer.precision {precision}"
    if preset.rpartition("-")[2] in ("maml", "fomaml", "reptile"):
        options += " --model.normalisation transductive"  # As the peers are.
        options += f" {FIXED_HEAD}" if preset.startswith("omniglot") else " --model.any_ways false --data.train_ways 5"
    data = ["--data.root", root] if root else []
    configure_process()  # Each time, because importing a peer undoes part of it.
    with tempfile.TemporaryDirectory() as run:
        if status := fewshot.cli.run(keep_last(["fit", *options.split(), "--run_dir", run, *data])):
            raise SystemExit(status)
        logged = EventAccumulator(str(Path(run, "tensorboard"))).Reload().Scalars("train/loss")
    theirs = np.reshape(Twin.latest.losses, (-1, WINDOW)).mean(1)
    return {"fewshot": np.array([event.value for event in logged]), Twin.latest.name: theirs}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("presets", nargs="*", default=PRESETS, help="Of ProtoNet, or a method with inner steps.")
    parser.add_argument("--root", help="A folder with omniglot/ and mini-imagenet/.")
    parser.add_argument("--steps", type=int, default=100, help=f"A multiple of {WINDOW}.")
    parser.add_argument(
        "--precision", choices=["32-true", "64-true"], default="32-true", help="A gap due to rounding closes at 64."
    )
    parser.add_argument("--figure", type=Path, default="curves.png")
    options = parser.parse_args()
    if options.steps < 1 or options.steps % WINDOW:
        parser.error(f"--steps must be a positive multiple of {WINDOW}.")
    if not find_spec("learn2learn"):
        parser.error("learn2learn is missing. Run scripts/install_learn2learn.sh.")
    columns = min(4, len(options.presets))
    lines, rows = -(-len(options.presets) // columns), []
    figure = Figure(figsize=(3 * columns, 2.6 * lines), layout="constrained")
    for i, preset in enumerate(options.presets, 1):
        axes = figure.add_subplot(lines, columns, i)
        both = curves(preset, options.steps, options.precision, options.root)
        for (name, losses), style in zip(both.items(), ("o-", "x--"), strict=True):
            axes.plot(WINDOW * np.arange(1, len(losses) + 1), losses, style, markersize=4, label=name)
        axes.set(title=preset, xlabel="step", ylabel="query loss")
        axes.legend(frameon=False)
        ours, theirs = both.values()
        rows.append([preset, [*both][1], f"{ours[-1]:.3f}", f"{theirs[-1]:.3f}", f"{abs(ours - theirs).max():.2g}"])
    print(markdown(["Preset", "Twin", "Our last loss", "The twin's", "Largest gap"], rows))
    figure.savefig(options.figure, dpi=90)


if __name__ == "__main__":
    main()
