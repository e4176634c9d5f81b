"""One result in a few lines, as `fewshot test` prints it."""

import math

from fewshot.reports.results import Result


def headline(result: Result) -> str:
    """The scores, with the interval, the episode count and the protocol that give them meaning."""
    others = [name for name in result.objective.metrics if name != "loss"]
    scores = [_with_interval(result, name) for name in (*others, "loss")]
    lines = [_protocol(result), f"{', '.join(scores)} (median {_number(result.scores['loss']['median'])})"]
    monitor = result.objective.monitor
    if (before := result.before_adapting(monitor)) is not None:
        line = f"before adapting: {monitor} {_score(result, monitor, before)}"
        if result.curve_episodes < result.episodes:
            after = _score(result, monitor, result.curve[monitor][-1])
            line += f" on the first {result.curve_episodes} episodes, which score {after} after"
        lines.append(line)
    return "\n".join([*lines, _episodes(result)])


def _protocol(result: Result) -> str:
    parts = [result.method_name, result.task_name]
    if result.queries and not result.queries_are_support:
        parts.append(f"{result.queries} queries")
    parts.append("TRANSDUCTIVE" if result.transductive else "inductive")
    if result.before_adapting(result.objective.monitor) is not None:
        parts.append(f"{result.curve['steps'][-1]} adaptation step(s)")
    unfinished = "" if result.training.finished else " of an UNFINISHED run"
    return f"{', '.join(parts)}, weights of step {result.checkpoint.step}{unfinished}"


def _episodes(result: Result) -> str:
    line = f"95% intervals over {result.episodes} {result.split} episodes"
    if result.data.classes:
        line += f" from {result.data.classes} {'classes' if result.ways or not result.shots else 'tasks'}"
    return f"{line}, of which {result.diverged} diverged" if result.diverged else line


def _with_interval(result: Result, metric: str) -> str:
    mean, half_width = result.scores[metric]["mean"], result.scores[metric]["ci95"]
    half = _number(half_width, 100, ".2f") if result.in_percent(metric) else _number(half_width, digits=".2g")
    return f"{metric} {_score(result, metric, mean)} ± {half}"


def _score(result: Result, metric: str, value: float) -> str:
    return f"{_number(value, 100, '.2f')}%" if result.in_percent(metric) else _number(value)


def _number(value: float | None, scale: float = 1, digits: str = ".4g") -> str:
    return "n/a" if value is None or not math.isfinite(value) else format(value * scale, digits)
