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


def _half_width(tables: list[Scores], by_episode: Scores, alpha: float) -> float:
    """Welch's interval over the seeds and the episodes, and never less than Student's over a table's seeds alone.

    With two or three seeds, Welch's alone is too narrow whenever they happen to agree.
    """
    if (episodes := len(by_episode)) < 2:
        return math.nan
    seeded = [table for table in tables if len(table) > 1]
    of_seeds = [_Variance(table.mean(1).var(ddof=1) / len(table), len(table) - 1) for table in seeded]
    # What is peculiar to one seed on one episode shows both in the seeds' means and in the episodes'.
    counted_twice = sum(_residual_variance(table) / table.size for table in seeded)
    parts = [*of_seeds, _Variance(max(0, by_episode.var(ddof=1) / episodes - counted_twice), episodes - 1)]
    if not (total := sum(part.value for part in parts)):
        return 0.0
    welch = _Variance(total, 1 / sum((part.value / total) ** 2 / part.freedom for part in parts))
    return max(float(stdtrit(part.freedom, 1 - alpha / 2)) * math.sqrt(part.value) for part in (welch, *of_seeds))


def _residual_variance(table: Scores) -> float:
    residuals = table - table.mean(0) - table.mean(1, keepdims=True) + table.mean()
    return float(np.square(residuals).sum() / ((table.shape[0] - 1) * (table.shape[1] - 1)))


def decimals(half_width: float, mean: float) -> int:
    """As many as give the interval two significant digits or, where there is none, the mean four."""
    size, digits = (half_width, 2) if half_width > 0 else (abs(mean) or 1, 4)
    return max(0, digits - 1 - math.floor(math.log10(float(f"{size:.{digits}g}"))))
