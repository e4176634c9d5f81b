"""A user's own table: classification of new classes, or regression or classification in new tasks."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from datamodules.base import EpisodicDataModule
from datamodules.errors import InputError
from datamodules.sampling.classes import ClassTasks, rows_by_class
from datamodules.sampling.episode import Split
from datamodules.sampling.groups import LabelledGroups, RegressionTasks, answered_rows, class_numbers, shared_labels
from datamodules.sampling.shapes import Count
from datamodules.sampling.splitting import Splitter
from datamodules.storage.digests import digest_of
from datamodules.storage.items import ArrayItems, Ids
from datamodules.storage.names import folded
from datamodules.tables.files import idle_reading, read_table
from datamodules.tables.format import TableFormat
from datamodules.tables.raw import Reading
from datamodules.tables.schema import SETTLE, Declared, describe, fit_format


class Table(EpisodicDataModule):
    """Rows of a CSV file, a workbook or a Parquet file. Splits are by class or task. Training rows set the scaling.

    Examples:
        >>> data = datamodules.Table("sales.csv", task="shop", target="sales", shots=3)

    Args:
        root: The file.
        label: For classification, the column that holds each row's class.
        task: The column that names each row's task, such as a site or a shop. With `label`, the labels mean the
            same in every task.
        target: For regression, the column to predict.
        features: The input columns. By default, all the others but identifiers.
        categories: Columns whose numbers are only names, such as postcodes.
        ignore: Columns that are no features.
        keep: Columns to use even if they look like identifiers.
        min_rows: Leave out classes or tasks with fewer rows than this.
        split_seed: Fixes which classes or tasks are held out.
        val_classes: How many validate. By default a fifth, and at least five where possible.
        test_classes: How many test, with the same default.
        encoding: A CSV file's text encoding.
        decimal: The decimal mark, where the numbers leave it in doubt.
        day_first: Whether 03/04/2024 is in April, where the dates leave it in doubt.
        sheet: A workbook's sheet, where several have the columns.
        exact_labels: Accept labels that differ only in letter case as different.
        ways: Classes in an episode, where there is no `task`.
        queries: Query rows of each class or task.
    """

    splitter: Splitter

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        label: str | None = None,
        task: str | None = None,
        target: str | None = None,
        features: list[str] | None = None,
        categories: list[str] | None = None,
        ignore: list[str] | None = None,
        keep: list[str] | None = None,
        min_rows: int = 1,
        split_seed: int = 0,
        val_classes: int | None = None,
        test_classes: int | None = None,
        encoding: str = "utf-8-sig",
        decimal: Literal[".", ","] | None = None,
        day_first: bool | None = None,
        sheet: str | None = None,
        exact_labels: bool = False,
        ways: Count | None = 5,
        queries: int = 5,
        **kwargs: Any,
    ) -> None:
        super().__init__(ways=None if task else ways, queries=queries, **kwargs)
        if root is None or (bool(label), bool(task), bool(target)) not in ((1, 0, 0), (0, 1, 1), (1, 1, 0)):
            raise InputError(
                "Set --data.root to the table. Then give --data.label to classify, with --data.task if the labels "
                "stay and the group changes. Or give --data.task and --data.target for regression."
            )
        self.root, self.group, self.target = Path(root).expanduser(), str(task or label), target
        self.label = label if task else None
        if self.label:
            self.objective = "grouped"
        self.features, self.min_rows, self.exact_labels = features, min_rows, exact_labels
        self.declared = Declared(features, categories, ignore, keep)
        self.reading = Reading(encoding, decimal, day_first, sheet)
        self._trained: TableFormat | None = None
        self.splitter = Splitter(split_seed, val_classes, test_classes)
        answers = {folded(name) for name in (label, task, target) if name}
        if len(answers) < 1 + bool(task) or answers & set(map(folded, features or ())):
            raise InputError("A column can be only one of the label, the task, the target and a feature.")

    def idle_options(self) -> dict[str, str]:
        idle = {"ways": "a task is a group of rows, and not a choice of classes"} if self.target or self.label else {}
        return super().idle_options() | idle | idle_reading(self.root)

    def preprocessing(self) -> dict[str, Any]:
        return self.format.record()

    def remarks(self) -> list[str]:
        return [describe(self.format)]

    def stated_preprocessing(self) -> dict[str, Any]:
        features = {"features": self.features} if self.features else {}
        label = {"label": self.label} if self.label else {}
        return {"kind": "table", "group": self.group, "target": self.target} | features | label

    def adopt(self, preprocessing: dict[str, Any] | None) -> None:
        if preprocessing and preprocessing["kind"] == "table":
            trained = TableFormat.from_record(preprocessing)
            if (bool(trained.target), bool(trained.label)) != (bool(self.target), bool(self.label)):
                raise InputError("A run cannot change between classification and regression, or gain or lose a task.")
            if (self.features or trained.features) != trained.features or folded(
                self.target or self.label or self.group
            ) in map(folded, trained.features):
                raise InputError(
                    f"The run reads the columns {', '.join(trained.features)}. Its features cannot change, and "
                    "none of them can be the answer."
                )
            self.features = trained.features
            self._trained = replace(trained, group=self.group, target=self.target, label=self.label)
            if "_contents" in vars(self) and self._contents[0] != self._trained:
                self.forget("_contents")

    @property
    def format(self) -> TableFormat:
        """How the table's columns become inputs."""
        return self._trained or self._contents[0]

    @property
    def shared_labels(self) -> list[str]:
        return self.format.classes

    @cached_property
    def _contents(self) -> tuple[TableFormat, ArrayItems, dict[str, Ids], str]:
        """The format, the scaled rows with any target or shared label last, each group's rows, and a digest."""
        answer = self.target or self.label
        table = read_table(self.root, [self.group, *filter(None, [answer]), *(self.features or ())], self.reading)
        labels = table.labels(self.group, self.exact_labels)
        groups = rows_by_class(labels)
        if answer:
            groups = answered_rows(table, answer, groups, bool(self.label))
        groups = {name: rows for name, rows in groups.items() if len(rows) >= self.min_rows}
        if format := self._trained:
            values = format.encoded(table, with_target=True)
        else:
            training = np.concatenate([groups[name] for name in self.splitter(groups, "train")])
            start = TableFormat([], self.group, self.target, exact_labels=self.exact_labels)
            if self.label:
                start = replace(start, label=self.label, classes=shared_labels(table, self.label, self.exact_labels))
                labels = table.texts(self.label)
            format, values = fit_format(
                table, start, self.declared, training, None if self.target else labels, new_classes=not self.label
            )
            # There are no new rows here to settle the doubt, and held-out classes would be given away too.
            if doubtful := [name for name in format.features if format.column(name).suspicion == "ordering"]:
                raise InputError(
                    f"Sorting {self.root} by {doubtful[0]!r} sorts it by class, as numbers that were issued class by "
                    f"class would. {SETTLE}"
                )
        rows, contents = format.network_inputs(values), [values.data.cast("B")]
        if self.label:
            numbers = class_numbers(table, self.label, format.classes)
            rows = torch.cat([rows, torch.from_numpy(numbers)[:, None].to(rows)], 1)
            contents.append(numbers.data.cast("B"))
        return format, ArrayItems(rows), groups, digest_of(*contents)

    def load(self, split: Split) -> ClassTasks:
        format, items, groups, digest = self._contents
        classes = {name: groups[name] for name in self.splitter(groups, split)}
        tasks = RegressionTasks if self.target else LabelledGroups if self.label else ClassTasks
        return tasks(items, classes, digest, variant=repr((format.mean, format.deviation)))
