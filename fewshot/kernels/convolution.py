"""A 3×3 convolution whose derivatives of any order are three first-order kernels.

The output, the input gradient and the weight gradient are the three partial derivatives of one
trilinear form, so each one's derivatives are the other two. Stock autograd instead takes a slow
general route for the second derivative, one group at a time.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fewshot.kernels.layout import channels_last, into_batch, into_channels

INPUT, WEIGHT, OUTPUT = range(3)


class _Geometry(NamedTuple):
    stride: int
    size: tuple[int, int]
    groups: int


class _Side:
    """Which side of the form to compute. A plain object, so that `vmap` treats it as one constant."""

    def __init__(self, wanted: int, geometry: _Geometry) -> None:
        self.wanted, self.geometry = wanted, geometry
        self.given = [side for side in range(3) if side != wanted]


class _Convolution(torch.autograd.Function):
    """Given two of (input, weight, output gradient), in that order, the derivative by the third."""

    @staticmethod
    def forward(first: Tensor, second: Tensor, side: _Side) -> Tensor:
        stride, size, groups = side.geometry
        first, second = channels_last(first), channels_last(second)
        if side.wanted == OUTPUT:
            return F.conv2d(first, second, None, stride, 1, 1, groups)
        # The kernel reads only the shape and layout of the side that it differentiates by.
        if side.wanted == INPUT:
            x, weight = _blank(second, len(second), first.shape[1] * groups, *size), first
        else:
            x, weight = first, _blank(first, second.shape[1], first.shape[1] // groups, 3, 3)
        mask = [side.wanted == INPUT, side.wanted == WEIGHT, False]
        return torch.ops.aten.convolution_backward(
            second, x, weight, None, [stride] * 2, [1, 1], [1, 1], False, [0, 0], groups, mask
        )[side.wanted]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor, _Side], output: Tensor) -> None:
        *tensors, ctx.side = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        known = {ctx.side.wanted: gradient, **dict(zip(ctx.side.given, ctx.saved_tensors, strict=True))}
        sides = [_Side(wanted, ctx.side.geometry) for wanted in ctx.side.given]
        return *(
            _Convolution.apply(*(known[i] for i in side.given), side) if needed else None
            for side, needed in zip(sides, ctx.needs_input_grad, strict=False)
        ), None

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, ...], first: Tensor, second: Tensor, side: _Side) -> Any:
        tasks = info.batch_size
        given = dict(zip(side.given, zip((first, second), dims, strict=False), strict=True))
        if WEIGHT in given and given[WEIGHT][1] is None:
            # Every task has the same weights, as in the first inner step: one ordinary convolution.
            folded = [x if i == WEIGHT else into_batch(x, dim, tasks) for i, (x, dim) in given.items()]
            return _Convolution.apply(*folded, side).unflatten(0, (tasks, -1)), 0
        folded = [(into_batch if i == WEIGHT else into_channels)(*given[i], tasks) for i in side.given]
        grouped = _Side(side.wanted, side.geometry._replace(groups=side.geometry.groups * tasks))
        dim = 0 if side.wanted == WEIGHT else 1
        return _Convolution.apply(*folded, grouped).unflatten(dim, (tasks, -1)), dim


def _blank(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


def convolve(x: Tensor, weight: Tensor, stride: int) -> Tensor:
    """`conv2d(x, weight, stride=stride, padding=1)`, with a channels-last result."""
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        x, weight = x.to(dtype), weight.to(dtype)
    return _Convolution.apply(x, weight, _Side(OUTPUT, _Geometry(stride, (x.shape[2], x.shape[3]), 1)))
