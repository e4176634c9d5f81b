"""The mini-batches of an inner loop."""

from functools import cache

import torch
from torch import Tensor

from datamodules import Draws
from datamodules.sampling import nested
from datamodules.sampling.nested import Nested


def mini_batch(x: Nested, y: Tensor | None, size: int | None, sampling: str, step: int) -> tuple[Nested, Tensor | None]:
    """The examples of one step, or all of them if `size` is unset.

    Their positions are the same in every task. Episodes come in random order, so the batches are random all the
    same, follow the episode, and need no generator.
    """
    if size is None or size >= nested.length(x):
        return x, y
    rows = _rows(nested.length(x), size, sampling, step, nested.tensors(x)[0].device)
    return nested.take(x, rows), None if y is None else y[rows]


@cache
def _rows(examples: int, size: int, sampling: str, step: int, device: torch.device) -> Tensor:
    """A batch's positions. They are kept, so that no step copies from the host, and a CUDA graph may hold them."""
    number, start = divmod(step * size, examples) if sampling == "cycle" else (step, 0)
    passes = Draws(0, "inner batches", [number, number + 1]).permutation(examples)
    with torch.inference_mode(False):
        return torch.from_numpy(passes.ravel()[start : start + size].copy()).to(device)
