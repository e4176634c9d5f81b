"""Trains and tests every method in float64, and saves each rank's outcome: `python -m tests.ranks FOLDER N`."""

import sys

import torch
from torch import nn

import datamodules
import fewshot
from tests.helpers import METHODS, REGRESSORS, conv, patterns_for, trainer

REWARDED = {
    "policy MAML": (fewshot.PolicyMAML, fewshot.Policy, datamodules.Navigation),
    "RL²": (fewshot.RL2, fewshot.TabularRecurrent, datamodules.RandomMDP),
}


def awkward(_):
    network = nn.Sequential(nn.Flatten(), nn.Linear(256, 8), nn.Dropout(), nn.Linear(8, 3))
    network[1].bias.requires_grad = False
    network.unused = nn.Parameter(torch.ones(2))
    return fewshot.MAML(network)


def outcomes(processes):
    results = {}
    for name, make in (METHODS | {"dropout, frozen and unused": awkward}).items():
        torch.manual_seed(0)
        learner = make(conv)
        data = patterns_for(learner, tasks_per_step=5, test_episodes=7, val_episodes=1, seed=0)
        run = trainer(3, devices=processes, precision="64-true")
        run.fit(learner, data)
        run.test(learner, data, verbose=False)
        results[name] = learner.state_dict(), learner.scores.values
    for name, make in REGRESSORS.items():
        torch.manual_seed(0)
        data = datamodules.GaussianProcess(shots=(3, 6), tasks_per_step=5, test_episodes=7, val_episodes=1, seed=0)
        learner, run = make(), trainer(4, devices=processes, precision="64-true")
        run.fit(learner, data)
        run.test(learner, data, verbose=False)
        results[name] = learner.state_dict(), learner.scores.values
    for name, (method, network, family) in REWARDED.items():
        torch.manual_seed(0)
        data = family(tasks_per_step=5, rollouts=3, horizon=4, epochs=2, test_episodes=7, val_episodes=1, seed=0)
        learner, run = method(network(*data.dimensions())), trainer(3, devices=processes, precision="64-true")
        run.fit(learner, data)
        run.test(learner, data, verbose=False)
        results[name] = learner.state_dict(), learner.scores.values
    return run.global_rank, results


if __name__ == "__main__":
    rank, results = outcomes(int(sys.argv[2]))
    torch.save(results, f"{sys.argv[1]}/{rank}.pt")
