"""Result files."""

import hashlib
import json
import math
from pathlib import Path
from typing import Any

from datamodules import InputError
from fewshot.interfaces.metrics import STANDARD, UNCHECKED
from fewshot.recipes.building import flatten, own_class, with_defaults
from fewshot.recipes.migrations import added_arguments, migrated, renamed_arguments

RESULT_FORMAT = 3
_FRACTIONS = {"accuracy", "f1", "miou"}
_WITH_THEIR_OWN_HEAD = {"ProtoMAML", "UnicornMAML"}
Result = dict[str, Any]


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def result_bytes(result: Result) -> bytes:
    """A result file, with one field to a line, which keeps it short enough to read."""
    lines = (f"  {json.dumps(key)}: {json.dumps(_finite(value))}" for key, value in result.items())
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def read_result(path: Path) -> Result:
    try:
        result = json.loads(path.read_bytes())
        version = int(result["format"])
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged or not a result file. Run `fewshot test` again.") from error
    if version > RESULT_FORMAT:
        raise InputError(f"{path} has format {version}, which needs a newer fewshot. Upgrade the package.")
    if missing := {"episodes", "loss", "per_episode", "data", "model", "checkpoint", "training"} - result.keys():
        raise InputError(f"{path} is damaged: it lacks {min(missing)!r}. Run `fewshot test` again.")
    return _migrated(_from_format_1(result) if version == 1 else result, version)


def _migrated(result: Result, version: int) -> Result:
    """A result with the fields and options that its release did not have, so that it pools with later seeds."""
    settings, model = result["training"]["settings"], migrated(result["model"])
    renamed = {f"model.{old}": f"model.{new}" for old, new in renamed_arguments(settings.get("model")).items()}
    settings = {renamed.get(key, key): value for key, value in settings.items()}
    known = flatten(result["model"], "model").keys() | renamed.values()
    added = {key: value for key, value in flatten(model, "model").items() if key not in known}
    added |= flatten(added_arguments(settings.get("data"), version), "data")
    added = {key: value for key, value in added.items() if value is not None}  # A result leaves out null settings.
    for key, earlier in (("sampling", "uniform"), ("query_imbalance", None), ("network_of", None)):
        result.setdefault(key, earlier)
    result["data"].setdefault("source", None)
    result |= {"model": model, "training": result["training"] | {"settings": added | settings}}
    return result if "changes" in result else result | {"changes": _changes(result)}


def _changes(result: Result) -> dict[str, Any]:
    """The options in which a test differed from its run, for a result from before they were stored."""
    trained = result["training"]["settings"]
    tested = {f"data.{key}": result[key] for key in ("ways", "shots", "queries", "sampling", "query_imbalance")}
    tested |= {f"data.{result['split']}_episodes": result["episodes"], "data.eval_seed": result["data"]["eval_seed"]}
    tested = {
        key: x for key, x in tested.items() if x is not None and (key in trained or key == "data.query_imbalance")
    }
    model = flatten(result["model"], "model")
    if model["model"] != trained.get("model"):  # Another method on the run's network starts from its own defaults.
        usual = flatten(with_defaults({"class_path": model["model"]}), "model") if own_class(model["model"]) else {}
        earlier = flatten(added_arguments(model["model"]), "model")
        lent = {"model.network", "model.any_ways", "model.classes"}
        model = {
            key: x for key, x in model.items() if key not in lent and x not in (usual.get(key, x), earlier.get(key))
        }
        model["model"] = result["method"]
    tested |= model
    return {option: value for option, value in tested.items() if value != trained.get(option)}


def _from_format_1(result: Result) -> Result:
    """It did not say what its metrics were. Those of this package's own methods were the standard ones."""
    method = result["model"]["class_path"]
    definition = STANDARD if method.startswith("fewshot.") else f"{method}'s"
    metrics = {"loss": {"better": "min", "definition": definition}}
    if classifies := bool(result["ways"] and "accuracy" in result):
        metrics["accuracy"] = {"better": "max", "definition": STANDARD}
    elif "accuracy" in result:  # Whatever metric came second got that name.
        metrics["accuracy"] = {"better": None, "definition": definition}  # type: ignore[dict-item]
    name, monitor = ("classification", "accuracy") if classifies else ("regression", "loss")
    return result | {"format": 2, "objective": {"name": name, "monitor": monitor, "metrics": metrics}}


