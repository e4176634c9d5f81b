"""What a run records of itself: its data, its cost, its validations, and what it ran on."""

import platform
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import torch
from lightning import Trainer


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
