"""Trying a learner out, and leaving no trace of it in its weights, its buffers or any generator."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from datamodules import Episode
from datamodules.sampling import nested
from datamodules.sampling.randomness import global_seed
from fewshot.adaptation.forward import swapped
from fewshot.adaptation.gradients import seeded

T = TypeVar("T")
_FEW = 8


def jittered(x: Tensor) -> Tensor:
    """A point near `x` with nothing special about it. At a head of zeros, most faults would not show."""
    noise = torch.randn_like(x)
    return x * (1 + 0.02 * noise) if x.any() else noise * (0.3 / x[0].numel() ** 0.5 if x.ndim > 1 else 0.05)


@contextmanager
def probing(learner: nn.Module, jitter: int | None = None, dtype: torch.dtype | None = None) -> Iterator[None]:
    """Within this block the learner holds copies: of its buffers and, to move them or to cast them, of its weights.

    Args:
        learner: It is put back as it was.
        jitter: A seed for moving the trainable weights a little.
        dtype: Another precision.
    """

    def cast(x: Tensor) -> Tensor:
        return x.detach().to(dtype if dtype and x.is_floating_point() else x.dtype)

    device = next(learner.parameters(), torch.empty(0)).device
    with global_seed(jitter or 0), seeded(jitter or 0, device):
        copies = {id(x): cast(x).clone() for x in learner.buffers()}
        for x in learner.parameters():
            if (moves := jitter is not None and x.requires_grad) or dtype:
                copies[id(x)] = nn.Parameter(jittered(cast(x)) if moves else cast(x), x.requires_grad)
        with swapped(learner, copies), _attributes_restored(learner):
            yield


@contextmanager
def _attributes_restored(learner: nn.Module) -> Iterator[None]:
    """A layer may count its calls or keep a tensor, as a torchmetrics object does."""
    before = [(vars(layer), dict(vars(layer))) for layer in learner.modules()]
    try:
        for attributes, values in before:
            attributes |= {
                name: x.clone()
                for name, x in values.items()
                if isinstance(x, Tensor) and x.is_leaf and not x.requires_grad
            }
            attributes |= {name: list(x) for name, x in values.items() if type(x) is list}
        yield
    finally:
        for attributes, values in before:
            attributes.clear()
            attributes.update(values)


@contextmanager
def buffers_restored(learner: nn.Module) -> Iterator[None]:
    """Discard any writes to the learner's buffers within this block, so that it learns nothing from an evaluation."""
    with swapped(learner, {id(x): x.clone() for x in learner.buffers()}):
        yield


def holds_batched_tensor(learner: nn.Module) -> bool:
    """Whether a layer has kept a tensor from within `vmap`, which is of no use outside it."""
    values = (value for layer in learner.modules() for value in vars(layer).values())
    return any(
        isinstance(x, Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(x) for x in tree_leaves(list(values))
    )


def abridged(episode: Episode, ways: int | None) -> Episode:
    """A few queries, and a few support examples or one of each class."""
    rows: Any = slice(_FEW)
    if ways and episode.support_y.ndim == 1 and len(episode.query_y):
        rows = sorted({label: row for row, label in enumerate(episode.support_y.tolist())}.values())
    return Episode(*nested.take(episode[:2], rows), *nested.take(episode[2:], slice(_FEW // 2)))


def on_either(function: Callable[[Episode], T], small: Episode, whole: Callable[[], Episode]) -> T:
    """`function` of the small episode, to save time, or of the whole one where a method cannot do with less."""
    with suppress(Exception):
        return function(small)
    return function(whole())


def distance(found: Any, expected: Any) -> float:
    """The largest relative difference of any tensor. One that is near zero is measured against all the others."""
    pairs = list(zip(nested.tensors(found), nested.tensors(expected), strict=True))
    if any(a.shape != b.shape or not torch.equal(a.isfinite(), b.isfinite()) for a, b in pairs):
        return math.inf
    pairs = [(a.detach().double().nan_to_num(0, 0, 0), b.detach().double().nan_to_num(0, 0, 0)) for a, b in pairs]
    floor = 1e-3 * math.hypot(*(b.norm().item() for _, b in pairs)) + 1e-30
    return max(((a - b).norm().item() / (b.norm().item() + floor) for a, b in pairs), default=0.0)
