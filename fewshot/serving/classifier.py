"""Few-shot classification as a scikit-learn estimator."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin, TransformerMixin, clone
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from datamodules.errors import InputError, require_at_least, require_at_most
from datamodules.tables.cells import Values
from datamodules.tables.raw import RawTable
from fewshot.adaptation.precision import exact_kernels, usable_device
from fewshot.serving.encoders import Encoder
from fewshot.serving.estimator import MOST_EXAMPLES, REASON, Estimator, row_reader
from fewshot.serving.fitted import FittedValues, Support, embed_support, fit_classes
from fewshot.serving.inputs import Skip, require_finite
from fewshot.serving.labels import indicator_of, log_priors, require_classes, require_no_gaps
from fewshot.serving.names import plain_name, spelled_out
from fewshot.serving.suggesting import MOST_CONSIDERED, TYPICAL, UNCERTAIN, Suggestions, choose_inputs, sample_of

MOST_CLASSES, MOST_TUNED_ON = 10_000, 20_000


class Answers(NamedTuple):
    """For the inputs at `positions`: probabilities, familiarity, whether that is too low, and which are examples.

    `points` are where they lie, as familiarity is measured.
    """

    positions: list[int]
    probabilities: NDArray[np.float64]
    familiarity: NDArray[np.float64]
    rejected: NDArray[np.bool_]
    is_example: NDArray[np.bool_]
    points: Tensor

    @property
    def choices(self) -> NDArray[np.int64]:
        """The most probable classes, and −1 where the input is rejected."""
        return np.where(self.rejected, -1, self.probabilities.argmax(1))


class Classifier(ClassifierMixin, TransformerMixin, Estimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Labels images, texts or a table's rows from a few examples of each class.

    Examples:
        >>> fewshot.Classifier().fit([[0, 1], [0, 2], [5, 1], [6, 2]], ["a", "a", "b", "b"]).predict([[5, 3]]).tolist()
        ['b']

    Args:
        backbone: A timm or a sentence-transformers model. By default, DINOv2 small, or for texts MiniLM unless
            the examples show that another encoding is better.
        inputs: What the inputs are. `auto` takes strings for texts, unless they are files or end as images do.
            The columns of an `embedding` keep their relative sizes, and those of `features` are each standardised.
        classes: Labels, or a mapping from each to its description, which may include classes that have no example.
            For images, the default backbone is then CLIP, which reads names too.
        use_names: Take the classes' names as evidence, as far as the examples bear them out. Texts and CLIP can.
        priors: How common the classes are: `equal`, as in the `support` set, or a mapping from each to its share.
        reject: Give out-of-distribution queries the label "", or among numbers −1 or lower. It is the share of
            in-distribution queries that are rejected too.
        tune: Fine-tune the backbone, and keep that if held-out examples show that it helps.
        size: The side of an image. By default the backbone's own, but 224 for the default one.
        squash: Squash each image to a square, rather than crop it as the backbone's publisher does.
        levels: The values of black and white in images of over 8 bits. By default, the examples show them.
        prompt: What goes before each text, such as E5's "query: ". By default, the model's own default prompt.
        text: The column of a frame that holds texts, to be used beside its other columns.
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
        cache: Keep embeddings in the cache folder, and look there first.
        seed: Fixes the randomness in tuning and in `suggest`.

    Attributes:
        classes_: The labels, sorted. For tags, the indicator matrix's columns.
        multilabel_: Whether it was fitted on tags.
        held_out_accuracy_: The share of left-out examples that the rest label rightly, or NaN if none can be.
    """

    def __init__(
        self,
        backbone: str | None = None,
        *,
        inputs: Literal["auto", "image", "text", "features", "embedding"] = "auto",
        classes: Sequence[Any] | Mapping[Any, str] | None = None,
        use_names: bool = True,
        priors: Literal["equal", "support"] | Mapping[Any, float] = "equal",
        reject: float | None = None,
        tune: bool = False,
        size: int | None = None,
        squash: bool = False,
        levels: Sequence[float] | None = None,
        prompt: str | None = None,
        text: str | None = None,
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
        cache: bool = True,
        seed: int = 0,
    ) -> None:
        self.backbone, self.inputs, self.reject, self.tune = backbone, inputs, reject, tune
        self.size, self.squash, self.run_dir, self.trust = size, squash, run_dir, trust
        self.levels, self.device, self.bfloat16, self.seed = levels, device, bfloat16, seed
        self.features, self.categories, self.ignore, self.keep = features, categories, ignore, keep
        self.prompt, self.decimal, self.day_first, self.exact_labels = prompt, decimal, day_first, exact_labels
        self.classes, self.use_names, self.priors, self.text, self.cache = classes, use_names, priors, text, cache

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    # Fitting.

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        names: Sequence[str] | None = None,
        skip: Skip | None = None,
        queries: Any = None,
        reasons: Sequence[str] | None = None,
    ) -> Self:
        """Learn from paths, PIL images, image arrays, texts, a pandas or Polars frame, or a matrix.

        With `classes`, there may be no inputs. If `y` is an indicator matrix, an input has any number of tags.

        Args:
            names: What to call each example in messages and reports. By default, its path, text or position.
            skip: Is called with the position and the error of an input that cannot be read, which is then left out.
            queries: The rows that will be labelled. They serve only to tell a measurement from an identifier or,
                with no example, which language the texts are in.
            reasons: Why `suggest` chose each example, or "" if it did not. They keep the held-out accuracy unbiased.
        """
        _require_share(self.reject)
        X, kind = self._inputs_and_kind(X, getattr(y, "name", None))
        if tags := indicator_of(y):
            return self._fit_tags(X, kind, *tags, names, skip, queries, _was_chosen(reasons, X))
        y = self._checked_labels(y, kind, len(X))
        classes, numbers = self._numbered(y)
        require_at_most(MOST_TUNED_ON if self.tune else MOST_EXAMPLES, examples=len(y))
        with torch.no_grad(), exact_kernels(usable_device(self.device)):
            dense = torch.from_numpy(np.unique(numbers, return_inverse=True)[1])
            sample = X
            if not len(y) and kind == "text":  # Something must show which language the texts are in.
                sample = list(queries if queries is not None else self._spelled_out(classes) or map(str, classes))[:500]
            encoder, sample = self._new_encoder(sample, kind, dense if len(y) else None, y, queries)
            support = embed_support(encoder, sample if len(y) else [], numbers.tolist(), names, skip, self.tune)
            chosen = _was_chosen(reasons, X)[support.rows]
            self._fit_classes(encoder, support, classes, numbers[support.rows], chosen)
        return self

    def partial_fit(
        self,
        X: Any,
        y: Any,
        classes: Any = None,
        *,
        names: Sequence[str] | None = None,
        skip: Skip | None = None,
        reasons: Sequence[str] | None = None,
    ) -> Self:
        """Add examples, which may be of new classes. The earlier ones are not read again, and keep their scaling.

        An input that is an example already gets its new label.

        Args:
            classes: For scikit-learn's sake. A class needs an example, or its name in the constructor's `classes`.
        """
        if not hasattr(self, "fitted_"):
            return self.fit(X, y, names=names, skip=skip, reasons=reasons)
        fitted = self.fitted_
        if self.multilabel_ or (fitted.verdict and fitted.verdict.kept):
            raise InputError("A tuned or multi-label classifier takes no more examples. Fit it again, on all of them.")
        chosen, X = _was_chosen(reasons, self._rows(X) if hasattr(X, "columns") else X), self._queries(X, True)
        y = self._checked_labels(y, fitted.encoder.kind, len(X))
        every, numbers = self._numbered(np.concatenate([self.classes_[fitted.y.cpu()], y]))
        require_at_most(MOST_EXAMPLES, examples=len(numbers))
        old, new = np.split(numbers, [len(fitted.y)])
        with torch.no_grad(), exact_kernels(usable_device(self.device)):
            more = embed_support(fitted.encoder, X, new.tolist(), names, skip)
            kept = fitted.not_among(more.x) if more.rows else list(range(len(old)))
            support = more._replace(
                x=torch.cat([fitted.x[kept], more.x]) if more.rows else fitted.x,
                names=[fitted.names[row] for row in kept] + more.names,
                may_coincide=torch.cat([fitted.may_coincide[kept], more.may_coincide]),
            )
            numbers = np.concatenate([old[kept], new[more.rows]])
            chosen = torch.cat([fitted.chosen[kept], chosen[more.rows]])
            self._fit_classes(fitted.encoder, support, every, numbers, chosen, may_tune=False)
        self.fitted_.columns = fitted.columns
        return self

    def _checked_labels(self, y: Any, kind: str, inputs: int) -> NDArray[Any]:
        if y is not None and not inputs and not len(y) and self.classes is not None:
            return np.asarray(list(self.classes))[:0]
        require_no_gaps(y)
        y = validate_data(Classifier(), y=y)  # On `self`, it would forget the columns' names.
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # That there are few of each class.
            check_classification_targets(y)
        if not self.exact_labels:
            require_classes(y.tolist(), of_rows=kind == "features")
        if inputs != len(y):
            raise InputError(f"Each input needs a label. There are {inputs} inputs and {len(y)} labels.")
        return y

    def _numbered(self, y: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """The classes of the labels and of `classes`, sorted, and each label's place among them."""
        every = y
        if self.classes is not None:
            # `card arrival` names the class `card_arrival`, and is no other.
            labelled = {plain_name(label) for label in np.unique(y).tolist()}
            named = np.asarray([name for name in self.classes if plain_name(name) not in labelled] or y[:1])
            if isinstance(self.classes, str) or (len(y) and (named.dtype.kind in "iuf") != (y.dtype.kind in "iuf")):
                raise InputError("classes must list labels as `y` has them, or map each to its description.")
            every = np.concatenate([y, named])
            if not self.exact_labels:
                require_classes(np.unique(every).tolist(), of_rows=False)
        classes, numbers = np.unique(every, return_inverse=True)
        if len(classes) < 2:
            raise InputError(
                f"There must be two classes or more. There are {len(y)} labels and {len(classes)} class(es)."
            )
        require_at_most(MOST_CLASSES, classes=len(classes))
        return classes, numbers[: len(y)]

    def _spelled_out(self, classes: NDArray[Any]) -> list[str] | None:
        return spelled_out(classes.tolist(), self.classes if isinstance(self.classes, Mapping) else {})

    def _name_vectors(self, encoder: Encoder, classes: NDArray[Any]) -> Tensor | None:
        words = self._spelled_out(classes) if self.use_names else None
        return encoder.of_names(words) if words else None

    def _fit_classes(
        self,
        encoder: Encoder,
        support: Support,
        classes: NDArray[Any],
        numbers: NDArray[np.int64],
        chosen: Tensor,
        may_tune: bool = True,
    ) -> None:
        vectors, tunes = self._name_vectors(encoder, classes), self.tune and may_tune
        if (lost := np.delete(classes, numbers).tolist()) and (vectors is None or tunes):
            if self.classes is None or lost[0] not in list(self.classes):
                raise InputError(f"No example of the class {lost[0]!r} can be read.")
            raise InputError(
                f"The class {lost[0]!r} has no example. It can do without one only if the classes' names are words or "
                "have descriptions, and are used, and there is no tuning."
            )
        y = torch.from_numpy(numbers)
        fitted = fit_classes(encoder, support, y, chosen, vectors, self.seed if tunes else None)
        log_priors(self.priors, classes, y)
        self.fitted_, self.classes_ = fitted, classes
        self.least_familiarity()

    def _fit_tags(
        self,
        X: Any,
        kind: str,
        y: NDArray[np.bool_],
        tags: NDArray[Any],
        names: Any,
        skip: Skip | None,
        queries: Any,
        chosen: Tensor,
    ) -> Self:
        for name in ("reject", "tune", "run_dir", "priors"):
            if getattr(self, name) not in (None, False, "equal"):
                raise InputError(f"{name} has no effect where an input has several tags. Leave it out.")
        if len(X) != len(y) or len(y) < 2:
            raise InputError(f"Each of two or more inputs needs a row of tags. There are {len(X)} and {len(y)}.")
        if self.classes is not None and tags.dtype.kind == "i":
            if len(self.classes) != len(tags):
                raise InputError(
                    f"classes must name the {len(tags)} columns of y in their order, and has {len(self.classes)}."
                )
            tags = np.asarray(list(self.classes))
        require_at_most(MOST_EXAMPLES, examples=len(y))
        require_at_most(MOST_CLASSES, classes=len(tags))
        # Where encodings are compared, each example's commonest tag stands in for its class.
        commonest = torch.from_numpy(np.unique((y * y.sum(0)).argmax(1), return_inverse=True)[1])
        with torch.no_grad(), exact_kernels(usable_device(self.device)):
            encoder, X = self._new_encoder(X, kind, commonest, None, queries)
            support = embed_support(encoder, X, [row.tobytes() for row in y], names, skip)
            if len(support.rows) < 2:
                raise InputError("There must be two or more examples that can be read, and are not copies.")
            vectors = self._name_vectors(encoder, tags)
            self.fitted_ = FittedValues(encoder, support.x, torch.from_numpy(y[support.rows]), support.names, vectors)
        self.classes_, self.fitted_.chosen = tags, chosen[support.rows]
        return self

    # What fitting found.

    @property
    def multilabel_(self) -> bool:
        """Whether it was fitted on tags, of which an input may have several."""
        return isinstance(self.fitted_, FittedValues)

    @property
    def held_out_accuracy_(self) -> float:
        """The share of left-out examples that it labels rightly. After `suggest`, of the random ones alone."""
        true, predicted = self.held_out_labels()
        return (true == predicted).reshape(len(true), -1).all(1).mean().item() if len(true) else np.nan

    def held_out_labels(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """The true and the predicted class numbers, or tags, of the examples that are a fair test when left out.

        Those that `suggest` chose for being typical or hard are not. Once it has chosen any, an example that is alone
        in its class counts too: left out, that class would be known by its name at most.
        """
        fitted, y = self.fitted_, self.fitted_.y.cpu()
        if self.multilabel_:
            rows, logits = fitted.head.held_out
            fair = ~fitted.chosen[rows]
            return y[rows[fair]].numpy(), (logits[fair].sigmoid() >= fitted.head.threshold).numpy()
        rows, logits = fitted.held_out
        predicted = (logits + self.log_priors()).argmax(1) if len(rows) else rows
        if fitted.chosen.any() and len(alone := (y.bincount()[y] == 1).nonzero()[:, 0]):
            rows, predicted = torch.cat([rows, alone]), torch.cat([predicted, self._without_own_example(alone)])
        fair = ~fitted.chosen[rows]
        return y[rows[fair]].numpy(), predicted[fair].numpy()

    def _without_own_example(self, rows: Tensor) -> Tensor:
        fitted, own = self.fitted_, self.fitted_.y[rows]
        others = fitted.logits(fitted.x[rows]).scatter(1, own[:, None], -torch.inf).argmax(1)
        if self.classes is None or fitted.name_vectors is None:
            return others.cpu()
        is_named = torch.from_numpy(np.isin(self.classes_[own.cpu()], list(self.classes))).to(own.device)
        return torch.where(is_named & ((fitted.x[rows] @ fitted.name_vectors.T).argmax(1) == own), own, others).cpu()

    def log_priors(self) -> Tensor:
        """What `priors` adds to each class's logit."""
        return log_priors(self.priors, self.classes_, self.fitted_.y.cpu())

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

    # Answering.

    def values_of(self, X: Any) -> Values:
        """A frame's rows as the numbers that an exported model takes. It stops if labels depend on an identifier."""
        reader = row_reader(self.fitted_.encoder)
        values, table = reader.values(self._rows(X))
        if table:
            reader.require_no_identifier(table, values, len(self.fitted_.y), self._likeliest)
        return values

    def _likeliest(self, values: Values) -> NDArray[np.int64]:
        return np.concatenate([answers.probabilities.argmax(1) for answers in self.answers(values, len(values))])

    def probabilities(self, logits: Tensor) -> Tensor:
        """In float64, under `priors`."""
        return logits.double().sigmoid() if self.multilabel_ else (logits.double() + self.log_priors()).softmax(1)

    def answers(self, inputs: Iterable[Any], count: int, skip: Skip | None = None) -> Iterator[Answers]:
        """Answer `count` inputs as they come, in the memory of one batch. `skip` is as in `fit`."""
        check_is_fitted(self)
        fitted, least, size = self.fitted_, self.least_familiarity(), self.fitted_.encoder.chunk
        if fitted.head.transductive:
            fitted.encoder.refuse_too_many(size := count, "query")
        else:
            size = max(1, min(size, 2**25 // max(1, len(fitted.y))))
        for positions, features in self._embedded(fitted.encoder, inputs, count, size, skip):
            with torch.no_grad(), exact_kernels(usable_device(self.device)):
                logits, familiar, is_example, points = fitted.answer(features)
            probabilities = self.probabilities(logits)
            require_finite(probabilities + familiar[:, None], partial(_numbered, positions))
            familiarity = familiar.double().numpy()
            yield Answers(
                positions, probabilities.numpy(), familiarity, familiarity < least, is_example.numpy(), points
            )

    def _all(self, X: Any, field: str) -> NDArray[Any]:
        X = self._queries(X)
        return np.concatenate([getattr(answers, field) for answers in self.answers(X, len(X))])

    def predict(self, X: Any) -> NDArray[Any]:
        """Each input's most probable class, unless `reject` turns it away. For tags, an indicator matrix."""
        check_is_fitted(self)
        if self.multilabel_:
            return (self.predict_proba(X) >= self.fitted_.head.threshold).astype(np.int64)
        choices = self._all(X, "choices")
        if not self.reject:
            return self.classes_[choices]
        nothing = "" if isinstance(self.classes_[0], str) else min(0, self.classes_[0]) - 1
        return np.append(self.classes_, nothing)[choices]

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """(inputs, classes), if each input is of one of the classes and they are as common as `priors` says."""
        return self._all(X, "probabilities")

    def familiarity(self, X: Any) -> NDArray[np.float64]:
        """The cosine of each input to the nearest example."""
        return self._all(X, "familiarity")

    # Choosing what to label.

    def suggest(self, pool: Any, count: int = 50, *, labelled: Any = None, skip: Skip | None = None) -> Suggestions:
        """Which inputs of a pool to label next. They cover the pool and, after `fit`, follow the doubt too.

        Args:
            labelled: Before `fit`, any inputs that have a label already.
            skip: As in `fit`.
        """
        require_at_least(1, count=count)
        require_at_most(MOST_CONSIDERED // 2, count=count)
        if fitted := getattr(self, "fitted_", None):
            encoder, pool = fitted.encoder, self._queries(pool, may_be_new=True)
        else:
            blank = clone(self)  # Looking at a pool fits nothing.
            pool, kind = blank._inputs_and_kind(pool)
            if not len(pool):
                raise InputError("There are no inputs.")
            with torch.no_grad():
                sample = pool if kind == "features" else [pool[i] for i in sample_of(len(pool), self.seed, 500)]
                encoder, sample = blank._new_encoder(sample, kind, None)
            pool = sample if kind == "features" else pool
        considered = sample_of(len(pool), self.seed)
        rows, x = self._features_of(
            encoder, [pool[i] for i in considered], skip and (lambda i, error: skip(considered[i], error))
        )
        if fitted:
            with torch.no_grad():
                found = self.suggest_among(encoder.space(x, fitted.x), self._doubt(x), count)
        else:
            known = x[:0]
            if labelled is not None and len(labelled):
                is_table = encoder.kind == "features"
                inputs = row_reader(encoder).values(self._rows(labelled))[0] if is_table else list(labelled)
                known = self._features_of(encoder, inputs, lambda *_: None)[1]
            found = choose_inputs(
                x.flatten(1), known.flatten(1), slice(None), None, count, self.seed, not encoder.has_columns
            )
        return found._replace(positions=[considered[rows[i]] for i in found.positions])

    @torch.no_grad()
    def suggest_among(self, points: Tensor, doubt: Tensor, count: int) -> Suggestions:
        """`suggest`, for inputs that have been answered. `doubt` is 1 less the lead of each one's likeliest class."""
        fitted = self.fitted_
        covering = fitted.chosen if fitted.chosen.any() else slice(None)
        return choose_inputs(
            points,
            fitted.encoder.space(fitted.x, fitted.x),
            covering,
            doubt,
            count,
            self.seed,
            not fitted.encoder.has_columns,
        )

    def _features_of(self, encoder: Encoder, inputs: Any, skip: Skip | None) -> tuple[list[int], Tensor]:
        if not (parts := list(self._embedded(encoder, inputs, len(inputs), encoder.chunk, skip))):
            raise InputError("None of the inputs can be read.")
        rows = [row for positions, _ in parts for row in positions]
        return rows, require_finite(torch.cat([x for _, x in parts]), lambda i: f"input {rows[i] + 1}")

    @torch.no_grad()
    def _doubt(self, features: Tensor) -> Tensor:
        """From 0 to 1: how near the two likeliest classes are, or how near any tag is to an even chance."""
        logits = torch.cat([self.fitted_.logits(part).cpu() for part in features.split(self.fitted_.encoder.chunk)])
        if self.multilabel_:
            return 1 - (2 * self.probabilities(logits) - 1).abs().amin(1)
        first, second = self.probabilities(logits).topk(2).values.T
        return 1 - (first - second)


def _was_chosen(reasons: Sequence[str] | None, X: Any) -> Tensor:
    """Whether `suggest` chose each input for what it is. A frame may say so in the column that the command writes."""
    if reasons is None:
        reasons = X.texts(REASON) if isinstance(X, RawTable) and X.has(REASON) else [""] * len(X)
    if len(reasons) != len(X):
        raise InputError(f"There are {len(reasons)} reasons for {len(X)} inputs. Give one for each, or none.")
    return torch.tensor([reason in (TYPICAL, UNCERTAIN) for reason in reasons], dtype=torch.bool)


def _require_share(reject: float | None) -> None:
    if reject is not None and not 0 <= reject < 1:
        raise InputError(f"reject is a share between 0 and 1, such as 0.05, but is {reject}.")


def _numbered(positions: list[int], row: int) -> str:
    return f"query {positions[row] + 1}"
