"""Finding the results that a run folder stands for."""

import re
from collections.abc import Callable
from pathlib import Path

from datamodules import InputError
from fewshot.records.checkpoint import CheckpointRecord, read_checkpoint
from fewshot.reports.results import Result, file_hash
from fewshot.runs.loading import find_checkpoint
from fewshot.runs.sweep import Sweep

# After an edit to the data, the run's own protocol is written under the new fingerprint.
_OWN = re.compile("test(-[0-9a-f]{8})?")
_SWEPT = "model", "data.ways", "data.shots", "data.sampling", "data.query_imbalance"


def results_of(path: Path, say: Callable[[str], None]) -> dict[Path, Result]:
    """A result file, or a run's latest test with those that differ from it only in method or episode shape.

    The first is under the run's own protocol, if there is one, and goes by the run's own path.
    """
    if path.is_file():
        return {path: Result.read(path)}
    found = sorted(path.glob("results/test*.json"), key=lambda file: -file.stat().st_mtime_ns)
    if not found:
        whole = path.parent if Sweep(path.parent).exists() else path
        raise InputError(f"{path} has no test result. Run `fewshot test --run_dir {whole}` first.")
    results = {file: Result.read(file) for file in found}
    first = next((file for file in found if _OWN.fullmatch(file.stem)), found[0])
    if not _is_current(results[first], path):
        raise InputError(f"{path} has trained on since its test. Run `fewshot test --run_dir {path}` again.")
    alike = [file for file in found if _setting(results[file]) == _setting(results[first])]
    if len(alike) < len(found) and not _OWN.fullmatch(first.stem):
        raise InputError(f"{path} has several kinds of test result. Name the files: {', '.join(map(str, found))}")
    others = [file for file in sorted(alike) if file != first and _is_current(results[file], path)]
    if left := sorted(file.name for file in {*found} - {first, *others}):
        say(f"Left out of {path}, as under other settings or of earlier weights: {', '.join(left)}")
    return {path: results[first]} | {file: results[file] for file in others}


def results_of_sweep(
    sweep: Sweep, every_setting: bool, say: Callable[[str], None], note: Callable[[str], None]
) -> dict[Path, Result]:
    """Those of each method's chosen setting, or of all. `note` takes what a table's caption must say of them."""
    found: dict[Path, Result] = {}
    for choice in sweep.choices():
        shown = choice.settings if every_setting or not choice.best else [choice.best]
        if len(choice.settings) > 1 and choice.best:
            note(f"{choice}")
        for setting in shown:
            if setting.diverged:
                note(f"{len(setting.diverged)} run(s) of {choice.method} diverged, and are left out: {setting}.")
            for run in setting.runs:
                found |= results_of(run, say)
    if not found:
        raise InputError(f"No run of {sweep.path} has finished. Resume it with `fewshot fit --run_dir {sweep.path}`.")
    if waiting := sweep.unfinished():
        note(f"{len(waiting)} run(s) of the sweep are unfinished, and are left out.")
    return found


def _setting(result: Result) -> object:
    """All about a test but its method and its episodes' shape."""
    changes = {option: value for option, value in result.changes.items() if option not in _SWEPT}
    return changes, result.checkpoint.choice, result.data.fingerprint


def _is_current(result: Result, run: Path) -> bool:
    return not (run / "checkpoints").is_dir() or _is_of(result, find_checkpoint(run, result.checkpoint.choice))


def _is_of(result: Result, path: Path) -> bool:
    """Whether a checkpoint is the one that was scored, or that one saved again."""
    if file_hash(path) == result.checkpoint.sha256:
        return True
    stored = read_checkpoint(path)
    history = run.validations if (run := CheckpointRecord.of(stored).run) else []
    same_run = bool(history) and history == result.training.validations[: len(history)]
    return same_run and stored["global_step"] == result.checkpoint.step
