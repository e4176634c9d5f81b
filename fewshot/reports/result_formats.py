"""Bringing the result files of earlier releases up to date."""

from typing import Any

from fewshot.interfaces.metrics import STANDARD
from fewshot.recipes.building import flatten, own_class, with_defaults
from fewshot.recipes.migrations import added_arguments, migrated, renamed_arguments

RESULT_FORMAT = 3
Fields = dict[str, Any]


def upgraded(result: Fields) -> Fields:
    """A result with the fields and options that its release did not have, so that it pools with later seeds."""
    version = int(result["format"])
    result = _from_format_1(result) if version == 1 else result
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


def _changes(result: Fields) -> dict[str, Any]:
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


def _from_format_1(result: Fields) -> Fields:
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
