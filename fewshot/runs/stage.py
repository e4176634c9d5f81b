"""The settings and the folder of a pre-training stage: another preset's run, which several may share."""

import json
from collections.abc import Collection
from contextlib import suppress
from math import ceil
from pathlib import Path

from datamodules import EpisodicDataModule, InputError, Split, TaskStream
from datamodules.errors import require_at_least
from datamodules.storage.digests import digest_of
from fewshot import presets
from fewshot.recipes.building import assign, flatten
from fewshot.recipes.recording import constructor_parameters
from fewshot.records.checkpoint import read_record
from fewshot.runs.folder import MAY_CHANGE, Config, RunFolder, differences

_EXECUTION = ("accelerator", "precision", "deterministic", "benchmark", "enable_progress_bar", "max_time")
_HEAD = {"model.network.outputs", "model.network.head_std"}
# How episodes are drawn is each stage's own affair, apart from these.
_EPISODES = {f"data.{name}" for name in constructor_parameters(EpisodicDataModule)} - {"data.seed", "data.num_workers"}


def settle_stage(settings: Config, chosen: Collection[str], on_line: Collection[str], stored: Config | None) -> str:
    """Decide, in place, whether a run has a stage, how long it is and what it takes. Returns what the user should know.

    Args:
        settings: The run's.
        chosen: The options that the user has changed from the preset's, in a file or on the command line.
        on_line: All those on the command line, which outranks a file.
        stored: The run's settings so far, if it has begun.
    """
    name, asked = settings["pretrain"], "pretrain" in {*chosen, *on_line}
    if name and settings["init_from"] and "pretrain" in on_line:
        raise InputError("Give --init_from or --pretrain, and not both.")
    own = [part for part in ("model.network", "data") if part in chosen and not (asked or settings["pretrain_steps"])]
    if not name or own or settings["init_from"]:
        if "pretrain_steps" in on_line:
            raise InputError("--pretrain_steps would have no effect: this run has no --pretrain stage.")
        settings |= dict.fromkeys(("pretrain", "pretrain_steps", "pretrain_options"))
        if not name or settings["init_from"] or stored:
            return ""
        return (
            f"With another --{own[0]}, this run leaves out the preset's pre-training, and its schedule may be too "
            f"short. `--pretrain {name}` keeps it."
        )
    stage = flatten(presets.settings(name))
    if stage["data"] != settings["data"]["class_path"]:
        raise InputError(f"{name} trains on other data than this run. Fit it first, and give it as --init_from.")
    preset = flatten(presets.settings(settings["preset"])) if settings["preset"] in presets.names() else {}
    changed = {*chosen, *(set(on_line) - preset.keys()), *(settings["pretrain_options"] or ())}
    changed &= flatten(settings).keys()
    passed = {key for key in changed if key.startswith(("model.network", "data."))} - _EPISODES - _HEAD
    settings["pretrain_options"] = sorted(passed)
    return _settle_length(settings, stage["trainer.max_steps"], preset.get("trainer.max_steps"), stored)


def _settle_length(settings: Config, full: int, usual: int | None, stored: Config | None) -> str:
    if (given := settings["pretrain_steps"]) is not None:
        require_at_least(1, pretrain_steps=given)
        return ""
    share = min(1, settings["trainer"]["max_steps"] / usual) if usual else 1
    # A trial may be extended with the stage that it had, but not until it would pass for the preset's own run.
    steps = settings["pretrain_steps"] = (share < 1 and stored and stored.get("pretrain_steps")) or ceil(full * share)
    if steps >= full:
        return ""
    return f"This run is short, so its pre-training has {steps:,} steps. `--pretrain_steps {full}` is all."


def stage_settings(settings: Config) -> Config:
    """The stage's preset, with what the user chose of the network and the data, on one process of the same kind."""
    stage, given = presets.settings(settings["pretrain"]), flatten(settings)
    for key in [*settings["pretrain_options"], *(f"trainer.{name}" for name in _EXECUTION)]:
        assign(stage, key, {"class_path": given[key]} if key == "model.network" else given[key])
    if settings["trainer"]["limit_val_batches"] == 0 or settings["pretrain_steps"] < stage["trainer"]["max_steps"]:
        stage["trainer"]["limit_val_batches"] = 0
    stage["trainer"]["max_steps"] = settings["pretrain_steps"]
    return (
        stage
        | {key: settings[key] for key in ("seed_everything", "checkpoint_seconds")}
        | {"preset": given["pretrain"]}
    )


def stage_folder(beside: Path, settings: Config, data: TaskStream) -> RunFolder:
    """A run in `beside` that is named after the stage's preset and has its settings and data, or else a new place."""
    for folder in map(RunFolder, sorted(beside.glob(f"{settings['preset']}*"))):
        with suppress(InputError, KeyError):
            same = not differences(folder.read_config(), settings)
            if same and (run := read_record(folder.last).run) and run.is_of(data):
                return folder
    lasting = {key: value for key, value in flatten(settings).items() if key not in MAY_CHANGE}
    splits: list[Split] = ["train"] if settings["trainer"]["limit_val_batches"] == 0 else ["train", "val"]
    fingerprints = [data.tasks(split).fingerprint for split in splits]
    digest = digest_of(json.dumps([lasting, *fingerprints], sort_keys=True).encode())
    return RunFolder(beside / f"{settings['preset']}-{digest[:8]}")
