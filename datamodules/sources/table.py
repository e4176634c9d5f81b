"""A user's own table: classification by a label column, or regression with a task column."""

from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from datamodules.base import EpisodicDataModule
from datamodules.errors import InputError
from datamodules.sampling.classes import ClassTasks, GroupTasks, rows_by_class
from datamodules.sampling.episode import Split
from datamodules.sampling.shapes import Count
from datamodules.sampling.splitting import Splitter
from datamodules.storage.digests import digest_of
from datamodules.storage.items import ArrayItems, Ids
from datamodules.storage.names import folded


@dataclass(frozen=True)
class TableFormat:
    """Which columns a learner reads, and the scaling that its training rows gave them.

    Attributes:
        group: The label column or, in regression, the task column.
        target: The column to predict in regression, else `None`.
        mean: Of each feature, followed by the target's.
        deviation: Likewise.
    """

    features: list[str]
    group: str
    target: str | None
    mean: list[float]
    deviation: list[float]
    exact_labels: bool

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "TableFormat":
        return cls(**{key: value for key, value in record.items() if key != "kind"})

    def record(self) -> dict[str, Any]:
        return {"kind": "table", **asdict(self)}

    @property
    def columns(self) -> list[str]:
        return [*self.features, *([self.target] if self.target else [])]

    def scaled(self, values: NDArray[np.float64]) -> Tensor:
        """Standardise the features and, if it follows them, the target."""
        width = values.shape[1]
        return torch.from_numpy((values - self.mean[:width]) / self.deviation[:width]).float()


class RegressionTasks(GroupTasks):
    """The last column of an item is its target."""

    def pair(self, items: Tensor) -> tuple[Tensor, Tensor]:
        return items[..., :-1], items[..., -1:]


class Table(EpisodicDataModule):
    """Rows of a CSV or Parquet file. Splits are by class or task, and scaling comes from training rows.

    Args:
        root: The file.
        label: For classification, the column that holds each row's class.
        task: For regression, the column that names each row's task, such as a sensor or a shop.
        target: For regression, the column to predict.
        features: The input columns. By default, all the others.
        min_rows: Leave out classes or tasks with fewer rows than this.
        split_seed: Fixes which classes or tasks are held out.
        val_classes: How many validate. By default a fifth, and at least five where possible.
        test_classes: How many test, with the same default.
        encoding: A CSV file's text encoding.
        decimal: The decimal mark, where the numbers leave it in doubt.
        exact_labels: Accept labels that differ only in letter case as different.
        ways: Classes in an episode. Regression has none.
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
        min_rows: int = 1,
        split_seed: int = 0,
        val_classes: int | None = None,
        test_classes: int | None = None,
        encoding: str = "utf-8-sig",
        decimal: Literal[".", ","] | None = None,
        exact_labels: bool = False,
        ways: Count | None = 5,
        queries: int = 5,
        **kwargs: Any,
    ) -> None:
        super().__init__(ways=None if task else ways, queries=queries, **kwargs)
        if root is None or (bool(label), bool(task), bool(target)) not in ((1, 0, 0), (0, 1, 1)):
            raise InputError(
                "Set --data.root to the table, and either --data.label for classification, or --data.task "
                "and --data.target for regression."
            )
        self.root, self.group, self.target = Path(root).expanduser(), str(label or task), target
        self.features, self.min_rows, self.exact_labels = features, min_rows, exact_labels
        self.encoding, self.decimal = encoding, decimal
        self.splitter = Splitter(split_seed, val_classes, test_classes)
        answers = {folded(name) for name in (self.group, target) if name}
        if len(answers) < 1 + bool(target) or answers & set(map(folded, features or ())):
            raise InputError("A column can be only one of the label, the task, the target and a feature.")

    def idle_options(self) -> dict[str, str]:
        idle = {"ways": "regression has no classes"} if self.target else {}
        if self.root.suffix.lower() in (".parquet", ".pq"):
            idle["encoding"] = "a Parquet file states its own"
        return super().idle_options() | idle

    def preprocessing(self) -> dict[str, Any]:
        return self.format.record()

    def adopt(self, preprocessing: dict[str, Any] | None) -> None:
        if preprocessing and preprocessing["kind"] == "table":
            trained = TableFormat.from_record(preprocessing)
            if bool(trained.target) != bool(self.target):
                raise InputError("A run cannot change between classification and regression.")
            if (self.features or trained.features) != trained.features or folded(self.target or self.group) in map(
                folded, trained.features
            ):
                raise InputError(
                    f"The run reads the columns {', '.join(trained.features)}. Its features cannot change, and "
                    "none of them can be the answer."
                )
            self.features = trained.features
            self.format = replace(trained, group=self.group, target=self.target)

    @cached_property
    def _contents(self) -> tuple[list[str], NDArray[np.float64], dict[str, Ids]]:
        """The features' names, their values followed by the target's, and each group's rows."""
        from datamodules.storage.table_files import read_table  # pandas is slow to import.

        answers = [self.group, *([self.target] if self.target else [])]
        table = read_table(self.root, [*answers, *(self.features or ())], self.encoding, self.decimal)
        features = self.features or table.other_columns(*answers)
        if not features:
            raise InputError(f"{self.root} has no column left to use as a feature.")
        groups = rows_by_class(table.texts(self.group, self.exact_labels))
        groups = {name: rows for name, rows in groups.items() if len(rows) >= self.min_rows}
        return features, table.numbers([*features, *answers[1:]]), groups

    @cached_property
    def format(self) -> TableFormat:
        features, values, groups = self._contents
        training = values[np.concatenate([groups[name] for name in self.splitter(groups, "train")])]
        deviation = np.where(np.ptp(training, axis=0) > 0, training.std(0), 1.0)
        return TableFormat(
            features,
            self.group,
            self.target,
            training.mean(0).tolist(),
            deviation.tolist(),
            self.exact_labels,
        )

    def load(self, split: Split) -> ClassTasks:
        _, values, groups = self._contents
        tasks = RegressionTasks if self.target else ClassTasks
        classes = {name: groups[name] for name in self.splitter(groups, split)}
        scaling = repr((self.format.mean, self.format.deviation))
        items = ArrayItems(self.format.scaled(values))
        return tasks(items, classes, digest_of(values.tobytes()), variant=scaling)
