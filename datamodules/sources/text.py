"""A user's own labelled texts."""

import warnings
import zlib
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from datamodules.base import EpisodicDataModule
from datamodules.errors import InputError
from datamodules.sampling.classes import ClassTasks, rows_by_class
from datamodules.sampling.episode import Split
from datamodules.sampling.groups import LabelledGroups, answered_rows, class_numbers, shared_labels
from datamodules.sampling.splitting import Splitter
from datamodules.storage.copies import distinct
from datamodules.storage.digests import digest_of
from datamodules.storage.hub import DEFAULT_TEXT_BACKBONE, MULTILINGUAL_BACKBONE
from datamodules.storage.items import ArrayItems, Ids
from datamodules.storage.names import folded
from datamodules.storage.notices import Notices
from datamodules.storage.sentences import SentenceModel, TextFormat, checked_text
from datamodules.tables.files import idle_reading, read_table
from datamodules.tables.raw import RawTable, Reading

_TEXTS_AT_ONCE = 1024


class Embeddings(ArrayItems):
    """Known by their texts, because an embedding's last bits differ between machines."""

    def __init__(self, rows: torch.Tensor, texts: list[str]) -> None:
        super().__init__(rows)
        self._checksums = np.array([zlib.crc32(text.encode()) for text in texts])

    def checksums(self, ids: Ids) -> list[int]:
        return [*map(int, self._checksums[ids])]


