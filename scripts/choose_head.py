"""Set the head of `fewshot.Classifier` beside tuned logistic regression, and measure how it tells strangers.

The regression is class-balanced, and gets the best of five settings for each domain and size of task, as judged on
the very queries that are scored. No user could tune it so well.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import torch
from own_data import domains
from own_data.sampling import embedded, tasks
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fewshot
from fewshot.serving.copies import find_copies
from fewshot.serving.head import Head
from fewshot.serving.held_out import familiarity

SHOTS = {"1": [1], "2": [2], "5": [5], "15": [15], "1 to 20": [2, 20, 1, 10, 5]}
REGRESSIONS = [LogisticRegression(C=C, class_weight="balanced") for C in (1, 30, 1000)]
REGRESSIONS += [make_pipeline(StandardScaler(), LogisticRegression(C=C, class_weight="balanced")) for C in (0.003, 1)]


def compare(x: torch.Tensor, y: np.ndarray, ways: int, shots: list[int], kind: str) -> tuple[float, float, float]:
    """Our accuracy, the best regression's, and the mean gap between our confidence and accuracy over ten bins."""
    confidence, right, theirs = [], [], []
    for support, labels, queries, truth in tasks(y, ways, shots, max(3, 160 // ways)):
        classes = torch.from_numpy(labels)
        head = Head(x[support], classes, None, find_copies(x[support], classes, torch.arange(len(classes))), kind)
        chances = head(x[queries]).softmax(1).numpy()
        confidence, right = [*confidence, *chances.max(1)], [*right, *(chances.argmax(1) == truth)]
        theirs.append([model.fit(x[support].numpy(), labels).score(x[queries].numpy(), truth) for model in REGRESSIONS])
    gaps = np.bincount((np.array(confidence) * 10).astype(int).clip(max=9), np.array(confidence) - right)
    return np.mean(right), np.mean(theirs, 0).max(), np.abs(gaps).sum() / len(right)


def strangers(x: torch.Tensor, y: np.ndarray) -> str:
    """Half the classes are known, by five examples each."""
    scores = []
    for support, _, queries, _ in tasks(y, (y.max() + 1) // 2, [5], 20):
        members, others = (familiarity(x[rows], x[support]) for rows in (queries, ~np.isin(y, y[support])))
        least = np.quantile(familiarity(x[support], x[support], torch.arange(len(support))), 0.05, method="weibull")
        auroc = roc_auc_score([1] * len(members) + [0] * len(others), torch.cat([members, others]))
        scores.append([auroc, *((part < least).float().mean() for part in (members, others))])
    return "{:.2f} | {:.1%} | {:.0%}".format(*np.mean(scores, 0))


def out_of_scope(root: Path) -> str:
    classifier = fewshot.Classifier(reject=0.05).fit(
        *domains.some(zip(*domains.clinc(root, "train"), strict=True), 150, 10)
    )
    members, others = (classifier.familiarity(domains.clinc(root, split)[0]) for split in ("test", "oos_test"))
    auroc = roc_auc_score([1] * len(members) + [0] * len(others), [*members, *others])
    return "{:.2f} | {:.1%} | {:.0%}".format(
        auroc, *((x < classifier.least_familiarity()).mean() for x in (members, others))
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="A folder with omniglot/, mini-imagenet/, banking77/ and clinc150/.")
    parser.add_argument("--test", action="store_true", help="The domains that no setting was chosen on.")
    parser.add_argument("--cache", type=Path, default=Path("runs/features"), help="Where features are kept.")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    features = {
        name: embedded(name, options.root, options.cache)
        for name in (domains.TEST if options.test else domains.VALIDATION)
    }
    print("| Domain | Classes |", " | ".join(f"{name} shot(s)" for name in SHOTS), "| Worst gap |")
    errors = []
    for name, (x, y) in features.items():
        found = 100 * np.array(
            [
                [compare(x, y, ways, shots, domains.kind_of(name)) for ways in (2, 5, y.max() + 1)]
                for shots in SHOTS.values()
            ]
        )
        cells = (f"{ours:.1f} ({ours - theirs:+.1f})" for ours, theirs, _ in found.mean(1))
        print(
            f"| {name} | {y.max() + 1} | {' | '.join(cells)} | {(found[..., 0] - found[..., 1]).min():+.1f} |",
            flush=True,
        )
        errors.append(found[..., 2].mean(1) / 100)
    print("| Calibration error | |", " | ".join(f"{error:.3f}" for error in np.mean(errors, 0)), "| |")
    print("\n| Strangers | AUROC | Members rejected | Strangers rejected |")
    for name, (x, y) in features.items():
        print(f"| {name} | {strangers(x, y)} |")
    if options.test:
        print(f"| CLINC150's out-of-scope queries, 10 shots | {out_of_scope(options.root)} |")


if __name__ == "__main__":
    main()
