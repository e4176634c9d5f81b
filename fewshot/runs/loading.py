"""Finding and writing a run's checkpoint files."""

import io
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from torch import nn

from datamodules import InputError
from datamodules.storage.files import atomic_write
from fewshot.learners.learner import Learner
from fewshot.records.checkpoint import Checkpoint, read_checkpoint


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
    raise InputError(
        f"There is no checkpoint in {path}, or no last.ckpt. Name a folder that `fewshot fit` has written to."
    )


def load(path: str | Path, *, trust: Collection[str] = (), network: nn.Module | None = None, **changes: Any) -> Any:
    """The learner of a run folder's best checkpoint, or of a checkpoint file, on the CPU and ready to adapt.

    Examples:
        >>> predict = fewshot.load("runs/maml").adapt(support_x, support_y)  # doctest: +SKIP

    Args:
        path: A run folder or a checkpoint.
        trust: Modules whose classes the checkpoint may build, beyond this package's.
        network: A module to load the weights into, for a learner that was given a live one.
        changes: Other settings than the stored ones, such as `eval_inner_steps=10`.
    """
    changes |= {} if network is None else {"network": network}
    trust = [trust] if isinstance(trust, str) else trust
    return Learner.load_from_checkpoint(find_checkpoint(path), trust=trust, **changes)
