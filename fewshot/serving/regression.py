"""Predicting a table's target, task by task, with intervals."""

import math
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path

import torch
from scipy.special import stdtrit
from torch import Tensor

from datamodules import InputError
from datamodules.sampling.classes import rows_by_class
from datamodules.sources.table import answered_rows
from datamodules.storage.items import Ids
from datamodules.storage.names import composed, folded
from datamodules.tables.cells import Values
from datamodules.tables.format import TableFormat
from datamodules.tables.raw import RawTable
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
    """A learner and a support table. If that has no task column, all its rows are one task, whose name is empty.

    Args:
        task: The task column, if it has another name than in training.
        ignore: Other columns, which are known not to name tasks.

    Attributes:
        unanswered: The queries' tasks that have no support row.
    """

    def __init__(
        self, learner: MetaLearner, files: Files, support: Path, task: str | None = None, ignore: Collection[str] = ()
    ) -> None:
        self.learner, self.files, self.format = learner, files, TableFormat.from_record(learner.preprocessing or {})
        self.task, self.unanswered, target = task or self.format.group, list[str](), str(self.format.target)
        table = files.table(support, [*self.format.features, target, *filter(None, [task])])
        if not table.has(self.task):
            self._require_one_task(table, [*self.format.features, target, *self.format.left_out, *ignore])
        self._rows = self._inputs(self.format.encoded(table, with_target=True))
        self._tasks = answered_rows(table, target, self._tasks_of(table))
        if max(map(len, self._tasks.values())) > MOST_AT_ONCE["features"]:
            raise InputError(f"{support} is over the limit of {MOST_AT_ONCE['features']:,} support rows for one task.")

    def _require_one_task(self, table: RawTable, known: list[str]) -> None:
        """A column that training did not have, and whose values repeat, may be the task column renamed."""
        missing = f"{table.source} has no column {self.task!r}, which named the tasks in training"
        accounted = set(map(folded, known))
        for name in table.names:
            if folded(name) not in accounted and 1 < len(set(table.texts(name))) < len(table):
                raise InputError(f"{missing}. If {name!r} does, give --task. If it does not, name it in --ignore.")
        warnings.warn(f"{missing}, so all its rows are taken as one task.", stacklevel=1)

    def _inputs(self, values: Values) -> Tensor:
        return self.format.network_inputs(values).to(*self.learner.placement)

    def _tasks_of(self, table: RawTable) -> dict[str, Ids]:
        names = table.labels(self.task, self.format.exact_labels) if table.has(self.task) else [""] * len(table)
        return rows_by_class(list(map(composed, names)))

    @torch.no_grad()
    def adapted(self, task: str = "") -> Adapted:
        """The predictor of a task or, with no name, of the support table's only one."""
        if len(self._tasks) > 1 and not task:
            raise InputError(
                f"The support table holds {len(self._tasks)} tasks. Keep the rows of one, or, to predict, "
                f"give the query table a {self.task!r} column."
            )
        rows = self._rows[self._tasks[task] if task in self._tasks else next(iter(self._tasks.values()))]
        return Adapted(self.learner, rows[:, :-1], rows[:, -1:])

    def predict(self, query: Path, coverage: float) -> Iterator[tuple[object, ...]]:
        """(row, prediction, lower, upper) in the target's units, and then any id. Unanswered rows have `None`."""
        table = self.files.query_table(query, self.format.features)
        self.format.note_surprises(table, values := self.format.encoded(table))
        x, tasks = self._inputs(values), self._tasks_of(table)
        if len(tasks) > 1 and "" in self._tasks:
            raise InputError(f"{query} names {len(tasks)} tasks, so the support table needs a {self.task!r} column.")
        self.unanswered = [task for task in tasks if task and not {task, ""} & self._tasks.keys()]
        if len(self.unanswered) == len(tasks):
            raise InputError(f"No task of {query}, such as {self.unanswered[0]!r}, has a row in the support table.")
        centre, half = torch.full((2, len(x)), torch.nan, dtype=torch.float64)
        with torch.no_grad():
            for task in sorted(tasks.keys() - set(self.unanswered)):
                adapted, rows = self.adapted(task), tasks[task]
                centre[rows], half[rows] = _outputs(adapted, x[rows]), half_width(adapted, coverage)
                require_finite(centre[rows], lambda i: f"row {table.rows[rows[i]] + table.header_row} of {query}")  # noqa: B023
        centre, half = centre * self.format.deviation[-1] + self.format.mean[-1], half * self.format.deviation[-1]
        parts = centre, centre - half, centre + half
        numbers = ([x if math.isfinite(x) else None for x in part.tolist()] for part in parts)
        return zip(table.rows.tolist(), *numbers, *([table.texts(self.files.id)] if self.files.id else []), strict=True)


def _outputs(adapted: Adapted, x: Tensor) -> Tensor:
    # Attention holds a value for each query and support row.
    size = len(x) if adapted.transductive else min(_ROWS_PER_BATCH, 2**24 // len(adapted.y))
    return torch.cat([adapted(part) for part in x.split(size)])[:, 0].double().cpu()
