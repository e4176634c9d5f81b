"""A 3×3 convolution whose derivatives of any order are three first-order kernels.

The output, the input gradient and the weight gradient are the three partial derivatives of one
trilinear form, so each one's derivatives are the other two. Stock autograd instead takes a slow
general route for the second derivative, one group at a time.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fewshot.kernels.layout import channels_last, into_channels, out_of_channels, tasks_first

INPUT, WEIGHT, OUTPUT = range(3)


class _Geometry(NamedTuple):
    stride: int
    size: tuple[int, int]
    groups: int = 1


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
        if side.wanted == WEIGHT and min(size) < 3 and first.dtype == torch.bfloat16 and first.is_cpu:
            # On a map smaller than the filter, oneDNN's bfloat16 kernel returns stray memory.
            return _Convolution.forward(first.float(), second.float(), side).bfloat16()
        first, second, dims = channels_last(first), channels_last(second), first.ndim - 2
        # Maps may have a third side, along which the filters are flat.
        settings = [stride, stride, 1][:dims], [1, 1, 0][:dims], [1] * dims, False, [0] * dims, groups
        if side.wanted == OUTPUT:
            return torch.convolution(first, second, None, *settings)
        # The kernel reads only the shape and layout of the side that it differentiates by.
        if side.wanted == INPUT:
            x, weight = _blank(second, len(second), first.shape[1] * groups, *size, *second.shape[4:]), first
        else:
            x, weight = first, _blank(first, second.shape[1], first.shape[1] // groups, *[3, 3, 1][:dims])
        mask = [side.wanted == INPUT, side.wanted == WEIGHT, False]
        return torch.ops.aten.convolution_backward(second, x, weight, None, *settings, mask)[side.wanted]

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
        if WEIGHT in given and given[WEIGHT][1] is None and given[WEIGHT][0].ndim == 4:
            # The tasks share their filters, as in the first inner step, so they become the maps' third side.
            # Kernels work along the last side, and this one is longer than a small map's rows.
            deep = (x.movedim(dim, -1) if dim is not None else x[..., None] for x, dim in given.values())
            return _Convolution.apply(*deep, side), 4
        folded = [
            tasks_first(x, dim, tasks).flatten(0, 1) if i == WEIGHT else into_channels(x, dim, tasks)
            for i, (x, dim) in given.items()
        ]
        grouped = _Side(side.wanted, side.geometry._replace(groups=side.geometry.groups * tasks))
        result = _Convolution.apply(*folded, grouped)
        return result.unflatten(0, (tasks, -1)) if side.wanted == WEIGHT else out_of_channels(result, tasks), 0


def _blank(like: Tensor, count: int, channels: int, *size: int) -> Tensor:
    return like.new_empty(count, *size, channels).movedim(-1, 1)


def convolve(x: Tensor, weight: Tensor, stride: int) -> Tensor:
    """`conv2d(x, weight, stride=stride, padding=1)`, with a channels-last result."""
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        x, weight = x.to(dtype), weight.to(dtype)
    return _Convolution.apply(x, weight, _Side(OUTPUT, _Geometry(stride, (x.shape[2], x.shape[3]))))
