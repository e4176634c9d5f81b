"""Intervals and bold marks, by simulation with a known truth."""

import numpy as np
import pytest
import scipy.stats

from fewshot.reports.statistics import decimals, difference_interval, mean_interval, not_significantly_worse

TRIALS, EPISODES = 1500, 60


def tables(random, methods, seeds, seed_deviation):
    """Equally good methods, whose true score is 0. Episodes differ for all, for each method and for each seed."""
    of_episodes = random.normal(size=EPISODES) + random.normal(0, 0.5, (methods, 1, EPISODES))
    of_seeds = random.normal(0, seed_deviation, (methods, seeds, 1))
    return of_episodes + of_seeds + random.normal(0, 0.5, (methods, seeds, EPISODES))


@pytest.mark.parametrize("seed_deviation", [0.02, 0.2, 2])
@pytest.mark.parametrize("seeds", [2, 3, 10])
def test_95_percent_intervals_cover_about_that_often(seeds, seed_deviation):
    random = np.random.default_rng(0)
    pairs = [tables(random, 2, seeds, seed_deviation) for _ in range(TRIALS)]
    scores, gaps = (
        np.mean([abs(mean) <= half for mean, half in intervals])
        for intervals in ([mean_interval(a) for a, _ in pairs], [difference_interval(a, b) for a, b in pairs])
    )
    assert 0.93 <= scores <= 0.985 and 0.93 <= gaps <= 0.985


@pytest.mark.parametrize(("methods", "seeds"), [(2, 2), (2, 3), (2, 10), (6, 3), (6, 10)])
def test_bold_rarely_marks_a_false_winner_and_does_mark_a_clear_one(methods, seeds):
    random, false, found = np.random.default_rng(0), [], []
    for _ in range(400):
        best, *rivals = sorted(tables(random, methods, seeds, 0.3), key=np.mean, reverse=True)
        false.append(not any(not_significantly_worse(rivals, best)))
        found.append(not any(not_significantly_worse(rivals, best + 8)))
    assert np.mean(false) <= 0.065 and np.mean(found) > 0.9


def test_seeds_alone_give_students_interval_and_digits_follow_it():
    means = np.array([0.94, 1.26, 1.26])
    low, high = scipy.stats.t.interval(0.95, 2, means.mean(), scipy.stats.sem(means))
    assert mean_interval(means[:, None].repeat(50, 1)).half_width == pytest.approx((high - low) / 2)
    assert [decimals(half, 1.53) for half in (0.04647, 0.0996, 3.2, 114, 0)] == [3, 2, 1, 0, 3]