def in_percent(result: Result, metric: str) -> bool:
    return metric in _FRACTIONS and result["objective"]["metrics"][metric]["definition"] == STANDARD


def before_adapting(result: Result, metric: str) -> float | None:
    """The mean score before the first step. RL²'s curve is a running total, which has no such point."""
    curve, objective = result["curve"], result["objective"]
    is_total = objective["name"] == "reinforcement" and objective["metrics"][metric]["definition"] != STANDARD
    return curve[metric][0] if len(curve["steps"]) > 1 and not is_total else None


def with_mse(result: Result) -> Result:
    """The standard regression loss under the name `mse` too, by which a method with another loss would report it."""
    metrics = result["objective"]["metrics"]
    if result["objective"]["name"] == "regression" and metrics["loss"]["definition"] == STANDARD:
        metrics.setdefault("mse", {"better": "min", "definition": f"the loss, {UNCHECKED}"})
        for part in (result["per_episode"], result["curve"]):
            part.setdefault("mse", part["loss"])
    return result


def file_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def method_name(result: Result) -> str:
    """Such as `MAML`, `MAML with a cosine head`, or `TIM on SimpleShot`, whose network it was tested on."""
    name = result["method"]
    if result["model"].get("init_args", {}).get("any_ways") and name not in _WITH_THEIR_OWN_HEAD:
        name += " with a cosine head"
    return " on ".join(filter(None, (name, result["network_of"])))


def task_name(result: Result) -> str:
    """Such as `5-way 1-shot`, or `5–20-way 1–10-shot, imbalanced (2)`."""
    sizes = ((result["ways"], "way"), (result["shots"], result.get("shot_unit", "shot")))
    words = (f"{'–'.join(map(str, n)) if isinstance(n, list) else n}-{unit}" for n, unit in sizes if n)
    imbalance = result["query_imbalance"]
    return (" ".join(words) or "Meta-Dataset episodes") + (f", imbalanced ({imbalance:g})" if imbalance else "")


def headline(result: Result) -> str:
    """The scores, with the interval, the episode count and the protocol that give them meaning."""

    def shown(value: float | None, scale: float = 1, digits: str = ".4g") -> str:
        return "n/a" if value is None or not math.isfinite(value) else format(value * scale, digits)

    loss, classifies = result["loss"], result["ways"] or not result["shots"]
    queries = f"{result['queries']} queries, " if result["queries"] else ""
    scores = f"loss {shown(loss['mean'])} ± {shown(loss['ci95'], digits='.2g')} (median {shown(loss['median'])})"
    monitor = result["objective"]["monitor"]
    before = before_adapting(result, monitor)
    adapting = "" if before is None else f", {result['curve']['steps'][-1]} adaptation step(s)"
    for name in reversed([name for name in result["objective"]["metrics"] if name != "loss"]):
        mean, half = result[name]["mean"], result[name]["ci95"]
        if in_percent(result, name):
            scores = f"{name} {shown(mean, 100, '.2f')}% ± {shown(half, 100, '.2f')}, {scores}"
        else:
            scores = f"{name} {shown(mean)} ± {shown(half, digits='.2g')}, {scores}"
    if before is not None:
        score = f"{shown(before, 100, '.2f')}%" if in_percent(result, monitor) else shown(before)
        scores += f"\nbefore adapting: {monitor} {score}"
    unfinished = "" if result["training"]["finished"] else " of an UNFINISHED run"
    source = f" from {count} {'classes' if classifies else 'tasks'}" if (count := result["data"].get("classes")) else ""
    return (
        f"{method_name(result)}, {task_name(result)}, {queries}"
        f"{'TRANSDUCTIVE' if result['transductive'] else 'inductive'}{adapting}, "
        f"weights of step {result['checkpoint']['step']}{unfinished}\n"
        f"{scores}\n95% intervals over {result['episodes']} {result['split']} episodes{source}"
        + (f", of which {result['diverged']} diverged" if result["diverged"] else "")
    )
