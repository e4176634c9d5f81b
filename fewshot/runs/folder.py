"""A run folder, and the rules for starting or resuming the run in it."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from datamodules import InputError
from datamodules.storage.files import atomic_write, remove_partial_files
from fewshot.recipes.building import check_stored, flatten, resolve, with_defaults
from fewshot.recipes.migrations import is_earlier_value, migrated

Config = dict[str, Any]

# These say where and how a run executes, not what it computes. The data is compared by its contents.
MAY_CHANGE = {
    *("run_dir", "preset", "trust", "checkpoint_seconds", "data.root", "data.download", "data.num_workers"),
    "data.max_environments",
    *("model.tasks_per_chunk", "model.compile"),
    *("trainer.accelerator", "trainer.devices", "trainer.num_nodes", "trainer.strategy"),
    *("trainer.enable_progress_bar", "trainer.enable_model_summary", "trainer.max_time"),
    *("trainer.log_every_n_steps", "pretrain_options"),
}
_SETTINGS = {"seed_everything", "trainer", "model", "data", "preset", "checkpoint_seconds", "init_from"}
_SETTINGS |= {"pretrain", "pretrain_steps", "pretrain_options"}
_HEADER = b"# The settings of this run. `fewshot fit` writes this file.\n"


class OtherRunError(InputError):
    """The folder holds a run with other settings."""


def names_lists(option: str, value: Any) -> bool:
    """Whether this is where a folder's lists of classes are. Like `data.root`, they are compared by what they give."""
    return option == "data.classes" and isinstance(value, str)


def differences(old: Config, new: Config) -> dict[str, tuple[Any, Any]]:
    """The (old, new) values of the settings that differ and matter. One that is absent counts as null."""
    old, new = flatten(with_defaults(old)), flatten(with_defaults(new))
    # Another release of Lightning has other options, and a stored run leaves out those that evaluation does not take.
    keys = {
        key for key in old.keys() | new.keys() if key.startswith(("model", "data")) or key in old.keys() & new.keys()
    }
    keys |= {key.rpartition(".")[0] for key in old.keys() ^ new.keys()} & (old.keys() | new.keys())
    # A subclass of the user's is not imported when its run is read, and so has not been migrated.
    keys -= {key for key in new.keys() - old.keys() if is_earlier_value(key.rpartition(".")[2], new[key])}
    return {key: (old.get(key), new.get(key)) for key in sorted(keys - MAY_CHANGE) if old.get(key) != new.get(key)}


def _import_paths(value: Any) -> list[str]:
    """Whatever a parser might import: it reads a bare string as a path wherever a class is expected."""
    if isinstance(value, dict | list):
        return [path for item in (value.values() if isinstance(value, dict) else value) for path in _import_paths(item)]
    return [value] if isinstance(value, str) and re.fullmatch(r"[^\W\d]\w*(\.\w+)+", value) else []


