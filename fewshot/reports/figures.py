"""Figures of an evaluation. They use no global matplotlib state, and so need no display."""

import re
from collections.abc import Callable
from contextlib import closing
from functools import cache, singledispatch
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from datamodules import Episode, EpisodicDataModule, InputError, Pixels, Split, TaskFamily, TaskStream
from fewshot.adaptation.probing import probing
from fewshot.adaptation.task import Predictor, last, no_graph, running
from fewshot.learners.base import MetaLearner
from fewshot.learners.learner import Learner
from fewshot.reports.fields import images_by_step
from fewshot.rl.learner import PolicyLearner
from fewshot.rl.rollouts import Rollouts
from fewshot.runs.outputs import Outputs
from fewshot.training.scores import Scores, interval, median

_MOST_SHOWN = 8
#: Okabe and Ito's, which stay apart under every common colour blindness. Their yellow is too faint for a line.
COLOURS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"


def save_figure(figure: Figure, path: Path, outputs: Outputs) -> None:
    # Publishers refuse matplotlib's default, Type 3 fonts.
    with outputs.open(path) as file, rc_context({"pdf.fonttype": 42}):
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=150)


def evaluation_figures(learner: Learner, data: TaskStream, split: Split) -> dict[str, Figure]:
    """Whichever figures suit the learner's latest scores and this data, by name."""
    scores = learner.scores
    curve = {"adaptation": adaptation_curve(scores)} if scores and len(scores.steps) > 1 else {}
    return curve | task_figures(data, learner, split)


@singledispatch
def task_figures(data: TaskStream, learner: Learner, split: Split) -> dict[str, Figure]:
    """Of the split's first tasks."""
    return {}


@task_figures.register
def _of_environments(data: TaskFamily, learner: PolicyLearner, split: Split) -> dict[str, Figure]:
    if data.horizon == 1:
        return {}
    played, goals = [], []
    for index in range(4):  # One at a time, since only a few environments may be able to open.
        with closing(data.task(split, index).to(*learner.placement)) as task, no_graph():
            played.append(learner.before_and_after(task, data.rollouts))
            goals += [] if task.goals is None else [task.goals[0]]
    return {"paths": paths(played, goals)} if goals else {"rewards": reward_curves(played)}


@task_figures.register
def _of_episodes(data: EpisodicDataModule, learner: MetaLearner, split: Split) -> dict[str, Figure]:
    figures = {}
    device, dtype = learner.placement
    with no_graph(), probing(learner), running(device, objective=data.objective):
        x, y, queries, _ = episode = data.episode(split, 0).to(device, dtype)
        objective, plain = learner.objective_for(y), isinstance(x, Tensor)
        first = (data.episode(split, i).to(device, dtype) for i in range(4))
        if isinstance(data, Pixels):
            figures["images"] = images_by_step(learner, list(first), data.stated.size, data.fitting)
        elif plain and objective.name in ("regression", "gaussian") and x[0].numel() == y[0].numel() == 1:
            figures["fits"] = fits(learner, list(first))
        elif plain and objective.classifies and x.ndim == 4 and x.shape[1] in (1, 3):
            # Only the queries that are shown, unless the others have a say.
            rows = (episode.query_y < _MOST_SHOWN) | learner.transductive
            shown = episode._replace(query_x=queries[rows], query_y=episode.query_y[rows])
            if rows.any():
                figures["episode"] = episode_images(shown, learner.adapt(x, y)(shown.query_x))
        if traces := learner.traces(x, y):
            figures["traces"] = trace_curves(traces)
        predict = _lazily(lambda: learner.adapt(x, y))
        for owner in (data, objective, learner):
            figures |= owner.figures(episode, predict)
    if odd := [name for name in figures if not re.fullmatch("[a-z_]+", name)]:
        raise InputError(f"A figure's name goes into a file's, so {odd[0]!r} must be of a to z and underscores.")
    return figures


def _lazily(adapt: Callable[[], Predictor]) -> Predictor:
    """A predictor that adapts only if a figure uses it."""
    adapted = cache(adapt)
    return lambda queries: adapted()(queries)


