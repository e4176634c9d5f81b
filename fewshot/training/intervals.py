"""Prediction intervals of any regression method, calibrated on tasks that it has not trained on."""

from collections.abc import Callable, Sequence
from itertools import islice, product

import numpy as np
import torch
from torch import Tensor

from datamodules import Draws, EpisodicDataModule
from datamodules.sampling.groups import RegressionTasks
from fewshot.adaptation.probing import probing
from fewshot.adaptation.task import Predictor, no_graph
from fewshot.adaptation.widths import SIZES, Widths, evidence
from fewshot.interfaces.method import Method

Task = tuple[Tensor, Tensor]
_TASKS_IN_A_CASE, _QUERIES, _MOST_TASKS = 40, 12, 560
# A task's errors are alike, so all of them together count for no more than this many.
_ERRORS_IN_A_TASK = 10
_MARGIN = 0.5


def adapted_or_prior(learner: Method, x: Tensor, y: Tensor, outputs: int) -> Predictor:
    """`adapt`. With no example, the learner before its first step or, if it takes no steps, `outputs` zeros."""
    if len(y) or learner.takes_empty_support:
        return learner.adapt(x, y)
    steps = learner.adapt_steps(x.new_zeros(2, *x.shape[1:]), y.new_zeros(2, *y.shape[1:]))
    first = next(steps)
    return first if next(steps, None) else lambda queries: x.new_zeros(queries.shape[0], outputs)


def forecaster(learner: Method, x: Tensor, y: Tensor) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """A function from queries to their predictions, in float64 on the CPU, and the `evidence` of their errors."""
    predictive = learner.predictive(x, y) if learner.makes_own_variance else None
    predict = None if predictive else adapted_or_prior(learner, x, y, 1 + learner.has_variance(y))

    def forecast(queries: Tensor) -> tuple[Tensor, Tensor]:
        std: Tensor | None
        if predictive:
            normal = predictive(queries)
            mean, std = normal.loc[:, 0], normal.scale[:, 0]
        else:
            assert predict
            outputs = predict(queries)
            mean, std = outputs[:, 0], outputs[:, 1].exp() if learner.has_variance(y) else None
        return mean.double().cpu(), evidence(x, queries, std)

    return forecast


def calibrate(learner: Method, tasks: Sequence[Task]) -> Widths:
    """Fit widths to the errors on each task's rows, given random others or, as in a forecast, the first."""
    tasks = tasks[:_MOST_TASKS]
    # Each case meets every task or, if they are many, the next few.
    cases = product(SIZES, (False, True), range(min(len(tasks), _TASKS_IN_A_CASE)))
    found: dict[int, list[tuple[Tensor, Tensor]]] = {}
    for trial, (size, forecasts, _) in enumerate(cases):
        draws, (x, y) = Draws(0, "calibration", [trial]), tasks[task := trial % len(tasks)]
        size, order = min(size, len(y) - 1), draws.permutation(len(y))[0]
        if forecasts:
            column = x.flatten(1)[:, int(draws.uniform()[0] * x[0].numel())].cpu().numpy()
            first = order[column[order].argsort(kind="stable")[:size]]
            order = np.concatenate([first, order[~np.isin(order, first)]])
        support, queries = order[:size], order[size : size + _QUERIES]
        mean, known = forecaster(learner, x[support], y[support])(x[queries])
        if (errors := y[queries, 0].cpu() - mean).isfinite().all() and known.isfinite().all():
            found.setdefault(task, []).append((known, errors))
    parts = [[evidence(torch.zeros(0, 1), torch.zeros(0, 1), None), torch.zeros(0), torch.zeros(0)]]
    for task, trials in found.items():
        known, errors = map(torch.cat, zip(*trials, strict=True))
        count = min(len(tasks[task][1]), _ERRORS_IN_A_TASK)
        parts.append([known, errors, torch.full_like(errors, count / len(errors))])
    known, errors, counts = map(torch.cat, zip(*parts, strict=True))
    widths = Widths.fit(known, errors, counts, has_variance := learner.has_variance(torch.zeros(1, 1)))
    # A scale that is estimated from few tasks is as often too low as too high, and the first costs more coverage.
    return widths if has_variance else widths.stretched(1 + _MARGIN / max(4, len(found)) ** 0.5)


def calibrate_on_validation(learner: Method, data: EpisodicDataModule) -> Widths | None:
    """The widths for `predict`, if the data is a regression table and has validation tasks."""
    if "val" not in data.splits("fit") or not isinstance(tasks := data.tasks("val"), RegressionTasks):
        return None
    rows = islice(tasks.classes.values(), _MOST_TASKS)
    pairs = [tasks.pair(tasks.items.gather(own).to(*learner.placement)) for own in rows]
    with no_graph(), probing(learner), torch.autocast(learner.placement[0].type, enabled=False):
        return calibrate(learner.eval(), pairs)  # `probing` puts back each layer's mode.
