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
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from datamodules import InputError
from fewshot.adaptation.backbone import declared_pretrained

Normalisation = Literal["support", "running", "transductive"]
NORMALISATIONS = ("support", "running", "transductive")


class Moments(NamedTuple):
    mean: Tensor
    variance: Tensor


class Statistics:
    """A source of statistics for one forward pass. The layers in `kept` use their stored ones whatever it is."""

    def __init__(self, kept: Collection[_BatchNorm] = ()) -> None:
        self.kept = kept
        #: What each layer measured, or has yet to replay, call by call.
        self.moments: dict[_BatchNorm, tuple[Moments, ...]] = {}

    def given(self, layer: _BatchNorm) -> Moments | None:
        """The statistics that the layer must use, or `None` if it should measure its input's."""
        return _stored(layer) if layer in self.kept else None

    def record(self, layer: _BatchNorm, moments: Moments) -> None:
        """Take note of what the layer measured."""

    def fork(self) -> Self:
        """A source that answers as this one will from here on, for a part of the pass that runs again."""
        forked = copy.copy(self)
        forked.moments = dict(self.moments)
        return forked


class Measured(Statistics):
    """Each layer uses the statistics of the batch in hand, and they are kept."""

    def record(self, layer: _BatchNorm, moments: Moments) -> None:
        self.moments[layer] = (*self.moments.get(layer, ()), moments)

    def running_update(self, owner: nn.Module) -> dict[str, Tensor]:
        """New running statistics, by their buffer names in `owner`. Nothing is changed in place."""
        update = {}
        for name, layer in stored_norms(owner).items():
            if layer in self.moments:
                count = update[f"{name}.num_batches_tracked"] = layer.get_buffer("num_batches_tracked") + 1
                share = 1 / count if layer.momentum is None else layer.momentum
                for buffer, old, new in zip(("mean", "var"), _stored(layer), self.moments[layer][-1], strict=True):
                    update[f"{name}.running_{buffer}"] = old + share * (new.detach() - old)
        return update


class Replayed(Statistics):
    """Each layer uses what it measured in an earlier pass. One that was skipped then measures now."""

    def __init__(self, measured: Measured) -> None:
        self.kept, self.moments = measured.kept, dict(measured.moments)

    def given(self, layer: _BatchNorm) -> Moments | None:
        if not (left := self.moments.get(layer)):
            return super().given(layer)
        self.moments[layer] = left[1:]
        return left[0]


class Running(Statistics):
    """Each layer uses its stored statistics."""

    def given(self, layer: _BatchNorm) -> Moments:
        return _stored(layer)


def _stored(layer: _BatchNorm) -> Moments:
    if layer.running_mean is None or layer.running_var is None:
        raise InputError("This network keeps no running statistics. Set normalisation to `support`.")
    return Moments(layer.running_mean, layer.running_var)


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


def pretrained_norms(network: nn.Module) -> list[str]:
    """The layers whose statistics come from earlier training.

    Unless the network declares that, they are the estimated ones, less unfrozen ones that have seen only a pass or
    two, as when a head is sized.
    """
    if (declared := declared_pretrained(network)) is not None:
        return estimated_norms(network) if declared else []
    norms, frozen = stored_norms(network), frozen_norms(network)

    def barely_used(layer: _BatchNorm) -> bool:
        return 0.75 < (1 - (layer.momentum or 1)) ** int(layer.get_buffer("num_batches_tracked")) < 1

    return [name for name in estimated_norms(network) if name in frozen or not barely_used(norms[name])]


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


class _Epsilon(float):
    """A layer's `eps`, which tells `batch_norm` who is calling."""

    layer: _BatchNorm


@contextmanager
def normalising(network: nn.Module, statistics: Statistics) -> Iterator[None]:
    """Within this block, `batch_norm` gives the network's layers `statistics`, and they count no batch."""
    before = [(vars(layer), layer.training, layer.eps, layer) for layer in norm_layers(network)]
    token = _statistics.set(statistics)
    try:
        for attributes, _, eps, layer in before:
            attributes.update(training=False, eps=_Epsilon(eps))
            attributes["eps"].layer = layer
        yield
    finally:
        _statistics.reset(token)
        for attributes, training, eps, _ in before:
            attributes.update(training=training, eps=eps)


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
    if statistics is None or not isinstance(eps, _Epsilon):  # Another use, such as standardising a filter.
        return F.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
    if (moments := statistics.given(eps.layer)) is None:
        require_several_values(input)
        exact, dims = input.to(torch.promote_types(input.dtype, torch.float32)), [0, *range(2, input.ndim)]
        mean = exact.mean(dims, keepdim=True)
        statistics.record(eps.layer, moments := Moments(mean.flatten(), (exact - mean).square().mean(dims)))
    return normalise(input, moments, weight, bias, eps)


def normalise(x: Tensor, moments: Moments, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """weight·(x − mean)/√(variance + eps) + bias, over dimension 1, in one pass over `x`."""
    scale = (moments.variance + float(eps)).rsqrt()
    scale = scale if weight is None else scale * weight
    shift = -moments.mean * scale if bias is None else bias - moments.mean * scale
    shape = (-1, *[1] * (x.ndim - 2))
    if torch.compiler.is_compiling():  # Older exporters cannot take addcmul at any batch size.
        return x * scale.view(shape) + shift.view(shape)
    return torch.addcmul(shift.to(x.dtype).view(shape), x, scale.to(x.dtype).view(shape))
