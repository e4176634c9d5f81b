"""Banking77 at 10 shots: the frozen backbone, `tune`, and SetFit, on one backbone, thread count and precision.

SetFit (`pip install setfit`) follows its paper's recipe: 20 pairs of each kind for each example, and one epoch.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np

import fewshot
from datamodules.storage.hub import DEFAULT_TEXT_BACKBONE
from scripts.own_data.domains import banking


def setfit(texts: list[str], labels: list[str], seed: int) -> object:
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    model = SetFitModel.from_pretrained(DEFAULT_TEXT_BACKBONE, device="cpu")
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "report_to": "none", "show_progress_bar": False}
        settings = TrainingArguments(folder, batch_size=16, num_epochs=1, num_iterations=20, seed=seed, **quiet)
        Trainer(model, settings, Dataset.from_dict({"text": texts, "label": labels})).train()
    return model


CONTENDERS = {
    "frozen": lambda x, y, seed: fewshot.Classifier().fit(x, y),
    "tune": lambda x, y, seed: fewshot.Classifier(tune=True, seed=seed).fit(x, y),
    "setfit": setfit,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="A folder with banking77/.")
    parser.add_argument("--contenders", nargs="+", default=list(CONTENDERS), choices=CONTENDERS)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    fewshot.keep_freed_memory()
    support, (queries, truth) = banking(options.root, "train_10"), banking(options.root, "test")
    fewshot.Classifier().fit(["to load", "the libraries"], [0, 1])
    for name in options.contenders:
        start = time.process_time()
        model = CONTENDERS[name](*support, options.seed)
        right = np.mean([str(x).lower() == y.lower() for x, y in zip(model.predict(queries), truth, strict=True)])
        print(f"| {name} | {100 * right:.1f} | {time.process_time() - start:.0f} s |", flush=True)


if __name__ == "__main__":
    main()
