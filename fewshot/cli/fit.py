"""Meta-train a learner. Running the same command again resumes it."""

import shlex
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from lightning import Trainer, seed_everything
from lightning.pytorch.cli import LightningArgumentParser
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from datamodules import EpisodicDataModule, InputError
from datamodules.errors import require_at_least
from fewshot import presets
from fewshot.cli.parsing import Command, Parser
from fewshot.cli.sizing import fill_sizes
from fewshot.dashboard import Dashboard
from fewshot.learner import MetaLearner
from fewshot.recipes import build, describe
from fewshot.runs import provenance
from fewshot.runs.checkpoints import AtomicCheckpointIO, Checkpoint, find_checkpoint, read_checkpoint
from fewshot.runs.folder import Config, RunFolder, differences
from fewshot.runs.keeper import RunKeeper
from fewshot.runs.signals import UNFINISHED, Interrupted

_ARCHITECTURE = {"strided", "activation", "filters", "hidden", "name"}


class FitCommand(Command):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        add = parser.add_argument
        add("--preset", type=str | None, help="Settings to start from; see `fewshot presets`.")
        add("--run_dir", type=str | None, help="The run's folder. By default, runs/<preset>.")
        add("--init_from", type=str | None, help="A run whose network's weights this one starts from.")
        add("--checkpoint_seconds", type=float, default=60.0, help="The longest time between checkpoints.")


def main(command: str, options: Sequence[str]) -> int:
    early = Parser(command, add_help=False)
    early.add_argument("--preset")
    preset = early.parse_known_args(options)[0].preset
    if not options:
        raise InputError("Name a --preset, which `fewshot presets` lists, or a --config file.")
    cli = FitCommand(command, __doc__, presets.settings(preset) if preset else {}, options)
    settings = cli.settings
    folder = RunFolder(settings.pop("run_dir") or Path("runs", settings["preset"] or "run"))
    data = _resolve(settings)
    folder.check_same_run(settings)

    stored = read_checkpoint(folder.last) if folder.last.exists() else None
    record = stored["fewshot"]["run"] if stored else {}
    if record.get("finished") and record["max_steps"] == settings["trainer"]["max_steps"]:
        print(f"{folder.path} has already finished. A higher --trainer.max_steps extends it.")
        return 0

    seed_everything(settings["seed_everything"], verbose=False)
    learner = build(settings["model"])
    if not stored:
        record = _start(learner, data, settings)
    elif record["fingerprint"] != data.tasks("train").fingerprint:
        raise InputError(f"The training data differs from what {folder.path} began on. Use another --run_dir.")
    keeper = RunKeeper(folder, record, settings["checkpoint_seconds"], lambda: folder.write_config(settings))
    trainer = _trainer(cli, folder, keeper, stored["global_step"] if stored else 0)
    keeper.record["hardware"] = provenance.hardware(trainer)
    _check(trainer, learner, data, record)
    with folder.locked() if trainer.is_global_zero else nullcontext():
        # Again, now that no other job can be writing.
        folder.check_same_run(settings)
        if folder.last.exists() and not stored:
            raise InputError(f"Another job has just written to {folder.path}. Run the command again.")
        return _train(trainer, learner, data, keeper)


def _resolve(settings: Config) -> EpisodicDataModule:
    """Build the data, and settle in `settings` whatever depends on it or on the working folder."""
    if not (settings.get("data") and settings.get("model")):
        raise InputError("Name a --preset, or else both a --model and a --data class.")
    trainer, seed = settings["trainer"], settings["seed_everything"]
    if trainer["max_steps"] < 1 or trainer["limit_train_batches"] is not None or trainer["max_epochs"] == 0:
        raise InputError("Set a run's length with --trainer.max_steps, 1 or more: a stream of episodes has no epochs.")
    if isinstance(seed, bool) or not 0 <= seed < 2**32:
        raise InputError("Set --seed_everything to a number from 0 to 2³² − 1, so that the run can be repeated.")
    require_at_least(1, accumulate_grad_batches=trainer["accumulate_grad_batches"])
    require_at_least(0, gradient_clip_val=trainer["gradient_clip_val"])
    if trainer["val_check_interval"] == 0:
        raise InputError("val_check_interval cannot be 0. To turn validation off, set --trainer.limit_val_batches 0.")
    arguments = settings["data"].get("init_args", {})
    if isinstance(arguments.get("root"), str):
        arguments["root"] = str(Path(arguments["root"]).expanduser().absolute())
    data = build(settings["data"])
    fill_sizes(settings["model"], data.dimensions())
    return data


