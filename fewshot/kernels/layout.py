"""Memory layouts.

Under `vmap`, feature maps lie in memory as (N, H, W, tasks, C). The tasks can then join the channels,
or become a third side of the maps, without a copy.
"""

from torch import Tensor


def channels_last(x: Tensor) -> Tensor:
    """Unlike `contiguous`, this also marks a one-channel tensor as channels-last."""
    return x.movedim(1, -1).flatten().view(len(x), *x.shape[2:], x.shape[1]).movedim(-1, 1)


def tasks_first(x: Tensor, dim: int | None, tasks: int) -> Tensor:
    return x.expand(tasks, *x.shape) if dim is None else x.movedim(dim, 0)


def into_channels(x: Tensor, dim: int | None, tasks: int) -> Tensor:
    """(T, N, C, H, W) → (N, T·C, H, W)."""
    return tasks_first(x, dim, tasks).movedim((0, 2), (-2, -1)).flatten(-2).movedim(-1, 1)


def out_of_channels(x: Tensor, tasks: int) -> Tensor:
    """The inverse of `into_channels`. Its gradient keeps the layout, which a plain `unflatten`'s would not."""
    return x.movedim(1, -1).unflatten(-1, (tasks, -1)).movedim((-2, -1), (0, 2))
