"""The callback that keeps a run folder's checkpoints, and stops the run cleanly on a signal."""

import math
import signal
import time
from collections.abc import Callable
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import TensorBoardLogger

from fewshot.learner import MetaLearner
from fewshot.runs.folder import RunFolder
from fewshot.runs.signals import REQUEUE, Interrupted, StopRequest, requeue_slurm_job


class RunKeeper(Checkpoint):
    """Writes `last.ckpt` between steps, and `best.ckpt` after each validation that improves.

    Args:
        folder: Where to write.
        record: Facts about the run that each checkpoint carries. The keeper adds its own to them.
        seconds: The longest time between saves. There is also one at each validation interval.
        on_ready: Called on the first process once every check has passed, before the first step.
    """

    def __init__(self, folder: RunFolder, record: dict[str, Any], seconds: float, on_ready: Callable[[], None]) -> None:
        self.folder, self.seconds, self.on_ready = folder, seconds, on_ready
        self.record: dict[str, Any] = {"seconds": 0.0, "best": None, "validations": []} | record | {"finished": False}
        self.stop = StopRequest()
        self.stop.listen(REQUEUE)  # At once, so that a warning during start-up is not fatal.

    def on_train_start(self, trainer: Trainer, learner: LightningModule) -> None:
        # Lightning has just installed its own handlers, and puts back the earlier ones when it ends.
        self.stop.listen(signal.SIGTERM, signal.SIGINT, REQUEUE)
        self._saved_step, self._saved_at = trainer.global_step, time.monotonic()
        self._started = self._saved_at - self.record["seconds"]
        if trainer.is_global_zero:
            self.on_ready()

    def on_train_batch_start(self, trainer: Trainer, learner: LightningModule, batch: Any, index: int) -> None:
        """The one moment when a step and its validation are done, and no gradient is half accumulated."""
        if index % trainer.accumulate_grad_batches or trainer.global_step == self._saved_step:
            return
        flags = [bool(self.stop.received), REQUEUE in self.stop.received]
        flags.append(time.monotonic() - self._saved_at >= self.seconds)
        if trainer.world_size > 1:
            votes = torch.tensor(flags, dtype=torch.int32, device=learner.device)
            flags = trainer.strategy.reduce(votes, reduce_op="sum").bool().tolist()
        stop, requeue, overdue = flags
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
        assert isinstance(learner, MetaLearner) and learner.scores
        if trainer.sanity_checking:
            return
        scalars = learner.scores.scalars()
        seconds = time.monotonic() - self._started
        self.record["validations"].append({"step": trainer.global_step, "seconds": seconds, **scalars})
        score = [scalars.get("accuracy", 0.0), -scalars["loss"]]
        if math.isfinite(scalars["loss"]) and (self.record["best"] is None or score > self.record["best"]):
            self.record["best"] = score
            self._save(trainer, self.folder.best)

    def on_train_end(self, trainer: Trainer, learner: LightningModule) -> None:
        # Early stopping ends a run for good. A time limit ends only this job.
        stopped_early = any(stopper.stopping_reason.value for stopper in trainer.early_stopping_callbacks)
        self.record["finished"] = trainer.global_step >= trainer.max_steps or stopped_early
        self._save(trainer, self.folder.last)

    def _save(self, trainer: Trainer, path: Any) -> None:
        # Whatever is logged up to a checkpoint is never logged again, so it must be on disk first.
        for logger in trainer.loggers:
            if isinstance(logger, TensorBoardLogger):
                logger.experiment.flush()
        trainer.save_checkpoint(path, weights_only=False)

    def on_save_checkpoint(self, trainer: Trainer, learner: LightningModule, checkpoint: dict[str, Any]) -> None:
        self.record |= {"seconds": time.monotonic() - self._started, "max_steps": trainer.max_steps}
        checkpoint["fewshot"] = checkpoint.get("fewshot", {}) | {"run": self.record}
        checkpoint["callbacks"].pop("Timer", None)  # `max_time` is for each job.
        _mark_between_steps(checkpoint, trainer.global_step * trainer.accumulate_grad_batches)


def _mark_between_steps(checkpoint: dict[str, Any], batches: int) -> None:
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
