"""The learner and data of one evaluation of a stored run."""

import copy
import json
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from datamodules import ClassTasks, EpisodicDataModule, InputError, Split, TaskStream
from datamodules.sampling.episode import SPLITS
from fewshot.adaptation.normalisation import require_running_statistics
from fewshot.checks.trials import observe
from fewshot.interfaces.method import Method
from fewshot.learners.learner import Learner
from fewshot.recipes.building import assign, build, flatten
from fewshot.records.classes import TrainingClasses
from fewshot.runs.folder import Config, differences
from fewshot.runs.options import refuse, refuse_idle
from fewshot.runs.stored import StoredRun

Changes = dict[str, tuple[Any, Any]]
# These act by their nature, so no time is spent on measuring it.
_PROTOCOL = {"data.ways", "data.shots", "data.queries", "data.sampling", "data.query_imbalance", "data.eval_seed"}
_SPLITTING = {"data.split_seed", "data.val_classes", "data.test_classes"}


@dataclass
class Protocol:
    """A run's learner and data under an evaluation's settings, which have been checked to act and not to leak.

    Attributes:
        changes: The (trained, present) value of each option that differs.
        remarks: What the user should know of which classes are scored.
    """

    learner: Learner
    data: Any
    settings: Config
    changes: Changes
    remarks: list[str]


def prepare(run: StoredRun, settings: Config, split: Split, typed: Collection[str]) -> Protocol:
    """Build and check the learner and data of one evaluation. `typed` names the options that the user gave."""
    arguments, trained = (part["model"].get("init_args", {}) for part in (settings, run.settings))
    if "model.inner_steps" in typed and "model.eval_inner_steps" not in typed and "eval_inner_steps" in trained:
        # Nothing trains here, so it can only mean the steps of this evaluation.
        arguments |= {"eval_inner_steps": arguments["inner_steps"], "inner_steps": trained["inner_steps"]}
    changes = differences(run.settings, {key: settings[key] for key in run.settings})
    learner = run.learner(settings["model"])
    if "model.normalisation" in changes and learner.normalisation == "running":
        require_running_statistics(learner.network)
    protocol = Protocol(learner, _data(learner, settings), settings, changes, [])
    if "data" in changes or _root(settings) != _root(run.settings):
        _take_other_source(run, protocol, split, typed)
    elif not learner.history.seen.examples:
        _refuse_renaming(run, protocol.data, learner.history.seen)
    learner.check(protocol.data, "validate" if split == "val" else "test")
    if (
        split == "test"
        and not protocol.data.splits_share_classes
        and isinstance(tasks := protocol.data.tasks(split), ClassTasks)
        and run.validated.by_content(tasks)
    ):
        raise InputError(
            "Some of these test classes chose the run's checkpoint in validation, so a score would leak. Keep the "
            "classes, their names and the split that it was trained with."
        )
    _refuse_options_without_effect(run, protocol, split, typed)
    if run.source_method:
        protocol.changes = {"model": (run.source_method, type(learner).__name__)} | changes
    return protocol


def share_features(protocols: Sequence[Protocol], split: Split) -> None:
    """Have those that embed the same inputs by the same network do so once between them."""
    shared: dict[str, dict[str, Any]] = defaultdict(dict)
    for protocol in protocols:
        model = protocol.settings["model"]
        # A user's method may make its embedding depend on any of its options.
        embedding = model["init_args"]["network"] if model["class_path"].startswith("fewshot.") else model
        key = [embedding, protocol.data.tasks(split).fingerprint, protocol.settings["trainer"]["precision"]]
        if isinstance(protocol.learner, Method):
            protocol.learner.known_features = shared[json.dumps(key, sort_keys=True)]


def _root(settings: Config) -> Path | None:
    root = flatten(settings["data"]).get("root")
    return Path(root).expanduser().resolve() if root else None


