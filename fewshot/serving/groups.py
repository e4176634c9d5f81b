"""Predicting for each group of a table, such as a site or a patient, from that group's own support rows."""

import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from datamodules import InputError
from datamodules.sampling.classes import rows_by_class
from datamodules.sampling.groups import answered_rows, class_numbers
from datamodules.storage.items import Ids
from datamodules.storage.names import composed, folded
from datamodules.tables.format import TableFormat
from datamodules.tables.raw import RawTable, joined
from fewshot.learners.base import MetaLearner
from fewshot.serving.adapted import MOST_AT_ONCE, Adapted
from fewshot.serving.files import Files
from fewshot.serving.inputs import require_finite
from fewshot.serving.texts import TextEncoder

Row = tuple[object, ...]
_ROWS_PER_BATCH = 4096


class Groups:
    """A run that was trained with a task column, and a support table.

    If that table has no task column, all its rows are one task, whose name is empty.

    Args:
        support: Any number of tables.
        task: The task column, if it has another name than in training.
        ignore: Other columns, which are known not to name tasks.
    """

    def __init__(
        self,
        learner: MetaLearner,
        files: Files,
        support: Sequence[Path],
        task: str | None = None,
        ignore: Collection[str] = (),
        cached: bool = True,
    ) -> None:
        self.learner, self.files, record = learner, files, learner.preprocessing or {}
        self.format = TableFormat.from_record(record) if record["kind"] == "table" else None
        self.texts = None if self.format else TextEncoder(record)
        self.columns: list[str] = self.format.features if self.format else [files.layout.text or record["text"]]
        self.task, self.classes = task or record["group"], record.get("classes", [])
        self.exact_labels, answer = record["exact_labels"], record.get("target") or files.layout.label
        self.tasks: dict[str, tuple[Tensor, Tensor]] = {}
        self._other_columns = [*self.columns, answer, *record.get("left_out", ()), *ignore, files.id or ""]
        if self.texts:
            self.texts.use_cache(cached)
        if not support:
            return
        tables = [files.table(path, [*self.columns, answer, *filter(None, [task])]) for path in support]
        table = tables[0]
        if len(tables) > 1:
            named = [self.task] if any(part.has(self.task) for part in tables) else []
            table = joined(tables, [*self.columns, answer, *named])
        if not table.has(self.task):
            warnings.warn(f"{self._require_one_task(table)}, so all its rows are taken as one task.", stacklevel=1)
        tasks = answered_rows(table, answer, self._tasks_of(table), bool(self.classes))
        if max(map(len, tasks.values())) > MOST_AT_ONCE["features"]:
            raise InputError(
                f"{table.source} is over the limit of {MOST_AT_ONCE['features']:,} support rows for one task."
            )
        if self.classes:
            x, y = self._inputs(table), torch.from_numpy(class_numbers(table, answer, self.classes))
        else:
            x, y = (rows := self._inputs(table, with_target=True))[:, :-1], rows[:, -1:]
        self.tasks = {name: (x[own], y[own].to(x.device)) for name, own in tasks.items()}

    def _require_one_task(self, table: RawTable) -> str:
        """A column that training did not have, and whose values repeat, may be the task column renamed."""
        missing = f"{table.source} has no column {self.task!r}, which named the tasks in training"
        accounted = set(map(folded, self._other_columns))
        for name in table.names:
            if folded(name) not in accounted and 1 < len(set(table.texts(name))) < len(table):
                raise InputError(f"{missing}. If {name!r} does, give --task. If it does not, name it in --ignore.")
        return missing

    @torch.no_grad()
    def _inputs(self, table: RawTable, with_target: bool = False, are_queries: bool = False) -> Tensor:
        if self.format:
            values = self.format.encoded(table, with_target)
            if are_queries:
                self.format.note_surprises(table, values)
            return self.format.network_inputs(values).to(*self.learner.placement)
        assert self.texts
        texts = table.texts(self.columns[0])
        for row, text in enumerate(texts):
            try:
                texts[row] = self.texts.read(text)
            except InputError as error:
                raise InputError(f"{table.where(self.columns[0], row)}: {error}") from None
        return self.texts.embed(texts).to(*self.learner.placement)

    def _tasks_of(self, table: RawTable) -> dict[str, Ids]:
        names = table.labels(self.task, self.exact_labels) if table.has(self.task) else [""] * len(table)
        return rows_by_class(list(map(composed, names)))

    def only_task(self) -> tuple[Tensor, Tensor]:
        if len(self.tasks) != 1:
            raise InputError(
                f"The support table holds {len(self.tasks)} tasks. Keep the rows of one, or, to predict, "
                f"give the query table a {self.task!r} column."
            )
        return next(iter(self.tasks.values()))

    @torch.no_grad()
    def adapted(self) -> Adapted:
        """The predictor of the support table's only task."""
        return Adapted(self.learner, *self.only_task())

    def answers(
        self, query: Path, answer: Callable[[Tensor, Tensor, Sequence[Tensor]], Tensor]
    ) -> tuple[RawTable, Tensor]:
        """The query table, and numbers for each row. `answer` takes a task's support set and batches of queries."""
        table = self.files.query_table(query, self.columns)
        if not table.has(self.task) and self.tasks and "" not in self.tasks:
            self._require_one_task(table)
        inputs, tasks = self._inputs(table, are_queries=True), self._tasks_of(table)
        if len(tasks) > 1 and "" in self.tasks:
            raise InputError(f"{query} names {len(tasks)} tasks, so the support table needs a {self.task!r} column.")
        new = [name for name in tasks if name and not {name, ""} & self.tasks.keys()]
        self._note_new_tasks(new, query)
        no_targets = inputs.new_zeros(0, dtype=torch.long) if self.classes else inputs.new_zeros(0, 1)
        parts = []
        with torch.no_grad():
            for name, rows in tasks.items():
                if name in new or not self.tasks:
                    x, y = inputs[:0], no_targets
                else:
                    x, y = self.tasks.get(name) or self.only_task()
                # Attention holds a value for each query and support row.
                size = len(rows) if self.learner.transductive else min(_ROWS_PER_BATCH, 2**24 // max(1, len(y)))
                parts.append(answer(x, y, inputs[rows].split(size)))
        answers = torch.cat(parts)[np.concatenate(list(tasks.values())).argsort()]
        return table, require_finite(answers, lambda i: f"row {table.rows[i] + table.header_row} of {query}")

    def _note_new_tasks(self, new: list[str], query: Path) -> None:
        known = {_plain(name): name for name in self.tasks}
        if not self.exact_labels and (respelt := [name for name in new if _plain(name) in known]):
            raise InputError(
                f"{query} has the task {respelt[0]!r}, and the support table has {known[_plain(respelt[0])]!r}. "
                "Spell them alike."
            )
        if new and self.tasks:
            warnings.warn(
                f"{len(new):,} task(s) have no support row, so they get what is usual over all tasks: "
                f"{', '.join(new[:20])}",
                stacklevel=1,
            )

    def with_ids(self, table: RawTable, rows: Sequence[Row]) -> Iterator[Row]:
        """Each row after its number, and before any id."""
        ids = [(id,) for id in table.texts(self.files.id)] if self.files.id else [()] * len(rows)
        return ((number, *row, *id) for number, row, id in zip(table.rows.tolist(), rows, ids, strict=True))


def _plain(name: str) -> str:
    """The same for `Shop A` and `shop a`, and for `007` and `7.0`."""
    try:
        return repr(float(name))
    except ValueError:
        return folded(name)
