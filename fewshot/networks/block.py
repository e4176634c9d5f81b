"""Convolution, batch norm and pooling: the unit of Conv4 and ResNet-12."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewshot.adaptation.normalisation import Moments, Statistics, current_statistics, normalise, require_several_values
from fewshot.kernels.convolution import convolve
from fewshot.kernels.moments import moments_and_pool
from fewshot.recipes.ownership import has_hooks


class ConvBlock(nn.Module):
    """A 3×3 convolution, batch norm and, optionally, 2×2 max-pooling.

    Inside a learner it takes a faster route to the same function, unless its layers have been hooked, wrapped or
    replaced. `fused = False` turns that off.
    The convolution has no bias, because batch norm would subtract it.
    """

    fused = True

    def __init__(
        self,
        inputs: int,
        filters: int,
        stride: int = 1,
        pool: bool = False,
        epsilon: float = 1e-5,
        round_up: bool = False,
    ) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, filters, 3, stride, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(filters, epsilon)
        self.stride, self.pool, self.round_up = stride, pool, round_up

    def forward(self, x: Tensor) -> Tensor:
        statistics = current_statistics()
        if statistics is not None and self.fused and self._as_built() and not torch.compiler.is_compiling():
            return self._fused(x, statistics)
        return self._pooled(self.norm(self.conv(x)))

    def _pooled(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x, 2, ceil_mode=self.round_up) if self.pool else x

    def _as_built(self) -> bool:
        conv, norm = self.conv, self.norm
        if (type(conv), type(norm)) != (nn.Conv2d, nn.BatchNorm2d) or conv.bias is not None or norm.weight is None:
            return False
        geometry = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups, conv.padding_mode
        changed = any(has_hooks(layer) or "forward" in vars(layer) for layer in (conv, norm))
        return not changed and geometry == ((3, 3), (self.stride,) * 2, (1, 1), (1, 1), 1, "zeros")

    def _fused(self, x: Tensor, statistics: Statistics) -> Tensor:
        """Pool first, and normalise a quarter of the values.

        A maximum commutes with a positive scale, so a channel's sign moves into its filter.
        """
        norm, weight = self.norm, self.conv.weight
        sign = torch.where(norm.weight < 0, -1, 1) if self.pool else None
        z = convolve(x, weight if sign is None else weight * sign[:, None, None, None], self.stride)

        def signed(values: Tensor) -> Tensor:
            return values if sign is None else values * sign

        if (given := statistics.given(norm)) is None:
            require_several_values(z)
            mean, variance, z = moments_and_pool(z, self.pool, self.round_up)
            statistics.record(norm, Moments(signed(mean), variance))
        else:
            mean, variance, z = signed(given.mean), given.variance, self._pooled(z)
        return normalise(z, Moments(mean, variance), signed(norm.weight), norm.bias, norm.eps)