def _start(learner: MetaLearner, data: EpisodicDataModule, settings: Config) -> dict[str, Any]:
    """Prepare a new run's weights, and return the record of what it trains on."""
    trained_on = provenance.classes_of(data, "train")
    record: dict[str, Any] = {
        "fingerprint": data.tasks("train").fingerprint,
        "trained_on": trained_on,
        "pretraining": None,
    }
    if settings["init_from"]:
        source = read_checkpoint(find_checkpoint(settings["init_from"]))
        _copy_backbone(source, learner, settings["init_from"])
        run = source["fewshot"].get("run", {})
        for digest, names in run.get("trained_on", {}).items():
            trained_on[digest] = sorted({*names, *trained_on.get(digest, ())})
        method = str(source["fewshot"]["model"]["class_path"]).rpartition(".")[2]
        record["pretraining"] = {
            "method": method,
            "steps": source["global_step"],
            "seconds": run.get("seconds"),
        }
    return record


def _copy_backbone(checkpoint: Checkpoint, learner: MetaLearner, source: str) -> None:
    """Copy all of the network but its `head`, which belongs to the other run's tasks."""
    theirs = checkpoint["fewshot"]["model"]["init_args"].get("network")
    changed = differences({"network": theirs}, {"network": describe(learner)["init_args"].get("network")})
    # Shapes alone would not tell a pooled network from a strided one.
    faults = [f"{key} is {old} there" for key, (old, _) in changed.items() if key.split(".")[-1] in _ARCHITECTURE]
    own = {name: x for name, x in learner.network.state_dict().items() if not name.startswith("head.")}
    stored = {name: checkpoint["state_dict"].get(f"network.{name}") for name in own}
    faults += [f"{name} has another shape" for name, x in stored.items() if x is None or x.shape != own[name].shape]
    if faults:
        raise InputError(f"The network in {source} differs from this one: {faults[0]}. Set --model.network to match.")
    learner.network.load_state_dict(stored, strict=False)


def _trainer(cli: Command, folder: RunFolder, keeper: RunKeeper, step: int) -> Trainer:
    options = cli.settings["trainer"]
    interval = options["val_check_interval"]
    if isinstance(interval, int):  # Counted here in optimiser steps, like max_steps.
        interval = min(interval, options["max_steps"]) * options["accumulate_grad_batches"]
    # `purge_step` hides what an earlier attempt logged after the checkpoint that this one starts from.
    logger = TensorBoardLogger(folder.tensorboard, "", "", default_hp_metric=False, purge_step=step + 1)
    shown = {key: cli.settings[key] for key in ("preset", "seed_everything", "model", "data")}
    return cli.build_trainer(
        [Dashboard(shown | {"max_steps": options["max_steps"]}), keeper],
        plugins=[AtomicCheckpointIO()],
        logger=[logger],
        val_check_interval=interval,
        default_root_dir=folder.path,
        enable_checkpointing=True,
    )


def _check(trainer: Trainer, learner: MetaLearner, data: EpisodicDataModule, record: dict[str, Any]) -> None:
    """Find bad input in this one process, before a folder is made or other processes start."""
    data.trainer = learner.trainer = trainer
    data.setup("fit")
    learner.setup("fit")
    learner.check(data, "fit")
    if "val" in data.splits("fit"):
        provenance.refuse_seen_classes(record["trained_on"], data, "val")


def _train(trainer: Trainer, learner: MetaLearner, data: EpisodicDataModule, keeper: RunKeeper) -> int:
    folder = keeper.folder
    try:
        trainer.fit(learner, data, ckpt_path=folder.last if folder.last.exists() else None)
        if not keeper.record["finished"]:
            raise Interrupted(f"Stopped and saved at step {trainer.global_step}. The same command resumes the run.")
    except MisconfigurationException as error:
        raise InputError(f"The Trainer's settings are wrong: {error}") from error
    except (Interrupted, SIGTERMException) as stop:
        if trainer.is_global_zero:
            print(str(stop) or "Stopped before the first step.", file=sys.stderr)
        # Lightning's launcher kills a node's first process if one of its children fails.
        return UNFINISHED if trainer.local_rank == 0 else 0
    if trainer.is_global_zero:
        print(f"Finished at step {trainer.global_step}. Next:")
        print(f"  fewshot test --run_dir {shlex.quote(str(folder.path))}")
        print(f"  tensorboard --logdir {shlex.quote(str(folder.path))}")
    return 0
