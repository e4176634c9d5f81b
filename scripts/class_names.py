"""What the classes' names add to their examples: on Banking77's test texts, and on CIFAR-100 under CLIP."""

import argparse
import warnings
from pathlib import Path
from typing import Any

import numpy as np

import fewshot
from fewshot.networks.clip import DEFAULT_CLIP
from scripts.own_data import domains

SHOTS = 1, 2, 5


def cifar(folder: Path, each: int) -> domains.Domain:
    files = [file for own in sorted(folder.iterdir()) for file in sorted(own.iterdir())[-each:]]
    return files, [file.parent.name for file in files]


def accuracy(known: domains.Domain, test: domains.Domain, shots: int, seed: int, names: Any, **options: Any) -> float:
    """`names` gives each class the label that the classifier sees."""
    labels, rng = np.array(known[1]), np.random.default_rng(seed)
    rows = [row for name in names for row in rng.permutation(np.flatnonzero(labels == name))[:shots]]
    classifier = fewshot.Classifier(classes=list(names.values()), **options)
    classifier.fit([known[0][row] for row in rows], [names[labels[row]] for row in rows])
    return 100 * classifier.score(test[0], [names[label] for label in test[1]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="A folder with banking77/.")
    parser.add_argument("cifar", type=Path, help="A folder with CIFAR-100's train/ and test/.")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    images = {"backbone": DEFAULT_CLIP, "inputs": "image"}
    cases = {
        "Banking77": (domains.banking(options.root, "train"), domains.banking(options.root, "test"), {}),
        "CIFAR-100": (cifar(options.cifar / "train", 6), cifar(options.cifar / "test", 10), images),
    }
    print(f"| Data | Names | No example | {' | '.join(map(str, SHOTS))} |")
    for title, (known, test, given) in cases.items():
        classes = sorted(set(known[1]))
        true, shuffled = (dict(zip(classes, order, strict=True)) for order in (classes, np.roll(classes, 31).tolist()))
        ways = {"Used": (true, {}), "Not used": (true, {"use_names": False}), "Misleading": (shuffled, {})}
        for way, (names, more) in ways.items():
            cells = [f"{accuracy(known, test, 0, 0, names, **given):.1f}" if way == "Used" else ""]
            for shots in SHOTS:
                scores = [accuracy(known, test, shots, seed, names, **given, **more) for seed in range(options.seeds)]
                cells.append(f"{np.mean(scores):.1f}")
            print(f"| {title} | {way} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
