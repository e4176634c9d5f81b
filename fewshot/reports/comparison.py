"""Pooling the seeds of results that share a protocol, and ranking them by paired differences."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from datamodules import InputError
from fewshot.interfaces.metrics import UNCHECKED
from fewshot.reports.differences import Facts, facts_of
from fewshot.reports.results import Result
from fewshot.reports.statistics import Interval, Scores, difference_interval, mean_interval, not_significantly_worse

# With fewer episodes than this and than the others have, a result is shown and not ranked.
_FEWEST_RANKED = 100
_PROTOCOL = "split", "ways", "shots", "queries", "queries_are_support", "query_imbalance", "transductive"


@dataclass
class Entry:
    """One experiment, over one seed or several.

    Attributes:
        name: What the user called it, if anything.
        paths: Its results', copies included.
        seeds: A result for each seed.
        metrics: Those that all entries define alike. It is ranked by the first.
        difference: The paired difference from the best entry.
        best: Whether it leads, or is not significantly behind.
    """

    name: str | None
    facts: Facts
    paths: list[str]
    seeds: dict[object, Result]
    metrics: list[str]
    difference: Interval | None = None
    best: bool = False

    @property
    def first(self) -> Result:
        return next(iter(self.seeds.values()))

    @property
    def method(self) -> str:
        return self.first.method_name

    @property
    def metric(self) -> str:
        return self.metrics[0]

    @property
    def episodes(self) -> int:
        return self.first.episodes

    @property
    def finished(self) -> bool:
        return self.first.training.finished

    def table(self, metric: str) -> Scores:
        return np.array([result.per_episode[metric] for result in self.seeds.values()], float)

    @cached_property
    def scores(self) -> Scores:
        return self.table(self.metric)

    @property
    def score(self) -> Interval:
        return mean_interval(self.scores)

    @property
    def before(self) -> float | None:
        """The mean score before adapting, if the method takes steps."""
        means = [result.before_adapting(self.metric) for result in self.seeds.values()]
        return None if None in means else np.array(means).mean().item()

    @property
    def seed_deviation(self) -> float | None:
        return self.scores.mean(1).std(ddof=1).item() if len(self.seeds) > 1 else None


def protocol(result: Result) -> dict[str, Any]:
    """What must be equal for two results' episodes to be the same, and equally hard."""
    own = {key: getattr(result, key) for key in _PROTOCOL}
    return own | {"data (fingerprint)": result.data.fingerprint, "eval_seed": result.data.eval_seed}


def rank(results: Mapping[str, Result], names: Mapping[str, str], metric: str | None = None) -> list[Entry]:
    """The experiments from best to worst, by default under the first result's monitor. Both mappings are by path."""
    (first_path, first), *others = results.items()
    for path, result in others:
        ours, theirs = protocol(first), protocol(result)
        if changed := [f"{key} is {ours[key]} and {theirs[key]}" for key in ours if ours[key] != theirs[key]]:
            raise InputError(
                f"{first_path} and {path} have different protocols, and cannot be ranked: {'; '.join(changed)}. "
                "Test them on the same inputs, with the same options."
            )
    metric = metric or first.objective.monitor
    shared = [name for name in first.objective.metrics if not _disagreement(results, name)]
    direction = _direction(results, metric, shared)
    entries = _pooled(results, names, [metric, *(name for name in shared if name != metric)])
    enough = min(_FEWEST_RANKED, max(entry.episodes for entry in entries))
    entries.sort(key=lambda entry: entry.score.mean, reverse=direction == "max")
    best, *rivals = [entry for entry in entries if entry.finished and entry.episodes >= enough] or entries
    best.best = True
    for entry in entries:
        if entry is not best:
            entry.difference = difference_interval(entry.scores, best.scores)
    for rival, ties in zip(rivals, not_significantly_worse([x.scores for x in rivals], best.scores), strict=True):
        rival.best = ties
    return entries


def _disagreement(results: Mapping[str, Result], metric: str) -> str:
    """Why the results do not all measure one thing under this name, or nothing if they do."""
    meanings = {}
    for path, result in results.items():
        objective = result.objective
        if metric not in objective.metrics:
            return f"{path} has no metric {metric!r}"
        definition = objective.metrics[metric].definition
        if metric == "loss":
            meanings[objective.name, definition] = path
        elif not definition.endswith(UNCHECKED):  # Otherwise its name is all that there is to go by.
            meanings["", definition] = path
    return f"{' and '.join([*meanings.values()][:2])} define {metric!r} differently" if len(meanings) > 1 else ""


def _direction(results: Mapping[str, Result], metric: str, shared: list[str]) -> str:
    """Which way is better, once every result is known to hold finite values of one and the same metric."""
    if reason := _disagreement(results, metric):
        advice = f"Choose --metric from: {', '.join(shared)}" if shared else "Give both a metric of one name"
        raise InputError(f"{reason}, so they cannot be ranked by it. {advice}.")
    for path, result in results.items():
        if result.diverged or any(None in values for values in result.per_episode.values()):
            raise InputError(
                f"{path} diverged on {result.diverged} episode(s), so it has no score to rank. Leave it out."
            )
    directions = (result.objective.metrics[metric].better for result in results.values())
    if not (direction := next(filter(None, directions), None)):
        raise InputError(
            f"No result says which way is better for {metric!r}. Give its learner `directions`, and test again."
        )
    return direction


def _pooled(results: Mapping[str, Result], names: Mapping[str, str], metrics: list[str]) -> list[Entry]:
    """A copy of a run is not another seed, and other scores under the same seed are another entry."""
    entries: list[Entry] = []
    for path, result in results.items():
        name, facts, seed = (
            names.get(path),
            facts_of(result),
            (result.seed, result.training.settings.get("data.seed")),
        )
        for entry in entries:
            if (entry.name, entry.facts) == (name, facts) and _same_scores(
                entry.seeds.setdefault(seed, result), result
            ):
                entry.paths.append(path)
                break
        else:
            entries.append(Entry(name, facts, [path], {seed: result}, metrics))
    return entries


def _same_scores(a: Result, b: Result) -> bool:
    pairs = (pair for name, values in a.per_episode.items() for pair in zip(values, b.per_episode[name], strict=True))
    return all(math.isclose(x, y, rel_tol=1e-3, abs_tol=1e-6) for x, y in pairs)
