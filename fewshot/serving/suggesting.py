"""Choosing which inputs of a pool to label next."""

import heapq
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from datamodules import Draws
from fewshot.serving.copies import equal_within

#: Why an input was chosen. Only those that were chosen at `RANDOM` give an unbiased accuracy.
RANDOM, TYPICAL, UNCERTAIN = "random", "typical", "uncertain"
#: A larger pool is represented by a random sample of this size.
MOST_CONSIDERED = 10_000
# These were chosen on the validation domains of scripts/own_data/domains.py.
_AUDIT_SHARE, _FIRST_AUDIT_SHARE, _WEIGHT_OF_THE_CERTAIN, _NEAR_COPY = 0.15, 0.07, 0.15, 0.15
_NEIGHBOURS, _LLOYD_STEPS, _ROWS_AT_ONCE = 12, 8, 1024


class Suggestions(NamedTuple):
    """Positions in the pool, and for each why it was chosen: `typical`, `uncertain`, or at `random` for the audit."""

    positions: list[int]
    reasons: list[str]


def sample_of(size: int, seed: int, most: int = MOST_CONSIDERED) -> list[int]:
    """The positions of a pool that are considered, in order. They stay the same from round to round."""
    return np.sort(Draws(seed, "pool", [0]).permutation(size)[0, :most]).tolist()


