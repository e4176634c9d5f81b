"""Starting, resuming or extending the run that some settings describe."""

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from lightning import Callback, Trainer, seed_everything
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from datamodules import InputError
from fewshot.adaptation.normalisation import stored_norms
from fewshot.checks.divergence import DivergedError
from fewshot.checks.memory import WeightBudget
from fewshot.compat.loops import check_only_after_validation
from fewshot.learners.learner import Learner
from fewshot.learners.restoring import record_of
from fewshot.recipes.building import build
from fewshot.records.checkpoint import Checkpoint, CheckpointRecord, RunRecord, read_checkpoint, write_run
from fewshot.records.classes import TrainingClasses
from fewshot.runs.checkpointing import CheckpointCallback
from fewshot.runs.folder import Config, RunFolder
from fewshot.runs.loading import AtomicCheckpointIO
from fewshot.runs.options import refuse_idle
from fewshot.runs.provenance import hardware
from fewshot.runs.resolving import Request, resolve_run
from fewshot.runs.signals import Interrupted
from fewshot.runs.sizing import Machine
from fewshot.runs.starting import init_from

#: Takes a run's settings, callbacks to add, and Trainer options to override.
MakeTrainer = Callable[[Config, list[Callback], dict[str, Any]], Trainer]


class Stage(Protocol):
    """Another run, which this one starts from."""

    settings: Config

    def finish(self) -> Path:
        """Train whatever is left of it, and return its folder."""


