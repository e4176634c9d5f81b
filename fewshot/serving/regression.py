"""Predicting a table's target, task by task, with intervals."""

import math
from collections.abc import Iterator
from pathlib import Path

import torch
from scipy.special import stdtrit
from torch import Tensor

from datamodules import InputError
from datamodules.sampling.classes import rows_by_class
from datamodules.storage.items import Ids
from datamodules.storage.names import composed
from datamodules.storage.table_files import TableFile
from datamodules.storage.table_format import TableFormat, answered_rows
from fewshot.learners.base import MetaLearner
from fewshot.serving.adapted import MOST_AT_ONCE, Adapted
from fewshot.serving.files import Files
from fewshot.serving.held_out import leave_out
from fewshot.serving.inputs import require_finite

_ROWS_PER_BATCH = 4096
_FOLDS = 10


def half_width(adapted: Adapted, coverage: float) -> float:
    """Student's interval on the errors of support rows that were left out. One row gives none, and so NaN."""
    if (count := len(adapted.y)) < 2:
        return math.nan
    rows, outputs = leave_out(torch.zeros(count, dtype=torch.long), adapted.without, _ROWS_PER_BATCH, _FOLDS)
    return stdtrit(count - 1, (1 + coverage) / 2) * (outputs - adapted.y.cpu()[rows]).square().mean().sqrt().item()


class TableRegression:
    """A learner and a support table. If that has no task column, all its rows are one task, whose name is empty."""

    def __init__(self, learner: MetaLearner, files: Files, support: Path) -> None:
        self.learner, self.files, self.format = learner, files, TableFormat.from_record(learner.preprocessing or {})
        table = files.table(support, [*self.format.features, str(self.format.target)])
        self._rows = self.format.scaled(self.format.encoded(table, with_target=True)).to(*learner.placement)
        self._tasks = answered_rows(table, self.format.target, self._tasks_of(table))
        if max(map(len, self._tasks.values())) > MOST_AT_ONCE["features"]:
            raise InputError(f"{support} is over the limit of {MOST_AT_ONCE['features']:,} support rows for one task.")

    def _tasks_of(self, table: TableFile) -> dict[str, Ids]:
        named = table.has(self.format.group)
        names = table.column(self.format.group).labels(self.format.exact_labels) if named else [""] * len(table.rows)
        return rows_by_class(list(map(composed, names)))

    @torch.no_grad()
    def adapted(self, task: str = "") -> Adapted:
        """The predictor of a task or, with no name, of the support table's only one."""
        if len(self._tasks) > 1 and not task:
            raise InputError(
                f"The support table holds {len(self._tasks)} tasks. Keep the rows of one, or, to predict, "
                f"give the query table a {self.format.group!r} column."
            )
        if task and not {task, ""} & self._tasks.keys():
            raise InputError(f"The query table asks about the task {task!r}, which has no row in the support table.")
        rows = self._rows[self._tasks[task] if task in self._tasks else next(iter(self._tasks.values()))]
        return Adapted(self.learner, rows[:, :-1], rows[:, -1:])

    def predict(self, query: Path, coverage: float) -> Iterator[tuple[object, ...]]:
        """(row, prediction, lower, upper) in the target's units, and then any id."""
        table = self.files.table(query, [*self.format.features, *filter(None, [self.files.id])])
        self.format.note_surprises(table, values := self.format.encoded(table))
        x, tasks = self.format.scaled(values).to(*self.learner.placement), self._tasks_of(table)
        if len(tasks) > 1 and "" in self._tasks:
            raise InputError(
                f"{query} names {len(tasks)} tasks, so the support table needs a {self.format.group!r} column."
            )
        centre, half = torch.empty(2, len(x), dtype=torch.float64)
        with torch.no_grad():
            for task, members in tasks.items():
                adapted = self.adapted(task)
                centre[members], half[members] = _outputs(adapted, x[members]), half_width(adapted, coverage)
        centre, half = centre * self.format.deviation[-1] + self.format.mean[-1], half * self.format.deviation[-1]
        require_finite(centre, lambda row: f"row {table.columns[0].rows[row]} of {query}")
        bounds = ([x if math.isfinite(x) else None for x in bound.tolist()] for bound in (centre - half, centre + half))
        ids = [table.column(self.files.id).texts()] if self.files.id else []
        return zip(table.rows.tolist(), centre.tolist(), *bounds, *ids, strict=True)


def _outputs(adapted: Adapted, x: Tensor) -> Tensor:
    # Attention holds a value for each query and support row.
    size = len(x) if adapted.transductive else min(_ROWS_PER_BATCH, 2**24 // len(adapted.y))
    return torch.cat([adapted(part) for part in x.split(size)])[:, 0].double().cpu()
