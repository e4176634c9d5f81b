"""Other ways to take the same step. Each fills the network's `.grad`, and returns the episodes' query losses."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import fewshot
from datamodules import Episode

Step = Callable[[Episode], list[Tensor]]


def stock_network(network: Any) -> nn.Module:
    """A copy in stock layers and the usual order, with the parameters in the same sequence."""
    network = copy.deepcopy(network)
    if not isinstance(network, fewshot.Conv4):
        return network
    layers: list[nn.Module] = []
    for block in network.blocks:
        pool = [nn.MaxPool2d(2, ceil_mode=block.round_up)] if block.pool else []
        layers += [block.conv, block.norm, nn.ReLU(inplace=True), *pool]
    layers += [nn.AvgPool2d(network.window, 1)] * (network.window > 1) + [_SquareRoot()] * network.square_root
    return nn.Sequential(*layers, nn.Flatten(), network.head).to(memory_format=torch.contiguous_format)


class _SquareRoot(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return (x + 0.05).sqrt()


def _tasks(episodes: Episode) -> list[Episode]:
    return [episodes.select(i) for i in range(len(episodes.support_x))]


def learn2learn(network: nn.Module, learner: Any) -> Step:
    from learn2learn.algorithms import MAML

    maml = MAML(network, lr=learner.inner_lr, first_order=not learner.second_order)

    def step(episodes: Episode) -> list[Tensor]:
        losses = []
        for x, y, query_x, query_y in _tasks(episodes):
            clone = maml.clone()
            for _ in range(learner.inner_steps):
                clone.adapt(learner.loss(clone(x), y))
            losses.append(learner.loss(clone(query_x), query_y))
            (losses[-1] / len(episodes.support_x)).backward()
        return losses

    return step


class PlainBatchNorm(nn.Module):
    """Stock batch norm's second derivative is wrong under `vmap`, so that peer needs it written out."""

    def __init__(self, stock: nn.BatchNorm2d) -> None:
        super().__init__()
        self.weight, self.bias, self.eps = stock.weight, stock.bias, stock.eps

    def forward(self, x: Tensor) -> Tensor:
        centred = x - x.mean((0, 2, 3), keepdim=True)
        scale = self.weight * (centred.square().mean((0, 2, 3)) + self.eps).rsqrt()
        return centred * scale[:, None, None] + self.bias[:, None, None]


def vmap(network: nn.Module, learner: Any) -> Step:
    for name, layer in list(network.named_children()):
        if isinstance(layer, nn.BatchNorm2d):
            network.add_module(name, PlainBatchNorm(layer))

    def loss(weights: dict[str, Tensor], x: Tensor, y: Tensor) -> Tensor:
        return learner.loss(torch.func.functional_call(network, weights, x), y)

    def task(episode: Episode) -> Tensor:
        weights: dict[str, Tensor] = dict(network.named_parameters())
        for _ in range(learner.inner_steps):
            gradients = torch.func.grad(loss)(weights, episode.support_x, episode.support_y)
            weights = {name: w - learner.inner_lr * gradients[name] for name, w in weights.items()}
        return loss(weights, episode.query_x, episode.query_y)

    def step(episodes: Episode) -> list[Tensor]:
        losses = torch.func.vmap(task)(episodes)
        losses.mean().backward()
        return list(losses)

    return step


def easyfsl(network: nn.Module, learner: Any) -> Step:
    from easyfsl.methods import PrototypicalNetworks

    head = PrototypicalNetworks()

    def step(episodes: Episode) -> list[Tensor]:
        # One batch for support and queries, and squared distances, as in the paper.
        x, y, query_x, query_y = episodes.select(0)
        support, queries = network(torch.cat([x, query_x])).split([len(x), len(query_x)])
        head.process_support_set(support, y)
        loss = learner.loss(-head(queries).square() / learner.temperature, query_y)
        loss.backward()
        return [loss]

    return step


def reptile_loop(network: nn.Module, learner: Any) -> Step:
    fast = copy.deepcopy(network)
    rule = partial(torch.optim.Adam, betas=(0.0, 0.999)) if learner.inner_optimizer == "adam" else torch.optim.SGD
    inner = rule(fast.parameters(), learner.inner_lr, fused=True)

    def step(episodes: Episode) -> list[Tensor]:
        fresh, losses = not inner.state, []
        for x, y, query_x, query_y in _tasks(episodes):
            fast.load_state_dict(network.state_dict())
            if fresh:  # Only on the first step, where the gradients are compared; later the moments carry on.
                inner.state.clear()
            for number in range(learner.inner_steps):
                batch_x, batch_y = learner.batch(x, y, number)
                inner.zero_grad()
                learner.loss(fast(batch_x), batch_y).backward()
                inner.step()
            for start, end in zip(network.parameters(), fast.parameters(), strict=True):
                move = (start.detach() - end.detach()) / len(episodes.support_x)
                start.grad = move if start.grad is None else start.grad.add_(move)
            if len(query_x):
                losses.append(learner.loss(fast(query_x), query_y))
        return losses

    return step


PEERS = {"learn2learn": learn2learn, "vmap": vmap, "EasyFSL": easyfsl, "plain loop": reptile_loop}
