"""What a support set says of itself, when each example is answered by the rest."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from datamodules import Draws

_PAIRS_AT_ONCE = 2**24


class HeldOut(NamedTuple):
    """Some support examples, by their `rows`, with the outputs that they got while left out."""

    rows: Tensor
    outputs: Tensor


def shuffled_within_classes(y: Tensor, seed: int = 0) -> Tensor:
    """The rows whose class has another example, class by class."""
    order = torch.from_numpy(Draws(seed, "held out", [0]).permutation(len(y))[0])
    order = order[y[order].argsort(stable=True)]
    return order[y.bincount()[y[order]] > 1]


def leave_out(y: Tensor, answer: Callable[[Tensor, Tensor], Tensor], most: int, folds: int) -> HeldOut:
    """Leave out up to `most` examples, in up to `folds` turns, each of which takes evenly from all classes.

    Args:
        answer: From a mask of the rows that are kept, and the rows that are left out, to the outputs for those.
    """
    rows = shuffled_within_classes(y := y.cpu())
    rows = rows[torch.arange(min(most, len(rows))) * len(rows) // max(1, min(most, len(rows)))]
    turns = [rows[start::folds] for start in range(min(folds, len(rows)))]
    if not turns:
        return HeldOut(rows, torch.empty(0, int(y.max()) + 1))
    outputs = [answer(torch.ones(len(y), dtype=torch.bool).index_fill(0, out, False), out) for out in turns]
    return HeldOut(torch.cat(turns), torch.cat(outputs).cpu())


def familiarity(queries: Tensor, support: Tensor, own_rows: Tensor | None = None) -> Tensor:
    """1 − d²/2, for the distance d to the nearest example. Between unit vectors, that is their cosine.

    Args:
        own_rows: Where the queries stand in the support set, if they do. They are then not their own neighbours.
    """
    parts, half = [], support.square().sum(1) / 2
    for rows in torch.arange(len(queries)).split(max(1, _PAIRS_AT_ONCE // len(support))):
        near = F.linear(queries[rows], support, -half)
        if own_rows is not None:
            near[torch.arange(len(rows)), own_rows[rows]] = -torch.inf
        parts.append(1 + near.amax(1) - queries[rows].square().sum(1) / 2)
    return torch.cat(parts).cpu()
