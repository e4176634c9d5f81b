"""What a run that was trained with a task column predicts for each group: a number with its interval, or a label."""

import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fewshot.adaptation.widths import Widths
from fewshot.serving.groups import Groups, Row
from fewshot.serving.held_out import leave_out
from fewshot.training.intervals import Forecasting, adapted_or_prior, calibrate

_FOLDS, _MOST_LEFT_OUT = 10, 4096
# A task's own errors count for as much as all other tasks' once it has this many.
_ROWS_FOR_HALF = 10


class GroupRegression(Groups):
    """Predictions in the target's units, with intervals."""

    @cached_property
    def forecasting(self) -> Forecasting:
        """What the run's validation tasks showed or, if it had none, the support table's."""
        if stored := self.learner.history.forecasting:
            return Forecasting.of(stored)
        warnings.warn(
            "This run has no calibration from validation tasks, so the intervals follow from the support rows alone. "
            "Far from those rows, they may be too narrow. Train it again, with validation.",
            stacklevel=1,
        )
        assert self.format
        return calibrate(self.learner, len(self.format.inputs), list(self.tasks.values()))

    @property
    def widths(self) -> Widths:
        return self.forecasting.widths

    def _answer(self, coverage: float, x: Tensor, y: Tensor, queries: Sequence[Tensor]) -> Tensor:
        """Each prediction, and half the width of its interval."""
        mean, known = map(torch.cat, zip(*map(self.forecasting.forecaster(self.learner, x, y), queries), strict=True))
        return torch.stack([mean, self.widths.scales(known) * self._reach(coverage, x, y)], 1)

    def _reach(self, coverage: float, x: Tensor, y: Tensor) -> float:
        """In scales. A task's left-out rows show how noisy it is, which a method with a variance sees for itself."""
        if self.learner.has_variance(y) or len(y) < _ROWS_FOR_HALF:
            return self.widths.quantile(coverage)

        def errors(kept: Tensor, out: Tensor) -> Tensor:
            mean, known = self.forecasting.forecaster(self.learner, x[kept], y[kept])(x[out])
            return (y[out, 0].cpu() - mean).abs() / self.widths.scales(known)

        found = leave_out(torch.zeros(len(y), dtype=torch.long), errors, _MOST_LEFT_OUT, _FOLDS).outputs
        share = len(found) / (len(found) + _ROWS_FOR_HALF)
        usual = max(float(np.quantile(found, 0.8, method="weibull")), 1e-6) ** share * self.widths.quantile(0.8) ** (
            1 - share
        )
        # Heavy tails come partly from tasks that differ in their noise, and this one's is now better known.
        own = self.widths._replace(freedom=self.widths.freedom / (1 - share))
        return usual * own.quantile(coverage) / own.quantile(0.8)

    def predict(self, query: Path, coverage: float) -> Iterator[Row]:
        """(row, prediction, lower, upper), and then any id."""
        assert self.format
        table, answers = self.answers(query, partial(self._answer, coverage))
        centre, half = (answers * self.format.deviation[-1]).T
        centre = centre + self.format.mean[-1]
        return self.with_ids(table, torch.stack([centre, centre - half, centre + half], 1).tolist())


class GroupClassification(Groups):
    """Labels that mean the same in every group, with their probabilities."""

    def _answer(self, x: Tensor, y: Tensor, queries: Sequence[Tensor]) -> Tensor:
        predict = adapted_or_prior(self.learner, x, y, len(self.classes))
        return torch.cat([predict(batch) for batch in queries]).double().softmax(1).cpu()

    def predict(self, query: Path, top: int) -> Iterator[Row]:
        """(row, label, confidence), then the next most probable labels likewise, and then any id."""
        table, probabilities = self.answers(query, self._answer)
        shares, order = (part[:, :top] for part in probabilities.sort(dim=1, descending=True, stable=True))
        rows = [
            tuple(cell for number, share in zip(*row, strict=True) for cell in (self.classes[number], round(share, 7)))
            for row in zip(order.tolist(), shares.tolist(), strict=True)
        ]
        return self.with_ids(table, rows)
