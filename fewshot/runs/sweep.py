"""A sweep: a folder of ordinary runs, among whose settings the validation episodes choose."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml
from filelock import FileLock

from datamodules import InputError
from datamodules.storage.files import atomic_write
from fewshot.recipes.building import flatten
from fewshot.records.checkpoint import RunRecord, read_record
from fewshot.runs.folder import MAY_CHANGE, Config, RunFolder, differences

# Any other option of the data may change the validation episodes, whose scores could then not be compared.
_TRAINING_DATA = {"train_ways", "train_shots", "train_queries", "tasks_per_step", "supervised_batch", "epochs"}
_TRAINING_DATA |= {"augment", "crop_size", "crop_shares", "num_workers", "download"}
_NO_SETTING = MAY_CHANGE - {"preset", "data.root"} | {"seed_everything", "data.seed"}


@dataclass
class Setting:
    """The seeds of one setting.

    Attributes:
        values: The options in which it differs from its method's other settings.
        runs: The folders of those that have finished.
        diverged: Those of the seeds that diverged.
        scores: Each finished run's best validation score.
        metric: The name of that score.
        maximised: Whether higher is better.
    """

    values: dict[str, Any]
    runs: list[Path] = field(default_factory=list)
    diverged: list[Path] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    metric: str = ""
    maximised: bool = False

    @property
    def score(self) -> float:
        """The mean validation score. It is NaN if a seed diverged, since the others' would flatter the setting."""
        return fmean(self.scores) if self.scores and not self.diverged else math.nan

    def __str__(self) -> str:
        return ", ".join(f"{key.rpartition('.')[2]}={value}" for key, value in self.values.items()) or "its one setting"


@dataclass
class Choice:
    """The settings of one method that were validated on the same episodes."""

    method: str
    settings: list[Setting]

    @property
    def best(self) -> Setting | None:
        scored = [setting for setting in self.settings if math.isfinite(setting.score)]
        return min(scored, key=lambda setting: -setting.score if setting.maximised else setting.score, default=None)

    def __str__(self) -> str:
        return f"For {self.method}, validation episodes chose {self.best} among {len(self.settings)} settings."


class Sweep:
    """The runs that `sweep.yaml` lists in a folder. An ordinary run's folder counts as a sweep of that one run."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.file = self.path / "sweep.yaml"

    def exists(self) -> bool:
        return self.file.is_file()

    def _states(self) -> dict[str, str]:
        """For each run's name, `diverged` or nothing."""
        if not self.exists():
            return {}
        try:
            states = dict(yaml.safe_load(self.file.read_bytes())["runs"])
            if any(Path(name).name != name or name in ("", "..") for name in states):
                raise ValueError("a run lies outside")
        except (yaml.YAMLError, LookupError, TypeError, ValueError) as error:
            raise InputError(f"{self.file} is damaged, or is not a sweep's. Use another --run_dir.") from error
        return states

    def note(self, names: Iterable[str], diverged: bool = False) -> None:
        """List these runs."""
        self.path.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path / ".sweep.lock"):
            states = self._states() | dict.fromkeys(names, "diverged" if diverged else "")
            with atomic_write(self.file) as file:
                yaml.safe_dump({"runs": states}, file, encoding="utf-8", allow_unicode=True, sort_keys=False)

    @property
    def runs(self) -> list[Path]:
        """Those that are still there, so that deleting a run's folder takes it out of the sweep."""
        folders = [self.path / name for name in self._states()] if self.exists() else [self.path]
        return [folder for folder in folders if RunFolder(folder).config_file.is_file()]

    def name_of(self, settings: Config) -> str | None:
        """That of the run which has these settings already."""
        for run in self.runs if self.exists() else ():
            stored = RunFolder(run).read_config()
            place = [flatten(config).get(key) for key in ("preset", "data.root") for config in (stored, settings)]
            if place[::2] == place[1::2] and not differences(stored, settings):
                return run.name
        return None

    def has_diverged(self, run: Path) -> bool:
        return bool(self._states().get(run.name)) or bool((record := _record(run)) and record.diverged)

    def unfinished(self) -> list[Path]:
        ended = {run for setting in self.settings for run in (*setting.runs, *setting.diverged)}
        return [run for run in self.runs if run not in ended]

    def choices(self) -> list[Choice]:
        """One for each method, and for each kind of validation episode that it has."""
        groups: dict[str, list[tuple[Path, dict[str, Any]]]] = defaultdict(list)
        for run in self.runs:
            config = {key: x for key, x in flatten(RunFolder(run).read_config()).items() if key not in _NO_SETTING}
            data = {key: x for key, x in config.items() if key.startswith("data") and key[5:] not in _TRAINING_DATA}
            method = [config.get(key) for key in ("preset", "model", "model.monitor", "model.objective")]
            transductive = config.get("model.normalisation") == "transductive"
            groups[json.dumps([method, transductive, data], sort_keys=True)].append((run, config))
        configs = [config for members in groups.values() for _, config in members]
        return [self._choice(members, configs) for members in groups.values()]

    def _choice(self, members: list[tuple[Path, dict[str, Any]]], configs: list[dict[str, Any]]) -> Choice:
        first, settings = members[0][1], dict[str, Setting]()
        kin = [config for config in configs if all(config.get(key) == first.get(key) for key in ("preset", "model"))]
        keys = dict.fromkeys(key for config in kin for key in config)
        varying = [key for key in keys if any(config.get(key) != first.get(key) for config in kin)]
        for run, config in members:
            values = {key: config.get(key) for key in varying}
            setting = settings.setdefault(json.dumps(values), Setting(values))
            if self.has_diverged(run):
                setting.diverged.append(run)
            elif (record := _record(run)) and record.finished:
                setting.runs.append(run)
                if record.monitor:
                    setting.metric, setting.maximised = record.monitor, record.direction == "max"
                    scores = (entry[record.monitor] for entry in record.validations)
                    setting.scores.append((max if setting.maximised else min)(filter(math.isfinite, scores)))
        return Choice(first["model"].rpartition(".")[2], list(settings.values()))

    @property
    def settings(self) -> list[Setting]:
        return [setting for choice in self.choices() for setting in choice.settings]

    @property
    def best(self) -> Setting:
        """The setting that validated best, in a sweep of one method. If none has a score, this one's is NaN."""
        if len(choices := self.choices()) != 1:
            raise InputError(f"{self.path} holds {len(choices)} methods or protocols. Each of `choices()` has a best.")
        return choices[0].best or choices[0].settings[0]


def _record(run: Path) -> RunRecord | None:
    last = RunFolder(run).last
    return read_record(last).run if last.exists() else None
