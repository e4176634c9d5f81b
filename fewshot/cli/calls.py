"""`fewshot fit`, as a call in Python."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from datamodules import InputError
from fewshot import cli
from fewshot.checks.divergence import DivergedError
from fewshot.cli.sweeping import AllDivergedError
from fewshot.runs.signals import UNFINISHED
from fewshot.runs.sweep import Sweep


def fit(
    preset: str | None,
    run_dir: str | Path,
    changes: Mapping[str, Any] | None = None,
    *,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    jobs: int | None = None,
) -> Sweep:
    """Train a run or a sweep into a folder, or resume it, as `fewshot fit` does.

    The result's `best.score` is the best setting's mean validation score, and NaN if training diverged. After a signal,
    this saves and raises `KeyboardInterrupt`.

    Examples:
        >>> sweep = fewshot.fit("sinusoid-maml", "runs/maml", {"trainer.max_steps": 1000})  # doctest: +SKIP

    Args:
        preset: The settings to start from. With `None`, those of the run or the sweep in `run_dir`.
        run_dir: The run's folder, or the sweep's.
        changes: Other settings, by their dotted names: `{"model.lr": 0.01}`.
        sweep: Several values of some settings: `{"seed_everything": [0, 1, 2]}`. Each combination is a run.
            They replace any in `changes`.
        jobs: How many of those go at once. Above 1, a class of your own must be in a module that can be imported.
    """
    given = {name: x for name, x in {"preset": preset, "run_dir": run_dir}.items() if x is not None}
    values = {name: [value] for name, value in (given | dict(changes or {})).items()}
    for name, each in (sweep or {}).items():
        if isinstance(each, str) or not isinstance(each, Iterable) or not (listed := list(each)):
            raise InputError(f"The sweep needs a list of values for {name}.")
        values[name] = listed
    if jobs is not None and (Sweep(run_dir).exists() or any(len(each) > 1 for each in values.values())):
        values["jobs"] = [jobs]
    pairs = [(name, value) for name, each in values.items() for value in each]
    with suppress(DivergedError, AllDivergedError):
        if cli.run(["fit", *(word for name, value in pairs for word in (f"--{name}", _word(value)))]) == UNFINISHED:
            raise KeyboardInterrupt
    return Sweep(run_dir)


def _word(value: Any) -> str:
    if isinstance(value, type):
        return f"{value.__module__}.{value.__qualname__}"
    return str(value) if isinstance(value, str | PathLike) else json.dumps(value, default=lambda x: x.tolist())
