"""What a job says while it runs: where and how, and a bar over optimiser steps with the time left."""

import sys
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from fewshot.interfaces.method import Method
from fewshot.interfaces.plan import Plan
from fewshot.interfaces.trainable import Trainable
from fewshot.recipes.ownership import untraceable_parts
from fewshot.runs.provenance import hardware

_REPAYS_A_TRACE = 1000
_FORMAT = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}, {remaining} left, {rate_fmt}{postfix}]"


def _plan_line(learner: Trainable, plan: Plan, tasks: int, steps: int) -> str:
    together = min(plan.tasks_per_chunk, tasks)
    batching = f"{together} tasks at a time" if together > 1 else "a loop over tasks"
    mode = f"{plan.mode} as a CUDA graph" if plan.device == "cuda" and plan.mode != "eager" else plan.mode
    line = f"Plan: {batching}, {mode}."
    could_trace = isinstance(learner, Method) and learner.compile_step is None and steps >= _REPAYS_A_TRACE
    # On a CPU, a trace saves Python's time, which matters where tasks are small enough to run together.
    would_help = plan.mode == "eager" and (plan.device == "cuda" or together > 1)
    if could_trace and would_help and (parts := untraceable_parts(learner)):
        line += f" A trace would be faster, but would freeze any Python decision in: {', '.join(parts[:5])}."
        line += " A class that makes none can say so, with `traceable = True`."
    return line


class Announcer(Callback):
    """Prints the device and, once the first step has checked it, the plan."""

    def on_train_start(self, trainer: Trainer, learner: LightningModule) -> None:
        self._first = True
        processes = f"{trainer.world_size} processes" if trainer.world_size > 1 else "1 process"
        self._say(trainer, f"Device: {learner.device.type} ({hardware(trainer)}), in {processes}.")

    def on_train_batch_end(
        self, trainer: Trainer, learner: LightningModule, outputs: Any, batch: Any, index: int
    ) -> None:
        if self._first and isinstance(learner, Trainable) and learner.plan:
            self._first = False
            self._say(trainer, _plan_line(learner, learner.plan, len(batch), trainer.max_steps))
            if isinstance(learner, Method) and (kept := len(learner.kept.layers)):
                self._say(trainer, f"{kept} batch-norm layer(s) keep their statistics; see --model.keep_statistics.")

    def _say(self, trainer: Trainer, text: str) -> None:
        if trainer.is_global_zero:
            tqdm.write(text, sys.stdout)
            sys.stdout.flush()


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
        self._bar = tqdm(
            **options,
            bar_format=_FORMAT,
            mininterval=pause,
            maxinterval=60,
            dynamic_ncols=True,
            disable=not self._enabled,
        )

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
        shown = [
            n
            for n in metrics
            if n in ("train/loss", "train/return") or (n.startswith("val/") and not n.endswith("_before"))
        ]
        self._bar.set_postfix({name: float(metrics[name]) for name in shown}, refresh=False)

    def teardown(self, *_: Any, **__: Any) -> None:
        if self._bar is not None:
            self._bar.close()

    on_exception = teardown
