"""Prediction intervals of any regression method, calibrated on tasks that it has not trained on."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import islice, product
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from datamodules import Draws, EpisodicDataModule
from datamodules.sampling.groups import RegressionTasks
from fewshot.adaptation.probing import probing
from fewshot.adaptation.task import Predictor, no_graph
from fewshot.adaptation.widths import SIZES, Widths, evidence
from fewshot.interfaces.method import Method

Task = tuple[Tensor, Tensor]
_TASKS_IN_A_CASE, _QUERIES, _MOST_TASKS, _MOST_ROWS = 40, 12, 560, 300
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


class Forecasting(NamedTuple):
    """What tasks in general show, which a forecast for a new one uses.

    Attributes:
        relevance: How much each input counts in a distance, by how much a task's target follows it.
        line: The intercept and the slopes of one line through all tasks.
        share_of_line: Its weight beside the learner's own prediction, for a task with no example.
    """

    relevance: list[float]
    line: list[float]
    share_of_line: float
    widths: Widths

    def record(self) -> dict[str, Any]:
        return self._asdict() | {"widths": self.widths._asdict()}

    @classmethod
    def of(cls, record: dict[str, Any]) -> Self:
        return cls(record["relevance"], record["line"], record["share_of_line"], Widths(**record["widths"]))

    def forecaster(self, learner: Method, x: Tensor, y: Tensor) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
        """A function from queries to their predictions, in float64 on the CPU, and the `evidence` of their errors."""
        predict, relevance = _mean_and_std(learner, x, y), x.new_tensor(self.relevance)

        def forecast(queries: Tensor) -> tuple[Tensor, Tensor]:
            mean, std = predict(queries)
            if not len(y):
                mean = mean.lerp(_on_line(self.line, queries), self.share_of_line)
            return mean.double().cpu(), evidence(x * relevance, queries * relevance, std)

        return forecast


def _mean_and_std(learner: Method, x: Tensor, y: Tensor) -> Callable[[Tensor], tuple[Tensor, Tensor | None]]:
    if learner.makes_own_variance:
        predictive = learner.predictive(x, y)
        return lambda queries: ((normal := predictive(queries)).loc[:, 0], normal.scale[:, 0])
    has_variance = learner.has_variance(y)
    predict = adapted_or_prior(learner, x, y, 1 + has_variance)
    return lambda queries: ((outputs := predict(queries))[:, 0], outputs[:, 1].exp() if has_variance else None)


def _on_line(line: list[float], x: Tensor) -> Tensor:
    return line[0] + x @ x.new_tensor(line[1:])


def calibrate(learner: Method, inputs: int, held_out: Sequence[Task], training: Sequence[Task] = ()) -> Forecasting:
    """From the errors on `held_out` tasks, which have that many inputs."""
    relevance, line, share = _relevance([*held_out, *training], inputs), [0.0] * (1 + inputs), 0.0
    if training:
        from sklearn.linear_model import Ridge  # Other runs should not pay for its import.

        x, y = map(torch.cat, zip(*training, strict=True))
        ridge = Ridge().fit(x.double().cpu(), y[:, 0].double().cpu())
        line, (x, y) = (
            [ridge.intercept_.item(), *ridge.coef_.tolist()],
            map(torch.cat, zip(*held_out, *training, strict=True)),
        )
        own = torch.cat([_mean_and_std(learner, x[:0], y[:0])(part)[0] for part in x.split(4096)])
        gap = _on_line(line, x) - own
        share = (gap @ (y[:, 0] - own) / gap.square().sum()).nan_to_num().clamp(0, 1).item()
    found = Forecasting(relevance.tolist(), line, share, Widths([], 0))
    parts = [(evidence(torch.zeros(0, 1), torch.zeros(0, 1), None), torch.zeros(0), torch.zeros(0))]
    for task, trials in _errors(learner, found, held_out).items():
        known, errors = map(torch.cat, zip(*trials, strict=True))
        count = min(len(held_out[task][1]), _ERRORS_IN_A_TASK)
        parts.append((known, errors, torch.full_like(errors, count / len(errors))))
    known, errors, counts = map(torch.cat, zip(*parts, strict=True))
    widths = Widths.fit(known, errors, counts, has_variance := learner.has_variance(torch.zeros(1, 1)))
    # A scale that is estimated from few tasks is as often too low as too high, and the first costs more coverage.
    return found._replace(widths=widths if has_variance else widths.stretched(1 + _MARGIN / max(4, len(parts)) ** 0.5))


def _relevance(tasks: Sequence[Task], inputs: int) -> np.ndarray:
    """Each input's mean squared correlation with a task's target, less chance's, scaled to a mean square of 1."""
    excess = np.zeros(inputs)
    for x, y in (task for task in tasks if len(task[1]) > 2):
        x, y = (F.normalize((part - part.mean(0)).double(), dim=0, eps=1e-4).cpu() for part in (x, y))
        excess += ((y.T @ x)[0].square() - x.square().sum(0) / (len(y) - 1)).numpy() / len(tasks)
    squares = excess.clip(0) ** 2 + 1e-6
    return np.sqrt(squares / squares.mean())


def _errors(learner: Method, found: Forecasting, tasks: Sequence[Task]) -> dict[int, list[tuple[Tensor, Tensor]]]:
    """The evidence and the errors of each task's rows, given random others or, as in a forecast, the first.

    The first are those that are lowest in a relevant input.
    """
    # Each case meets every task or, if they are many, the next few.
    cases = product(SIZES, (False, True), range(min(len(tasks), _TASKS_IN_A_CASE)))
    trials: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    shares = np.cumsum(np.square(found.relevance)) / len(found.relevance)
    for trial, (size, forecasts, _) in enumerate(cases):
        draws, (x, y) = Draws(0, "calibration", [trial]), tasks[task := trial % len(tasks)]
        size, order = min(size, len(y) - 1), draws.permutation(len(y))[0]
        if forecasts:
            column = x[:, min(len(shares) - 1, int(shares.searchsorted(draws.uniform()[0])))].cpu().numpy()
            first = order[column[order].argsort(kind="stable")[:size]]
            order = np.concatenate([first, order[~np.isin(order, first)]])
        support, queries = order[:size], order[size : size + _QUERIES]
        mean, known = found.forecaster(learner, x[support], y[support])(x[queries])
        if (errors := y[queries, 0].cpu() - mean).isfinite().all() and known.isfinite().all():
            trials[task].append((known, errors))
    return trials


def calibrate_on_validation(learner: Method, data: EpisodicDataModule) -> Forecasting | None:
    """What `predict` needs, if the data is a regression table and has validation tasks."""
    if "val" not in data.splits("fit") or not isinstance(data.tasks("val"), RegressionTasks):
        return None

    def pairs(tasks: Any) -> list[Task]:
        rows = (own[:: 1 + len(own) // _MOST_ROWS] for own in islice(tasks.classes.values(), _MOST_TASKS))
        return [tasks.pair(tasks.items.gather(np.ascontiguousarray(own)).to(*learner.placement)) for own in rows]

    held_out, training = pairs(data.tasks("val")), pairs(data.tasks("train"))
    with no_graph(), probing(learner), torch.autocast(learner.placement[0].type, enabled=False):
        # `probing` puts back each layer's mode.
        return calibrate(learner.eval(), held_out[0][0].shape[1], held_out, training)
