"""A run's pre-training stage: another preset's run, which it starts from and may share with others."""

import json
from collections.abc import Collection
from contextlib import suppress
from math import ceil
from pathlib import Path

from datamodules import EpisodicDataModule, InputError
from datamodules.storage.digests import digest_of
from fewshot import presets
from fewshot.recipes.building import assign, flatten
from fewshot.recipes.recording import constructor_parameters
from fewshot.runs.folder import MAY_CHANGE, Config, RunFolder, differences
from fewshot.training.checkpoints import read_checkpoint

_EXECUTION = ("accelerator", "precision", "deterministic", "benchmark", "enable_progress_bar", "max_time")
_HEAD = {"model.network.outputs", "model.network.head_std"}
# How episodes are drawn is each stage's own affair, apart from these.
_EPISODES = {f"data.{name}" for name in constructor_parameters(EpisodicDataModule)} - {"data.seed", "data.num_workers"}


def settle_stage(settings: Config, chosen: Collection[str]) -> str | None:
    """Decide, in place, whether a new run has a stage and of how many steps. Returns what the user should know.

    `chosen` has the options that the user has changed from the preset's.
    """
    name, steps = settings["pretrain"], settings["pretrain_steps"]
    if name and settings["init_from"] and "pretrain" in chosen:
        raise InputError("Give --init_from or --pretrain, and not both.")
    own = [part for part in ("model.network", "data") if part in chosen and "pretrain" not in chosen]
    if not name or own or settings["init_from"]:
        if "pretrain_steps" in chosen:
            raise InputError("--pretrain_steps would have no effect: this run has no --pretrain stage.")
        settings["pretrain"] = None
        if name and not settings["init_from"]:
            return (
                f"With another --{own[0]}, this run leaves out the preset's pre-training, and its schedule may be "
                f"too short. `--pretrain {name}` keeps it."
            )
        return None
    stage = flatten(presets.settings(name))
    if stage["data"] != settings["data"]["class_path"]:
        raise InputError(
            f"{name} trains on other data than this run. Fit it first, and start from it with --init_from."
        )
    if steps is not None:
        if steps < 1:
            raise InputError("--pretrain_steps must be at least 1. For no stage, give --pretrain null.")
        return None
    full, length = stage["trainer.max_steps"], settings["trainer"]["max_steps"]
    usual = presets.settings(settings["preset"])["trainer"]["max_steps"] if settings["preset"] else length
    settings["pretrain_steps"] = min(full, ceil(full * length / usual))
    return f"Pre-training is shortened as this run is. `--pretrain_steps {full}` keeps it whole." * (length < usual)


def stage_settings(settings: Config, chosen: Collection[str]) -> Config:
    """The stage's preset, with what the user chose of the network and the data, on one process of the same kind."""
    stage, given = presets.settings(settings["pretrain"]), flatten(settings)
    if "model.network" in chosen:
        assign(stage, "model.network", {"class_path": given["model.network"]})
    passed = {key for key in chosen if key.startswith(("model.network.", "data."))} - _EPISODES - _HEAD
    for key in passed | {f"trainer.{name}" for name in _EXECUTION}:
        assign(stage, key, given[key])
    if settings["trainer"]["limit_val_batches"] == 0 or settings["pretrain_steps"] < stage["trainer"]["max_steps"]:
        stage["trainer"]["limit_val_batches"] = 0
    stage["trainer"]["max_steps"] = settings["pretrain_steps"]
    return stage | {key: settings[key] for key in ("seed_everything", "checkpoint_seconds")}


def stage_folder(beside: Path, settings: Config, fingerprint: str) -> RunFolder:
    """A run in `beside` that is named after the stage's preset and has its settings and data, or else a new place."""
    for folder in map(RunFolder, sorted(beside.glob(f"{settings['preset']}*"))):
        with suppress(InputError, KeyError):
            same = not differences(folder.read_config(), settings)
            if same and read_checkpoint(folder.last)["fewshot"]["run"]["fingerprint"] == fingerprint:
                return folder
    lasting = {key: value for key, value in flatten(settings).items() if key not in MAY_CHANGE}
    digest = digest_of(json.dumps([lasting, fingerprint], sort_keys=True).encode())
    return RunFolder(beside / f"{settings['preset']}-{digest[:8]}")
