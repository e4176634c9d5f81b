"""What is sharing batch-norm statistics among queries worth, and when does it fail?"""

from typing import Any

import lightning
import numpy as np
import torch
from common import options, report, trainer
from matplotlib.figure import Figure

import datamodules
import fewshot
from fewshot import interval

CONDITIONS = ("one query of each class", "one query at a time", "four of one class, one of another")


def trained(method: str, normalisation: Any, arguments: Any) -> fewshot.MetaLearner:
    lightning.seed_everything(0, verbose=False)
    learner: fewshot.MetaLearner
    if method == "MAML":
        network = fewshot.Conv4((1, 28, 28), 5, filters=32, strided=True, head_std=0.0)
        settings: dict[str, Any] = {"inner_lr": 0.4, "lr": 0.003, "schedule": "cosine", "eval_inner_steps": 3}
        learner = fewshot.MAML(network, normalisation=normalisation, **settings)
        data = datamodules.Omniglot(arguments.root, queries=1, tasks_per_step=16)
    else:
        network = fewshot.Conv4((1, 28, 28), 5, filters=32, strided=True)
        settings = {"inner_optimizer": "adam", "inner_lr": 0.003, "inner_batch": 10, "eval_inner_steps": 20}
        learner = fewshot.Reptile(network, normalisation=normalisation, **settings)
        data = datamodules.Omniglot(arguments.root, train_shots=10, train_queries=0, tasks_per_step=5)
    trainer(arguments.steps).fit(learner, data)
    return learner.cpu().eval()


@torch.no_grad()
def accuracies(learner: fewshot.MetaLearner, episode: datamodules.Episode) -> list[float]:
    """One episode's accuracy under each of the conditions."""
    predict = learner.adapt(episode.support_x, episode.support_y)
    of_class = [episode.query_x[episode.query_y == label] for label in range(5)]
    balanced, labels = torch.stack([queries[0] for queries in of_class]), torch.arange(5)
    outcomes = [
        predict(balanced).argmax(1) == labels,
        torch.cat([predict(query[None]) for query in balanced]).argmax(1) == labels,
        predict(torch.cat([of_class[0], of_class[1][:1]])).argmax(1) == torch.tensor([0, 0, 0, 0, 1]),
    ]
    return [100 * right.float().mean().item() for right in outcomes]


def main() -> None:
    arguments = options(__doc__, steps=1500, omniglot=True)
    data = datamodules.Omniglot(arguments.root, queries=4)
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    axes, rows = figure.subplots(), []
    for method in ("MAML", "Reptile"):
        for normalisation in ("support", "transductive"):
            # Reptile's training sees no query, so one model serves both.
            if method == "MAML" or normalisation == "support":
                learner = trained(method, normalisation, arguments)
            learner.normalisation = normalisation  # type: ignore[assignment]
            table = torch.tensor([accuracies(learner, data.episode("test", i)) for i in range(arguments.episodes)])
            means, errors = zip(*(interval(column).values() for column in table.T), strict=True)
            name = f"{method}, {'transductive' if learner.transductive else 'inductive'}"
            axes.bar(np.arange(3) + 0.2 * (len(rows) - 1.5), means, 0.2, yerr=errors, label=name)
            rows.append({"model": name, **dict(zip(CONDITIONS, means, strict=True)), "widest ci95": max(errors)})
    axes.set_xticks(range(3), CONDITIONS)
    axes.set_ylabel("5-way 1-shot accuracy (%)")
    axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    report(rows, figure, arguments)


if __name__ == "__main__":
    main()
