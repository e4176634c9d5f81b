"""Starting, resuming or extending the run that some settings describe."""

import copy
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Protocol

import torch
from lightning import Trainer, seed_everything
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from datamodules import ImageFolder, InputError, TaskStream
from datamodules.base import Dimensions
from fewshot import presets
from fewshot.adaptation.normalisation import stored_norms
from fewshot.checks.divergence import DivergedError
from fewshot.checks.memory import WeightBudget, check_memory
from fewshot.learners.learner import Learner, keep_preprocessing
from fewshot.learners.restoring import record_of
from fewshot.recipes.building import build, flatten, weights_to_follow, with_defaults
from fewshot.records.checkpoint import Checkpoint, RunRecord, read_checkpoint
from fewshot.records.classes import TrainingClasses
from fewshot.runs.checkpointing import CheckpointCallback
from fewshot.runs.folder import Config, RunFolder
from fewshot.runs.loading import AtomicCheckpointIO
from fewshot.runs.options import check_trainer_options, refuse_idle
from fewshot.runs.signals import Interrupted
from fewshot.runs.sizing import choose_precision, fill_sizes, give_each_process_a_task, sizes_that_fit
from fewshot.runs.stage import settle_stage
from fewshot.runs.starting import init_from

_SMALL_IMAGE = 256
MakeTrainer = Callable[..., Trainer]


class Stage(Protocol):
    settings: Config

    def finish(self) -> Path:
        """Train whatever is left of it, and say where it is."""


