"""Few-shot classification as a scikit-learn estimator."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from datamodules.errors import InputError, require_at_most, require_one_of
from datamodules.storage.files import atomic_write
from datamodules.storage.hub import DEFAULT_TEXT_BACKBONE
from datamodules.storage.sentences import TextFormat
from datamodules.tables.cells import Values
from datamodules.tables.raw import RawTable, Reading
from datamodules.tables.schema import Declared
from fewshot.adaptation.precision import exact_kernels, usable_device
from fewshot.networks.pretrained import DEFAULT_BACKBONE
from fewshot.serving import saving
from fewshot.serving.encoders import Encoder, ImageEncoder
from fewshot.serving.fitted import fit_support
from fewshot.serving.inputs import Skip, kind_of, listed, read_in_chunks, require_finite, require_kind
from fewshot.serving.labels import require_classes, require_no_gaps
from fewshot.serving.rows import RowEncoder, rows_of, table_of
from fewshot.serving.texts import TextEncoder

MOST_EXAMPLES, MOST_CLASSES, MOST_TUNED_ON = 200_000, 10_000, 20_000
_LEARNED = ("classes_", "n_features_in_", "feature_names_in_")
#: The options that only some kinds of input take.
_OPTIONS = {
    "image": ("backbone", "tune", "size", "squash", "levels", "bfloat16"),
    "text": ("backbone", "tune", "prompt", "bfloat16"),
    "features": ("features", "categories", "ignore", "keep"),
}


class Answers(NamedTuple):
    """For the inputs at `positions`: probabilities, familiarity, whether that is too low, and which are examples."""

    positions: list[int]
    probabilities: NDArray[np.float64]
    familiarity: NDArray[np.float64]
    rejected: NDArray[np.bool_]
    is_example: NDArray[np.bool_]

    @property
    def choices(self) -> NDArray[np.int64]:
        """The most probable classes, and −1 where the input is rejected."""
        return np.where(self.rejected, -1, self.probabilities.argmax(1))


class Classifier(ClassifierMixin, BaseEstimator):
    """Labels images, texts or a table's rows from a few examples of each class.

    Example:
        >>> fewshot.Classifier().fit([[0, 1], [0, 2], [5, 1], [6, 2]], ["a", "a", "b", "b"]).predict([[5, 3]]).tolist()
        ['b']

    Args:
        backbone: A timm or a sentence-transformers model. By default, DINOv2 small, or for texts MiniLM unless
            the examples show that another encoding is better.
        inputs: What the inputs are. `auto` takes strings for texts, unless they are files or end as images do.
            The columns of an `embedding` keep their relative sizes, and those of `features` are each standardised.
        reject: Label "" (among numbers, −1 or lower) what is less familiar than all but this share of true members.
        tune: Fine-tune the backbone, and keep that if held-out examples show that it helps.
        size: The side of an image. By default the backbone's own, but 224 for the default one.
        squash: Squash each image to a square, rather than crop it as the backbone's publisher does.
        levels: The values of black and white in images of over 8 bits. By default, the examples show them.
        prompt: What goes before each text, such as E5's "query: ". By default, the model's own default prompt.
        features: The only columns of a table to use. By default, all but identifiers.
        categories: Columns whose numbers are only names, such as postcodes.
        ignore: Columns that are no features.
        keep: Columns to use even if they look like identifiers.
        decimal: The decimal mark of numbers that a frame holds as text, where they leave it in doubt.
        day_first: Whether 03/04/2024 is in April, where a frame's dates leave it in doubt.
        exact_labels: Take each label as a class, even if the labels look like measurements or tags, or one is −1.
        run_dir: A trained run, whose preprocessing, network and method replace the backbone and the head.
        trust: Modules whose classes that run may build, beyond this package's.
        device: Where to compute.
        bfloat16: Run the backbone in bfloat16.
        seed: Fixes the randomness in tuning.

    Attributes:
        classes_: The labels, sorted.
        held_out_accuracy_: The share of left-out examples that the rest label rightly, or NaN if none can be.
    """

    def __init__(
        self,
        backbone: str | None = None,
        *,
        inputs: Literal["auto", "image", "text", "features", "embedding"] = "auto",
        reject: float | None = None,
        tune: bool = False,
        size: int | None = None,
        squash: bool = False,
        levels: Sequence[float] | None = None,
        prompt: str | None = None,
        features: Sequence[str] | None = None,
        categories: Sequence[str] | None = None,
        ignore: Sequence[str] | None = None,
        keep: Sequence[str] | None = None,
        decimal: Literal[".", ","] | None = None,
        day_first: bool | None = None,
        exact_labels: bool = False,
        run_dir: str | Path | None = None,
        trust: Collection[str] = (),
        device: str = "cpu",
        bfloat16: bool = False,
        seed: int = 0,
    ) -> None:
        self.backbone, self.inputs, self.reject, self.tune = backbone, inputs, reject, tune
        self.size, self.squash, self.run_dir, self.trust = size, squash, run_dir, trust
        self.levels, self.device, self.bfloat16, self.seed = levels, device, bfloat16, seed
        self.features, self.categories, self.ignore, self.keep = features, categories, ignore, keep
        self.prompt, self.decimal, self.day_first, self.exact_labels = prompt, decimal, day_first, exact_labels

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.three_d_array = True
        return tags

    def fit(
        self, X: Any, y: Any, *, names: Sequence[str] | None = None, skip: Skip | None = None, queries: Any = None
    ) -> Self:
        """Learn from paths, PIL images, image arrays, texts, a pandas or Polars frame, or a matrix.

        Args:
            names: What to call each example in messages and reports. By default, its path, text or position.
            skip: Is called with the position and the error of an input that cannot be read, which is then left out.
            queries: The rows that will be labelled. They serve only to tell a measurement from an identifier.
        """
        require_one_of(("auto", "image", "text", "features", "embedding"), inputs=self.inputs)
        _require_share(self.reject)
        X = listed(X, as_rows=self.inputs in ("features", "embedding"))
        kind = {"embedding": "features"}.get(self.inputs, self.inputs)
        require_kind(X, kind := kind_of(X) if kind == "auto" else kind)
        for name in set().union(*_OPTIONS.values()).difference(() if self.run_dir else _OPTIONS[kind]):
            if getattr(self, name):
                raise InputError(f"{name} has no effect with {'a run_dir' if self.run_dir else kind}. Leave it out.")
        label, y = getattr(y, "name", None), self._checked_labels(y, kind)
        classes, numbers = np.unique(y, return_inverse=True)
        X = self._rows(X) if kind == "features" else X
        if isinstance(X, RawTable) and label in X.names:
            X = replace(X, label=label)
        if len(X) != len(y) or len(classes) < 2:
            raise InputError(
                f"Each input needs a label, and there must be two classes or more. There are {len(X)} inputs, "
                f"{len(y)} labels and {len(classes)} class(es)."
            )
        require_at_most(MOST_TUNED_ON if self.tune else MOST_EXAMPLES, examples=len(y))
        require_at_most(MOST_CLASSES, classes=len(classes))
        with torch.no_grad(), exact_kernels(device := usable_device(self.device)):
            encoder, X = self._row_encoder(X, y, queries) if kind == "features" else (self._encoder(kind), X)
            encoder.network.to(device)
            encoder.bfloat16 = self.bfloat16
            self.fitted_ = fit_support(encoder, X, classes, numbers, names, skip, self.seed if self.tune else None)
        self.classes_ = classes
        self.least_familiarity()
        return self

    def _checked_labels(self, y: Any, kind: str) -> NDArray[Any]:
        require_no_gaps(y)
        y = validate_data(self, y=y)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # That there are few of each class.
            check_classification_targets(y)
        if not self.exact_labels:
            require_classes(y.tolist(), of_rows=kind == "features")
        return y

    def _rows(self, X: Any) -> RawTable | Values:
        return rows_of(X, Reading(decimal=self.decimal, day_first=self.day_first))

    def _encoder(self, kind: str) -> Encoder:
        if self.run_dir:
            from fewshot.serving.adapted import RunEncoder  # Lightning is slow to import.

            encoder = RunEncoder(Path(self.run_dir), [self.trust] if isinstance(self.trust, str) else self.trust)
            encoder.require_classifier_of(kind)
            return encoder
        if kind == "image":
            return ImageEncoder.published(self.backbone or DEFAULT_BACKBONE, self.size, self.squash, self.levels)
        format = TextFormat(self.backbone or DEFAULT_TEXT_BACKBONE, self.prompt)
        return TextEncoder(format.record(), may_choose=not self.backbone)

    def _row_encoder(self, rows: RawTable | Values, y: NDArray[Any], queries: Any) -> tuple[Encoder, Values]:
        """The encoder of these rows, and their values."""
        if isinstance(rows, RawTable):
            self.feature_names_in_ = np.array([name for name in rows.names if name != rows.label], object)
        self.n_features_in_ = len(self.feature_names_in_) if isinstance(rows, RawTable) else rows.shape[1]
        if self.run_dir:
            encoder = self._encoder("features")
            return encoder, _row_reader(encoder).values(rows)[0]
        table, embedding = rows if isinstance(rows, RawTable) else table_of(rows), self.inputs == "embedding"
        if queries is not None and not isinstance(queries := self._rows(queries), RawTable):
            queries = table_of(queries, table.names)
        declared = Declared(*(_names(getattr(self, name)) for name in _OPTIONS["features"]))
        encoder, values = RowEncoder.fitted(table, declared, y, queries)
        if embedding or (self.inputs == "auto" and table is not rows):
            encoder.consider_one_scale(values, torch.from_numpy(np.unique(y, return_inverse=True)[1]), embedding)
        return encoder, values

    def columns_used(self) -> list[str]:
        """The columns that a table of queries needs."""
        return _row_reader(self.fitted_.encoder).format.features

    def values_of(self, X: Any) -> Values:
        """A table's rows as `answers` takes them. It stops if their labels would depend on an identifier."""
        reader = _row_reader(self.fitted_.encoder)
        values, table = reader.values(self._rows(X))
        if table:
            reader.require_no_identifier(table, values, len(self.fitted_.y), self._likeliest)
        return values

    def _likeliest(self, values: Values) -> NDArray[np.int64]:
        return np.concatenate([answers.probabilities.argmax(1) for answers in self.answers(values, len(values))])

    @property
    def held_out_accuracy_(self) -> float:
        rows, logits = self.fitted_.held_out
        return (logits.argmax(1) == self.fitted_.y.cpu()[rows]).double().mean().item()

    def least_familiarity(self) -> float:
        """What `reject` comes to: its quantile of the familiarity of support examples, each left out in turn."""
        _require_share(self.reject)
        if not self.reject:
            return -np.inf
        if not (count := len(self.fitted_.members)):
            raise InputError("reject learns how alike true members are, so some class needs two examples or more.")
        if self.reject * (count + 1) < 1:
            warnings.warn(
                f"With {count} examples to learn from, up to {1 / (count + 1):.0%} of true members may be rejected.",
                stacklevel=1,
            )
        return float(np.quantile(self.fitted_.members.numpy(), self.reject, method="weibull"))

    def answers(self, inputs: Iterable[Any], count: int, skip: Skip | None = None) -> Iterator[Answers]:
        """Answer `count` inputs as they come, in the memory of one batch. `skip` is as in `fit`."""
        check_is_fitted(self, "classes_")
        fitted, least, size = self.fitted_, self.least_familiarity(), self.fitted_.encoder.chunk
        if fitted.head.transductive:
            fitted.encoder.refuse_too_many(size := count, "query")  # type: ignore[attr-defined]
        else:
            size = max(1, min(size, 2**25 // len(fitted.y)))
        for positions, items in read_in_chunks(fitted.encoder, inputs, count, size, "Labelling", skip):
            with torch.no_grad(), exact_kernels(usable_device(self.device)):
                logits, familiar, is_example = fitted.answer(fitted.encoder.embed(items))
            probabilities = logits.double().softmax(1)
            require_finite(probabilities + familiar[:, None], partial(_numbered, positions))
            familiarity = familiar.double().numpy()
            yield Answers(positions, probabilities.numpy(), familiarity, familiarity < least, is_example.numpy())

    def _all(self, X: Any, field: str) -> NDArray[Any]:
        check_is_fitted(self, "classes_")
        kind = self.fitted_.encoder.kind
        require_kind(X := listed(X, as_rows=kind == "features"), kind)
        if not len(X := self._rows(X) if kind == "features" else X):
            raise InputError("There are no inputs.")
        X = self.values_of(X) if kind == "features" else X
        return np.concatenate([getattr(answers, field) for answers in self.answers(X, len(X))])

    def predict(self, X: Any) -> NDArray[Any]:
        """The most probable class of each input, but for those that `reject` turns away."""
        choices = self._all(X, "choices")
        if not self.reject:
            return self.classes_[choices]
        nothing = "" if isinstance(self.classes_[0], str) else min(0, self.classes_[0]) - 1
        return np.append(self.classes_, nothing)[choices]

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """(inputs, classes), on the assumption that each input is of one of the classes, and that all are as common."""
        return self._all(X, "probabilities")

    def familiarity(self, X: Any) -> NDArray[np.float64]:
        """The cosine of each input to the nearest example."""
        return self._all(X, "familiarity")

    def summary(self) -> str:
        """What fitting settled: a table's columns, the encoding of texts, and whether tuning was kept."""
        check_is_fitted(self, "classes_")
        return "\n".join(map(str, filter(None, [*self.fitted_.encoder.remarks(), self.fitted_.verdict])))

    def save(self, path: str | Path) -> None:
        """Write one file, which `load` reads without running any code from it."""
        with atomic_write(Path(path).resolve()) as file:
            file.write(self.to_bytes())

    def to_bytes(self) -> bytes:
        """What `save` writes."""
        check_is_fitted(self, "classes_")
        options = self.get_params() | {"run_dir": self.run_dir and str(self.run_dir)}
        options |= {name: _names(options[name]) for name in _OPTIONS["features"]}
        options = {name: x.item() if isinstance(x, np.generic) else x for name, x in options.items()}
        del options["trust"], options["device"]
        learned = {name: np.asarray(vars(self)[name]) for name in _LEARNED if name in vars(self)}
        about = {"options": options, **{name: [x.tolist(), x.dtype.str] for name, x in learned.items()}}
        return saving.to_bytes(self.fitted_, about)

    @classmethod
    def load(cls, path: str | Path, *, device: str = "cpu", trust: Collection[str] = ()) -> Self:
        """What `save` wrote. A published backbone comes from its hub or its cache again."""
        fitted, about = saving.from_bytes(Path(path).read_bytes(), path, trust, usable_device(device))
        classifier = cls(**about.pop("options"), device=device, trust=trust)
        for name in about.keys() & _LEARNED:
            setattr(classifier, name, np.array(*about[name])[()])
        classifier.fitted_, fitted.encoder.bfloat16 = fitted, classifier.bfloat16
        return classifier


def _row_reader(encoder: Any) -> RowEncoder:
    return encoder if isinstance(encoder, RowEncoder) else encoder.reader


def _names(columns: Any) -> list[str] | None:
    """A matrix's columns are named by their positions."""
    return None if columns is None else list(map(str, [columns] if isinstance(columns, str | int) else columns))


def _require_share(reject: float | None) -> None:
    if reject is not None and not 0 <= reject < 1:
        raise InputError(f"reject is a share between 0 and 1, such as 0.05, but is {reject}.")


def _numbered(positions: list[int], row: int) -> str:
    return f"query {positions[row] + 1}"
