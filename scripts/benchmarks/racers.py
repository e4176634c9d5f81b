"""Other libraries' ways to an accuracy. Each yields, after every step, a function that scores one episode.

They draw their episodes from our DataModules, so that all validate on the same ones.
"""

import copy
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fewshot
from datamodules import Episode
from scripts.benchmarks.peers import stock_network

Scorer = Callable[[Episode], Tensor]


def _episodes(data: Any, step: int) -> list[Episode]:
    episodes = data.train_dataloader()[step].episodes
    return [episodes.select(i) for i in range(len(episodes.support_y))]


def _adapted(maml: Any, episode: Episode, steps: int) -> Tensor:
    clone = maml.clone()
    for _ in range(steps):
        clone.adapt(F.cross_entropy(clone(episode.support_x), episode.support_y))
    return clone(episode.query_x)


def learn2learn_example(data: Any) -> Iterator[Scorer]:
    """The settings of its `maml_omniglot.py`, at one shot. It is transductive."""
    from learn2learn.algorithms import MAML
    from learn2learn.vision.models import OmniglotFC

    network = OmniglotFC(28**2, 5)
    data = type(data)(data.root, augment=False, tasks_per_step=32, train_queries=1)
    maml = MAML(network, lr=0.5)
    optimizer = torch.optim.Adam(maml.parameters(), 0.003)
    for step in count():
        optimizer.zero_grad()
        for episode in _episodes(data, step):
            (F.cross_entropy(_adapted(maml, episode, 1), episode.query_y) / 32).backward()
        optimizer.step()
        yield lambda episode: _adapted(maml, episode, 1)


def _easyfsl_logits(features: Tensor, episode: Episode, temperature: float) -> Tensor:
    from easyfsl.methods import PrototypicalNetworks

    head, shots = PrototypicalNetworks(), len(episode.support_y)
    head.process_support_set(features[:shots], episode.support_y)
    return -head(features[shots:]).square() / temperature


def easyfsl_by_the_paper(data: Any) -> Iterator[Scorer]:
    """Its own examples start from ImageNet weights, so it gets the recipe of Snell et al."""
    learner = fewshot.ProtoNet(fewshot.Conv4((1, 28, 28)), lr=0.001, schedule="halving")
    return with_our_recipe([(learner, type(data)(data.root, train_ways=60, train_queries=5, tasks_per_step=1), 20_000)])


class _AnyWays(nn.Module):
    """A head that starts at zero. Its weight is scaled so that the body's rate gives it the step that ours takes."""

    def __init__(self, body: nn.Module, ways: int, learner: Any) -> None:
        super().__init__()
        self.body, self.gain = body, (learner.head_rate(ways) / learner.inner_lr) ** 0.5
        self.weight = nn.Parameter(torch.zeros(ways, learner.network.features))

    def forward(self, x: Tensor, shots: int) -> Tensor:
        features = self.body(x).float()
        with torch.autocast("cpu", enabled=False):
            return F.normalize(features - features[:shots].mean(0)) @ (self.gain * self.weight).T


def _logits(learner: Any, body: nn.Module, episode: Episode) -> Tensor:
    """In training, stock batch norm takes the statistics of the support set and the queries together."""
    x, y, query_x, _ = episode
    if isinstance(learner, fewshot.ProtoNet):
        return _easyfsl_logits(body(torch.cat([x, query_x])).float(), episode, learner.temperature)
    from learn2learn.algorithms import MAML

    clone = MAML(_AnyWays(body, len(y.unique()), learner), learner.inner_lr).clone()
    for _ in range(learner.inner_steps):
        clone.adapt(F.cross_entropy(clone(x, len(y)), y))
    return clone(torch.cat([x, query_x]), len(y))[len(y) :]


def with_our_recipe(learner: Any, data: Any, steps: int, bfloat16: bool = False) -> Iterator[Scorer]:
    """Our learner's network, data, optimiser and schedule, in stock layers."""
    body, second_order = stock_network(learner.network), getattr(learner, "second_order", False)
    body.to(memory_format=torch.contiguous_format if second_order else torch.channels_last)
    weights = list(body.train().parameters())
    optimizer = learner.outer_loop.build(weights, learner.lr, [w for w in weights if w.ndim > 1])
    for step in range(steps):
        for group in optimizer.param_groups:
            group["lr"] = learner.lr * learner.outer_loop.factor(step, steps)
        optimizer.zero_grad()
        for episode in _episodes(data, step):
            with torch.autocast("cpu", torch.bfloat16, enabled=bfloat16):
                logits = _logits(learner, body, episode)
            (F.cross_entropy(logits.float(), episode.query_y) / data.tasks_per_step).backward()
        optimizer.step()
        yield lambda episode: _logits(learner, copy.deepcopy(body).eval(), episode)
