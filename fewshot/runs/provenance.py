"""What a run was trained on and with, and the check that evaluation shares no class with it."""

import platform
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer

from datamodules import EpisodicDataModule, InputError, Split


def versions() -> dict[str, str]:
    packages = {name: version(name) for name in ("fewshot", "torch", "lightning")}
    return packages | {"python": platform.python_version()}


def hardware(trainer: Trainer) -> str:
    device = trainer.strategy.root_device
    if device.type == "cuda":
        return f"{trainer.world_size} × {torch.cuda.get_device_name(device)}"
    name = platform.machine()
    with suppress(OSError, IndexError):
        name = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t :")
    return f"{name}, {trainer.world_size * torch.get_num_threads()} thread(s)"


def classes_of(data: EpisodicDataModule, split: Split) -> dict[str, list[str]]:
    """The split's class names, under a digest of the source that they come from."""
    tasks: Any = data.tasks(split)
    return {tasks.digest: list(tasks.classes)} if hasattr(tasks, "classes") else {}


def refuse_seen_classes(trained_on: dict[str, list[str]], data: EpisodicDataModule, split: Split) -> None:
    """Another split of the same source can put training classes among the evaluation ones."""
    for source, names in classes_of(data, split).items():
        if seen := sorted(set(names) & set(trained_on.get(source, ()))):
            raise InputError(
                f"The weights were trained on {len(seen)} of these {len(names)} {split} classes, such as "
                f"{seen[0]!r}, so a score would leak. Keep the class split that they were trained with."
            )
