"""Keeping Lightning's SLURM checkpoints out of evaluations.

Under SLURM, a signal makes Lightning write `hpc_ckpt_N.ckpt` into the working folder, and any later `test` there loads
those weights in place of the ones that it was given.
"""

import signal
from typing import Any

from lightning import Trainer
from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector


class _ResumesOnlyFitting(_CheckpointConnector):
    @property
    def _hpc_resume_path(self) -> str | None:
        return super()._hpc_resume_path if self.trainer.state.fn == "fit" else None


def ignore_hpc_checkpoints(trainer: Any) -> None:
    """Lightning chooses a checkpoint before any hook runs, so this is done as a learner is attached to a Trainer."""
    if type(connector := getattr(trainer, "_checkpoint_connector", None)) is _CheckpointConnector:
        connector.__class__ = _ResumesOnlyFitting


def stop_without_saving(trainer: Trainer) -> None:
    """Have the signal on which Lightning would save and requeue stop this evaluation, as SIGTERM does."""
    environment = trainer._accelerator_connector.cluster_environment
    number = getattr(environment, "requeue_signal", None)
    if number and type(signal.getsignal(number)).__module__.startswith("lightning"):
        signal.signal(number, signal.getsignal(signal.SIGTERM))
