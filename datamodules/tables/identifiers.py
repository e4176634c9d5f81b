"""Telling identifiers from measurements by their values. Numbers issued class by class give the class away."""

from functools import lru_cache
from typing import Literal

import numpy as np
from scipy.special import bdtr

from datamodules.storage.items import Ids
from datamodules.tables.cells import Values

#: `issued` is left out, and so is `telling`, which also differs between the classes. The others are used, and stop a
#: prediction that leans on them if the queries lie beyond the examples: `distinct` has a whole number of its own in
#: each row or sets the classes apart, `ordering` sorts the rows by class with no margin, and `code` numbers them.
Suspicion = Literal["", "distinct", "ordering", "code", "issued", "telling"]
LEFT_OUT = ("issued", "telling")

_NEARLY_ALL = 0.9


def evenly_spaced(values: Values) -> bool:
    """Whether values are spaced more evenly than a random sample of any measurement could be.

    The gaps in a uniform sample have a Gini coefficient of 1/2, with variance 1 / (12·(gaps − 1)), and those of any
    other distribution have more (Gail and Gastwirth, 1978). A counter's have 0.
    """
    gaps = np.sort(np.diff(np.sort(values)))
    if (n := len(gaps)) < 2 or not gaps[n // 2]:
        return False
    gaps = gaps.clip(max=8 * gaps[n // 2])  # Numbers may be issued in several blocks.
    gini = (2 * np.arange(n) - n + 1) @ gaps / ((n - 1) * gaps.sum())
    return bool(gini < 0.5 - max(0.05, 3.7 / np.sqrt(12 * (n - 1))))


def never_repeats(values: Values) -> bool:
    """Whether whole numbers repeat less than measurements would, as a sample of a counter's values does.

    Among the pairs of measurements that are equal or 1 apart, a third are equal.
    """
    distinct, counts = np.unique(values, return_counts=True)
    equal, adjacent = counts @ (counts - 1) // 2, (counts[1:] * counts[:-1]) @ (np.diff(distinct) == 1)
    return bool(10 * equal < adjacent and bdtr(equal, equal + adjacent, 1 / 3) < 0.002)


def is_counter(values: Values) -> bool:
    return bool((values == np.floor(values)).all()) and (evenly_spaced(values) or never_repeats(values))


@lru_cache(maxsize=1)
def _shuffle(count: int) -> Ids:
    return np.argsort(np.arange(count) * 0.618034 % 1)


def sorts_classes(values: Values, classes: Ids) -> tuple[bool, bool]:
    """Whether sorting by `values` nearly sorts the classes, and whether they then follow on with no margin."""
    shuffled = _shuffle(len(values))  # Ties must not keep the rows' order.
    order = shuffled[values[shuffled].argsort()]
    changes, gaps, counts = np.diff(classes[order]) != 0, np.diff(values[order]), np.bincount(classes)
    fewest, by_chance = np.count_nonzero(counts) - 1, len(values) - counts @ counts / len(values)
    if by_chance < fewest + 2 or changes.sum() > fewest + (by_chance - fewest) / 4:
        return False, False
    within = gaps[~changes & (gaps > 0)]
    unbroken = changes.sum() <= fewest + 2 + len(values) / 50
    return True, bool(unbroken and len(within) and gaps[changes].mean() <= 2.5 * within.mean())


def suspicion(values: Values, classes: Ids | None, is_date: bool) -> Suspicion:
    """How much a column without missing values looks like an identifier. In regression there are no `classes`."""
    distinct, whole = np.unique(values), bool((values == np.floor(values)).all())
    if abs(distinct[0]) > max(2**53, 1e9 * np.ptp(distinct)):  # It differs only in digits that a float cannot hold.
        return "issued"
    if classes is None:
        return "issued" if not is_date and is_counter(values) else ""
    sorts, follows_on = sorts_classes(values, classes)
    if is_date:  # A day of birth may well sort the classes. A time of day, or a run of days, says when rows were made.
        return "" if not sorts else "telling" if not whole or evenly_spaced(distinct) else "distinct"
    if is_counter(values) or (sorts and evenly_spaced(values)):
        return "telling" if classes_differ(values, classes) else "issued"
    if one_for_each_class(values, classes) and (evenly_spaced(distinct) or not np.ptp(np.diff(distinct))):
        return "code"
    if follows_on and len(distinct) >= max(len(values) / 5, 3 * (classes.max() + 1)):
        return "ordering"
    return "distinct" if sorts or (whole and len(distinct) >= _NEARLY_ALL * len(values)) else ""


def is_trend(values: Values, targets: Values, is_alone: bool) -> bool:
    """Whether a column that looks like a counter is a month or a dose, which the targets follow.

    Rows that were numbered after sorting by the target follow it too, but with no exception and in uneven steps.
    """
    known = ~np.isnan(values)
    ordered = targets[known][values[known].argsort(kind="stable")]
    steps = np.diff(ordered)
    if is_alone or not steps.any():
        return is_alone
    if (steps >= 0).all() or (steps <= 0).all():
        return bool(np.abs(np.diff(steps)).sum() < np.abs(steps).sum() / 4)
    # Von Neumann's ratio: neighbours differ less than other pairs do, whatever the trend's shape.
    closeness = 1 - np.square(steps).mean() / (2 * ordered.var(ddof=1))
    slope = np.corrcoef(np.arange(len(ordered)), ordered)[0, 1]
    return bool(max(closeness, abs(slope)) * len(ordered) ** 0.5 > 2.5)


def one_for_each_class(values: Values, classes: Ids) -> bool:
    """Whether the column could be a code for the label, or a trait such as the number of legs."""
    (of_class := np.zeros(classes.max() + 1))[classes] = values
    if not (of_class[classes] == values).all():
        return False
    return 1 < len(np.unique(values)) == len(np.unique(classes)) <= len(values) / 2


def lie_beyond(queries: Values, span: list[float], examples: int, suspicion: Suspicion) -> bool:
    """Whether more queries lie on one side of the examples' `span` than new values of a measurement would."""
    beyond = max(np.count_nonzero(queries < span[0]), np.count_nonzero(queries > span[1]))
    fewest, level = (3, 0.002) if suspicion == "distinct" else (1, 0.1)
    if beyond < fewest or 2 * beyond <= len(queries):
        return False
    from scipy.stats import betabinom

    return bool(betabinom.sf(beyond - 1, len(queries), 1, examples) < level)


def continue_one_count(examples: Values, queries: Values) -> bool:
    """Whether the examples and the queries are parts of one numbered table."""
    return (
        len(queries) > 0
        and is_counter(np.r_[examples, queries[~np.isin(queries, examples)]])
        and (np.isin(queries, examples).mean() < 1 - _NEARLY_ALL or is_counter(queries))
    )


def judged_by_queries(
    queries: Values, span: list[float], is_date: bool
) -> Literal["identifier", "measured", "unclear"]:
    """What queries show of a column whose examples look like a counter. New identifiers lie outside their `span`."""
    if not len(queries) or np.mean((span[0] <= queries) & (queries <= span[1])) < 0.75:
        return "identifier"
    if is_date:
        return "unclear"
    if (queries % 1).any():
        return "measured"
    steps = np.diff(queries)
    # A file of queries may be numbered anew, or joined from several that were.
    if is_counter(queries) or (np.mean(steps == 1) > 0.6 if len(steps) else queries[0] == span[0]):
        return "identifier"
    repeats = len(np.unique(queries)) < _NEARLY_ALL * len(queries)
    return "measured" if repeats and (steps < 0).mean() > 0.1 else "unclear"


def classes_differ(values: Values, classes: Ids) -> bool:
    """Whether the classes differ in `values`, or have too few examples to tell."""
    from scipy.stats import kruskal

    values, classes = values[~np.isnan(values)], classes[~np.isnan(values)]
    groups = [values[classes == label] for label in np.unique(classes)]
    if len(groups) < 2 or not np.ptp(values):
        return False
    return len(values) < 4 * len(groups) or sorts_classes(values, classes)[0] or bool(kruskal(*groups).pvalue < 0.05)
