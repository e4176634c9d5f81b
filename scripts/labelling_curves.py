"""Accuracy against the number of labels: `Classifier.suggest` beside random choice and logistic regression."""

import argparse
import warnings
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.linear_model import LogisticRegression

import fewshot
from scripts.own_data import domains

ROUNDS = 2, 1, 1, 2
WAYS = "suggest", "random", "random, logistic regression"


def _halves(domain: domains.Domain) -> tuple[domains.Domain, domains.Domain]:
    order = np.random.default_rng(0).permutation(len(domain[1]))
    pool, test = (([domain[0][i] for i in rows], [domain[1][i] for i in rows]) for rows in np.array_split(order, 2))
    return pool, test


def _digits() -> domains.Domain:
    data = domains.load_digits()
    return list(data.data), list(map(str, data.target))


def _photographs(root: Path, split: str) -> domains.Domain:
    return domains.photographs(root, split, each=60)


#: Each domain's backbone, its labels in a round of size 1, and its pool and test set.
VALIDATION: dict[str, Any] = {
    "Banking77, training texts": (None, 77, lambda root: _halves(domains.banking(root, "train"))),
    "CLINC150, validation texts": (None, 100, lambda root: _halves(domains.clinc(root, "val"))),
}
TEST: dict[str, Any] = {
    "Banking77": (None, 77, lambda root: (domains.banking(root, "train"), domains.banking(root, "test"))),
    "CLINC150": (None, 100, lambda root: _halves(domains.clinc(root, "test"))),
    "Photographs": (domains.RESNET, 20, lambda root: _halves(_photographs(root, "test"))),
    "Digits, as a table": (None, 15, lambda root: _halves(_digits())),
}


def curves(backbone: str | None, size: int, pool: domains.Domain, test: domains.Domain, seed: int) -> np.ndarray:
    """For each round: the three ways' accuracies, and what the audit says of the first."""
    (inputs, labels), truth = pool, np.array(test[1])
    chosen, reasons, found = [], [], []
    order, classifier = np.random.default_rng(seed).permutation(len(labels)), fewshot.Classifier(backbone, seed=seed)
    for share in ROUNDS:
        more = classifier.suggest(inputs, share * size)
        chosen, reasons = chosen + more.positions, reasons + more.reasons
        classifier.fit([inputs[i] for i in chosen], [labels[i] for i in chosen], reasons=reasons)
        x, y = ([part[i] for i in order[: len(chosen)]] for part in pool)
        plain = fewshot.Classifier(backbone).fit(x, y)
        logistic = LogisticRegression(C=100, class_weight="balanced").fit(plain.transform(x), y)
        scores = (model.score(test[0], truth) for model in (classifier, plain))
        found.append([*scores, logistic.score(plain.transform(test[0]), truth), classifier.held_out_accuracy_])
    return 100 * np.array(found)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="A folder with banking77/, clinc150/ and mini-imagenet/.")
    parser.add_argument("--test", action="store_true", help="The domains that no setting was chosen on.")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    fewshot.configure_process()
    warnings.simplefilter("ignore")
    chosen = TEST if options.test else VALIDATION
    figure = Figure(figsize=(3.1 * len(chosen), 3.3), layout="constrained")
    print("| Domain | Labels | `suggest` | Random | Logistic regression | The audit's estimate |")
    for axes, (name, (backbone, size, load)) in zip(figure.subplots(1, len(chosen)), chosen.items(), strict=True):
        pool, test = load(options.root)
        found = np.mean([curves(backbone, size, pool, test, seed) for seed in range(options.seeds)], 0)
        counts = size * np.cumsum(ROUNDS)
        columns = [" / ".join(f"{x:.1f}" for x in column) for column in found.T]
        print(f"| {name} | {' / '.join(map(str, counts))} | {' | '.join(columns)} |", flush=True)
        for way, column, style in zip(WAYS, found.T, ("o-", "s--", "^:"), strict=False):
            axes.plot(counts, column, style, label=way, markersize=4)
        axes.set(title=name, xlabel="labels")
    figure.axes[0].set_ylabel("test accuracy (%)")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    if options.plot:
        figure.savefig(options.plot, dpi=90)


if __name__ == "__main__":
    main()
