"""What a support set says of itself, when each example is answered by the rest."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from datamodules import Draws
from fewshot.serving.copies import Copies

_PAIRS_AT_ONCE = 2**21


class HeldOut(NamedTuple):
    """Some support examples, by their `rows`, with the outputs that they got while left out."""

    rows: Tensor
    outputs: Tensor


def shuffled_within_classes(y: Tensor, seed: int = 0) -> Tensor:
    """The rows whose class has another example, class by class."""
    order = torch.from_numpy(Draws(seed, "held out", [0]).permutation(len(y))[0])
    order = order[y[order].argsort(stable=True)]
    return order[y.bincount()[y[order]] > 1]


def leave_out(
    y: Tensor, answer: Callable[[Tensor, Tensor], Tensor], most: int, folds: int | None, copies: Copies | None = None
) -> HeldOut:
    """Leave out up to `most` examples, in up to `folds` turns, each of which takes evenly from all classes.

    Args:
        answer: From a mask of the rows that are kept, and the rows that are left out, to the outputs for those.
        folds: With `None`, every turn takes one example of every class, so that their sizes are the same in all.
        copies: An example's copies leave with it, and only one of them is answered.
    """
    rows = shuffled_within_classes(y := y.cpu())
    groups = copies.groups if copies else torch.arange(len(y))
    rows = rows[torch.isin(rows, copies.examined)] if copies else rows
    rows = rows[torch.arange(min(most, len(rows))) * len(rows) // max(1, min(most, len(rows)))]
    if folds is None:
        turns, sizes = [], y[rows].unique_consecutive(return_counts=True)[1]
        for turn in range(max(sizes.tolist(), default=0)):
            chosen = rows[sizes.cumsum(0) - sizes + turn % sizes]
            kept, out = split_off(chosen, y, groups)
            turns.append((kept, out[torch.isin(out, chosen[turn < sizes])]))
    else:
        turns = [split_off(rows[start::folds], y, groups) for start in range(min(folds, len(rows)))]
    if not (turns := [(kept, out) for kept, out in turns if len(out)]):
        return HeldOut(rows[:0], torch.empty(0, int(y.max()) + 1))
    return HeldOut(torch.cat([out for _, out in turns]), torch.cat([answer(*turn) for turn in turns]).cpu())


def split_off(out: Tensor, y: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """A mask of the rows that stay when `out` leave with their copies, and those of `out` that can.

    Every class must keep an example.
    """
    emptied = y[~torch.isin(groups, groups[out])].bincount(minlength=int(y.max()) + 1) == 0
    out = out[~torch.isin(groups[out], groups[emptied[y]])]
    return ~torch.isin(groups, groups[out]), out


def familiarity(queries: Tensor, support: Tensor, own: Tensor | None = None, groups: Tensor | None = None) -> Tensor:
    """1 − d²/2 from each query to its nearest example, which between unit vectors is their cosine.

    Args:
        own: Where the queries stand in the support set, if they do. They are then not their own neighbours.
        groups: Nor are the examples that share their number here.
    """
    half = support.square().sum(1) / 2

    def of_rows(queries: Tensor, own: Tensor | None) -> Tensor:
        near = queries @ support.T - half
        if own is not None:
            every = torch.arange(len(support)) if groups is None else groups
            near.masked_fill_((every[own, None] == every).to(near.device), -torch.inf)
        return 1 + near.amax(1) - queries.square().sum(1) / 2

    if torch.compiler.is_compiling():  # An exported file takes its batch whole.
        return of_rows(queries, own)
    parts = torch.arange(len(queries)).split(max(1, _PAIRS_AT_ONCE // len(support)))
    return torch.cat(
        [queries.new_empty(0), *(of_rows(queries[rows], own if own is None else own[rows]) for rows in parts)]
    )
