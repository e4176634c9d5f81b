"""A run as an evaluation finds it, under its own method or another."""

import copy
import hashlib
import io
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from datamodules import InputError
from fewshot.adaptation.backbone import head_name
from fewshot.learners.learner import Learner
from fewshot.learners.restoring import restore
from fewshot.methods.maml import MAML
from fewshot.recipes.building import check_stored, resolve, with_defaults
from fewshot.recipes.recording import Recipe, class_path, constructor_parameters
from fewshot.records.checkpoint import CheckpointRecord, read_checkpoint
from fewshot.records.classes import TrainingClasses
from fewshot.rl.maml import PolicyMAML
from fewshot.runs.folder import Config, RunFolder
from fewshot.runs.loading import find_checkpoint

# What belongs to the network, whichever method uses it.
_WITH_THE_NETWORK = "network", "normalisation", "keep_statistics"
# Nothing trains, so the number of training classes does not matter.
_FOR_ANY_NETWORK = {"any_ways": True, "classes": 2}


class StoredRun:
    """One checkpoint of a run, read once, so that what is scored is what is hashed even while `fit` replaces it."""

    def __init__(self, path: str | Path, choice: str = "best", trust: Collection[str] = ()) -> None:
        self.folder, self.choice = RunFolder(path), choice
        file = find_checkpoint(self.folder.path, choice)
        self.config, contents = self.folder.read_config(), file.read_bytes()
        self.checkpoint, self.sha256 = read_checkpoint(io.BytesIO(contents), file), hashlib.sha256(contents).hexdigest()
        self.record = record = CheckpointRecord.of(self.checkpoint)
        if not record.run:
            raise InputError(f"{file} was not written by `fewshot fit`. Use fewshot.load and a Trainer of your own.")
        check_stored(record.model, trust)
        check_stored(self.config["data"], trust)
        self.facts, seen = record.run, record.history.seen
        #: The classes that chose its checkpoint, or that of a run which it started from.
        self.validated = TrainingClasses(
            {}, self.facts.validated_on + seen.validated, self.facts.validated_looks + seen.validated_looks
        )
        last = self.checkpoint
        with suppress(InputError):  # Without the last checkpoint, the best is still worth scoring.
            last = read_checkpoint(self.folder.last)
        self.last_step, self.last = last["global_step"], CheckpointRecord.of(last)
        if self.last.run and self.last.run.diverged and self.last_step == self.checkpoint["global_step"]:
            raise InputError(f"{file} holds the weights on which training diverged, so there is nothing to score.")
        #: What an evaluation takes from the run, which may be untrusted: never its callbacks, loggers or plugins.
        self.settings: Config = {
            "model": record.model,
            "data": self.config["data"],
            "trainer": {"precision": "64-true" if record.float64 else None},
        }
        #: The run's own method, where it has lent its network to another.
        self.source_method: str | None = None

    def under(self, method: str | None) -> "StoredRun":
        """The run as that class would see it. A relative of its method takes every option and weight, if it can.

        Any other gets only the network, without a head of fixed size, and keeps its own defaults.
        """
        trained = self.settings["model"]
        old, new = (resolve(path or trained["class_path"], None) for path in (None, method))
        if new is old or not (isinstance(old, type) and isinstance(new, type) and issubclass(new, Learner)):
            return self
        if new.takes is not getattr(old, "takes", None):
            raise InputError(f"{new.__name__} and {old.__name__} learn from different kinds of tasks.")
        shared = {k: copy.deepcopy(x) for k, x in trained["init_args"].items() if k in constructor_parameters(new)}
        if (
            issubclass(new, old)
            or issubclass(old, new)
            or all(issubclass(cls, MAML | PolicyMAML) for cls in (old, new))
        ):
            if not new.__module__.startswith("fewshot."):  # It may need options that only the command has.
                return self
            with suppress(InputError):
                compatible = self._with_method(new, shared, self.checkpoint["state_dict"], self.record.attributes)
                compatible.learner(compatible.settings["model"])
                return compatible
        arguments = {name: value for name, value in shared.items() if name in _WITH_THE_NETWORK}
        weights = {name: x for name, x in self.checkpoint["state_dict"].items() if name.startswith("network.")}
        if (network := (arguments.get("network") or {}).get("init_args", {})).get("outputs"):
            network["outputs"] = None
            head = head_name(resolve(arguments["network"]["class_path"], None))
            weights = {name: x for name, x in weights.items() if not name.startswith(f"network.{head}.")}
        arguments |= {name: value for name, value in _FOR_ANY_NETWORK.items() if name in constructor_parameters(new)}
        return self._with_method(new, arguments, weights, {})

    def _with_method(self, cls: type, arguments: Config, weights: Config, attributes: Config) -> "StoredRun":
        model, lent = with_defaults({"class_path": class_path(cls), "init_args": arguments}), copy.copy(self)
        lent.source_method = self.settings["model"]["class_path"].rpartition(".")[2]
        lent.record = replace(self.record, model=model, attributes=attributes, plan=None)
        lent.settings = self.settings | {"model": model}
        lent.checkpoint = self.checkpoint | {"state_dict": weights}
        lent.record.write_into(lent.checkpoint)
        return lent

    def learner(self, model: Recipe) -> Any:
        """The `Learner` that `model` describes, with the run's weights."""
        learner = restore(self.checkpoint, model, None, strict=not self.source_method)
        stored, own = self.checkpoint["state_dict"], learner.state_dict()
        # A single number, such as a scale, is of use at its first value.
        needed = {name for name, x in own.items() if x.ndim and name not in learner.for_training_only}
        if unmatched := (needed - stored.keys()) | (stored.keys() - own.keys()):
            raise InputError(
                f"{type(learner).__name__} cannot use a {self.source_method} run's network as it is: only one "
                f"of them has the weight {min(unmatched)}. Train it, with `fewshot fit --init_from {self.folder.path}`."
            )
        return learner

    def require_own_weights(self, learner: Learner) -> None:
        """A result records this checkpoint's checksum, and a callback or a plugin could have loaded other weights."""
        stored = self.checkpoint["state_dict"]
        for name, weight in learner.state_dict().items():
            if name in stored and not weight.cpu().equal(stored[name].to(weight.dtype)):
                raise InputError(
                    f"The weight {name} changed during the evaluation, so the score is not of {self.folder.path}. "
                    "Leave out any callback that loads or updates weights."
                )
