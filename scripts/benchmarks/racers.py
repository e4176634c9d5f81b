"""Other libraries' ways to an accuracy. Each yields, after every step, a function that scores one episode.

They draw their episodes from our DataModules, so that all validate on the same ones.
"""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import datamodules
from datamodules import Episode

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
    """The settings of its `maml_omniglot.py` and `maml_miniimagenet.py`, at one shot. They are transductive."""
    from learn2learn.algorithms import MAML
    from learn2learn.vision.models import MiniImagenetCNN, OmniglotFC

    network = OmniglotFC(28**2, 5) if isinstance(data, datamodules.Omniglot) else MiniImagenetCNN(5)
    data = type(data)(data.root, augment=False, tasks_per_step=32, train_queries=1)
    maml = MAML(network, lr=0.5)
    optimizer = torch.optim.Adam(maml.parameters(), 0.003)
    for step in count():
        optimizer.zero_grad()
        for episode in _episodes(data, step):
            (F.cross_entropy(_adapted(maml, episode, 1), episode.query_y) / 32).backward()
        optimizer.step()
        yield lambda episode: _adapted(maml, episode, 1)
