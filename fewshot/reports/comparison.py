"""Ranking results that share a protocol, by paired differences over their episodes."""

import json
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from datamodules import InputError
from fewshot.recipes.building import flatten
from fewshot.reports.results import Result, method_name
from fewshot.runs.folder import MAY_CHANGE
from fewshot.training.scores import interval


@dataclass
class Entry:
    """One configuration, over one seed or several.

    Attributes:
        metric: What it is ranked by.
        tables: For each metric that all entries define alike, a (seeds, shared episodes) table.
        difference: The paired difference from the best entry: its mean and 95% interval.
    """

    names: list[str]
    method: str
    metric: str
    tables: dict[str, Tensor]
    difference: dict[str, float] | None = None

    @property
    def scores(self) -> Tensor:
        return self.tables[self.metric]

    @property
    def score(self) -> dict[str, float]:
        return interval(self.scores.mean(0))

    @property
    def seed_deviation(self) -> float | None:
        return self.scores.mean(1).std().item() if len(self.scores) > 1 else None

    def ties_with(self, best: "Entry") -> bool:
        """Whether the gap is within its 95% interval, over the episodes and, where there are several, the seeds."""
        gap = interval(self.scores.mean(0) - best.scores.mean(0))
        by_seed = (1.96 * (entry.seed_deviation or 0) / len(entry.scores) ** 0.5 for entry in (self, best))
        return self is best or abs(gap["mean"]) <= math.hypot(gap["ci95"], *by_seed)


def protocol(result: Result) -> dict[str, Any]:
    """What must be equal for two results' episodes to be the same, and equally hard."""
    own = {key: result[key] for key in ("split", "ways", "shots", "queries", "query_imbalance", "transductive")}
    data = result["data"]
    return own | {
        "data (fingerprint)": data["fingerprint"],
        "eval_seed": data["eval_seed"],
        "objective": result["objective"]["name"],
    }


def rank(results: dict[str, Result], metric: str | None = None) -> list[Entry]:
    """The configurations from best to worst, by default under the first result's monitor.

    `results` is keyed by display name.
    """
    (first_name, first), *others = results.items()
    for name, result in others:
        ours, theirs = protocol(first), protocol(result)
        if changed := [f"{key} is {ours[key]} and {theirs[key]}" for key in ours if ours[key] != theirs[key]]:
            raise InputError(
                f"{first_name} and {name} have different protocols, and cannot be ranked: {'; '.join(changed)}. "
                "Test them on the same inputs, with the same options."
            )
    metric = metric or first["objective"]["monitor"]
    direction = _direction(results, metric)
    described = [result["objective"]["metrics"] for result in results.values()]
    alike = [
        name
        for name, own in described[0].items()
        if all(m.get(name, {}).get("definition") == own["definition"] for m in described)
    ]
    shared = min(result["episodes"] for result in results.values())
    entries = []
    for names, seeds in _configurations(results, metric):
        tables = {n: torch.tensor([r["per_episode"][n][:shared] for r in seeds], dtype=torch.float64) for n in alike}
        entries.append(Entry(names, method_name(seeds[0]), metric, tables))
    entries.sort(key=lambda entry: entry.score["mean"], reverse=direction == "max")
    for entry in entries[1:]:
        entry.difference = interval(entry.scores.mean(0) - entries[0].scores.mean(0))
    return entries


def _direction(results: dict[str, Result], metric: str) -> str:
    """Which way is better, once every result is known to hold finite values of one and the same metric."""
    definitions, direction = {}, None
    for name, result in results.items():
        metrics = result["objective"]["metrics"]
        if metric not in metrics:
            raise InputError(f"{name} has no metric {metric!r}. Choose --metric from: {', '.join(metrics)}.")
        if result["diverged"] or any(None in values for values in result["per_episode"].values()):
            raise InputError(
                f"{name} diverged on {result['diverged']} episode(s), so it has no score to rank. Leave it out."
            )
        definitions[metrics[metric]["definition"]], direction = name, direction or metrics[metric]["better"]
    if len(definitions) > 1:
        first, second, *_ = definitions.values()
        raise InputError(
            f"{first} and {second} define {metric!r} differently, and cannot be ranked by it. Choose a --metric that "
            "they share."
        )
    if direction is None:
        raise InputError(
            f"No result says which way is better for {metric!r}. Give its learner `directions`, and test again."
        )
    return direction


def _configurations(results: dict[str, Result], metric: str) -> list[tuple[list[str], list[Result]]]:
    """Each row's names, and its result for each seed. Every name stands in one row."""
    rows: list[tuple[str, list[str], dict[int, Result]]] = []
    for name, result in results.items():
        training = [result["training"][key] for key in ("settings", "fingerprint", "steps")]
        start = (result["training"]["pretraining"] or {}) | {"seconds": None, "hardware": None}
        model = {key: value for key, value in flatten(result["model"], "model").items() if key not in MAY_CHANGE}
        configuration = json.dumps(
            [model, result["network_of"], result["checkpoint"]["choice"], training, start], sort_keys=True
        )
        for theirs, names, seeds in rows:
            # A copy of a run is not another seed, and other scores under the same seed are another row.
            if theirs == configuration and _same_scores(seeds.setdefault(result["seed"], result), result, metric):
                names.append(name)
                break
        else:
            rows.append((configuration, [name], {result["seed"]: result}))
    return [(names, list(seeds.values())) for _, names, seeds in rows]


def _same_scores(a: Result, b: Result, metric: str) -> bool:
    pairs = (
        pair for name in (metric, "loss") for pair in zip(a["per_episode"][name], b["per_episode"][name], strict=False)
    )
    return all(math.isclose(x, y, rel_tol=1e-3, abs_tol=1e-6) for x, y in pairs)
