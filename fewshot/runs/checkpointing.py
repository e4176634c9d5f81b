"""The callback that keeps a run folder's checkpoints, and stops the run cleanly on a signal."""

import math
import signal
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, Timer
from lightning.pytorch.loggers import TensorBoardLogger

from fewshot.checks.trials import trial_loss
from fewshot.compat.loops import mark_between_steps
from fewshot.learners.learner import Learner
from fewshot.records.checkpoint import RunRecord, write_run
from fewshot.runs.folder import RunFolder
from fewshot.runs.signals import REQUEUE, Interrupted, StopRequest, StopSync, requeue_slurm_job

# A run whose loss has grown by this factor has diverged, finite or not.
_VAST = 1e6


class CheckpointCallback(Checkpoint):
    """Writes `last.ckpt` between steps, and `best.ckpt` after each validation that improves.

    Args:
        folder: Where to write.
        record: Facts about the run that each checkpoint carries. This callback brings them up to date.
        seconds: The longest time between saves. There is also one at each validation interval.
        on_ready: Called on the first process once every check has passed, before the first step.
    """

    def __init__(self, folder: RunFolder, record: RunRecord, seconds: float, on_ready: Callable[[], None]) -> None:
        self.folder, self.seconds, self.on_ready = folder, seconds, on_ready
        self.record = replace(record, finished=False, diverged=False)
        self.stop = StopRequest()
        self.stop.listen(REQUEUE)  # At once, so that a warning during start-up is not fatal.

    def on_train_start(self, trainer: Any, learner: LightningModule) -> None:
        assert isinstance(learner, Learner)
        # Lightning has just installed its own handlers, and puts back the earlier ones when it ends.
        self.stop.listen(signal.SIGTERM, signal.SIGINT, REQUEUE)
        self._saved_step, self._saved_at = trainer.global_step, time.monotonic()
        self._started = self._saved_at - self.record.seconds
        self._sync = StopSync(trainer)
        if self.record.first_loss is None:
            self.record.first_loss = trial_loss(learner, trainer.datamodule)
        if trainer.is_global_zero:
            self.on_ready()

    def on_train_batch_start(self, trainer: Trainer, learner: LightningModule, batch: Any, index: int) -> None:
        """The one moment when a step and its validation are done, and no gradient is half accumulated."""
        if index % trainer.accumulate_grad_batches or trainer.global_step == self._saved_step:
            return
        flags = (
            bool(self.stop.received),
            REQUEUE in self.stop.received,
            time.monotonic() - self._saved_at >= self.seconds,
        )
        stop, requeue, overdue = self._sync.any_process(trainer, flags)
        if stop or overdue or trainer.global_step == 1 or index % (trainer.val_check_batch or math.inf) == 0:
            self._save(trainer, self.folder.last)
            self._saved_step, self._saved_at = trainer.global_step, time.monotonic()
        if stop:
            if requeue and trainer.is_global_zero:
                requeue_slurm_job()
            trainer.strategy.barrier()
            raise Interrupted(f"Stopped and saved at step {trainer.global_step}. The same command resumes the run.")

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:  # type: ignore[override]
        # Asking to stop makes Lightning validate, even where the last step is off the interval.
        if trainer.global_step >= trainer.max_steps:
            trainer.should_stop = True

    def on_validation_end(self, trainer: Trainer, learner: LightningModule) -> None:
        assert isinstance(learner, Learner) and learner.scores
        if trainer.sanity_checking:
            return
        monitor, directions = learner.ranking(trainer.datamodule)  # type: ignore[attr-defined]

        def merit(scores: dict[str, float]) -> tuple[float, float]:
            value = scores.get(monitor, math.nan) * (1 if directions[monitor] == "max" else -1)
            return (value, -scores["loss"]) if math.isfinite(value + scores["loss"]) else (-math.inf, -math.inf)

        latest = {"step": trainer.global_step, "seconds": time.monotonic() - self._started, **learner.scores.scalars()}
        best = max(map(merit, self.record.validations), default=(-math.inf, -math.inf))
        self.record.validations.append(latest)
        if merit(latest) > best:
            self.record.monitor, self.record.direction = monitor, directions[monitor]
            self._save(trainer, self.folder.best)

    def on_train_end(self, trainer: Any, learner: LightningModule) -> None:
        assert isinstance(learner, Learner)
        # Early stopping ends a run for good. A time limit ends only this job.
        timers = (callback for callback in trainer.callbacks if isinstance(callback, Timer))
        out_of_time = trainer.strategy.broadcast(any((timer.time_remaining() or 0) <= 0 for timer in timers))
        stopped_early = bool(trainer.early_stopping_callbacks) and not out_of_time
        self.record.finished = trainer.global_step >= trainer.max_steps or stopped_early
        # No step follows the last one, to show what it did to the weights.
        limit = _VAST * max(1, abs(self.record.first_loss or 0))
        validated = all(math.isfinite(entry["loss"]) for entry in self.record.validations[-1:])
        self.record.diverged = self.record.finished and not (
            validated and trial_loss(learner, trainer.datamodule) < limit
        )
        self._save(trainer, self.folder.last)

    def _save(self, trainer: Trainer, path: Any) -> None:
        # Whatever is logged up to a checkpoint is never logged again, so it must be on disk first.
        for logger in trainer.loggers:
            if isinstance(logger, TensorBoardLogger):
                logger.experiment.flush()
        trainer.save_checkpoint(path, weights_only=False)

    def on_save_checkpoint(self, trainer: Trainer, learner: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.record.seconds, self.record.max_steps = time.monotonic() - self._started, trainer.max_steps
        write_run(checkpoint, self.record)
        checkpoint["callbacks"].pop("Timer", None)  # `max_time` is for each job.
        mark_between_steps(checkpoint, trainer.global_step * trainer.accumulate_grad_batches)
