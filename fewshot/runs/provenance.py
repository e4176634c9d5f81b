"""What a run records of itself: its data, its cost, its validations, and what it ran on."""

import platform
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import torch
from lightning import Trainer

from datamodules import TaskStream, Text
from fewshot.training.leaks import Seen


@dataclass
class RunRecord:
    """The `run` entry of a run folder's checkpoints.

    Attributes:
        fingerprint: Of the training split.
        validations: Each one's `step`, the `seconds` until then, and its scores.
        first_loss: The untrained learner's, on the first training episode.
        diverged: Whether it ended on weights that are of no use.
        validated_on: The contents of the classes that chose its best checkpoint, where a new name could move them.
        validated_looks: Their perceptual signatures.
        validation: The fingerprint of the validation split.
        monitor: The metric that chose its best checkpoint, with the `direction` that is better.
    """

    fingerprint: str
    hardware: str = ""
    seconds: float = 0.0
    max_steps: int = 0
    finished: bool = False
    validations: list[dict[str, float]] = field(default_factory=list)
    first_loss: float | None = None
    diverged: bool = False
    validated_on: list[str] = field(default_factory=list)
    validated_looks: list[str] = field(default_factory=list)
    validation: str | None = None
    monitor: str | None = None
    direction: str | None = None

    def is_of(self, data: TaskStream) -> bool:
        """Whether the run trained on this data and, if it has validated, on its validation classes."""
        if self.fingerprint != data.tasks("train").fingerprint:
            return False
        if self.validation:
            return self.validation == data.tasks("val").fingerprint
        if isinstance(data, Text):  # Its fingerprint covers every text. Format 2 kept checksums of inexact embeddings.
            return True
        return not self.validated_on or sorted(self.validated_on) == sorted(Seen.of(data, "val").examples)

    def note_hardware(self, trainer: Trainer) -> None:
        """`seconds` is of every job that the run took, so each kind of machine is named."""
        kinds = [*filter(None, self.hardware.split(", then ")), hardware(trainer)]
        self.hardware = ", then ".join(dict.fromkeys(kinds))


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