def adaptation_curve(scores: Scores) -> Figure:
    # The loss would only mirror a return or a log-likelihood.
    mirrored = {"loss"} if {"return", "log_likelihood"} & scores.values.keys() else set()
    tables = {name: x for name, x in scores.curves.items() if name not in mirrored}
    figure = Figure(figsize=(4.5 * len(tables), 3.2), layout="constrained")
    for axes, (name, table) in zip(figure.subplots(1, len(tables), squeeze=False)[0], tables.items(), strict=True):
        mean, half = np.array([list(interval(column).values()) for column in table.T]).T
        axes.plot(scores.steps, mean, marker=".", label="mean, 95% interval")
        axes.fill_between(scores.steps, mean - half, mean + half, alpha=0.25)
        if name == "loss":
            axes.plot(scores.steps, [median(column) for column in table.T], "--", label="median")
        axes.set(xlabel="adaptation step", ylabel=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.legend(frameon=False)
    return figure


def fits(learner: MetaLearner, episodes: list[Episode]) -> Figure:
    """Predictions before and after adapting, for regression from one number to one, with any 90% band."""
    figure = Figure(figsize=(3 * len(episodes), 3), layout="constrained")
    for axes, (x, y, query_x, query_y) in zip(figure.subplots(1, len(episodes), sharey=True), episodes, strict=True):
        seen = torch.cat([x, query_x])
        grid = torch.linspace(seen.min(), seen.max(), 200).to(x).view(-1, *x.shape[1:])
        predictors = learner.adapt_steps(x, y)
        before = next(predictors)
        after = last(chain([before], predictors))
        axes.plot(query_x.cpu(), query_y.cpu(), ".", color="0.6", label="queries")
        if after is not before:
            axes.plot(grid.cpu(), before(grid)[:, 0].cpu(), "--", color="C1", label="before adapting")
        axes.plot(grid.cpu(), after(grid)[:, 0].cpu(), color="C0", label="after adapting")
        if learner.has_variance(y):
            normal = learner.predictive(x, y)(grid)
            lower, upper = (normal.icdf(grid.new_tensor(share))[:, 0].cpu() for share in (0.05, 0.95))
            axes.fill_between(grid.flatten().cpu(), lower, upper, color="C0", alpha=0.2, linewidth=0, label="90% band")
        axes.plot(x.cpu(), y.cpu(), "^", color="black", label="support")
        axes.set_xlabel("x")
    figure.axes[0].set_ylabel("y")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=5, frameon=False)
    return figure


def episode_images(episode: Episode, logits: Tensor) -> Figure:
    """A row for each class: a support image, then queries titled with their predicted class."""
    support_x, support_y, query_x, query_y = (part.cpu() for part in episode)
    confidence, predicted = logits.softmax(1).cpu().max(1)
    rows, queries = min(logits.shape[1], _MOST_SHOWN), min(int(query_y.bincount().max()), _MOST_SHOWN)
    figure = Figure(figsize=(1.05 * (1 + queries), 1.2 * rows), layout="constrained")
    for label, row in enumerate(figure.subplots(rows, 1 + queries)):
        cells = [(support_x[support_y == label][0], f"support {label}", "black")]
        for i in (query_y == label).nonzero()[:queries, 0]:
            right = predicted[i] == label
            title = f"{'✓' if right else '✗'} {predicted[i]} ({confidence[i]:.0%})"
            cells.append((query_x[i], title, COLOURS[0 if right else 1]))
        for axes in row[len(cells) :]:
            axes.set_axis_off()
        for axes, (image, title, colour) in zip(row, cells, strict=False):
            axes.imshow(image.permute(1, 2, 0).clamp(0, 1).float(), cmap="gray_r", vmin=0, vmax=1)
            axes.set_title(title, color=colour, fontsize=9)
            axes.set(xticks=[], yticks=[])
    return figure


def paths(played: list[tuple[Rollouts, Rollouts]], goals: list[Tensor]) -> Figure:
    """Each task's rollouts and its goal, in the first two numbers of the observation."""

    def path(rollouts: Rollouts, i: int, alive: Tensor) -> Tensor:
        return torch.cat([rollouts.observations[0, i, alive][:1], rollouts.after[0, i, alive]]).T[:2]

    figure = _before_and_after(played, path, "observation 1", "observation 2")
    for axes, goal in zip(figure.axes, goals, strict=True):
        axes.plot(*goal, "*", color="black", markersize=11, label="goal")
    return _with_legend(figure)


def reward_curves(played: list[tuple[Rollouts, Rollouts]]) -> Figure:
    """The reward that each task's rollouts have gathered by each step."""

    def total(rollouts: Rollouts, i: int, alive: Tensor) -> Tensor:
        totals = rollouts.rewards[0, i, alive].cumsum(0)
        return torch.stack([torch.arange(1, len(totals) + 1).to(totals), totals])

    figure = _before_and_after(played, total, "step", "reward so far")
    figure.axes[0].xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return _with_legend(figure)


def _before_and_after(
    played: list[tuple[Rollouts, Rollouts]], line: Callable[[Rollouts, int, Tensor], Tensor], x_name: str, y_name: str
) -> Figure:
    figure = Figure(figsize=(3 * len(played), 3.3), layout="constrained")
    for task, axes in enumerate(figure.subplots(1, len(played), sharex=True, sharey=True)):
        for rollouts, colour, label in zip(played[task], COLOURS[1::-1], ("before", "after"), strict=True):
            for i, alive in enumerate(rollouts.weights[0, :_MOST_SHOWN] > 0):
                name = None if i else f"{label} adapting"
                axes.plot(*line(rollouts, i, alive).cpu(), color=colour, linewidth=0.8, alpha=0.7, label=name)
        axes.set(xlabel=x_name, title=f"task {task}")
    figure.axes[0].set_ylabel(y_name)
    return figure


def _with_legend(figure: Figure) -> Figure:
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    return figure


def trace_curves(traces: dict[str, Tensor]) -> Figure:
    figure = Figure(figsize=(4.5 * len(traces), 3.2), layout="constrained")
    for axes, (name, values) in zip(figure.subplots(1, len(traces), squeeze=False)[0], traces.items(), strict=True):
        axes.plot(range(1, len(values) + 1), values.cpu(), marker=".", color="C0")
        axes.set(xlabel="adaptation step", title=name)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure
