"""Ranking results that share a protocol, by paired differences over their episodes."""

import json
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from datamodules import InputError
from fewshot.runs.results import Result
from fewshot.scores import interval


@dataclass
class Entry:
    """One configuration, over one seed or several.

    Attributes:
        scores: A (seeds, shared episodes) table.
        difference: The paired difference from the best entry: its mean and 95% interval.
    """

    names: list[str]
    method: str
    scores: Tensor
    difference: dict[str, float] | None = None

    @property
    def score(self) -> dict[str, float]:
        return interval(self.scores.mean(0))

    @property
    def seed_deviation(self) -> float | None:
        return self.scores.mean(1).std().item() if len(self.scores) > 1 else None


def protocol(result: Result) -> dict[str, Any]:
    """What must be equal for two results' episodes to be the same, and equally hard."""
    own = {key: result[key] for key in ("split", "ways", "shots", "queries", "transductive")}
    data = result["data"]
    return own | {"data (fingerprint)": data["fingerprint"], "eval_seed": data["eval_seed"]}


def rank(results: dict[str, Result]) -> tuple[str, list[Entry]]:
    """The metric, and the configurations from best to worst. `results` is keyed by display name."""
    (first_name, first), *others = results.items()
    for name, result in others:
        ours, theirs = protocol(first), protocol(result)
        if changed := [f"{key} is {ours[key]} and {theirs[key]}" for key in ours if ours[key] != theirs[key]]:
            raise InputError(
                f"{first_name} and {name} have different protocols, and cannot be ranked: {'; '.join(changed)}. "
                "Test them on the same inputs, with the same options."
            )
    metric = "accuracy" if "accuracy" in first else "loss"
    shared = min(result["episodes"] for result in results.values())
    groups: dict[str, dict[int, str]] = {}
    for name, result in results.items():
        training = [result["training"][key] for key in ("settings", "fingerprint", "pretraining", "steps")]
        configuration = json.dumps([result["model"], result["checkpoint"]["choice"], training], sort_keys=True)
        # Keyed by seed, so that a copy of a run does not pass for another one.
        groups.setdefault(configuration, {}).setdefault(result["seed"], name)
    entries = []
    for group in groups.values():
        names = list(group.values())
        rows = [[math.inf if x is None else x for x in results[n]["per_episode"][metric][:shared]] for n in names]
        entries.append(Entry(names, results[names[0]]["method"], torch.tensor(rows, dtype=torch.float64)))
    entries.sort(key=lambda entry: entry.score["mean"], reverse=metric == "accuracy")
    for entry in entries[1:]:
        entry.difference = interval(entry.scores.mean(0) - entries[0].scores.mean(0))
    return metric, entries
