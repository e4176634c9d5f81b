"""Folding `vmap`'s task dimension into the channels or the batch of an (N, C, H, W) tensor."""

import torch
from torch import Tensor


def channels_last(x: Tensor) -> Tensor:
    """Unlike `contiguous`, this also marks a one-channel tensor as channels-last."""
    return x.to(memory_format=torch.channels_last)


def tasks_first(x: Tensor, dim: int | None, tasks: int) -> Tensor:
    return x.expand(tasks, *x.shape) if dim is None else x.movedim(dim, 0)


def into_batch(x: Tensor, dim: int | None, tasks: int) -> Tensor:
    """(T, N, C, H, W) → (T·N, C, H, W), channels-last."""
    return tasks_first(x, dim, tasks).permute(0, 1, 3, 4, 2).flatten(0, 1).permute(0, 3, 1, 2)


def into_channels(x: Tensor, dim: int | None, tasks: int) -> Tensor:
    """(T, N, C, H, W) → (N, T·C, H, W), channels-last."""
    return tasks_first(x, dim, tasks).permute(1, 3, 4, 0, 2).flatten(3).permute(0, 3, 1, 2)
