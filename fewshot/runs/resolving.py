"""From what the user asked for to the settings of a run."""

import copy
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from datamodules import ImageFolder, InputError, TaskStream
from datamodules.base import Dimensions
from fewshot import presets
from fewshot.checks.memory import WeightBudget, check_memory
from fewshot.learners.learner import keep_preprocessing
from fewshot.recipes.building import build, flatten, weights_to_follow, with_defaults
from fewshot.runs.folder import Config
from fewshot.runs.options import check_trainer_options
from fewshot.runs.sizing import Machine, choose_precision, fill_sizes, give_each_process_a_task, sizes_that_fit
from fewshot.runs.stage import settle_stage

_SMALL_IMAGE = 256


@dataclass(frozen=True)
class Request:
    """What the user asked for.

    Attributes:
        settings: Every option's value: the defaults, under the preset, under the user's own.
        typed: The dotted names of the options that the user gave.
        on_line: Those of them that were on the command line, rather than in a file.
    """

    settings: Config
    typed: Collection[str] = ()
    on_line: Collection[str] = ()


@dataclass(frozen=True)
class RunConfig:
    """The settings of a run, with nothing left to decide.

    Attributes:
        chosen: The options that the user gave another value than the preset's, or the default.
        remarks: What was decided for the user.
        data: The source that the settings describe.
    """

    _settings: Config
    chosen: tuple[str, ...]
    remarks: tuple[str, ...]
    data: TaskStream

    @property
    def settings(self) -> Config:
        """A copy, so that no reader can change them."""
        return copy.deepcopy(self._settings)


def resolve_run(
    request: Request, machine: Machine, earlier: Config | None = None, preprocessing: dict[str, Any] | None = None
) -> RunConfig:
    """The settings that a request comes to, with its data, on this machine. No argument is changed.

    Args:
        request: What the user asked for.
        machine: Decides the precision and the number of processes.
        earlier: The run's settings so far, if it has begun.
        preprocessing: How it has prepared its data so far.
    """
    settings, typed = copy.deepcopy(request.settings), request.typed
    _check(settings)
    check_trainer_options(settings["trainer"], True, earlier["trainer"] if earlier else {})
    remarks = [
        give_each_process_a_task(settings, typed, earlier, machine),
        choose_precision(settings, typed, earlier, machine),
    ]

    arguments = settings["data"].get("init_args", {})
    for name in ("root", "classes"):
        if isinstance(arguments.get(name), str):
            arguments[name] = str(Path(arguments[name]).expanduser().absolute())
    data = _source(settings, preprocessing)
    _check_image_size(settings, data)
    if lowered := sizes_that_fit(data, arguments, typed):
        remarks.append("To fit the data: " + " ".join(f"--data.{name} {size}" for name, size in lowered.items()))
        if "min_rows" in lowered:
            remarks.append(f"Tasks with fewer than {lowered['min_rows']} rows are left out.")
        arguments |= lowered
        data = _source(settings, preprocessing)
    model = settings["model"].get("init_args", {})
    if getattr(data, "objective", None) == "grouped" and model.get("any_ways") and "model.any_ways" not in typed:
        model["any_ways"] = False  # The labels are fixed, so the network has a head for them.
    fill_sizes(settings["model"], data.dimensions())

    remarks.append(settle_stage(settings, _chosen(settings, typed), request.on_line, earlier))
    return RunConfig(settings, _chosen(settings, typed), tuple(filter(None, remarks)), data)


def _check(settings: Config) -> None:
    if not (settings.get("data") and settings.get("model")):
        raise InputError("Name a --preset, both a --model and a --data class, or the --run_dir of a run to resume.")
    if isinstance(seed := settings["seed_everything"], bool) or not 0 <= seed < 2**32:
        raise InputError("Set --seed_everything to a number from 0 to 2³² − 1, so that the run can be repeated.")
    if not settings["checkpoint_seconds"] >= 0:
        raise InputError("--checkpoint_seconds must be at least 0.")


def _source(settings: Config, preprocessing: dict[str, Any] | None) -> TaskStream:
    data = build(settings["data"])
    keep_preprocessing(preprocessing, data)
    return data


def _check_image_size(settings: Config, data: TaskStream) -> None:
    """Refuse a task that cannot fit in memory, before a folder is decoded into large images."""
    if isinstance(data, ImageFolder) and data.stated.size > _SMALL_IMAGE and not data.supervised_batch:
        shape, model = (data.stated.channels, data.stated.size, data.stated.size), copy.deepcopy(settings["model"])
        fill_sizes(model, Dimensions(shape, data.train_size.ways or 1, None))
        with weights_to_follow(), WeightBudget():
            learner = build(model)
        check_memory(learner, data, "train", torch.zeros(1, *shape))


def _chosen(settings: Config, typed: Collection[str]) -> tuple[str, ...]:
    network = settings["model"].get("init_args", {}).get("network") or {}
    classes = {"model": settings["model"], "data": settings["data"], "model.network": network}
    usual = flatten({key: with_defaults({"class_path": x.get("class_path")}) for key, x in classes.items()})
    if settings["preset"] in presets.names():
        usual |= flatten(presets.settings(settings["preset"]))
    return tuple(key for key, value in flatten(settings).items() if key in typed and value != usual.get(key))