def choose_inputs(
    pool: Tensor,
    labelled: Tensor,
    covering: Tensor | slice,
    doubt: Tensor | None,
    count: int,
    seed: int,
    typical: bool = True,
) -> Suggestions:
    """Up to `count` rows of `pool`: a few at random, and the most typical input of each region that needs a label.

    Regions are found by k-means on the pool's neighbourhoods, with what is labelled as fixed centres, from a start by
    greedy facility location. A region with no example gains most, which is how new classes are found.

    Args:
        labelled: The features of what has a label. Neither these nor their near-copies are chosen.
        covering: Which of those count as covering their region. Were the audit's to, the rounds after it would avoid
            their neighbours, and the audit would understate the accuracy.
        doubt: From 0 to 1 for each input, if there is a classifier. An input counts in proportion.
        typical: Whether to take each region's most typical input, or any. A table's typical rows would hide how its
            columns vary, which the head must learn.
    """
    centre = pool.mean(0)
    pool, labelled = (pool - centre).float().cpu(), (labelled.to(centre) - centre).float().cpu()
    closest, neighbours = _neighbours(pool, pool, _NEIGHBOURS)
    # In few dimensions every input has close neighbours, and those are no copies.
    too_near = min(_NEAR_COPY**2 * pool.square().sum(1).mean().item(), closest[:, -1].median().item() / 4)
    too_near = max(too_near, equal_within(pool) ** 2)
    is_free = _nearest(pool, labelled) > too_near

    def take(rows: Iterable[int]) -> int | None:
        """The first of these that is free. Its near-copies then are not."""
        if (row := next((row for row in rows if is_free[row]), None)) is not None:
            is_free[(pool - pool[row]).square().sum(1) <= too_near] = False
        return row

    shuffled = iter(Draws(seed, "audit", [len(labelled)]).permutation(len(pool))[0].tolist())
    wanted = round(count * (_FIRST_AUDIT_SHARE if doubt is None else _AUDIT_SHARE))
    audit = [row for _ in range(wanted) if (row := take(shuffled)) is not None]
    weights = torch.ones(len(pool)) if doubt is None else _WEIGHT_OF_THE_CERTAIN + doubt.float()
    # Averaging over neighbours twice draws each class together. A neighbourhood stays well within one region.
    size = max(1, min(_NEIGHBOURS, len(pool) // (2 * (count + len(labelled)))))
    once = _mean_of(pool, neighbours[:, :size])
    points, fixed = _mean_of(once, neighbours[:, :size]), labelled[covering]
    fixed = _mean_of(once, _neighbours(fixed, pool, size)[1]) if size > 1 and len(fixed) else fixed
    gaps = _nearest(points, fixed)
    starts = _facilities(points, gaps, weights, is_free, count - len(audit))
    chosen = []
    chances = torch.from_numpy(Draws(seed, "members", [len(labelled)]).uniform(len(pool))[0]) ** (1 / weights)
    for members in _regions(points, points[starts], gaps, weights).T if starts else ():
        middle = (members * weights) @ pool / (members @ weights).clamp_min(1e-9)
        middle = middle if typical else pool[(members * chances).argmax()]
        if (row := take(map(int, (pool - middle).square().sum(1).argsort()))) is not None:
            chosen.append(row)
    reasons = [UNCERTAIN if doubt is not None and doubt[row] > doubt.median() else TYPICAL for row in chosen]
    # The audit is spread evenly, so that any first part of the list has its share.
    places = [*range(len(chosen)), *((i + 0.5) * len(chosen) / len(audit) for i in range(len(audit)))]
    order, rows, reasons = np.argsort(places, kind="stable"), chosen + audit, reasons + [RANDOM] * len(audit)
    return Suggestions([rows[i] for i in order], [reasons[i] for i in order])


def _facilities(points: Tensor, gaps: Tensor, weights: Tensor, is_free: Tensor, count: int) -> list[int]:
    """Each time, the free row that brings most weight nearer a centre. `gaps` are squared distances to the nearest.

    A row's gain only falls as others are chosen, so most need not be computed again (Minoux, 1978).
    """
    distances = _squared_distances(points, points)
    gaps = gaps.clamp_max(distances.mean().item())

    def by_gain(rows: list[int]) -> list[tuple[float, int]]:
        parts = torch.tensor(rows, dtype=torch.long).split(_ROWS_AT_ONCE)
        gains = torch.cat([(gaps - distances[part]).clamp_min_(0) @ weights for part in parts])
        return sorted(zip((-gains).tolist(), rows, strict=True))

    heap, chosen = by_gain(is_free.nonzero()[:, 0].tolist()), list[int]()
    while heap and len(chosen) < count:
        fresh = by_gain([heapq.heappop(heap)[1] for _ in range(min(32, len(heap)))])
        if not heap or fresh[0][0] <= heap[0][0]:
            chosen.append(row := fresh.pop(0)[1])
            torch.minimum(gaps, distances[row], out=gaps)
        for entry in fresh:
            heapq.heappush(heap, entry)
    return chosen


def _regions(points: Tensor, centres: Tensor, gaps: Tensor, weights: Tensor) -> Tensor:
    """(points, centres): which belong to which after Lloyd's steps. A point nearer a fixed centre belongs to none."""
    for _ in range(_LLOYD_STEPS):
        distances, nearest = _squared_distances(points, centres).min(1)
        members = torch.zeros(len(points), len(centres)).scatter_(
            1, nearest[:, None], (distances <= gaps).float()[:, None]
        )
        mass = (weights @ members)[:, None]
        centres = torch.where(mass > 0, (members * weights[:, None]).T @ points / mass.clamp_min(1e-9), centres)
    return members


def _squared_distances(a: Tensor, b: Tensor) -> Tensor:
    return torch.addmm(b.square().sum(1), a, b.T, alpha=-2).add_(a.square().sum(1, keepdim=True)).clamp_min_(0)


def _neighbours(points: Tensor, among: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The squared distances to each point's nearest, and their rows."""
    parts = (_squared_distances(part, among) for part in points.split(_ROWS_AT_ONCE))
    distances, rows = zip(*(part.topk(min(count, len(among)), largest=False) for part in parts), strict=True)
    return torch.cat(distances), torch.cat(rows)


def _nearest(points: Tensor, among: Tensor) -> Tensor:
    return _neighbours(points, among, 1)[0][:, 0] if len(among) else torch.full((len(points),), torch.inf)


def _mean_of(points: Tensor, rows: Tensor) -> Tensor:
    return F.embedding_bag(rows, points, mode="mean")
