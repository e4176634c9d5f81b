"""Intervals for scores that vary with the training seed and with the test episode.

A table of scores is (seeds, episodes), and all its seeds are scored on the same episodes.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

Scores = NDArray[np.float64]


class Interval(NamedTuple):
    mean: float
    half_width: float


class _Variance(NamedTuple):
    """One source's part of the variance of a mean, with its degrees of freedom."""

    value: float
    freedom: float


def mean_interval(scores: Scores) -> Interval:
    """The 95% interval of the score of a new seed on a new episode. With one seed, it is over the episodes alone."""
    return Interval(scores.mean().item(), _half_width([scores], scores.mean(0), 0.05))


def difference_interval(scores: Scores, others: Scores, alpha: float = 0.05) -> Interval:
    """Of `scores` less `others`, paired on the episodes that both have. Their seeds count as independent."""
    shared = min(scores.shape[1], others.shape[1])
    tables = [scores[:, :shared], others[:, :shared]]
    gaps = tables[0].mean(0) - tables[1].mean(0)
    return Interval(gaps.mean().item(), _half_width(tables, gaps, alpha))


def not_significantly_worse(rivals: list[Scores], best: Scores) -> list[bool]:
    """The best of many has been luckier than the best of two, so the 5% is shared out among its rivals."""
    gaps = (difference_interval(scores, best, 0.05 / len(rivals)) for scores in rivals)
    return [not abs(gap.mean) > gap.half_width for gap in gaps]


def _half_width(tables: list[Scores], by_episode: Scores, alpha: float) -> float:
    """Welch's interval over the seeds and the episodes, and never less than that over the seeds alone.

    With two or three seeds, the first is too narrow whenever they happen to agree. For the same reason, one
    table's many seeds do not make up for the other's few.
    """
    if (episodes := len(by_episode)) < 2:
        return math.nan
    seeded = [table for table in tables if len(table) > 1]
    of_seeds = [_Variance(table.mean(1).var(ddof=1) / len(table), len(table) - 1) for table in seeded]
    # What is peculiar to one seed on one episode shows both in the seeds' means and in the episodes'.
    counted_twice = sum(_residual_variance(table) / table.size for table in seeded)
    parts = [*of_seeds, _Variance(max(0, by_episode.var(ddof=1) / episodes - counted_twice), episodes - 1)]
    fewest = min((part.freedom for part in of_seeds), default=1)
    return max(_welch(parts, alpha, math.inf), _welch(of_seeds, alpha, 2 * fewest))


def _welch(parts: list[_Variance], alpha: float, most_freedom: float) -> float:
    if not (total := sum(part.value for part in parts)):
        return 0.0
    freedom = 1 / sum((part.value / total) ** 2 / part.freedom for part in parts)
    return float(stdtrit(min(freedom, most_freedom), 1 - alpha / 2)) * math.sqrt(total)


def _residual_variance(table: Scores) -> float:
    residuals = table - table.mean(0) - table.mean(1, keepdims=True) + table.mean()
    return float(np.square(residuals).sum() / ((table.shape[0] - 1) * (table.shape[1] - 1)))


def decimals(half_width: float, mean: float) -> int:
    """As many as give the interval two significant digits or, where there is none, the mean four."""
    size, digits = (half_width, 2) if half_width > 0 else (abs(mean) or 1, 4)
    return max(0, digits - 1 - math.floor(math.log10(float(f"{size:.{digits}g}"))))
