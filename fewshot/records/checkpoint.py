"""The `fewshot` entry of a checkpoint: what it holds, and reading it in any released format."""

import io
import zipfile
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import IO, Any, Self

import torch

from datamodules import InputError, TaskStream, Text
from fewshot.recipes.migrations import migrated
from fewshot.recipes.recording import Recipe
from fewshot.records.classes import TrainingClasses

CHECKPOINT_FORMAT = 3
Checkpoint = dict[str, Any]


@dataclass
class History:
    """What training has settled about a learner, beyond its weights.

    Attributes:
        objective: What its training data declared.
        transductive: Whether it was measured to let queries inform each other.
        pretrained_norms: The batch-norm layers that came with statistics. `None` until it first trains.
        pretraining: The method, steps and seconds of the run that its network started from.
        seen: The classes that it, or that run, trained on.
        forecasting: For regression on a table, the calibration of its intervals.
    """

    objective: str | None = None
    transductive: bool = False
    pretrained_norms: list[str] | None = None
    pretraining: dict[str, Any] | None = None
    seen: TrainingClasses = field(default_factory=TrainingClasses)
    forecasting: dict[str, Any] | None = None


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
        return not self.validated_on or sorted(self.validated_on) == sorted(TrainingClasses.of(data, "val").examples)

    def note_hardware(self, hardware: str) -> None:
        """Add a kind of machine, since `seconds` is of every job that the run took."""
        self.hardware = ", then ".join(dict.fromkeys([*filter(None, self.hardware.split(", then ")), hardware]))


@dataclass
class CheckpointRecord:
    """All that a checkpoint says of its learner and its run, as primitives.

    Attributes:
        model: The learner's class and arguments.
        attributes: Those of its options that have been given another value since, such as a tuned `lr`.
        plan: The fields of its `Plan`.
        preprocessing: How the training data's files became inputs.
        frozen: The weights that do not train.
        run: `None` unless `fewshot fit` wrote the checkpoint.
    """

    model: Recipe
    attributes: dict[str, Any]
    plan: dict[str, Any] | None
    preprocessing: dict[str, Any] | None
    float64: bool
    frozen: list[str] | None
    history: History
    run: RunRecord | None = None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        entry = upgraded(checkpoint)["fewshot"]
        history = History(**{f.name: entry[f.name] for f in fields(History)})
        history.seen = TrainingClasses(**entry["seen"])
        plain = {f.name: entry[f.name] for f in fields(cls) if f.name not in ("history", "run")}
        return cls(**plain, history=history, run=RunRecord(**entry["run"]) if "run" in entry else None)

    def write_into(self, checkpoint: Checkpoint) -> None:
        """Store this record. With no `run` of its own, it keeps any that is there."""
        entry = asdict(self)
        entry |= entry.pop("history") | {"format": CHECKPOINT_FORMAT}
        if self.run is None:
            del entry["run"]
        checkpoint["fewshot"] = checkpoint.get("fewshot", {}) | entry


def has_record(checkpoint: Any) -> bool:
    return "fewshot" in checkpoint


def write_run(checkpoint: Checkpoint, run: RunRecord) -> None:
    """Store the run's part of the record, which a callback does before the learner stores the rest."""
    checkpoint["fewshot"] = checkpoint.get("fewshot", {}) | {"run": asdict(run)}


def read_record(path: Path) -> CheckpointRecord:
    return CheckpointRecord.of(read_checkpoint(path))


def upgraded(checkpoint: Checkpoint) -> Checkpoint:
    """Bring a checkpoint to the present format, in place."""
    record = checkpoint["fewshot"]
    if record["format"] == 1:
        run, plan, arguments = record.get("run", {}), record["plan"], record["model"]["init_args"]
        # Every layer took its statistics as `normalisation` said, and classes were known by name alone.
        history = History(
            pretrained_norms=[],
            pretraining=run.pop("pretraining", None),
            seen=TrainingClasses(run.pop("trained_on", {})),
        )
        if arguments.get("normalisation") == "running" and "inner_steps" in arguments:  # It could not estimate any.
            keys = (key.removeprefix("network.").rpartition(".") for key in checkpoint["state_dict"])
            history.pretrained_norms = [layer for layer, _, buffer in keys if buffer == "running_var"]
        record |= asdict(history) | {"frozen": None, "attributes": {}}
        run.pop("best", None)
        # A plan that was asked for could be dropped.
        if plan and plan["tasks_per_chunk"] < (arguments.get("tasks_per_chunk") or 0):
            arguments["tasks_per_chunk"] = None
        if plan and plan["mode"] != "compiled" and arguments.get("compile"):
            arguments["compile"] = None
        # Each step set every group's rate from the learner's.
        for optimizer in checkpoint.get("optimizer_states", ()):
            for group in optimizer["param_groups"]:
                group |= {"full_lr": arguments.get("lr", 0.001), "scheduled_lr": group["lr"]}
    record.setdefault("forecasting", None)
    record["format"] = CHECKPOINT_FORMAT
    record["model"] = migrated(record["model"])
    return checkpoint


def read_checkpoint(source: Path | IO[bytes], name: object = None) -> Checkpoint:
    """Load tensors and primitives only."""
    name = name or source
    try:
        file = io.BytesIO(source.read_bytes() if isinstance(source, Path) else source.read())
        # torch.load does not look at the archive's checksums.
        if zipfile.ZipFile(file).testzip():
            raise zipfile.BadZipFile
        file.seek(0)
        checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        if (version := int(checkpoint["fewshot"]["format"])) <= CHECKPOINT_FORMAT:
            return upgraded(checkpoint)
    except Exception as error:  # A damaged file can raise almost anything.
        raise InputError(
            f"{name} is truncated, corrupt or not a fewshot checkpoint ({type(error).__name__}). "
            "Restore it from a copy, or use the run's other checkpoint."
        ) from error
    raise InputError(f"{name} has format {version}, which needs a newer fewshot. Upgrade the package.")
