"""Choosing which inputs of a pool to label next."""

import heapq
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from datamodules import Draws
from fewshot.serving.copies import equal_within

#: Why an input was chosen. Only those that were chosen at `RANDOM` give an unbiased accuracy.
RANDOM, TYPICAL, UNCERTAIN = "random", "typical", "uncertain"
#: A larger pool is represented by a random sample of this size.
MOST_CONSIDERED = 10_000
# These were chosen on the validation domains of scripts/own_data/domains.py.
_AUDIT_SHARE, _FIRST_AUDIT_SHARE, _WEIGHT_OF_THE_CERTAIN, _NEAR_COPY = 0.15, 0.07, 0.15, 0.15
_NEIGHBOURS, _ROWS_AT_ONCE = 8, 1024


class Suggestions(NamedTuple):
    """Positions in the pool, and for each why it was chosen: `typical`, `uncertain`, or at `random` for the audit."""

    positions: list[int]
    reasons: list[str]


def sample_of(size: int, seed: int, most: int = MOST_CONSIDERED) -> list[int]:
    """The positions of a pool that are considered, in order. They stay the same from round to round."""
    return np.sort(Draws(seed, "pool", [0]).permutation(size)[0, :most]).tolist()


def choose_inputs(
    pool: Tensor, labelled: Tensor, covering: Tensor | slice, doubt: Tensor | None, count: int, seed: int
) -> Suggestions:
    """Up to `count` rows of `pool`: a few at random, and then each time the one that brings most inputs nearer a label.

    That is greedy facility location. A region with no example gains most, which is how new classes are found.

    Args:
        labelled: The features of what has a label. Neither these nor their near-copies are chosen.
        covering: Which of those count as covering their region. Were the audit's to, the rounds after it would avoid
            their neighbours, and the audit would understate the accuracy.
        doubt: From 0 to 1 for each input, if there is a classifier. An input counts in proportion.
    """
    centre = pool.mean(0)
    pool, labelled = (pool - centre).float().cpu(), (labelled.to(centre) - centre).float().cpu()
    distances = _squared_distances(pool, pool).fill_diagonal_(0)
    too_near = max(equal_within(pool) ** 2, _NEAR_COPY**2 * distances.mean().item() / 2)
    # In few dimensions every input has close neighbours, and those are no copies.
    too_near = min(too_near, max(equal_within(pool) ** 2, _usual_gap(distances) / 4))
    is_free = _nearest(pool, labelled) > too_near

    def take(row: int) -> None:
        is_free[distances[row] <= too_near] = False

    audit: list[int] = []
    wanted = round(count * (_FIRST_AUDIT_SHARE if doubt is None else _AUDIT_SHARE))
    for row in Draws(seed, "audit", [len(labelled)]).permutation(len(pool))[0].tolist():
        if len(audit) < wanted and is_free[row]:
            audit.append(row)
            take(row)
    weights = torch.ones(len(pool)) if doubt is None else _WEIGHT_OF_THE_CERTAIN + doubt.float()
    gaps = _nearest(pool, labelled[covering]).clamp_max(distances.mean().item())
    chosen = _greedy(distances, gaps, weights, is_free, take, count - len(audit))
    reasons = [UNCERTAIN if doubt is not None and doubt[row] > doubt.median() else TYPICAL for row in chosen]
    # The audit is spread evenly, so that any first part of the list has its share.
    places = [*range(len(chosen)), *((i + 0.5) * len(chosen) / len(audit) for i in range(len(audit)))]
    order, rows, reasons = np.argsort(places, kind="stable"), chosen + audit, reasons + [RANDOM] * len(audit)
    return Suggestions([rows[i] for i in order], [reasons[i] for i in order])


def _greedy(
    distances: Tensor, gaps: Tensor, weights: Tensor, is_free: Tensor, take: Callable[[int], None], count: int
) -> list[int]:
    """A row's gain only falls as others are chosen, so most need not be computed again (Minoux, 1978)."""

    def gains(rows: Tensor) -> Tensor:
        return (gaps - distances[rows]).clamp_min_(0) @ weights

    first = torch.cat([gains(rows) for rows in torch.arange(len(gaps)).split(_ROWS_AT_ONCE)])
    heap, chosen = sorted((-gain, row) for row, gain in enumerate(first.tolist())), list[int]()
    while heap and len(chosen) < count:
        rows = [row for _, row in (heapq.heappop(heap) for _ in range(min(32, len(heap)))) if is_free[row]]
        fresh = sorted(zip((-gains(torch.tensor(rows, dtype=torch.long))).tolist(), rows, strict=True))
        if fresh and (not heap or fresh[0] <= heap[0]):
            chosen.append(row := fresh.pop(0)[1])
            torch.minimum(gaps, distances[row], out=gaps)
            take(row)
        for entry in fresh:
            heapq.heappush(heap, entry)
    return chosen


def _squared_distances(a: Tensor, b: Tensor) -> Tensor:
    return torch.addmm(b.square().sum(1), a, b.T, alpha=-2).add_(a.square().sum(1, keepdim=True)).clamp_min_(0)


def _nearest(pool: Tensor, others: Tensor) -> Tensor:
    """The squared distance from each input to the nearest of the others."""
    nearest = torch.full((len(pool),), torch.inf)
    for part in others.split(_ROWS_AT_ONCE) if len(others) else ():
        nearest = nearest.minimum(_squared_distances(pool, part).amin(1))
    return nearest


def _usual_gap(distances: Tensor) -> float:
    """The median squared distance to the eighth neighbour."""
    rows = distances[:: 1 + len(distances) // 500]
    return rows.kthvalue(min(_NEIGHBOURS + 1, len(distances)), 1).values.median().item()