class Run:
    """Whatever can be refused is, in this one process, before a folder is made or other processes start.

    Args:
        settings: Every option's value. What depends on the data is settled in place.
        typed: The dotted names of the options that the user gave.
        say: Takes remarks for the user.
        on_line: Those of `typed` that were on the command line, rather than in a file.
    """

    def __init__(
        self,
        folder: RunFolder,
        settings: Config,
        typed: Collection[str],
        say: Callable[[str], None],
        on_line: Collection[str] = (),
    ) -> None:
        self.folder, self.settings, self.typed, self.say = folder, settings, typed, say
        if not (settings.get("data") and settings.get("model")):
            raise InputError("Name a --preset, both a --model and a --data class, or the --run_dir of a run to resume.")
        if isinstance(seed := settings["seed_everything"], bool) or not 0 <= seed < 2**32:
            raise InputError("Set --seed_everything to a number from 0 to 2³² − 1, so that the run can be repeated.")
        if not settings["checkpoint_seconds"] >= 0:
            raise InputError("--checkpoint_seconds must be at least 0.")
        resuming = folder.last.exists() and folder.config_file.exists()
        earlier = folder.read_config() if resuming else None
        check_trainer_options(settings["trainer"], True, earlier["trainer"] if earlier else {})
        for settle in (give_each_process_a_task, choose_precision):
            if remark := settle(settings, typed, earlier):
                say(remark)
        self.stored = read_checkpoint(folder.last) if folder.last.exists() else None
        self.data = self._build_data()
        remark = settle_stage(settings, self._chosen(), on_line, earlier)
        folder.check_same_run(settings)
        if remark:
            say(remark)
        for remark in [] if self.stored else self.data.remarks():
            say(remark)
        self.trainer: Trainer | None = None

    def _build_data(self) -> TaskStream:
        arguments = self.settings["data"].get("init_args", {})
        for path in (name for name in ("root", "classes") if isinstance(arguments.get(name), str)):
            arguments[path] = str(Path(arguments[path]).expanduser().absolute())
        root = Path(arguments.get("root") or "")
        data = self._source()
        if data.splitter and arguments.get("root") and self.folder.path.resolve().is_relative_to(root.resolve()):
            raise InputError(
                f"{self.folder.path} lies within the data, where it would pass for a class. Use another --run_dir."
            )
        self._check_image_size(data)
        if lowered := sizes_that_fit(data, arguments, self.typed):
            self.say("To fit the data: " + " ".join(f"--data.{name} {size}" for name, size in lowered.items()))
            arguments |= lowered
            data = self._source()
        fill_sizes(self.settings["model"], data.dimensions())
        return data

    def _source(self) -> TaskStream:
        data = build(self.settings["data"])
        if self.stored:
            keep_preprocessing(self.stored["fewshot"]["preprocessing"], data)
        return data

    def _check_image_size(self, data: TaskStream) -> None:
        """Decoding a folder into large images takes long, so a task that cannot fit is refused first."""
        if isinstance(data, ImageFolder) and data.stated.size > _SMALL_IMAGE and not data.supervised_batch:
            shape, model = (
                (data.stated.channels, data.stated.size, data.stated.size),
                copy.deepcopy(self.settings["model"]),
            )
            fill_sizes(model, Dimensions(shape, data.train_size.ways or 1, None))
            with weights_to_follow(), WeightBudget():
                learner = build(model)
            check_memory(learner, data, "train", torch.zeros(1, *shape))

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
            self.stored["fewshot"]["run"] = asdict(replace(record, finished=True))
            with self.folder.locked():
                AtomicCheckpointIO().save_checkpoint(self.stored, self.folder.last)
        return True

    def _record(self, checkpoint: Checkpoint) -> RunRecord:
        if "run" not in checkpoint["fewshot"]:
            raise InputError(f"{self.folder.last} was not written by `fewshot fit`. Start from it with --init_from.")
        return RunRecord(**checkpoint["fewshot"]["run"])

    def train(self, make_trainer: MakeTrainer, make_stage: Callable[["Run"], Stage]) -> None:
        """Train to the end, or raise `Interrupted`.

        Args:
            make_trainer: Takes callbacks, and options to override.
            make_stage: Gives this run's pre-training stage, if it has one.
        """
        learner, record = self._learner()
        folder, first = self.folder, self.stored["global_step"] if self.stored else 0
        checkpointing = CheckpointCallback(
            folder, record, self.settings["checkpoint_seconds"], lambda: folder.write_config(self.settings)
        )
        trainer = self.trainer = make_trainer([checkpointing], **self._trainer_options(first))
        checkpointing.record.note_hardware(trainer)
        if self.settings["pretrain"] and not self.stored:
            self._start_from(make_stage(self), trainer, learner, checkpointing.record)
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

    def _trainer_options(self, step: int) -> dict[str, Any]:
        options = self.settings["trainer"]
        interval = options["val_check_interval"]
        if isinstance(interval, int):  # Counted here in optimiser steps, like max_steps.
            interval = min(interval, options["max_steps"]) * options["accumulate_grad_batches"]
        # `purge_step` hides what an earlier attempt logged after the checkpoint that this one starts from.
        logger = TensorBoardLogger(self.folder.tensorboard, "", "", default_hp_metric=False, purge_step=step + 1)
        return {
            "plugins": [AtomicCheckpointIO()],
            "precision": options["precision"],
            "logger": [logger],
            "val_check_interval": interval,
            "default_root_dir": self.folder.path,
            "enable_checkpointing": True,
        }

    def _start_from(self, stage: Stage, trainer: Trainer, learner: Learner, record: RunRecord) -> None:
        """What can be refused is, before the wait: a copy starts from the untrained stage, and is checked."""
        trial, untrained = copy.deepcopy(learner), build(stage.settings["model"])
        for layer in stored_norms(untrained.network).values():
            layer.get_buffer("running_var").fill_(2)  # As if they had been estimated.
        init_from(trial, {"state_dict": untrained.state_dict(), "fewshot": record_of(untrained), "global_step": 0})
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
            stopper._check_on_train_epoch_end = False  # Lightning takes an interval of 1 for 1.0, a whole epoch.
        data.setup("fit")
        learner.prepare(data, "fit")
        if not self.stored:
            refuse_idle(learner, data, self._chosen())
        if "val" in data.splits("fit"):
            seen = TrainingClasses.of(data, "val") if data.splitter else TrainingClasses()
            record.validated_on, record.validated_looks = seen.examples, seen.looks
            record.validation = data.tasks("val").fingerprint
        learner.check(data, "fit")

    def _chosen(self) -> list[str]:
        """The options that the user typed with another value than the preset's, or the default."""
        settings = self.settings
        network = settings["model"].get("init_args", {}).get("network") or {}
        classes = {"model": settings["model"], "data": settings["data"], "model.network": network}
        usual = flatten({key: with_defaults({"class_path": x.get("class_path")}) for key, x in classes.items()})
        usual |= flatten(presets.settings(settings["preset"])) if settings["preset"] in presets.names() else {}
        return [key for key, value in flatten(settings).items() if key in self.typed and value != usual.get(key)]
