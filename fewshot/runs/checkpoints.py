"""Reading and writing checkpoint files, and building a learner from one."""

import io
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from torch import nn

from datamodules import InputError
from datamodules.files import atomic_write
from fewshot.learner import CHECKPOINT_FORMAT, MetaLearner
from fewshot.networks.pretrained import weights_to_follow
from fewshot.recipes import Recipe, build

Checkpoint = dict[str, Any]


class AtomicCheckpointIO(TorchCheckpointIO):
    """A kill or a full disk during a save leaves the previous file whole."""

    def save_checkpoint(self, checkpoint: Checkpoint, path: Any, storage_options: Any = None) -> None:
        # Through a buffer, because torch.save turns the system's error into one that names no cause.
        buffer = io.BytesIO()
        torch.save(checkpoint, buffer)
        try:
            with atomic_write(Path(path)) as file:
                file.write(buffer.getbuffer())
        except OSError as error:
            raise InputError(
                f"Cannot write {path}: {error.strerror}. The previous checkpoint is intact. Make room, "
                "and run the same command again."
            ) from error

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> Checkpoint:
        return read_checkpoint(Path(path))


def find_checkpoint(path: str | Path, which: str = "best") -> Path:
    """`path` if it is a file, else the run folder's checkpoint. The last stands in for a missing best."""
    path = Path(path)
    for candidate in (path, path / "checkpoints" / f"{which}.ckpt", path / "checkpoints" / "last.ckpt"):
        if candidate.is_file():
            return candidate
    raise InputError(f"There is no checkpoint in {path}. Name a folder that `fewshot fit` has written to.")


def read_checkpoint(path: Path) -> Checkpoint:
    """Load tensors and primitives only."""
    try:
        # torch.load does not look at the archive's checksums.
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                raise zipfile.BadZipFile
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        version = int(checkpoint["fewshot"]["format"])
    except Exception as error:  # A damaged file can raise almost anything.
        raise InputError(
            f"{path} is truncated, corrupt or not a fewshot checkpoint ({type(error).__name__}). "
            "Restore it from a copy, or use the run's other checkpoint."
        ) from error
    if version > CHECKPOINT_FORMAT:
        raise InputError(f"{path} has format {version}, which needs a newer fewshot. Upgrade the package.")
    return checkpoint


def untrained(recipe: Recipe, trust: Collection[str] | None) -> MetaLearner:
    """Build a learner whose weights are yet to be loaded: nothing downloads, and the global generator stays put."""
    with torch.random.fork_rng(devices=[]), weights_to_follow():
        learner = build(recipe, trust)
    if not isinstance(learner, MetaLearner):
        raise InputError(f"The checkpoint describes a {type(learner).__name__}, which is not a learner.")
    return learner


def restore(checkpoint: Checkpoint, recipe: Recipe, trust: Collection[str] | None) -> MetaLearner:
    """Build `recipe` and give it the checkpoint's weights, in evaluation mode."""
    learner = untrained(recipe, trust)
    learner.on_load_checkpoint(checkpoint)
    try:
        learner.load_state_dict(checkpoint["state_dict"])
    except RuntimeError as error:
        raise InputError(
            f"The stored weights do not fit this model: {str(error).splitlines()[1].strip()} Settings that "
            "change the weights' shapes cannot change after training."
        ) from error
    return learner.eval()


def load(path: str | Path, *, trust: Collection[str] = (), network: nn.Module | None = None) -> MetaLearner:
    """The learner of a run folder's best checkpoint, or of a checkpoint file, on the CPU and ready to adapt.

    Args:
        path: A run folder or a checkpoint.
        trust: Modules whose classes the checkpoint may build, beyond this package's.
        network: A module to load the weights into, for a learner that was given a live one.
    """
    checkpoint = read_checkpoint(find_checkpoint(path))
    recipe = checkpoint["fewshot"]["model"]
    if network is not None:
        recipe["init_args"]["network"] = network
    return restore(checkpoint, recipe, [trust] if isinstance(trust, str) else trust)
