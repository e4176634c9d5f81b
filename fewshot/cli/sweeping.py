"""Fitting or scoring all the runs of a sweep."""

import os
import shlex
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from datamodules import InputError
from datamodules.errors import require_at_least
from fewshot.cli.repeats import without
from fewshot.cli.workers import Outcome, Workers
from fewshot.recipes.building import flatten
from fewshot.runs.folder import Config, RunFolder
from fewshot.runs.options import refuse
from fewshot.runs.outputs import TERMINATED
from fewshot.runs.signals import UNFINISHED
from fewshot.runs.sweep import Sweep

SOME_DIVERGED = 1


def jobs_of(given: int | None, is_sweep: bool) -> int | None:
    if given is not None and not is_sweep:
        refuse("jobs", "it is for the runs of a sweep")
    require_at_least(1, jobs=given)
    return given


def fit_sweep(
    sweep: Sweep, lines: Mapping[str, list[str]], jobs: int | None, settle: Callable[[list[str]], Config | None]
) -> int:
    """Fit a run for each named line of options, and return the exit status.

    Args:
        settle: Refuses a line if it can, and otherwise gives the settings of a run that has not begun.
    """
    if RunFolder(sweep.path).config_file.exists():
        raise InputError(
            f"{sweep.path} holds a single run, and a sweep needs a folder of its own. Use another --run_dir."
        )
    if int(os.environ.get("WORLD_SIZE") or os.environ.get("SLURM_STEP_NUM_TASKS") or 1) > 1:
        raise InputError("A sweep starts its own processes. Launch it as one task, or make its runs a job array.")
    with Workers(len(lines), jobs, _accelerator(next(iter(lines.values())))) as workers:
        with warnings.catch_warnings(action="ignore"):  # Each run gives its own.
            settled = {name: settle([*line, "--run_dir", str(sweep.path / name)]) for name, line in lines.items()}
        # An earlier command that swept other options may have begun a run under another name.
        names = {name: (settings and sweep.name_of(settings)) or name for name, settings in settled.items()}
        lines = {names[name]: [*line, "--run_dir", str(sweep.path / names[name])] for name, line in lines.items()}
        sweep.note(lines)
        for name, settings in settled.items():
            if settings and names[name] == name:  # So that --run_dir alone can start it.
                RunFolder(sweep.path / name).write_config(settings)

        def ended(name: str, outcome: Outcome) -> None:
            sweep.note([name], diverged=outcome == "diverged")

        outcomes = workers.run({name: ["fit", *line] for name, line in lines.items()}, ended)
    where = shlex.quote(str(sweep.path))
    if "stopped" in outcomes.values():
        print(
            f"Stopped and saved. The same command, or `fewshot fit --run_dir {where}`, resumes the sweep.",
            file=sys.stderr,
        )
        return UNFINISHED
    print(summary(sweep))
    _require_no_failure(outcomes)
    if set(outcomes.values()) == {"diverged"}:
        raise AllDivergedError(f"Every run of {sweep.path} diverged. Lower --model.lr or --model.inner_lr.")
    trust = trust_options([RunFolder(run).read_config() for run in sweep.runs])
    print(f"Next:\n  fewshot test --run_dir {where}{trust}\n  fewshot compare {where}\n  tensorboard --logdir {where}")
    return SOME_DIVERGED if "diverged" in outcomes.values() else 0


class AllDivergedError(InputError):
    """No run of a sweep is of any use."""


def evaluate_sweep(command: str, sweep: Sweep, options: Sequence[str], jobs: int | None, output: str | None) -> int:
    """Score each finished run, and return the exit status."""
    runs = [run for setting in sweep.settings for run in setting.runs]
    if not runs:
        raise InputError(f"No run of {sweep.path} has finished. Resume it with `fewshot fit --run_dir {sweep.path}`.")
    shared, lines = without(without(options, "--run_dir"), "--output"), {}
    for run in runs:
        own = ["--output", str(Path(output).with_stem(f"{Path(output).stem}-{run.name}"))] if output else []
        lines[run.name] = [command, *shared, "--run_dir", str(run), *own]
    with Workers(len(lines), jobs, _accelerator(shared)) as workers:
        outcomes = workers.run(lines, lambda *_: None)
    if "stopped" in outcomes.values():
        return TERMINATED
    _require_no_failure(outcomes)
    print(f"Next:\n  fewshot compare {shlex.quote(str(sweep.path))}" if command == "test" else summary(sweep))
    return 0


def trust_options(configs: Sequence[Config]) -> str:
    """The `--trust` options without which these runs cannot be tested."""
    paths = (
        str(flatten(config).get(key))
        for config in configs
        for key in ("model", "model.network", "model.objective", "data")
    )
    own = {x.rpartition(".")[0] for x in paths if "." in x and not x.startswith(("fewshot.", "datamodules.", "torch"))}
    return "".join(f" --trust {module}" for module in sorted(own))


def summary(sweep: Sweep) -> str:
    """Each setting's validation score, and which is chosen."""
    lines = []
    for choice in sweep.choices():
        for setting in choice.settings:
            parts = [f"{len(setting.runs)} seed(s)"]
            if setting.diverged:
                parts.append(f"{len(setting.diverged)} diverged")
            elif setting.scores:
                parts.append(f"validation {setting.metric} {setting.score:.4g}")
            if len(choice.settings) > 1 and setting is choice.best:
                parts.append("chosen")
            lines.append(f"{choice.method}{f' ({setting})' if setting.values else ''}: {', '.join(parts)}")
    if waiting := sweep.unfinished():
        lines.append(f"Unfinished: {', '.join(run.name for run in waiting)}")
    return "\n".join(lines)


def _accelerator(options: Sequence[str]) -> str:
    name = "--trainer.accelerator"
    return options[options.index(name) + 1] if name in options[:-1] else "auto"


def _require_no_failure(outcomes: Mapping[str, Outcome]) -> None:
    if failed := [name for name, outcome in outcomes.items() if outcome == "failed"]:
        raise InputError(f"{len(failed)} run(s) failed, for the reasons above: {', '.join(failed)}.")
