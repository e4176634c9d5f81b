"""Every option acts, or is refused by name."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

from lightning import Trainer

from datamodules import InputError, TaskStream
from datamodules.errors import require_at_least, require_at_most
from fewshot.learners.learner import Learner
from fewshot.recipes.building import flatten
from fewshot.runs.folder import Config

MAX_ACCUMULATION = 10_000
TRAINER_DEFAULTS = {"devices": 1, "num_sanity_val_steps": 0, "enable_model_summary": False}

# Lightning's options that do something here. Any other, or a later release's, must stay at its default.
IN_EVALUATION = {
    *("accelerator", "strategy", "devices", "num_nodes", "precision", "callbacks", "plugins", "profiler"),
    *("enable_progress_bar", "deterministic", "benchmark", "detect_anomaly"),
}
IN_TRAINING = IN_EVALUATION | {
    *("max_steps", "max_time", "val_check_interval", "num_sanity_val_steps", "logger", "log_every_n_steps"),
    *("enable_model_summary", "accumulate_grad_batches", "gradient_clip_val"),
}
_NO_EPOCHS = "a stream of episodes has no epochs. Set --trainer.max_steps and --trainer.val_check_interval"
_REASONS = {
    **dict.fromkeys(("max_epochs", "min_epochs", "limit_train_batches", "check_val_every_n_epoch"), _NO_EPOCHS),
    "limit_val_batches": "only 0, which turns validation off in `fit`, is taken. Set --data.val_episodes",
    "limit_test_batches": "set the length of a test with --data.test_episodes",
    "fast_dev_run": "for a short trial, set --trainer.max_steps",
    "gradient_clip_algorithm": "it needs --trainer.gradient_clip_val, in `fit`",
    "min_steps": "it needs a callback that stops `fit` early",
    "default_root_dir": "a run is kept in --run_dir",
    "sync_batchnorm": "each task has its own statistics",
    "enable_checkpointing": "a run always keeps its checkpoints",
}
_COUNTING_EPOCHS = ("GradientAccumulationScheduler", "StochasticWeightAveraging")


def refuse(option: str, reason: str) -> None:
    raise InputError(f"--{option} would have no effect: {reason}.")


def check_trainer_options(options: Config, training: bool, stored: Mapping[str, Any]) -> None:
    """`stored` holds the options of a run that is being resumed, which stand."""
    acting = set(IN_TRAINING if training else IN_EVALUATION)
    if training:
        conditions = {
            "limit_val_batches": options["limit_val_batches"] == 0,
            "gradient_clip_algorithm": options["gradient_clip_val"],
            "min_steps": options["callbacks"],
            "enable_checkpointing": options["enable_checkpointing"],
        }
        acting |= {name for name, holds in conditions.items() if holds}
        _check_training_values(options)
    defaults = {name: p.default for name, p in inspect.signature(Trainer).parameters.items()} | TRAINER_DEFAULTS
    for name, value in options.items():
        if name not in acting and value != defaults.get(name) and value != stored.get(name, defaults.get(name)):
            unused = "a run does not use it" if training else "an evaluation does not use it"
            refuse(f"trainer.{name}", _REASONS.get(name, unused))
    callbacks = str(options["callbacks"])
    for name in _COUNTING_EPOCHS:
        if name in callbacks and callbacks != str(stored.get("callbacks")):
            reason = f"{name} counts epochs, which a run has none of. Use it with a Trainer of your own"
            refuse("trainer.callbacks", reason)


def _check_training_values(options: Config) -> None:
    if options["max_steps"] < 1:
        raise InputError("Set a run's length with --trainer.max_steps, 1 or more: a stream of episodes has no epochs.")
    require_at_least(1, accumulate_grad_batches=options["accumulate_grad_batches"])
    require_at_most(MAX_ACCUMULATION, accumulate_grad_batches=options["accumulate_grad_batches"])
    require_at_least(0, gradient_clip_val=options["gradient_clip_val"], log_every_n_steps=options["log_every_n_steps"])
    interval = options["val_check_interval"]
    if not (interval is None or (isinstance(interval, int | float) and interval > 0)):
        raise InputError(
            f"val_check_interval is a number of steps, and cannot be {interval}. To turn validation off, set "
            "--trainer.limit_val_batches 0."
        )


def refuse_idle(learner: Learner, data: TaskStream, chosen: Collection[str]) -> None:
    """Refuse any option that the user has chosen, and that the learner, its network or the data declares idle."""
    owners = {"model": learner, "model.network": learner.network, "data": data}
    idle = flatten({prefix: getattr(owner, "idle_options", dict)() for prefix, owner in owners.items()})
    if refused := idle.keys() & set(chosen):
        refuse(min(refused), idle[min(refused)])
