"""What does a learned linear space keep, and what does that cost on another family of classes?"""

import numpy as np
import torch
from common import accuracy, options, report, trainer
from matplotlib.figure import Figure

import datamodules
import fewshot


def learned_space(family: int, steps: int) -> tuple[fewshot.ProtoNet, np.ndarray]:
    """The learner, and how much it scales each direction of a basis whose first four carry the classes."""
    embedding = torch.nn.Linear(40, 40, bias=False)
    torch.nn.init.eye_(embedding.weight)
    learner = fewshot.ProtoNet(embedding, optimizer="sgd", lr=0.01)
    data = datamodules.Subspace(family=family, queries=5, tasks_per_step=1)
    trainer(steps).fit(learner, data)
    basis = np.linalg.qr(data.directions, mode="complete").Q
    return learner, np.linalg.norm(embedding.weight.detach().numpy() @ basis, axis=0)


def main() -> None:
    arguments = options(__doc__, steps=2000, seeds=4)
    learners, scales = zip(*(learned_space(f, arguments.steps) for f in range(arguments.seeds)), strict=True)
    raw = fewshot.ProtoNet(torch.nn.Identity())
    rows = []
    for name, offset in (("same family", 0), ("other family", 1000)):
        for shots in (1, 5):
            tests = [datamodules.Subspace(family=f + offset, shots=shots, queries=5) for f in range(len(learners))]
            before = np.array([accuracy(raw, data)["accuracy"] for data in tests])
            after = np.array([accuracy(*pair)["accuracy"] for pair in zip(learners, tests, strict=True)])
            change = after - before
            means = {"raw inputs": before.mean(), "learned space": after.mean()}
            rows.append({"classes": name, "shots": shots, **means, "least change": change.min(), "most": change.max()})
    for name, part in (("4 useful", slice(4)), ("36 other", slice(4, None))):
        rms = [np.sqrt(np.mean(scale[part] ** 2)) for scale in scales]
        print(f"RMS scale of the {name} directions: {min(rms):.2f} to {max(rms):.2f}")
    figure = Figure(figsize=(7, 3), layout="constrained")
    axes = figure.subplots()
    axes.bar(range(1, 41), scales[0], color=["C1"] * 4 + ["C0"] * 36)
    axes.set(xlabel="input direction (the first four carry the classes)", ylabel="learned scale")
    report(rows, figure, arguments)


if __name__ == "__main__":
    main()
