"""Fit the confidence of a head that has one example of each class on the validation domains, or measure it on others.

In the fit, a domain counts by how far one example lifts its accuracy above chance, since nobody labels at chance.
"""

import argparse
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from own_data import domains, tables
from own_data.sampling import embedded, tasks
from scipy.optimize import minimize

import fewshot
from fewshot.serving.head import ONE_SHOT, Head

TASKS = 100


class Queries(NamedTuple):
    """Those of many tasks with one number of classes."""

    logits: torch.Tensor
    evidence: torch.Tensor
    truth: torch.Tensor

    def scaled(self, weights: Any) -> torch.Tensor:
        return self.logits * (self.evidence @ torch.as_tensor(weights).double()).exp()[:, None]

    def gaps(self, weights: Any) -> np.ndarray:
        """In each of ten bins, the confidence less the accuracy, times the bin's share of the queries."""
        confidence, chosen = self.scaled(weights).softmax(1).max(1)
        bins = (10 * confidence).long().clamp(max=9)
        return bins.bincount(confidence - (chosen == self.truth).double(), 10).numpy() / len(bins)

    def lift(self) -> float:
        chance = 1 / self.logits.shape[1]
        return max(0.0, (self.logits.argmax(1) == self.truth).double().mean().item() - chance) / (1 - chance)


def queries_of(inputs: Any, y: np.ndarray) -> Iterator[Queries]:
    """For tasks of 2, 5 and all the classes. `inputs` is a frame, or else features."""
    for ways in sorted({2, min(5, y.max() + 1), y.max() + 1}):
        parts = []
        for support, labels, rows, truth in tasks(y, ways, [1], max(5, min(TASKS, 600 // ways))):
            with suppress(fewshot.InputError):  # A few rows can leave a column in doubt.
                if isinstance(inputs, torch.Tensor):
                    head, x = Head(inputs[support], torch.from_numpy(labels)), inputs[rows]
                else:
                    fitted = (classifier := fewshot.Classifier().fit(inputs.iloc[support], labels)).fitted_
                    head, x = fitted.head, fitted.encoder.embed(classifier.values_of(inputs.iloc[rows]))
                logits = head.ensemble(x) @ head.calibration.weights
                parts.append((logits.double(), head.one_shot_evidence(x, logits).double(), torch.from_numpy(truth)))
        yield Queries(*map(torch.cat, zip(*parts, strict=True)))


def fitted_weights(found: list[list[Queries]]) -> list[float]:
    def loss(weights: np.ndarray) -> float:
        return sum(q.lift() * F.cross_entropy(q.scaled(weights), q.truth).item() / len(x) for x in found for q in x)

    return minimize(loss, np.zeros(4)).x.round(3).tolist()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="A folder with omniglot/, mini-imagenet/, banking77/ and clinc150/.")
    parser.add_argument("--test", action="store_true", help="Measure on the domains that nothing was fitted on.")
    parser.add_argument("--cache", type=Path, default=Path("runs/features"), help="Where features are kept.")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    found: dict[str, dict[str, list[Queries]]] = {"text": {}, "image": {}, "features": {}}
    for name in domains.TEST if options.test else domains.VALIDATION:
        found[domains.kind_of(name)][name] = list(queries_of(*embedded(name, options.root, options.cache)))
    for name, load in (tables.TEST if options.test else tables.VALIDATION).items():
        frame, labels = load()
        found["features"][name] = list(queries_of(frame, np.unique(labels, return_inverse=True)[1]))
    print("| Domain | Calibration error on a fixed scale | Calibration error | Confidence less accuracy |")
    for kind, named in found.items():
        weights = ONE_SHOT.get(kind, [0] * 4) if options.test else fitted_weights(list(named.values()))
        gaps = {name: np.array([[q.gaps(w) for w in ([0] * 4, weights)] for q in x]) for name, x in named.items()}
        gaps[f"All ({kind}: {weights}), pooled"] = np.mean([x.mean(0) for x in gaps.values()], 0)[None]
        for name, x in gaps.items():
            before, after = np.abs(x).sum(2).mean(0)
            print(f"| {name} | {before:.3f} | {after:.3f} | {x[:, 1].sum(1).mean():+.3f} |")


if __name__ == "__main__":
    main()