def _data(learner: Learner, settings: Config) -> Any:
    data = build(settings["data"])
    data.adopt(learner.preprocessing)
    learner.prepare(data, "test")
    return data


def _take_other_source(run: StoredRun, protocol: Protocol, split: Split, typed: Collection[str]) -> None:
    """Data that is new to the learner needs no split. The run's own, in another place, keeps its split."""
    with suppress(InputError):
        if getattr(protocol.data, "load", protocol.data.tasks)("train").fingerprint == run.facts.fingerprint:
            return
    seen, whole = protocol.learner.history.seen, _data(protocol.learner, protocol.settings)
    if whole.splitter and not _SPLITTING & {*typed, *(f"data.{name}" for name in whole.idle_options())}:
        whole.splitter = replace(whole.splitter, all_but=lambda name: False)
        everything: Any = whole.load(split)
        known = seen.by_content(everything) | set(filter(seen.named, everything.classes))
        known |= run.validated.by_content(everything) if split == "test" else set()
        if known and not seen.examples:  # Its validation classes could not be told from new ones.
            protocol.remarks.append(
                "Only the usual split of this data is scored, since it has training classes' names."
            )
        else:
            whole.splitter, protocol.data = replace(whole.splitter, all_but=known.__contains__), whole
            if known:
                protocol.remarks.append(
                    f"Left out {len(known)} of the {len(everything.classes)} classes, "
                    f"such as {min(known)!r}: the run has seen their names or their examples."
                )
    if "data" not in protocol.changes:
        protocol.changes["root"] = None, protocol.data.tasks(split).fingerprint[:8]


def _refuse_renaming(run: StoredRun, data: EpisodicDataModule, seen: TrainingClasses) -> None:
    """Where only the names of the training classes are known, one that has gone may be any class now."""
    if data.splitter and seen.names and not run.record.history.pretraining:
        present = TrainingClasses({"": [name for split in SPLITS for name in getattr(data.load(split), "classes", ())]})
        if gone := [name for names in seen.names.values() for name in names if not present.named(name)]:
            raise InputError(
                f"The training class {gone[0]!r} is no longer in the data. If it was renamed, it may now be scored, "
                "and the score would leak. Restore its name."
            )


def _refuse_options_without_effect(run: StoredRun, protocol: Protocol, split: Split, typed: Collection[str]) -> None:
    """An option acts if putting it back changes the episodes, or what the learner makes of the first."""
    present = flatten(protocol.settings)
    asked = {key for key in protocol.changes if key.startswith(("model.", "data.")) and key in present and key in typed}
    refuse_idle(protocol.learner, protocol.data, asked & _PROTOCOL)
    asked -= {*_PROTOCOL, f"data.{split}_episodes"}
    if "model.compile" in typed and present["model.compile"] != flatten(run.settings).get("model.compile"):
        refuse("model.compile", "only training steps are compiled")
    observed = _observe(protocol.learner, protocol.data, split) if asked else None
    for option in sorted(asked):
        settings, (learner, data) = copy.deepcopy(protocol.settings), (protocol.learner, protocol.data)
        if option not in flatten(run.settings) or any(option.startswith(f"{key}.") for key in protocol.changes):
            continue  # It belongs to a class that the run did not have.
        assign(settings, option, protocol.changes[option][0])
        try:
            if option.startswith("model."):
                learner = run.learner(settings["model"])
            else:
                data = _data(learner, settings)
                data.splitter = protocol.data.splitter if option not in _SPLITTING else data.splitter
            same = _observe(learner, data, split) == observed
        except InputError:
            same = False
        if same:
            reason = "it is for training only, or gives a learned weight its first value"
            refuse(
                option,
                f"this evaluation comes out the same without it. Perhaps {reason}, or the run's preprocessing fixes it",
            )


def _observe(learner: Learner, data: TaskStream, split: Split) -> list[Any]:
    return [data.tasks(split).fingerprint, *(x.numpy().tobytes() for x in observe(learner, data, split))]
