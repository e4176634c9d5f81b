"""Telling identifiers from measurements by their values. Numbers issued class by class give the class away."""

from typing import Literal

import numpy as np

from datamodules.storage.items import Ids
from datamodules.tables.cells import Values

#: `issued` is left out. The others are used, and stop a prediction that leans on them if the queries lie beyond the
#: examples: `distinct` has a whole number of its own in each row, and `ordering` sorts the rows by class.
Suspicion = Literal["", "distinct", "ordering", "issued"]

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


def sorts_classes(values: Values, classes: Ids) -> tuple[bool, bool]:
    """Whether sorting by `values` nearly sorts the classes, and whether they then follow on with no margin."""
    order = np.lexsort((np.arange(len(values)) * 0.618034 % 1, values))  # Ties must not keep the rows' order.
    changes, gaps, counts = np.diff(classes[order]) != 0, np.diff(values[order]), np.bincount(classes)
    fewest, by_chance = np.count_nonzero(counts) - 1, len(values) - counts @ counts / len(values)
    if by_chance < fewest + 2 or changes.sum() > fewest + (by_chance - fewest) / 4:
        return False, False
    within = gaps[~changes & (gaps > 0)]
    unbroken = changes.sum() <= fewest + 2 + len(values) / 50
    return True, bool(unbroken and len(within) and gaps[changes].mean() <= 2.5 * within.mean())


def suspicion(values: Values, classes: Ids | None, is_date: bool) -> Suspicion:
    """How much a column without missing values looks like an identifier. In regression there are no `classes`."""
    distinct, whole = np.unique(values), bool((values % 1 == 0).all())
    if classes is None:
        return "issued" if whole and not is_date and evenly_spaced(values) else ""
    sorts, follows_on = sorts_classes(values, classes)
    if is_date:  # A day of birth may well sort the classes. A time of day, or a run of days, says when rows were made.
        return "issued" if sorts and (not whole or evenly_spaced(distinct)) else "distinct" if sorts else ""
    is_code = one_for_each_class(values, classes) and evenly_spaced(distinct)
    if (whole or sorts) and (is_code or evenly_spaced(values)):
        return "issued"
    if follows_on and 2 * len(distinct) > len(values):
        return "ordering"
    return "distinct" if whole and len(distinct) >= _NEARLY_ALL * len(values) else ""


def one_for_each_class(values: Values, classes: Ids) -> bool:
    """Whether the column could be a code for the label, or a trait such as the number of legs."""
    (of_class := np.zeros(classes.max() + 1))[classes] = values
    if not (of_class[classes] == values).all():
        return False
    return 1 < len(np.unique(values)) == len(np.unique(classes)) <= len(values) / 2


def lie_beyond(queries: Values, span: list[float], examples: int) -> bool:
    """Whether more queries lie on one side of the examples' `span` than new values of a measurement would."""
    beyond = max(np.count_nonzero(queries < span[0]), np.count_nonzero(queries > span[1]))
    if beyond < 3 or 2 * beyond <= len(queries):
        return False
    from scipy.stats import betabinom

    return bool(betabinom.sf(beyond - 1, len(queries), 1, examples) < 0.005)


def look_measured(queries: Values, span: list[float], is_date: bool) -> bool:
    """Whether queries show that an evenly spaced column is a measurement: they lie among the examples, and repeat."""
    if len(queries) < 3 or np.mean((span[0] <= queries) & (queries <= span[1])) < 0.75:
        return False
    if not (is_date or (queries % 1 == 0).all()):
        return True
    counts_up = np.mean(np.diff(queries) == 1) > 0.5  # As in several numbered files that were joined.
    return len(np.unique(queries)) < _NEARLY_ALL * len(queries) and not counts_up


def has_trend(values: Values, classes: Ids) -> bool:
    """Whether the classes differ in `values`, or have too few examples to tell."""
    from scipy.stats import kruskal

    values, classes = values[~np.isnan(values)], classes[~np.isnan(values)]
    groups = [values[classes == label] for label in np.unique(classes)]
    if len(groups) < 2 or not np.ptp(values):
        return False
    return len(values) < 4 * len(groups) or sorts_classes(values, classes)[0] or bool(kruskal(*groups).pvalue < 0.05)
