"""Where batch normalisation takes its statistics from, for any network.

Stock batch norm ties that choice to `train()` and `eval()`, which is how queries come to inform
each other and test data ends up in running statistics. Here each forward pass names its source.
"""

import copy
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from datamodules import InputError

Normalisation = Literal["support", "running", "transductive"]
NORMALISATIONS = ("support", "running", "transductive")


class Moments(NamedTuple):
    mean: Tensor
    variance: Tensor


class Statistics:
    """A source of statistics for one forward pass. Layers ask in the order in which they run."""

    def __init__(self, kept: Collection[_BatchNorm] = ()) -> None:
        # The layers in `kept` use their stored statistics whatever the source. They are known by their buffers.
        self._kept = {id(layer.running_mean) for layer in kept}

    def given(self, running_mean: Tensor | None, running_variance: Tensor | None) -> Moments | None:
        """The statistics that the next layer must use, or `None` if it should measure its input's."""
        if running_mean is not None and running_variance is not None and id(running_mean) in self._kept:
            return Moments(running_mean, running_variance)
        return self._next(running_mean, running_variance)

    def _next(self, running_mean: Tensor | None, running_variance: Tensor | None) -> Moments | None:
        raise NotImplementedError

    def record(self, moments: Moments) -> None:
        """Take note of what the layer measured."""

    def fork(self) -> Self:
        """A source that answers as this one will from here on, for a part of the pass that runs again."""
        forked = copy.copy(self)
        vars(forked).update({name: list(value) for name, value in vars(self).items() if isinstance(value, list)})
        return forked


class Measured(Statistics):
    """Each layer uses the statistics of the batch in hand, and they are kept."""

    def __init__(self, kept: Collection[_BatchNorm] = ()) -> None:
        super().__init__(kept)
        self.moments: list[Moments] = []
        self._askers: list[int] = []

    def _next(self, running_mean: Tensor | None, running_variance: Tensor | None) -> None:
        self._askers.append(id(running_mean))

    def record(self, moments: Moments) -> None:
        self.moments.append(moments)

    def running_update(self, owner: nn.Module) -> dict[str, Tensor]:
        """New running statistics, by their buffer names in `owner`. Nothing is changed in place."""
        measured, update = dict(zip(self._askers, self.moments, strict=True)), {}
        for name, layer in stored_norms(owner).items():
            if moments := measured.get(id(layer.running_mean)):
                share: float | Tensor | None = layer.momentum
                if share is None:  # A plain mean over all steps.
                    share = 1 / (count := layer.get_buffer("num_batches_tracked") + 1)
                    update[f"{name}.num_batches_tracked"] = count
                for buffer, new in zip(("running_mean", "running_var"), moments, strict=True):
                    old = getattr(layer, buffer)
                    update[f"{name}.{buffer}"] = old + share * (new.detach() - old)
        return update


class Replayed(Statistics):
    """Each layer uses what it measured in an earlier pass."""

    def __init__(self, measured: Measured) -> None:
        self._kept, self._left = measured._kept, measured.moments[::-1]

    def _next(self, running_mean: Tensor | None, running_variance: Tensor | None) -> Moments:
        return self._left.pop()


class Running(Statistics):
    """Each layer uses its stored statistics."""

    def _next(self, running_mean: Tensor | None, running_variance: Tensor | None) -> Moments:
        if running_mean is None or running_variance is None:
            raise InputError("This network keeps no running statistics. Set normalisation to `support`.")
        return Moments(running_mean, running_variance)


_statistics: ContextVar[Statistics | None] = ContextVar("statistics", default=None)
current_statistics = _statistics.get


def norm_layers(network: nn.Module) -> list[_BatchNorm]:
    return [module for module in network.modules() if isinstance(module, _BatchNorm)]


def stored_norms(network: nn.Module) -> dict[str, _BatchNorm]:
    """The batch-norm layers that have running statistics, by name."""
    return {n: m for n, m in network.named_modules() if isinstance(m, _BatchNorm) and m.running_var is not None}


def estimated_norms(network: nn.Module) -> list[str]:
    """The layers whose stored statistics are no longer at their first values."""
    return [name for name, layer in stored_norms(network).items() if (layer.get_buffer("running_var") != 1).any()]


def frozen_norms(network: nn.Module) -> list[str]:
    """The layers that the user has frozen: by their own `eval()`, or with their weights and the ones before them."""
    norms, frozen, trains_before = stored_norms(network), [], any(w.requires_grad for w in network.parameters())
    for name, layer in network.named_modules():
        trains = [weight.requires_grad for weight in layer.parameters(recurse=False)]
        if name in norms and ((network.training and not layer.training) or not (trains_before or any(trains))):
            frozen.append(name)
        trains_before = any(trains) if trains else trains_before
    return frozen


def require_running_statistics(network: nn.Module) -> None:
    if stored_norms(network) and not estimated_norms(network):
        raise InputError(
            "This network's running statistics have never been estimated, so using them would not normalise at "
            "all. Set normalisation to `support` and leave keep_statistics unset, or start from a trained backbone."
        )


def require_several_values(x: Tensor) -> None:
    if x.numel() == x.shape[1]:
        raise InputError(
            "Batch norm cannot take its statistics from a single example, whose variance is zero. Give it two or "
            "more in each support set and inner batch, or use layer norm or a network with trained statistics."
        )


@contextmanager
def normalising(network: nn.Module, statistics: Statistics) -> Iterator[None]:
    """Within this block, `batch_norm` uses `statistics`, and the network's layers count no batch."""
    training = [layer for layer in norm_layers(network) if layer.training]
    token = _statistics.set(statistics)
    try:
        for layer in training:
            layer.training = False
        yield
    finally:
        _statistics.reset(token)
        for layer in training:
            layer.training = True


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Stands in for `F.batch_norm`. Catching the function, rather than swapping layers, also covers subclasses."""
    statistics = current_statistics()
    assert statistics is not None
    if (moments := statistics.given(running_mean, running_var)) is None:
        require_several_values(input)
        exact, dims = input.to(torch.promote_types(input.dtype, torch.float32)), [0, *range(2, input.ndim)]
        mean = exact.mean(dims, keepdim=True)
        statistics.record(moments := Moments(mean.flatten(), (exact - mean).square().mean(dims)))
    return normalise(input, moments, weight, bias, eps)


def normalise(x: Tensor, moments: Moments, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """weight·(x − mean)/√(variance + eps) + bias, over dimension 1, in one pass over `x`."""
    scale = (moments.variance + eps).rsqrt()
    scale = scale if weight is None else scale * weight
    shift = -moments.mean * scale if bias is None else bias - moments.mean * scale
    shape = (-1, *[1] * (x.ndim - 2))
    return torch.addcmul(shift.to(x.dtype).view(shape), x, scale.to(x.dtype).view(shape))
