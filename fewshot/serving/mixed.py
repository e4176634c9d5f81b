"""The encoder of a table in which one column holds texts."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from datamodules import InputError
from datamodules.tables.cells import Values
from datamodules.tables.raw import RawTable
from fewshot.serving.choosing import choose, trial_rows
from fewshot.serving.rows import RowEncoder
from fewshot.serving.texts import TextEncoder

# The other columns' weight beside the text's unit vector. The first is kept unless another is clearly better.
_WEIGHTS = 0.5, 0.15, 1.5


class RowsWithText(RowEncoder):
    """A row's values are those of its other columns, followed by its text's embedding. An empty text gives zeros.

    Args:
        text: The name of the column.
        texts: The arguments of its `TextEncoder`, but for any `frequencies`.
        weight: That of the other columns.
    """

    def __init__(
        self,
        format: dict[str, Any],
        names: Sequence[str],
        text: str,
        texts: dict[str, Any] | TextEncoder,
        weight: float = _WEIGHTS[0],
        frequencies: Tensor | None = None,
        embedding: bool = True,
    ) -> None:
        super().__init__(format, names, embedding)
        self.texts = texts if isinstance(texts, TextEncoder) else TextEncoder(**texts, frequencies=frequencies)
        self.text, self.weight, self.network = text, weight, self.texts.network

    @classmethod
    def beside(
        cls, rows: RowEncoder, texts: TextEncoder, text: str, table: RawTable, y: Tensor | None
    ) -> tuple[Self, Values]:
        """The encoder, with the weight that labels left-out examples best, and the table's values."""
        texts.measure(table.texts(text), y)
        encoder = cls(rows.format.record(), rows.names, text, texts)
        values = encoder.values(table)[0]
        if y is not None and len(sample := trial_rows(y)):
            encodings = {}
            for encoder.weight in _WEIGHTS:
                encodings[str(encoder.weight)] = encoder.features(list(values[sample]))
            encoder.weight = float(choose(encodings, y[sample]).name)
        return encoder, values

    def record(self) -> dict[str, Any]:
        return super().record() | {"text": self.text, "texts": self.texts.record(), "weight": self.weight}

    @property
    def title(self) -> str:
        return f"{self.texts.title}, beside the table's other columns"

    def tensors(self) -> dict[str, Tensor]:
        return self.texts.tensors()

    def use_cache(self, cached: bool) -> None:
        self.texts.use_cache(cached)

    def remarks(self) -> list[str]:
        beside = f"The texts of {self.text!r} stand beside those columns, whose weight is {self.weight:g} to their 1."
        return [*super().remarks(), beside, *self.texts.remarks()]

    @property
    def columns(self) -> list[str]:
        return [*self.format.features, self.text]

    @torch.no_grad()
    def values(self, rows: RawTable | Values, estimator: str = "Classifier") -> tuple[Values, RawTable | None]:
        if not isinstance(rows, RawTable):
            raise InputError(f"These inputs have a column of texts, {self.text!r}. Pass a frame.")
        texts, self.texts.bfloat16 = rows.texts(self.text), self.bfloat16
        vectors = self.texts.embed([self.texts.read(text or "-") for text in texts]).cpu().numpy()
        vectors[[not text for text in texts]] = 0
        return np.concatenate([super().values(rows)[0], vectors], 1), rows

    def features(self, items: Sequence[Any]) -> Tensor:
        values, width = torch.from_numpy(np.array(items, np.float64)), len(self.format.inputs)
        parts = self.weight * self.format.scaled(values[:, :width]), values[:, width:]
        return (torch.cat(parts, 1) / self._length).to(self.device)

    @property
    def _length(self) -> float:
        return (1 + self.weight**2) ** 0.5

    def of_names(self, names: Sequence[str]) -> Tensor | None:
        vectors = self.texts.of_names(names)
        return None if vectors is None else F.pad(vectors.double(), (len(self.format.inputs), 0)) * self._length

    def exported(self) -> tuple[dict[str, Any], Callable[..., Tensor]]:
        raise InputError("A predictor of texts beside other columns cannot be exported. Use `predict --save`.")
