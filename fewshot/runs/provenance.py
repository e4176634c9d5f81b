"""What a run was trained on and with, and the check that evaluation shares no class with it."""

import os
import platform
import warnings
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer

from datamodules import EpisodicDataModule, InputError, Split
from datamodules.names import composed
from datamodules.tasks import digest_of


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
    """The split's class names, under digests of their source: its contents, and its place, which outlasts an edit."""
    tasks: Any = data.tasks(split)
    if not hasattr(tasks, "classes"):
        return {}
    root = getattr(data, "root", None)
    place = [digest_of(os.fsencode(Path(root).resolve()))] if root else []
    return {source: list(tasks.classes) for source in (tasks.digest, *place)}


def refuse_seen_classes(trained_on: dict[str, list[str]], data: EpisodicDataModule, split: Split) -> None:
    """Another split of a source, or an edit to it, can put training classes among the evaluation ones."""
    sources = classes_of(data, split)
    names = {composed(name) for source in sources.values() for name in source}
    if seen := names.intersection(composed(name) for source in sources for name in trained_on.get(source, ())):
        raise InputError(
            f"The weights were trained on {len(seen)} of these {len(names)} {split} classes, such as "
            f"{min(seen)!r}, so a score would leak. Keep the classes and the split that they were trained with."
        )
    if alike := names.intersection(composed(name) for known in trained_on.values() for name in known):
        warnings.warn(
            f"{len(alike)} of these {split} classes, such as {min(alike)!r}, are named like training classes of "
            "another source. If they are the same classes, the score leaks.",
            stacklevel=2,
        )
