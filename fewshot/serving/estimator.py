"""What `Classifier` and `Regressor` share: from inputs of any kind to their features, and a file to keep them in."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from datamodules.errors import InputError, require_one_of
from datamodules.storage.files import atomic_write
from datamodules.storage.hub import DEFAULT_TEXT_BACKBONE
from datamodules.storage.sentences import TextFormat
from datamodules.tables.cells import Values
from datamodules.tables.raw import RawTable, Reading
from datamodules.tables.schema import Declared
from fewshot.adaptation.precision import exact_kernels, usable_device
from fewshot.networks.clip import DEFAULT_CLIP
from fewshot.networks.pretrained import DEFAULT_BACKBONE
from fewshot.serving import saving
from fewshot.serving.encoders import Encoder
from fewshot.serving.images import ImageEncoder
from fewshot.serving.inputs import Skip, kind_of, listed, read_in_chunks, require_kind
from fewshot.serving.mixed import RowsWithText
from fewshot.serving.rows import RowEncoder, rows_of, table_of
from fewshot.serving.texts import TextEncoder

MOST_EXAMPLES = 200_000
#: The column in which `suggest` says why it chose a row. It is never a feature.
REASON = "suggested_as"
COLUMN_OPTIONS = "features", "categories", "ignore", "keep"
_LEARNED = ("classes_", "n_features_in_", "feature_names_in_")
#: The options that only some kinds of input take.
_OPTIONS = {
    "image": ("backbone", "tune", "size", "squash", "levels", "bfloat16", "classes"),
    "text": ("backbone", "tune", "prompt", "bfloat16", "classes"),
    "features": (*COLUMN_OPTIONS, "text"),
}


class Estimator(BaseEstimator):
    """The base. A subclass's constructor sets whichever of the options it takes, and its `fit` sets `fitted_`."""

    backbone: str | None
    inputs: str
    size: int | None
    squash: bool
    levels: Sequence[float] | None
    prompt: str | None
    text: str | None
    decimal: Any
    day_first: bool | None
    device: str
    bfloat16: bool
    cache: bool
    run_dir: str | Path | None = None
    trust: Collection[str] = ()
    tune = False
    fitted_: Any

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.three_d_array = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "fitted_")

    # Fitting.

    def _inputs_and_kind(self, X: Any, answer: object = None) -> tuple[Any, str]:
        """The inputs as a list, a table or a matrix. `answer` is the name of the column that is to be predicted."""
        require_one_of(("auto", "image", "text", "features", "embedding"), inputs=self.inputs)
        as_rows = self.inputs in ("features", "embedding") or bool(self.text)
        X = listed(X, as_rows)
        kind = "features" if as_rows else self.inputs
        if kind == "auto":
            kind = "text" if isinstance(X, list) and not X else kind_of(X)
        require_kind(X, kind)
        taken = (
            ()
            if self.run_dir
            else (*_OPTIONS[kind], *(("backbone", "prompt", "bfloat16", "classes") if self.text else ()))
        )
        for name in sorted(set().union(*_OPTIONS.values()).difference(taken)):
            if (value := getattr(self, name, None)) is not None and value is not False and np.size(value):
                raise InputError(f"{name} has no effect with {'a run_dir' if self.run_dir else kind}. Leave it out.")
        X = self._rows(X) if kind == "features" else X
        return (replace(X, label=str(answer)) if isinstance(X, RawTable) and answer in X.names else X), kind

    def _rows(self, X: Any) -> RawTable | Values:
        return rows_of(X, Reading(decimal=self.decimal, day_first=self.day_first))

    def _new_encoder(
        self,
        X: Any,
        kind: str,
        y: Tensor | None,
        labels: NDArray[Any] | None = None,
        queries: Any = None,
        targets: Values | None = None,
    ) -> tuple[Encoder, Any]:
        """An encoder that is fitted to these inputs, and the inputs as it takes them.

        Args:
            y: Numbers of classes, real or made from the targets, by which encodings can be compared.
            labels: The real classes, if there are any, which a column may give away.
            targets: A regression's.
        """
        if kind == "features":
            encoder, X = self._row_encoder(X, y, labels, queries, targets)
        else:
            encoder = self._encoder(kind)
        self._placed(encoder).measure(X, y)
        return encoder, X

    def _placed(self, encoder: Any) -> Any:
        encoder.network.to(usable_device(self.device))
        encoder.bfloat16 = self.bfloat16
        encoder.use_cache(self.cache and not self.tune)
        return encoder

    def _encoder(self, kind: str) -> Encoder:
        if self.run_dir:
            from fewshot.serving.adapted import RunEncoder  # Lightning is slow to import.

            encoder = RunEncoder(Path(self.run_dir), [self.trust] if isinstance(self.trust, str) else self.trust)
            encoder.require_classifier_of(kind)
            return encoder
        if kind == "text":
            format = TextFormat(self.backbone or DEFAULT_TEXT_BACKBONE, self.prompt)
            return TextEncoder(format.record(), may_choose=not self.backbone)
        # timm's own names have no slash, unless they start with their source.
        names_openclip = "/" in (self.backbone or "") and ":" not in (self.backbone or "")
        if names_openclip or getattr(self, "classes", None) is not None:
            return ImageEncoder.reading_names(self.backbone or DEFAULT_CLIP, self.size, self.squash, self.levels)
        return ImageEncoder.published(self.backbone or DEFAULT_BACKBONE, self.size, self.squash, self.levels)

    def _row_encoder(
        self,
        rows: RawTable | Values,
        y: Tensor | None,
        labels: NDArray[Any] | None,
        queries: Any,
        targets: Values | None,
    ) -> tuple[Encoder, Values]:
        if isinstance(rows, RawTable):
            self.feature_names_in_ = np.array([name for name in rows.names if name not in (rows.label, REASON)], object)
        elif self.text:
            raise InputError(f"text names a column, {self.text!r}, so the inputs must be a frame.")
        self.n_features_in_ = len(self.feature_names_in_) if isinstance(rows, RawTable) else rows.shape[1]
        if self.run_dir:
            encoder = self._encoder("features")
            return encoder, row_reader(encoder).values(rows)[0]
        table, embedding = rows if isinstance(rows, RawTable) else table_of(rows), self.inputs == "embedding"
        if queries is not None and not isinstance(queries := self._rows(queries), RawTable):
            queries = table_of(queries, table.names)
        declared = Declared(*(column_names(getattr(self, name)) for name in COLUMN_OPTIONS))
        others = table.without([REASON, *filter(None, [self.text])])
        encoder, values = RowEncoder.fitted(others, declared, labels, queries, targets)
        if self.text:
            texts = self._placed(self._encoder("text"))
            return RowsWithText.beside(encoder, texts, table.names[table.place(self.text)], table, y)
        if embedding or (self.inputs == "auto" and table is not rows):
            encoder.consider_one_scale(values, y, embedding)
        return encoder, values

    # Answering.

    def columns_used(self) -> list[str]:
        """The columns that a table of queries needs."""
        return row_reader(self.fitted_.encoder).columns

    def values_of(self, X: Any) -> Values:
        """A frame's rows as the numbers that an exported model takes."""
        return row_reader(self.fitted_.encoder).values(self._rows(X), type(self).__name__)[0]

    def _queries(self, X: Any, may_be_new: bool = False) -> Any:
        """Inputs of the kind that was fitted on, as its encoder takes them.

        Args:
            may_be_new: Whether they may be of other classes, whose values would rightly lie beyond the examples'.
        """
        check_is_fitted(self)
        kind = self.fitted_.encoder.kind
        require_kind(X := listed(X, as_rows=kind == "features"), kind)
        if not len(X := self._rows(X) if kind == "features" else X):
            raise InputError("There are no inputs.")
        if kind != "features":
            return X
        return Estimator.values_of(self, X) if may_be_new else self.values_of(X)

    def _embedded(
        self, encoder: Encoder, inputs: Iterable[Any], count: int, size: int, skip: Skip | None
    ) -> Iterator[tuple[list[int], Tensor]]:
        """Positions and their features, `size` at a time."""
        for positions, items in read_in_chunks(encoder, inputs, count, size, "Embedding", skip):
            with torch.no_grad(), exact_kernels(usable_device(self.device)):
                features = encoder.embed(items)
            yield positions, features

    def transform(self, X: Any) -> NDArray[np.floating]:
        """(inputs, features): what the head sees. A backbone's are unit vectors, and a table's its scaled columns."""
        X, encoder = self._queries(X), self.fitted_.encoder
        return torch.cat(
            [x.flatten(1).cpu() for _, x in self._embedded(encoder, X, len(X), encoder.chunk, None)]
        ).numpy()

    def summary(self) -> str:
        """What fitting settled: a table's columns, the encoding of texts, the use of names, and any tuning."""
        check_is_fitted(self)
        return "\n".join([*self.fitted_.encoder.remarks(), *self.fitted_.remarks()])

    # Keeping.

    def save(self, path: str | Path) -> None:
        """Write one file, which `load` reads without running any code from it."""
        with atomic_write(Path(path).resolve()) as file:
            file.write(self.to_bytes())

    def to_bytes(self) -> bytes:
        """What `save` writes."""
        check_is_fitted(self)
        options = self.get_params()
        options |= {name: column_names(options[name]) for name in COLUMN_OPTIONS}
        options = {name: _plain(x) for name, x in options.items() if name not in ("trust", "device", "cache")}
        learned = {name: np.asarray(vars(self)[name]) for name in _LEARNED if name in vars(self)}
        about = {"options": options, **{name: [x.tolist(), x.dtype.str] for name, x in learned.items()}}
        return saving.to_bytes(self.fitted_, about)

    @classmethod
    def load(cls, path: str | Path, *, device: str = "cpu", trust: Collection[str] = (), cache: bool = True) -> Self:
        """What `save` wrote. A published backbone comes from its hub or its cache again."""
        fitted, about = saving.from_bytes(Path(path).read_bytes(), path, trust, usable_device(device))
        if fitted.estimator != cls.__name__ and fitted.estimator not in (base.__name__ for base in cls.__mro__):
            raise InputError(f"{path} holds a {fitted.estimator}. Load it with fewshot.{fitted.estimator}.load.")
        estimator = cls(**about.pop("options"), device=device, cache=cache)
        estimator.trust, estimator.fitted_ = trust, fitted
        for name in about.keys() & _LEARNED:
            setattr(estimator, name, np.array(*about[name])[()])
        estimator._placed(fitted.encoder)
        return estimator


def row_reader(encoder: Any) -> RowEncoder:
    return encoder if isinstance(encoder, RowEncoder) else encoder.reader


def column_names(columns: Any) -> list[str] | None:
    """A matrix's columns are named by their positions."""
    return None if columns is None else list(map(str, [columns] if isinstance(columns, str | int) else columns))


def _plain(value: Any) -> Any:
    """An option as JSON holds it."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    return str(value) if isinstance(value, Path) else value.tolist() if hasattr(value, "tolist") else value
