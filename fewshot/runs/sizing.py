"""Filling in the sizes that a model leaves to its data, and that a preset cannot know of a user's data or job."""

from collections.abc import Collection
from typing import NamedTuple

import torch

from datamodules import ClassTasks, EpisodicDataModule, Pixels, Split, TaskStream
from datamodules.base import Dimensions
from fewshot import presets
from fewshot.adaptation.precision import cpu_has_bfloat16
from fewshot.recipes.building import flatten, resolve
from fewshot.recipes.recording import Recipe
from fewshot.runs.folder import Config


class Machine(NamedTuple):
    """What a run's settings may depend on of the machine."""

    gpus: int
    cpu_bfloat16: bool

    @classmethod
    def here(cls) -> "Machine":
        return cls(torch.cuda.device_count(), cpu_has_bfloat16())


def fill_sizes(model: Recipe, dimensions: Dimensions) -> None:
    """Set each null `input_shape`, `outputs` and `classes` of a learner and its network, in place."""
    sizes = dimensions._asdict() | {"input_shape": list(dimensions.input_shape)}
    arguments, method = model.get("init_args", {}), resolve(model["class_path"], None)
    if arguments.get("objective") == "gaussian" and not getattr(method, "makes_own_variance", False):
        sizes["outputs"] *= 2
    _fill(arguments, sizes)
    if network := arguments.get("network"):
        if arguments.get("any_ways") or not getattr(method, "needs_head", False):
            del sizes["outputs"]
        _fill(network.get("init_args", {}), sizes)


def _fill(arguments: dict[str, object], sizes: dict[str, object]) -> None:
    arguments |= {name: size for name, size in sizes.items() if arguments.get(name, 0) is None}


def sizes_that_fit(data: TaskStream, arguments: dict[str, object], typed: Collection[str]) -> dict[str, int]:
    """Lower values for those of the episode sizes that the user's data cannot fill, and that the user did not type."""
    # A benchmark's protocol is not to be bent.
    if not (isinstance(data, EpisodicDataModule) and data.splitter and data.sampling == "uniform"):
        return {}
    if isinstance(data, Pixels):  # Its examples are an image's pixels, and not a class's images.
        return {}
    splits: tuple[Split, ...] = ("train", "val", "test")
    classes = [tasks.classes for tasks in map(data.load, splits) if isinstance(tasks, ClassTasks) and tasks.classes]
    if not classes:
        return {}
    fewest = min(len(rows) for split in classes for rows in split.values())
    ways, shots, queries = data.eval_size
    lowered = {}
    if not ways and fewest < shots + queries and "min_rows" in arguments and "data.min_rows" not in typed:
        # One small task must not shrink every episode, so up to a fifth of them are left out.
        sizes = sorted(len(rows) for split in classes for rows in split.values())
        if (kept := max(2, min(shots + queries, sizes[len(sizes) // 5]))) > fewest:
            lowered["min_rows"] = fewest = kept

    def lower(name: str, now: int | None, most: int, least: int) -> int | None:
        if now and now > most >= least and f"data.{name}" not in typed and isinstance(arguments.get(name), int):
            lowered[name] = now = most
        return now

    lower("ways", ways, min(map(len, classes)), 2)
    # A task with no classes shares its few rows evenly.
    queries = lower("queries", queries, max(1 if ways else fewest // 2, fewest - shots), 1) or queries
    lower("shots", shots, fewest - queries, 1)
    lower("train_shots", data.train_size.shots, fewest - min(queries, data.train_size.queries), 1)
    lower("supervised_batch", data.supervised_batch, sum(map(len, classes[0].values())), 2)
    return lowered


def processes_of(trainer: Config, machine: Machine) -> int:
    """How many processes these Trainer options ask for."""
    devices = trainer["devices"]
    if isinstance(devices, str) and devices not in ("auto", "-1"):
        if "," in devices:
            devices = [part for part in devices.split(",") if part.strip()]
        else:
            devices = int(devices) if devices.isdigit() else 1
    if devices in ("auto", "-1", -1):
        devices = machine.gpus if trainer["accelerator"] != "cpu" else 1
    return max(1, len(devices) if isinstance(devices, list) else devices) * trainer["num_nodes"]


def give_each_process_a_task(settings: Config, typed: Collection[str], stored: Config | None, machine: Machine) -> str:
    """Raise a `tasks_per_step` that the user did not set to the number of processes, in place. Returns a remark."""
    arguments, processes = settings["data"].get("init_args", {}), processes_of(settings["trainer"], machine)
    if "data.tasks_per_step" in typed or not (before := arguments.get("tasks_per_step")):
        return ""
    if stored:  # A run keeps the size that it began with, on any layout.
        arguments["tasks_per_step"] = max(before, flatten(stored).get("data.tasks_per_step") or 0)
        return ""
    if before >= processes:
        return ""
    arguments["tasks_per_step"] = processes
    return (
        f"Each of the {processes} processes needs a task, so --data.tasks_per_step rises from {before} to {processes}. "
        "The steps and the learning rate stay as they are."
    )


def choose_precision(settings: Config, typed: Collection[str], stored: Config | None, machine: Machine) -> str:
    """Take bfloat16, in place, where the preset allows it and the processor has it. Returns a remark."""
    trainer = settings["trainer"]
    if trainer["precision"] or "trainer.precision" in typed or not presets.takes_bfloat16(settings["preset"]):
        return ""
    if stored:
        trainer["precision"] = "bf16-mixed" if stored["trainer"]["precision"] == "bf16-mixed" else None
        return ""
    on_cpu = trainer["accelerator"] == "cpu" or (trainer["accelerator"] == "auto" and not machine.gpus)
    if not (on_cpu and machine.cpu_bfloat16) or {"model", "model.network"} & set(typed):
        return ""
    trainer["precision"] = "bf16-mixed"
    return "This processor has bfloat16, so the preset trains in it. `--trainer.precision 32-true` keeps float32."
