"""A ranking of results as a table and as a figure."""

import re
from pathlib import Path

from matplotlib.figure import Figure

from datamodules import InputError
from fewshot.reports.comparison import Entry
from fewshot.reports.results import Result, file_hash, in_percent, read_result
from fewshot.runs.checkpoints import find_checkpoint
from fewshot.training.checkpoints import read_checkpoint
from fewshot.training.scores import interval


def result_of(path: Path) -> Result:
    """A result file, or a run's latest test under its own protocol or, failing that, its only other one."""
    if path.is_file():
        return read_result(path)
    found = sorted(path.glob("results/test*.json"))
    # After an edit to the data, the run's own protocol is written under the new fingerprint.
    if own := [file for file in found if re.fullmatch("test(-[0-9a-f]{8})?", file.stem)]:
        found = [max(own, key=lambda file: file.stat().st_mtime_ns)]
    if not found:
        raise InputError(f"{path} has no test result. Run `fewshot test --run_dir {path}` first.")
    if len(found) > 1:
        raise InputError(f"{path} has several test results. Name one: {', '.join(map(str, found))}")
    result = read_result(found[0])
    if (path / "checkpoints").is_dir() and not _is_of(result, find_checkpoint(path, result["checkpoint"]["choice"])):
        raise InputError(f"{path} has trained on since its test. Run `fewshot test --run_dir {path}` again.")
    return result


def _is_of(result: Result, path: Path) -> bool:
    """Whether a checkpoint is the one that was scored, or that one saved again."""
    if file_hash(path) == result["checkpoint"]["sha256"]:
        return True
    stored = read_checkpoint(path)
    history = stored["fewshot"].get("run", {}).get("validations")
    same_run = bool(history) and history == result["training"]["validations"][: len(history)]
    return same_run and stored["global_step"] == result["checkpoint"]["step"]


def title_of(first: Result, entries: list[Entry]) -> str:
    ways = f"{first['ways']}-way " if first["ways"] else ""
    return (
        f"{first['data']['name']}, {ways}{first['shots']}-shot, "
        f"{'transductive' if first['transductive'] else 'inductive'}: "
        f"95% intervals over {entries[0].scores.shape[1]} shared {first['split']} episodes"
    )


def _others(entry: Entry) -> list[str]:
    return [name for name in entry.tables if name != entry.metric]


def cells(first: Result, entries: list[Entry]) -> tuple[list[str], list[list[str]]]:
    """The header and the rows, for people."""

    def number(value: float, metric: str) -> str:
        return f"{100 * value:.2f}" if in_percent(first, metric) else f"{value:.4g}"

    def shown(value: dict[str, float] | None, metric: str) -> str:
        return f"{number(value['mean'], metric)} ± {number(value['ci95'], metric)}" if value else ""

    def heading(metric: str) -> str:
        return {"loss": "Loss", "accuracy": "Accuracy"}.get(metric, metric) + " (%)" * in_percent(first, metric)

    header = ["Runs", "Method", "Seeds", heading(entries[0].metric), "SD over seeds", "Paired difference from the best"]
    rows = []
    for e in entries:
        spread = "" if e.seed_deviation is None else number(e.seed_deviation, e.metric)
        ranked = shown(e.score, e.metric), spread, shown(e.difference, e.metric)
        others = (shown(interval(e.tables[name].mean(0)), name) for name in _others(e))
        rows.append([", ".join(e.names), e.method, str(len(e.scores)), *ranked, *others])
    return [*header, *map(heading, _others(entries[0]))], rows


def numbers(entries: list[Entry]) -> tuple[list[str], list[list[object]]]:
    """The header and the rows, for programs."""
    header = ["runs", "method", "seeds", entries[0].metric, "ci95", "seed_sd", "difference", "difference_ci95"]
    rows: list[list[object]] = []
    for e in entries:
        difference = e.difference.values() if e.difference else (None, None)
        others = (value for name in _others(e) for value in interval(e.tables[name].mean(0)).values())
        rows.append(
            [", ".join(e.names), e.method, len(e.scores), *e.score.values(), e.seed_deviation, *difference, *others]
        )
    return [*header, *(name + end for name in _others(entries[0]) for end in ("", "_ci95"))], rows


def ranking_figure(entries: list[Entry], title: str) -> Figure:
    figure = Figure(figsize=(10, 1.4 + 0.45 * len(entries)), layout="constrained")
    scores, differences = figure.subplots(1, 2, sharey=True)
    for y, entry in enumerate(entries):
        scores.errorbar(entry.score["mean"], y, xerr=entry.score["ci95"], fmt="o", color="C0", capsize=3)
        if len(entry.scores) > 1:
            scores.plot(entry.scores.mean(1), [y + 0.2] * len(entry.scores), "|", color="0.4")
        if entry.difference:
            differences.errorbar(
                entry.difference["mean"], y, xerr=entry.difference["ci95"], fmt="o", color="C1", capsize=3
            )
    labels = [e.names[0][-40:] + (f" ({len(e.scores)} seeds)" if len(e.scores) > 1 else "") for e in entries]
    scores.set_yticks(range(len(entries)), labels, parse_math=False)
    scores.set(xlabel=entries[0].metric, ylim=(len(entries) - 0.5, -0.5))
    differences.axvline(0, color="0.6", linewidth=1)
    differences.set_xlabel("paired difference from the best")
    figure.suptitle(title, parse_math=False, fontsize=11)
    return figure
