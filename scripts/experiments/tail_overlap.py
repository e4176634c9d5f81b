"""Why first-order MAML needs data in its last mini-batch that the inner loop has not fitted."""

from typing import Any

import lightning
from common import accuracy, options, report, trainer
from matplotlib.figure import Figure

import datamodules
import fewshot

METHODS = ("shared-tail FOMAML", "separate-tail FOMAML", "Reptile")
# (mini-batches of a task, the tail included; examples in each). A task has 100 examples.
BY_STEPS = [(2, 25), (4, 25), (5, 25), (8, 25)]
BY_BATCH = [(4, 25), (4, 50), (4, 100)]
RATE = 0.075


def run(method: str, batches: int, size: int, arguments: Any) -> dict[str, float]:
    lightning.seed_everything(0, verbose=False)
    network = fewshot.Conv4((1, 28, 28), 5, filters=32, strided=True, init="xavier")
    inner: dict[str, Any] = {
        "inner_lr": RATE,
        "inner_batch": size,
        "eval_inner_steps": 5,
        "eval_inner_batch": 25,
    }
    held_out = 5 if method.startswith("separate") else 0
    learner: fewshot.MetaLearner
    if method == "Reptile":
        learner = fewshot.Reptile(network, inner_steps=batches, lr=1.0, **inner)
    else:
        tail: Any = method.split("-")[0]
        # An outer step of 1 on the last inner step's movement is SGD at the inner rate.
        learner = fewshot.FOMAML(
            network, tail=tail, inner_steps=batches - 1, optimizer="sgd", lr=RATE, schedule="linear", **inner
        )
    data = datamodules.Omniglot(
        arguments.root,
        shots=5,
        queries=3,
        train_shots=20 - held_out,
        train_queries=held_out,
        tasks_per_step=1,
        test_episodes=arguments.episodes,
    )
    trainer(arguments.steps).fit(learner, data)
    return accuracy(learner, data)


def main() -> None:
    arguments = options(__doc__, steps=500, omniglot=True)
    settings = list(dict.fromkeys(BY_STEPS + BY_BATCH))
    scores = {(method, *setting): run(method, *setting, arguments) for setting in settings for method in METHODS}
    rows = [
        {"mini-batches": batches, "size": size}
        | {method: scores[method, batches, size]["accuracy"] for method in METHODS}
        | {"widest ci95": max(scores[method, batches, size]["ci95"] for method in METHODS)}
        for batches, size in settings
    ]
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    labels = "mini-batches of 25", "size of each of 4 mini-batches"
    for i, (axes, sweep) in enumerate(zip(figure.subplots(1, 2, sharey=True), (BY_STEPS, BY_BATCH), strict=True)):
        for method in METHODS:
            means, errors = zip(*(scores[method, *setting].values() for setting in sweep), strict=True)
            axes.errorbar([setting[i] for setting in sweep], means, errors, marker="o", label=method)
        axes.set_xlabel(labels[i])
    figure.axes[0].set_ylabel("5-way 5-shot accuracy (%)")
    figure.axes[0].legend(frameon=False)
    report(rows, figure, arguments)


if __name__ == "__main__":
    main()
