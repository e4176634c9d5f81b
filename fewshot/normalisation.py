"""Where batch normalisation takes its statistics from, for any network.

Stock batch norm ties that choice to `train()` and `eval()`, which is how queries come to inform
each other and test data ends up in running statistics. Here each forward pass names its source.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from datamodules import InputError

Normalisation = Literal["support", "running", "transductive"]
NORMALISATIONS = ("support", "running", "transductive")
RUNNING_MOMENTUM = 0.1


class Moments(NamedTuple):
    mean: Tensor
    variance: Tensor


class Statistics:
    """A source of statistics for one forward pass. Layers ask in the order in which they run."""

    def given(self, running_mean: Tensor | None, running_variance: Tensor | None) -> Moments | None:
        """The statistics that the next layer must use, or `None` if it should measure its input's."""
        raise NotImplementedError

    def record(self, moments: Moments) -> None:
        """Take note of what the layer measured."""


class Measured(Statistics):
    """Each layer uses the statistics of the batch in hand, and they are kept."""

    def __init__(self) -> None:
        self.moments: list[Moments] = []
        self._running: list[tuple[Tensor | None, Tensor | None]] = []

    def given(self, running_mean: Tensor | None, running_variance: Tensor | None) -> None:
        self._running.append((running_mean, running_variance))

    def record(self, moments: Moments) -> None:
        self.moments.append(moments)

    def running_update(self, owner: nn.Module) -> dict[str, Tensor]:
        """New running statistics, by their buffer names in `owner`. Nothing is changed in place."""
        names = {id(buffer): name for name, buffer in owner.named_buffers()}
        return {
            names[id(old)]: old + RUNNING_MOMENTUM * (new.detach() - old)
            for running, moments in zip(self._running, self.moments, strict=True)
            for old, new in zip(running, moments, strict=True)
            if old is not None
        }


class Replayed(Statistics):
    """Each layer uses what it measured in an earlier pass."""

    def __init__(self, measured: Measured) -> None:
        self._moments = iter(measured.moments)

    def given(self, running_mean: Tensor | None, running_variance: Tensor | None) -> Moments:
        return next(self._moments)


class Running(Statistics):
    """Each layer uses its stored statistics."""

    def given(self, running_mean: Tensor | None, running_variance: Tensor | None) -> Moments:
        if running_mean is None or running_variance is None:
            raise InputError("This network keeps no running statistics. Set normalisation to `support`.")
        return Moments(running_mean, running_variance)


_statistics: ContextVar[Statistics | None] = ContextVar("statistics", default=None)
current_statistics = _statistics.get


def norm_layers(network: nn.Module) -> list[_BatchNorm]:
    return [module for module in network.modules() if isinstance(module, _BatchNorm)]


def require_running_statistics(network: nn.Module) -> None:
    """Refuse a network whose stored statistics are still at their first values."""
    variances = [layer.running_var for layer in norm_layers(network) if layer.running_var is not None]
    if variances and all((variance == 1).all() for variance in variances):
        raise InputError(
            "This network's running statistics have never been estimated, so `running` would not normalise at "
            "all. Set normalisation to `support`, or start from a trained backbone."
        )


@contextmanager
def normalising(network: nn.Module, statistics: Statistics) -> Iterator[None]:
    """Within this block, the network's batch-norm layers use `statistics` and change no buffer."""
    layers = norm_layers(network)
    training = [layer for layer in layers if layer.training]
    token = _statistics.set(statistics)
    try:
        for layer in training:
            layer.training = False
        with _RedirectBatchNorm() if layers else nullcontext():
            yield
    finally:
        _statistics.reset(token)
        for layer in training:
            layer.training = True


class _RedirectBatchNorm(TorchFunctionMode):
    """Catching the function, rather than swapping layers, also covers subclasses such as timm's."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (_batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))


def _batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    statistics = current_statistics()
    assert statistics is not None
    if (moments := statistics.given(running_mean, running_var)) is None:
        exact, dims = x.to(torch.promote_types(x.dtype, torch.float32)), [0, *range(2, x.ndim)]
        mean = exact.mean(dims, keepdim=True)
        statistics.record(moments := Moments(mean.flatten(), (exact - mean).square().mean(dims)))
    return normalise(x, moments, weight, bias, eps)


def normalise(x: Tensor, moments: Moments, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    """weight·(x − mean)/√(variance + eps) + bias, over dimension 1, in one pass over `x`."""
    scale = (moments.variance + eps).rsqrt()
    scale = scale if weight is None else scale * weight
    shift = -moments.mean * scale if bias is None else bias - moments.mean * scale
    shape = (-1, *[1] * (x.ndim - 2))
    return torch.addcmul(shift.to(x.dtype).view(shape), x, scale.to(x.dtype).view(shape))
