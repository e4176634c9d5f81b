"""Which of a task's inner gradients, g1 to g4, make a good outer update?"""

import lightning
from common import accuracy, options, report, trainer
from matplotlib.figure import Figure

import datamodules
import fewshot

UPDATES = {
    "g1": [1],
    "g2": [0, 1],
    "g1+g2": [1, 1],
    "g3": [0, 0, 1],
    "g1+g2+g3": [1, 1, 1],
    "g4": [0, 0, 0, 1],
    "g1+…+g4": [1, 1, 1, 1],
}


def main() -> None:
    arguments = options(__doc__, steps=3000, omniglot=True, names=UPDATES)
    rows = []
    updates = {name: UPDATES[name] for name in arguments.only or UPDATES}
    for name, weights in updates.items():
        lightning.seed_everything(0, verbose=False)
        # 5·k shots make k disjoint mini-batches of 25.
        data = datamodules.Omniglot(
            arguments.root,
            shots=5,
            queries=3,
            train_shots=5 * len(weights),
            train_queries=0,
            tasks_per_step=1,
            test_episodes=arguments.episodes,
        )
        network = fewshot.Conv4((1, 28, 28), 5, filters=32, strided=True, init="xavier")
        learner = fewshot.Reptile(
            network,
            inner_steps=len(weights),
            gradient_weights=weights,
            inner_lr=0.075,
            inner_batch=25,
            lr=0.25,
            eval_inner_steps=5,
        )
        trainer(arguments.steps).fit(learner, data)
        rows.append({"update": name, **accuracy(learner, data)})
    figure = Figure(figsize=(7, 3.2), layout="constrained")
    axes = figure.subplots()
    colours = ["C0" if sum(weights) == 1 else "C1" for weights in updates.values()]
    axes.bar(list(updates), [r["accuracy"] for r in rows], yerr=[r["ci95"] for r in rows], color=colours)
    axes.set(
        ylabel="5-way 5-shot accuracy (%)",
        xlabel="outer update: the last gradient (blue), or the sum (orange)",
    )
    report(rows, figure, arguments)


if __name__ == "__main__":
    main()
