"""A progress bar over optimiser steps, which a resumed run continues."""

import sys
from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

_SHOWN = ("train/loss", "val/loss", "val/accuracy")


class StepProgress(ProgressBar):
    def __init__(self) -> None:
        super().__init__()
        self._enabled = True
        self._bar: Any = None

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def _open(self, **options: Any) -> None:
        # A job's log file gets an update twice a minute.
        pause = 0.2 if sys.stderr.isatty() else 30
        self._bar = tqdm(**options, mininterval=pause, maxinterval=60, dynamic_ncols=True, disable=not self._enabled)

    def on_train_start(self, trainer: Trainer, learner: LightningModule) -> None:
        self._open(desc="Training", total=trainer.max_steps, initial=trainer.global_step, unit="step")

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:  # type: ignore[override]
        if self._bar.update(trainer.global_step - self._bar.n):
            self._show_metrics(trainer)

    def on_validation_start(self, trainer: Trainer, learner: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._open(desc="Validating", total=trainer.num_val_batches[0], unit="batch", leave=False)

    def on_test_start(self, trainer: Trainer, learner: LightningModule) -> None:
        self._open(desc="Testing", total=trainer.num_test_batches[0], unit="batch", leave=False)

    def on_test_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:  # type: ignore[override]
        if trainer.state.fn != "fit":
            self._bar.update()

    on_validation_batch_end = on_test_batch_end  # type: ignore[assignment]

    def on_validation_end(self, trainer: Trainer, learner: LightningModule) -> None:
        if trainer.state.fn == "fit" and self._bar is not None:
            self._show_metrics(trainer)

    def _show_metrics(self, trainer: Trainer) -> None:
        metrics = trainer.callback_metrics
        self._bar.set_postfix({name: float(metrics[name]) for name in _SHOWN if name in metrics}, refresh=False)

    def teardown(self, *_: Any, **__: Any) -> None:
        if self._bar is not None:
            self._bar.close()

    on_exception = teardown