class RunFolder:
    """`config.yaml`, `checkpoints/`, `tensorboard/` and `results/`. Nothing in it refers to its own path."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config_file = self.path / "config.yaml"
        self.last = self.path / "checkpoints" / "last.ckpt"
        self.best = self.path / "checkpoints" / "best.ckpt"
        self.tensorboard = self.path / "tensorboard"
        self.results = self.path / "results"

    def read_config(self) -> Config:
        try:
            config = yaml.safe_load(self.config_file.read_bytes())
        except OSError as error:
            raise InputError(f"{self.path} is not a run folder: it has no readable config.yaml.") from error
        except yaml.YAMLError:
            config = None
        parts = ("model", "data", "trainer")
        if not isinstance(config, dict) or not all(isinstance(config.get(part), dict) for part in parts):
            raise InputError(f"{self.config_file} is damaged, or is not a run's. Use another --run_dir.")
        return migrated(config)

    def trusted_config(self, trust: Collection[str]) -> Config:
        """The settings, which may be untrusted, once they are known to name only known or trusted classes."""
        config = self.read_config()
        check_stored(config["model"], trust)
        check_stored(config["data"], trust)
        # Lightning's own callbacks, loggers and plugins are known.
        for path in _import_paths(config["trainer"]):
            if not re.fullmatch(
                r"lightning\.(pytorch|fabric)\.(callbacks|loggers|plugins|profilers|strategies)\.[\w.]*\b[A-Z]\w+", path
            ):
                resolve(path, trust)
        if config.keys() - _SETTINGS:
            raise InputError(f"{self.config_file} is damaged: a run has no setting {min(config.keys() - _SETTINGS)!r}.")
        return config

    def write_config(self, config: Config) -> None:
        self.last.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(self.config_file) as file:
            file.write(_HEADER)
            yaml.safe_dump(config, file, encoding="utf-8", allow_unicode=True, sort_keys=False)
        self.results.mkdir(exist_ok=True)

    def check_same_run(self, config: Config) -> None:
        """Refuse unless the folder is unused, or holds this run with no more steps than are asked for."""
        saved = any(self.path.glob("checkpoints/[!.]*"))
        if not (self.config_file.exists() and (self.last.exists() or self.best.exists())):
            self._check_unused(saved)
            return
        changed = differences(self.read_config(), config)
        changed = {key: pair for key, pair in changed.items() if not all(names_lists(key, x) for x in pair)}
        before, now = changed.get("trainer.max_steps", (0, 0))
        if now > before:
            del changed["trainer.max_steps"]
        if changed:
            lines = "".join(f"\n  {key}: {old} there, {new} here" for key, (old, new) in changed.items())
            raise OtherRunError(
                f"{self.path} holds a run with other settings:{lines}\n"
                f"Use another --run_dir, or replace that run with --overwrite. To resume it, give --run_dir alone."
            )
        if self.best.exists() and not self.last.exists():
            raise InputError(f"{self.last} is missing. Copy best.ckpt there to resume from it.")

    def clear(self) -> None:
        """Put the run's own files out of the way, in a folder that the user may delete."""
        with self.locked():
            kept = next(path for number in count(1) if not (path := self.path / f"replaced-{number}").exists())
            kept.mkdir()
            outputs = (path for path in self.results.glob("*") if path.name.startswith(("test", "validate")))
            for path in (self.config_file, self.last.parent, self.tensorboard, *outputs):
                if path.exists():
                    (kept / path.relative_to(self.path)).parent.mkdir(exist_ok=True)
                    path.rename(kept / path.relative_to(self.path))

    def _check_unused(self, saved: bool) -> None:
        """A start that failed before its first checkpoint has nothing to lose. Any other file here is the user's."""
        if saved:
            raise InputError(
                f"{self.path} holds checkpoints that are not a run's, or no config.yaml. Use another --run_dir."
            )
        started = self.last.parent.is_dir() and self.config_file.is_file()  # A copied config.yaml has the header too.
        ours = started and self.config_file.read_bytes().startswith(_HEADER)
        foreign = [*self.results.glob("test*"), *self.results.glob("validate*")]
        if not ours:
            foreign += self.path.glob("config.yaml")
        if foreign:
            raise InputError(f"{foreign[0]} is not a run's, and one here could write over it. Use another --run_dir.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Be the folder's only writer. The system releases the lock however the process ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            held = FileLock(self.path / ".lock", timeout=0).acquire()
        except Timeout:
            raise InputError(f"Another job is writing to {self.path}. Wait, or use another --run_dir.") from None
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. Use another --run_dir.") from error
        with held:
            remove_partial_files(self.path)
            remove_partial_files(self.last.parent)
            yield

    @contextmanager
    def in_turn(self, on_waiting: Callable[[], None]) -> Iterator[None]:
        """Wait until no other job is at work on this folder as its pre-training stage."""
        lock = FileLock(self.path / ".stage.lock")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            held = lock.acquire(timeout=0)
        except Timeout:
            on_waiting()
            held = lock.acquire(poll_interval=1)
        except OSError as error:
            raise InputError(f"Cannot write to {self.path}: {error.strerror}. Use another --run_dir.") from error
        with held:
            yield
