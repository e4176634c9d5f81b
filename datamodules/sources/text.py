"""A user's own labelled texts."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from datamodules.base import EpisodicDataModule
from datamodules.errors import InputError
from datamodules.sampling.classes import ClassTasks, rows_by_class
from datamodules.sampling.episode import Split
from datamodules.sampling.splitting import Splitter
from datamodules.storage.cache import Decoded, cached_images
from datamodules.storage.copies import distinct
from datamodules.storage.digests import digest_of
from datamodules.storage.hub import DEFAULT_TEXT_BACKBONE, sentence_model
from datamodules.storage.items import ArrayItems
from datamodules.storage.names import composed, folded
from datamodules.storage.table_files import Reading, idle_reading, read_table


class Text(EpisodicDataModule):
    """Texts in a table, split by class. An input is the text's embedding by a frozen model, computed once and cached.

    Args:
        root: A CSV file, a workbook or a Parquet file.
        text: The column of texts.
        label: The column of classes.
        backbone: Any sentence-transformers model.
        min_rows: Leave out classes with fewer texts than this.
        split_seed: Fixes which classes are held out.
        val_classes: How many classes validate. By default a fifth, and at least five where possible.
        test_classes: How many classes test, with the same default.
        encoding: A CSV file's text encoding.
        sheet: A workbook's sheet, where several have the columns.
        exact_labels: Accept labels that differ only in letter case as different.
        queries: Query examples of each class.
    """

    splitter: Splitter

    def __init__(
        self,
        root: str | Path | None = None,
        *,
        text: str = "text",
        label: str = "label",
        backbone: str = DEFAULT_TEXT_BACKBONE,
        min_rows: int = 1,
        split_seed: int = 0,
        val_classes: int | None = None,
        test_classes: int | None = None,
        encoding: str = "utf-8-sig",
        sheet: str | None = None,
        exact_labels: bool = False,
        queries: int = 5,
        **kwargs: Any,
    ) -> None:
        super().__init__(queries=queries, **kwargs)
        if root is None or folded(text) == folded(label):
            raise InputError("Set --data.root to a table, and --data.text and --data.label to two of its columns.")
        self.root, self.text, self.label, self.backbone = Path(root).expanduser(), text, label, backbone
        self.min_rows, self.exact_labels, self.reading = min_rows, exact_labels, Reading(encoding, sheet=sheet)
        self.splitter = Splitter(split_seed, val_classes, test_classes)

    def idle_options(self) -> dict[str, str]:
        return super().idle_options() | idle_reading(self.root)

    def stated_preprocessing(self) -> dict[str, Any]:
        return {"kind": "text", "backbone": self.backbone}

    def preprocessing(self) -> dict[str, Any]:
        return self.stated_preprocessing() | {"text": self.text, "group": self.label, "exact_labels": self.exact_labels}

    def adopt(self, preprocessing: dict[str, Any] | None) -> None:
        if preprocessing and preprocessing["kind"] == "text" and preprocessing["backbone"] != self.backbone:
            raise InputError(
                f"The run reads the embeddings of {preprocessing['backbone']}. Set --data.backbone to that."
            )

    @cached_property
    def _all(self) -> ClassTasks:
        table = read_table(self.root, [self.text, self.label], self.reading)
        cells, labels = table.column(self.text), table.column(self.label).labels(self.exact_labels)
        if "" in (texts := list(map(composed, cells.texts()))):
            raise InputError(f"{cells.where(texts.index(''))} is empty. Fill it in, or remove the row.")
        kept = distinct((" ".join(text.split()) for text in texts), labels, [f"row {row}" for row in cells.rows])
        texts, labels = [texts[i] for i in kept], [labels[i] for i in kept]

        def embedded() -> Decoded:
            return labels, sentence_model(self.backbone).encode(texts, normalize_embeddings=True).view(np.uint8)

        digest = digest_of(ascii((self.backbone, texts)).encode())
        stored = cached_images(f"text-{digest}", self.root, [self.root], embedded).items.rows
        classes = {name: rows for name, rows in rows_by_class(labels).items() if len(rows) >= self.min_rows}
        return ClassTasks(ArrayItems(stored.view(torch.float32)), classes, digest)

    def load(self, split: Split) -> ClassTasks:
        classes = self._all.classes
        return replace(self._all, classes={name: classes[name] for name in self.splitter(classes, split)})
