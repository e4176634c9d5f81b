"""What sets one result's run apart from another's, besides its seed."""

import json
from collections.abc import Sequence
from typing import Any

from fewshot.recipes.building import flatten
from fewshot.reports.results import Result
from fewshot.runs.folder import MAY_CHANGE
from fewshot.runs.options import IN_TRAINING

Facts = dict[str, Any]

#: A reader must be told of these, in this order, whatever else differs.
MAJOR = ("method", "model.network", "start", "pretrain", "pretrain_steps", "trainer.max_steps", "stopped at step")
#: These follow from a column's heading, and so do not part a row's cells.
OF_THE_COLUMN = {
    *(f"data.{stage}{size}" for stage in ("", "train_") for size in ("ways", "shots", "queries")),
    *("data.sampling", "data.query_imbalance", "data.rollouts", "data.eval_seed", "episodes"),
    *("model.outputs", "model.network.outputs", "model.network.input_shape"),
}
_MOST_NAMED = 3


def facts_of(result: Result) -> Facts:
    """Everything that must be equal for two results to be seeds of one experiment, as JSON by dotted name."""
    training, model = result.training, flatten(result.model, "model")
    facts = {"method": result.method_name} | model
    for key, value in training.settings.items():
        if key.startswith("model"):  # An evaluation may have changed it.
            facts |= {} if model.get(key) == value else {f"trained with {key}": value}
        elif not key.startswith("trainer.") or key.removeprefix("trainer.") in IN_TRAINING:
            facts[key] = value
    facts |= {
        "start": _start(result),
        "stopped at step": None if training.finished else training.steps,
        "checkpoint": result.checkpoint.choice,
        "training data": training.fingerprint,
        "episodes": result.episodes,
    }
    unused = {*MAY_CHANGE, "data.test_episodes", "data.seed"}
    return {key: json.dumps(x, sort_keys=True) for key, x in facts.items() if x is not None and key not in unused}


def _start(result: Result) -> str | None:
    """Where the first weights came from. Earlier releases kept too little of that to tell two runs from one."""
    if not (start := result.training.pretraining):
        return None
    if not start.get("source") and result.training.settings.get("pretrain"):
        return start["method"]
    return f"{start['method']} {(start.get('source') or result.checkpoint.sha256)[:6]}"


def is_pretrained(result: Result) -> bool:
    model = flatten(result.model, "model")
    return bool(result.training.pretraining or model.get("model.network.pretrained"))


def is_major(key: str) -> bool:
    return key in MAJOR or key.startswith("model.network.")


def telling_keys(variants: Sequence[Facts]) -> list[str]:
    """A few settings that tell all the variants apart: the major ones, and then whichever others are needed."""

    def kinds(keys: list[str]) -> int:
        return len({tuple(facts.get(key) for key in keys) for facts in variants})

    differing = [key for key in dict.fromkeys(key for facts in variants for key in facts) if kinds([key]) > 1]
    # Another class has other arguments, and a stage implies its start and its length.
    implied = {"start", "pretrain_steps"} if "pretrain" in differing else set()
    implied |= {"model"} if "method" in differing else set()
    implied |= {key for key in differing for parent in differing if key.startswith(f"{parent}.")}
    differing.sort(key=lambda key: (key in implied, not is_major(key)))
    chosen: list[str] = []
    for key in differing:
        if (key not in implied and len(chosen) < _MOST_NAMED) or kinds([*chosen, key]) > kinds(chosen):
            chosen.append(key)
    return chosen


def described(facts: Facts, keys: Sequence[str]) -> str:
    """Such as `hidden=[8], 500 steps`."""
    words = []
    for key in keys:
        value = json.loads(facts.get(key, "null"))
        text = value.removeprefix("fewshot.") if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
        if key in ("start", "pretrain"):
            words.append("from scratch" if value is None else f"from {text}")
        elif key == "trainer.max_steps":
            words.append(f"{value:,} step{'' if value == 1 else 's'}")
        elif key in ("method", "model.network"):
            words.append(text)
        elif value is not None:
            owner = "trained with " if key.startswith("trained with") else ""
            words.append(f"{owner}{key.rpartition('.')[2]}={text}")
    return ", ".join(dict.fromkeys(words))