class Text(EpisodicDataModule):
    """Texts in a table, split by class. An input is the text's embedding by a frozen model, computed once and cached.

    Examples:
        >>> datamodules.Text("intents.csv").episode("test", 0).support_x.shape  # doctest: +SKIP
        torch.Size([5, 384])

    Args:
        root: A CSV file, a workbook or a Parquet file.
        text: The column of texts.
        label: The column of classes.
        task: A column that names each text's task, such as its author. The labels then mean the same in every task,
            and the split is by task.
        backbone: Any sentence-transformers model. `NAME@REVISION` pins its revision.
        prompt: What goes before each text, such as E5's `query: `. By default, the model's own default prompt.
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
        task: str | None = None,
        backbone: str = DEFAULT_TEXT_BACKBONE,
        prompt: str | None = None,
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
        if task:
            kwargs["ways"] = None
        super().__init__(queries=queries, **kwargs)
        if root is None or len({folded(name) for name in (text, label, task or "")}) < 3:
            raise InputError("Set --data.root to a table, and --data.text and --data.label to two of its columns.")
        self.task, self._trained_labels = task, list[str]()
        if task:
            self.objective = "grouped"
        self.root, self.text, self.label, self.backbone = Path(root).expanduser(), text, label, backbone
        self.min_rows, self.exact_labels, self.reading = min_rows, exact_labels, Reading(encoding, sheet=sheet)
        self.splitter, self.prompt = Splitter(split_seed, val_classes, test_classes), prompt
        self._trained: TextFormat | None = None

    def idle_options(self) -> dict[str, str]:
        idle = {"ways": "a task is a group of texts, and not a choice of classes"} if self.task else {}
        return super().idle_options() | idle | idle_reading(self.root)

    def stated_preprocessing(self) -> dict[str, Any]:
        return {"kind": "text", "backbone": self.backbone} | ({} if self.prompt is None else {"prompt": self.prompt})

    def preprocessing(self) -> dict[str, Any]:
        columns: dict[str, Any] = {"text": self.text, "group": self.task or self.label}
        columns |= {"exact_labels": self.exact_labels}
        columns |= {"label": self.label, "classes": self.shared_labels} if self.task else {}
        return (self._trained or self._contents[0]).record() | columns

    def adopt(self, preprocessing: dict[str, Any] | None) -> None:
        if not preprocessing or preprocessing["kind"] != "text":
            return
        trained, self._trained_labels = TextFormat.from_record(preprocessing), preprocessing.get("classes", [])
        if bool(self._trained_labels) != bool(self.task):
            raise InputError("A run cannot gain or lose --data.task.")
        # Under another name, such as a pinned revision's, the model must prove to be the same when it is loaded.
        if (trained.backbone != self.backbone and not trained.identity) or self.prompt not in (None, trained.prompt):
            raise InputError(
                f"The run reads the embeddings of {trained.backbone}, with the prompt {trained.prompt!r}. Set "
                "--data.backbone and --data.prompt to those."
            )
        self._trained = replace(trained, backbone=self.backbone)
        if "_contents" in vars(self) and self._contents[0] != self._trained:
            self.forget("_contents")

    @cached_property
    def _table(self) -> RawTable:
        return read_table(self.root, [self.text, self.label, *filter(None, [self.task])], self.reading)

    @property
    def shared_labels(self) -> list[str]:
        if not self.task:
            return []
        return self._trained_labels or shared_labels(self._table, self.label, self.exact_labels)

    def _texts(self) -> tuple[list[str], list[str], Ids | None]:
        """The distinct texts, the class or task of each, and with tasks the number of each one's label."""
        table = self._table
        texts, labels = table.texts(self.text), table.labels(self.task or self.label, self.exact_labels)
        for row, text in enumerate(texts):
            try:
                texts[row] = checked_text(text)
            except InputError as error:
                raise InputError(f"{table.where(self.text, row)}: {error}") from None
        names = [f"row {row + table.header_row}" for row in table.rows]
        plain = [" ".join(text.split()) for text in texts]
        if not self.task:
            kept = distinct(plain, labels, names)
            return [texts[i] for i in kept], [labels[i] for i in kept], None
        # Two tasks may well label one text differently.
        numbers = class_numbers(table, self.label, self.shared_labels)
        rows = answered_rows(table, self.label, {"": np.arange(len(table))}, is_label=True)[""].tolist()
        pairs = ((plain[row], labels[row]) for row in rows)
        kept = [rows[i] for i in distinct(pairs, numbers[rows].tolist(), [names[row] for row in rows])]
        return [texts[i] for i in kept], [labels[i] for i in kept], numbers[kept]

    @cached_property
    def _contents(self) -> tuple[TextFormat, ClassTasks]:
        texts, labels, numbers = self._texts()
        classes = {name: rows for name, rows in rows_by_class(labels).items() if len(rows) >= self.min_rows}
        if not (format := self._trained):
            training = [row for name in self.splitter(classes, "train") for row in classes[name]]
            notices = Notices.find([texts[row] for row in training], [labels[row] for row in training])
            format = TextFormat(self.backbone, self.prompt, notices=notices)
        model = SentenceModel(format)
        if self.backbone == DEFAULT_TEXT_BACKBONE and (coverage := model.coverage(texts)).is_poor:
            warnings.warn(
                f"The default backbone is for English, and {coverage}. Try --data.backbone {MULTILINGUAL_BACKBONE}.",
                stacklevel=1,
            )

        with torch.no_grad():
            starts = tqdm(range(0, len(texts), _TEXTS_AT_ONCE), "Embedding", unit="batch", leave=False, delay=2)
            rows = torch.cat([model.embed(texts[start : start + _TEXTS_AT_ONCE]) for start in starts])
        digest = digest_of(ascii((replace(model.format, backbone=""), texts)).encode())
        if self._trained and not self._trained.identity:  # Format 2 knew a model by its name, and its runs still do.
            digest = digest_of(ascii((self.backbone, texts)).encode())
        format = self._trained or model.format
        if numbers is None:
            return format, ClassTasks(Embeddings(rows, texts), classes, digest)
        rows = torch.cat([rows, torch.from_numpy(numbers)[:, None].to(rows)], 1)
        keys = [f"{task}\n{text}" for task, text in zip(labels, texts, strict=True)]
        return format, LabelledGroups(Embeddings(rows, keys), classes, digest_of(digest.encode(), numbers.tobytes()))

    def load(self, split: Split) -> ClassTasks:
        everything = self._contents[1]
        classes = everything.classes
        return replace(everything, classes={name: classes[name] for name in self.splitter(classes, split)})
