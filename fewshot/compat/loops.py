"""Changes to Lightning's training loop, for a run that stops and resumes between any two steps."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning import Trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.utilities import rank_zero_only


def skip_sigterm_broadcast(trainer: Trainer) -> None:
    """Drop Lightning's vote at every step on SIGTERM, whose handler a run has replaced."""
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


def check_only_after_validation(stopper: EarlyStopping) -> None:
    """Stop Lightning from taking a validation interval of 1 for 1.0, a whole epoch."""
    stopper._check_on_train_epoch_end = False


@contextmanager
def as_rank_zero() -> Iterator[None]:
    """Have Lightning log and save in this process, whatever its rank in the job."""
    before, rank_zero_only.rank = rank_zero_only.rank, 0  # type: ignore[attr-defined]
    try:
        yield
    finally:
        rank_zero_only.rank = before  # type: ignore[attr-defined]


def mark_between_steps(checkpoint: dict[str, Any], batches: int) -> None:
    """Rewrite Lightning's counters as "in the first epoch, with `batches` whole batches done".

    It otherwise resumes differently from each hook that saved, and shifts the validation steps.
    """
    loop = checkpoint["loops"]["fit_loop"]
    counts = {
        "epoch_loop.batch_progress": dict.fromkeys(("ready", "started", "processed", "completed"), batches),
        "epoch_loop.val_loop.batch_progress": dict.fromkeys(("ready", "started", "processed", "completed"), 0),
        "epoch_progress": {"ready": 1, "started": 1, "processed": 0, "completed": 0},
    }
    for name, values in counts.items():
        loop[name] |= {"total": dict(values), "current": dict(values)}
        if "is_last_batch" in loop[name]:
            loop[name]["is_last_batch"] = False
    checkpoint["epoch"] = 0
