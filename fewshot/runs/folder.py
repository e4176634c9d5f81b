"""A run folder, and the rules for starting or resuming the run in it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from datamodules import InputError
from datamodules.files import atomic_write, remove_partial_files

Config = dict[str, Any]

# These say where and how a run executes, not what it computes. The data is compared by its contents.
MAY_CHANGE = {
    *("run_dir", "preset", "trust", "checkpoint_seconds", "data.root", "data.download", "data.num_workers"),
    *("trainer.accelerator", "trainer.devices", "trainer.num_nodes", "trainer.strategy"),
    *("trainer.enable_progress_bar", "trainer.enable_model_summary", "trainer.max_time"),
}


def flatten(config: Any, prefix: str = "") -> Config:
    """Settings under the dotted names that the command line uses."""
    if not isinstance(config, dict):
        return {prefix: config}
    flat: Config = {}
    for key, value in config.items():
        flat |= flatten(value, prefix if key in ("init_args", "class_path") else f"{prefix}.{key}".lstrip("."))
    return flat


def differences(old: Config, new: Config) -> dict[str, tuple[Any, Any]]:
    """The (old, new) values of the settings that differ and matter. A setting on one side only is ignored."""
    old, new = flatten(old), flatten(new)
    # Only a section that is null on one side, or a release with other options, leaves a key unmatched.
    sections = {key.rpartition(".")[0] for key in old.keys() ^ new.keys()}
    keys = (old.keys() & new.keys()) | (sections & (old.keys() | new.keys()))
    return {key: (old.get(key), new.get(key)) for key in sorted(keys - MAY_CHANGE) if old.get(key) != new.get(key)}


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
        return config

    def write_config(self, config: Config) -> None:
        with atomic_write(self.config_file) as file:
            yaml.safe_dump(config, file, encoding="utf-8", allow_unicode=True, sort_keys=False)

    def check_same_run(self, config: Config) -> None:
        """Refuse unless the folder is unused, or holds this run with no more steps than are asked for."""
        saved = any(self.path.glob("checkpoints/[!.]*"))
        if not self.config_file.exists():
            if saved:
                raise InputError(f"{self.path} holds checkpoints but no config.yaml. Use another --run_dir.")
            return
        changed = differences(self.read_config(), config)
        before, now = changed.get("trainer.max_steps", (0, 0))
        if now > before:
            del changed["trainer.max_steps"]
        if changed and saved:  # A start that failed before its first checkpoint has nothing to lose.
            lines = "".join(f"\n  {key}: {old} there, {new} here" for key, (old, new) in changed.items())
            raise InputError(
                f"{self.path} holds a run with other settings:{lines}\n"
                f"Use another --run_dir or, to resume that run, give --config {self.config_file} and --run_dir alone."
            )
        if self.best.exists() and not self.last.exists():
            raise InputError(f"{self.last} is missing. Copy best.ckpt there to resume from it.")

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
