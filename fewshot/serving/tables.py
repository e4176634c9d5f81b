"""Support and query rows from tables."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from datamodules import InputError
from datamodules.sampling.classes import rows_by_class
from datamodules.sources.table import TableFormat
from datamodules.storage.items import Ids
from datamodules.storage.names import composed
from datamodules.storage.table_files import TableFile, read_table
from fewshot.learners.base import MetaLearner
from fewshot.serving.adapted import Adapted, require_finite

_ROWS_PER_BATCH = 4096
MOST_SUPPORT_ROWS = 20_000


class TableTask:
    """A learner adapted to a support table: to its classes or, in regression, to each task that it names."""

    def __init__(
        self, learner: MetaLearner, format: TableFormat, support: Path, encoding: str, decimal: str | None
    ) -> None:
        self.learner, self.format, self._reading = learner, format, (encoding, decimal)
        table = read_table(support, [*format.features, format.target or format.group], *self._reading)
        self._values = format.scaled(table.numbers(format.columns))
        self._groups = self._groups_of(table)
        self.classes = [] if format.target else list(self._groups)
        if len(self.classes) == 1:
            raise InputError(f"{support} needs examples of two or more classes in {format.group!r}.")
        if (max(map(len, self._groups.values())) if format.target else len(self._values)) > MOST_SUPPORT_ROWS:
            raise InputError(f"{support} is over the limit of {MOST_SUPPORT_ROWS:,} support rows for one task.")
        # A feature such as a timestamp would lose its differences in float32, before it could be centred.
        offset = any(
            abs(mean) > min(1000 * deviation, 2**24)
            for mean, deviation in zip(format.mean, format.deviation, strict=True)
        )
        self.example = torch.zeros(2, len(format.features), dtype=torch.float64 if offset else torch.float32)
        self.unreadable: list[str] = []

    def _groups_of(self, table: TableFile) -> dict[str, Ids]:
        """Regression rows with no task column are all one task, whose name is empty."""
        named = table.has(self.format.group)
        names = table.texts(self.format.group, self.format.exact_labels) if named else [""] * len(table.frame)
        # Tasks are matched between two files. Labels are written out, so they stay as typed.
        return rows_by_class(list(map(composed, names)) if self.format.target else names)

    @cached_property
    def adapted(self) -> Adapted:
        """The predictor of a support table that holds a single task."""
        if self.format.target:
            if len(self._groups) > 1:
                raise InputError(
                    f"The support table holds {len(self._groups)} tasks. Keep the rows of one, or, to predict, "
                    f"give the query table a {self.format.group!r} column."
                )
            return self._regression(self._values)
        examples = (
            (self._values[rows], torch.full((len(rows),), label)) for label, rows in enumerate(self._groups.values())
        )
        return Adapted(self.learner, examples)

    def _regression(self, values: Tensor) -> Adapted:
        return Adapted(self.learner, [(values[:, :-1], values[:, -1:])])

    def label(self, query: Path) -> Iterator[tuple[object, ...]]:
        """(row, label, confidence), or (row, value in the target's units). Rows count from 1 below the header."""
        table = read_table(query, self.format.features, *self._reading)
        x = self.format.scaled(table.numbers(self.format.features))
        rows = range(1, len(x) + 1)

        def where(row: int) -> str:
            return f"row {table.frame.index[row]} of {query}"

        if not self.format.target:
            confidences, labels = require_finite(self._outputs(self.adapted, x).softmax(1), where).max(1)
            return zip(
                rows,
                [self.classes[i] for i in labels.tolist()],
                confidences.double().round(decimals=7).tolist(),
                strict=True,
            )
        values = torch.empty(len(x), dtype=torch.float64)
        tasks = self._groups_of(table)
        if len(tasks) > 1 and "" in self._groups:
            raise InputError(
                f"{query} names {len(tasks)} tasks, so the support table needs a {self.format.group!r} column."
            )
        for task, members in tasks.items():
            if task and "" not in self._groups and task not in self._groups:
                raise InputError(f"{query} asks about the task {task!r}, which has no row in the support table.")
            adapted = self._regression(self._values[self._groups[task]]) if task in self._groups else self.adapted
            values[members] = self._outputs(adapted, x[members])[:, 0].double()
        return zip(
            rows, require_finite(values * self.format.deviation[-1] + self.format.mean[-1], where).tolist(), strict=True
        )

    def _outputs(self, adapted: Adapted, x: Tensor) -> Tensor:
        # Attention holds a value for each query and support row.
        rows = max(1, 2**24 // min(len(self._values), MOST_SUPPORT_ROWS))
        parts = x.split(len(x) if adapted.transductive else min(rows, _ROWS_PER_BATCH))
        return torch.cat([adapted(part) for part in parts]).cpu()
