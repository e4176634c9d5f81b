"""Choose the head of `fewshot predict` on Mini-ImageNet's validation classes, or score the default on test.

Each head's sharpness is tuned for the query loss, since a printed confidence should be a probability.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

import fewshot
from datamodules import ClassTasks, Draws, EpisodeSize, Split
from datamodules.storage.images import ImageFormat, class_folders
from datamodules.storage.items import ArrayItems
from fewshot import interval
from fewshot.networks.pretrained import DEFAULT_BACKBONE
from fewshot.serving.adapted import untrained_learner

RAW = torch.nn.Identity()
RIDGES = [{"regulariser": r, "scale": s} for r in (0.1, 0.3, 1.0) for s in (14, 20, 28, 40)]
HEADS: list[tuple[Any, list[dict[str, Any]]]] = [
    (fewshot.ProtoNet, [{"temperature": t} for t in (0.05, 0.07, 0.1, 0.14)]),
    (fewshot.MatchingNetwork, [{"temperature": t} for t in (0.03, 0.05, 0.07)]),
    (fewshot.Logistic, [{"regulariser": r} for r in (1e-6, 1e-8)]),
    (fewshot.Ridge, RIDGES),
]
# The support examples of each class.
SIZES = {"5-way 1-shot": [1] * 5, "5-way 5-shot": [5] * 5, "1, 2, 5, 10 and 20 shots": [1, 2, 5, 10, 20]}


@torch.no_grad()
def embedded(root: Path, split: Split, images: int, network: Any) -> ClassTasks:
    """The first images of each class, read and embedded as `predict` does it."""
    read, classes = ImageFormat(network.size).read, class_folders(root / split)
    batches = (torch.from_numpy(np.stack([read(p) for p in paths[:images]])) / 255 for paths in classes.values())
    features = torch.cat([network(x) for x in tqdm(batches, split, len(classes), leave=False)])
    rows = {name: np.arange(i * images, (i + 1) * images) for i, name in enumerate(classes)}
    return ClassTasks(ArrayItems(features), rows, "")


@torch.no_grad()
def measure(learner: fewshot.MetaLearner, tasks: ClassTasks, shots: list[int], episodes: int) -> dict[str, float]:
    batch = tasks.draw(Draws(0, "heads", range(episodes)), EpisodeSize(len(shots), max(shots), 15))
    outputs = []
    for x, y, queries, _ in zip(*batch, strict=True):
        kept = torch.cat([(y == label).nonzero()[:count, 0] for label, count in enumerate(shots)])
        outputs.append(learner.adapt_embedded(x[kept], y[kept])(queries))
    logits = torch.stack(outputs)
    confidence, predicted = logits.softmax(2).max(2)
    right = (predicted == batch.query_y).double()
    loss = torch.nn.functional.cross_entropy(logits.mT, batch.query_y).item()
    return interval(right.mean(1)) | {
        "loss": loss,
        "ece": calibration_error(confidence.flatten(), right.flatten()),
    }


def calibration_error(confidence: Tensor, right: Tensor) -> float:
    """The mean gap between confidence and accuracy, over 15 bins of equal width."""
    bins = (confidence * 15).long().clamp(max=14)
    return bins.bincount(confidence - right).abs().sum().item() / len(right)


def show(name: str, scores: list[dict[str, float]]) -> None:
    cells = (f"{100 * s['mean']:.1f} ± {100 * s['ci95']:.1f}, loss {s['loss']:.3f}, ECE {s['ece']:.3f}" for s in scores)
    print(f"| {name} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="Mini-ImageNet as {val,test}/<class>/ folders.")
    parser.add_argument("--test", action="store_true", help="Score the present default on test classes.")
    parser.add_argument("--images", type=int, default=40, help="Images of each class.")
    parser.add_argument("--episodes", type=int, default=600)
    options = parser.parse_args()
    default = untrained_learner(DEFAULT_BACKBONE)
    tasks = embedded(options.root, "test" if options.test else "val", options.images, default.network)
    print("| Head |", " | ".join(SIZES), "|")

    def scores(learner: fewshot.MetaLearner, episodes: int = options.episodes) -> list[dict[str, float]]:
        return [measure(learner, tasks, shots, episodes) for shots in SIZES.values()]

    if options.test:
        return show("default", scores(default))
    for method, candidates in HEADS:
        learners = [method(RAW, **settings) for settings in candidates]
        best = np.argmin([sum(score["loss"] for score in scores(learner, 100)) for learner in learners])
        show(f"{method.__name__} {candidates[best]}", scores(learners[best]))


if __name__ == "__main__":
    main()