class Run:
    """A run in its folder, new or begun.

    Bad settings are refused in this one process, before a folder is made or other processes start.

    Args:
        say: Takes remarks for the user.
    """

    def __init__(self, folder: RunFolder, request: Request, say: Callable[[str], None]) -> None:
        self.folder, self.say = folder, say
        self.stored = read_checkpoint(folder.last) if folder.last.exists() else None
        earlier = folder.read_config() if self.stored and folder.config_file.exists() else None
        preprocessing = CheckpointRecord.of(self.stored).preprocessing if self.stored else None
        config = resolve_run(request, Machine.here(), earlier, preprocessing)
        self.settings, self.data, self._chosen = config.settings, config.data, config.chosen
        root = self.settings["data"].get("init_args", {}).get("root")
        if self.data.splitter and root and folder.path.resolve().is_relative_to(Path(root).resolve()):
            raise InputError(
                f"{folder.path} lies within the data, where it would pass for a class. Use another --run_dir."
            )
        folder.check_same_run(self.settings)
        for remark in (*config.remarks, *(() if self.stored else self.data.remarks())):
            say(remark)
        self.trainer: Trainer | None = None

    @property
    def needs_stage(self) -> bool:
        """Whether it has yet to start from its pre-training."""
        return bool(self.settings["pretrain"]) and not self.stored

    def already_finished(self) -> bool:
        """Whether no step is left. A best checkpoint of the last step, copied over the last, does not say so itself."""
        if not self.stored:
            return False
        record, steps = self._record(self.stored), self.settings["trainer"]["max_steps"]
        if not (self.stored["global_step"] >= steps or (record.finished and record.max_steps == steps)):
            return False
        if record.diverged:
            raise DivergedError(self.stored["global_step"])
        if not record.finished:
            write_run(self.stored, replace(record, finished=True))
            with self.folder.locked():
                AtomicCheckpointIO().save_checkpoint(self.stored, self.folder.last)
        return True

    def _record(self, checkpoint: Checkpoint) -> RunRecord:
        if not (run := CheckpointRecord.of(checkpoint).run):
            raise InputError(f"{self.folder.last} was not written by `fewshot fit`. Start from it with --init_from.")
        return run

    def train(self, make_trainer: MakeTrainer, stage: Stage | None = None, plugins: Sequence[Any] = ()) -> None:
        """Train to the end, after any `stage`, or raise `Interrupted`."""
        learner, record = self._learner()
        folder, first = self.folder, self.stored["global_step"] if self.stored else 0
        checkpointing = CheckpointCallback(
            folder, record, self.settings["checkpoint_seconds"], lambda: folder.write_config(self.settings)
        )
        trainer = self.trainer = make_trainer(self.settings, [checkpointing], self._trainer_options(first, plugins))
        checkpointing.record.note_hardware(hardware(trainer))
        if stage:
            self._start_from(stage, trainer, learner, checkpointing.record)
        self._check(trainer, learner, checkpointing.record)
        with folder.locked() if trainer.is_global_zero else nullcontext():
            # Again, now that no other job can be writing.
            folder.check_same_run(self.settings)
            if folder.last.exists() and not self.stored:
                raise InputError(f"Another job has just written to {folder.path}. Run the command again.")
            try:
                trainer.fit(learner, self.data, ckpt_path=folder.last if self.stored else None)
            except MisconfigurationException as error:
                raise InputError(f"The Trainer's settings are wrong: {error}") from error
            except SIGTERMException:
                raise Interrupted("Stopped before the first step.") from None
        if checkpointing.record.diverged:
            raise DivergedError(trainer.global_step)
        if trainer.global_step == first:
            raise InputError(
                "The job was stopped before it took a step. Raise --trainer.max_time, or check the callbacks."
            )
        if not checkpointing.record.finished:
            raise Interrupted(f"Stopped and saved at step {trainer.global_step}. The same command resumes the run.")

    def _learner(self) -> tuple[Learner, RunRecord]:
        seed_everything(self.settings["seed_everything"], verbose=False)
        with WeightBudget():
            learner = build(self.settings["model"])
        if self.stored:
            if not (record := self._record(self.stored)).is_of(self.data):
                raise InputError(f"The data has changed since {self.folder.path} began on it. Use another --run_dir.")
            learner.on_load_checkpoint(self.stored)
            return learner, record
        if source := self.settings["init_from"]:
            self.say(f"Starting from {source}. {init_from(learner, source)}")
        return learner, RunRecord(self.data.tasks("train").fingerprint)

    def _trainer_options(self, step: int, plugins: Sequence[Any]) -> dict[str, Any]:
        options = self.settings["trainer"]
        interval = options["val_check_interval"]
        if isinstance(interval, int):  # Counted here in optimiser steps, like max_steps.
            interval = min(interval, options["max_steps"]) * options["accumulate_grad_batches"]
        # `purge_step` hides what an earlier attempt logged after the checkpoint that this one starts from.
        logger = TensorBoardLogger(self.folder.tensorboard, "", "", default_hp_metric=False, purge_step=step + 1)
        return {
            "plugins": [AtomicCheckpointIO(), *plugins],
            "precision": options["precision"],
            "logger": [logger],
            "val_check_interval": interval,
            "default_root_dir": self.folder.path,
            "enable_checkpointing": True,
        }

    def _start_from(self, stage: Stage, trainer: Trainer, learner: Learner, record: RunRecord) -> None:
        """Train the stage and take its weights. A copy is first checked on the untrained stage, to fail early."""
        trial, untrained = copy.deepcopy(learner), build(stage.settings["model"])
        for layer in stored_norms(untrained.network).values():
            layer.get_buffer("running_var").fill_(2)  # As if they had been estimated.
        record_of(untrained).write_into(checkpoint := {"state_dict": untrained.state_dict(), "global_step": 0})
        init_from(trial, checkpoint)
        self._check(trainer, trial, record)
        if trainer.is_global_zero:
            with self.folder.locked():
                self.folder.write_config(self.settings)  # So that --run_dir alone resumes the stage too.
        if (matched := init_from(learner, stage.finish())).fresh:
            self.say(str(matched))
        seed_everything(self.settings["seed_everything"], verbose=False)  # Whether or not the stage ran.

    def _check(self, trainer: Trainer, learner: Learner, record: RunRecord) -> None:
        data = self.data
        data.trainer = learner.trainer = trainer
        for stopper in trainer.early_stopping_callbacks:
            if not stopper.monitor.startswith(("val/", "train/")):
                raise InputError(f"Nothing is logged as {stopper.monitor!r}. Monitor a name such as val/loss.")
            check_only_after_validation(stopper)
        data.setup("fit")
        learner.prepare(data, "fit")
        if not self.stored:
            refuse_idle(learner, data, self._chosen)
        if "val" in data.splits("fit"):
            seen = TrainingClasses.of(data, "val") if data.splitter else TrainingClasses()
            record.validated_on, record.validated_looks = seen.examples, seen.looks
            record.validation = data.tasks("val").fingerprint
        learner.check(data, "fit")
