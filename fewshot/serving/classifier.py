"""Few-shot classification as a scikit-learn estimator."""

import warnings
from collections.abc import Collection, Iterable, Iterator, Sequence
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
from datamodules.storage.copies import distinct
from datamodules.storage.files import atomic_write
from datamodules.storage.hub import DEFAULT_TEXT_BACKBONE
from fewshot.adaptation.precision import exact_kernels, usable_device
from fewshot.networks.pretrained import DEFAULT_BACKBONE
from fewshot.serving.encoders import Encoder, ImageEncoder, RowEncoder, TextEncoder
from fewshot.serving.fitted import Fitted
from fewshot.serving.held_out import familiarity, shuffled_within_classes
from fewshot.serving.inputs import Skip, kind_of, listed, name_of, read_in_chunks, require_finite, require_kind
from fewshot.serving.tuning import tune

MOST_EXAMPLES, MOST_CLASSES, MOST_TUNED_ON = 200_000, 10_000, 20_000
_MOST_MEMBERS = 5000
_LEARNED = ("classes_", "n_features_in_", "feature_names_in_")


class Answers(NamedTuple):
    """For the inputs at `positions`: each class's probability, the familiarity, and whether that is too low."""

    positions: list[int]
    probabilities: NDArray[np.float64]
    familiarity: NDArray[np.float64]
    rejected: NDArray[np.bool_]

    @property
    def choices(self) -> NDArray[np.int64]:
        """The most probable classes, and −1 where the input is rejected."""
        return np.where(self.rejected, -1, self.probabilities.argmax(1))


class Classifier(ClassifierMixin, BaseEstimator):
    """Labels images, texts or rows of numbers from a few examples of each class.

    Example:
        >>> fewshot.Classifier().fit([[0, 1], [0, 2], [5, 1], [6, 2]], ["a", "a", "b", "b"]).predict([[5, 3]]).tolist()
        ['b']

    Args:
        backbone: A timm or a sentence-transformers model. By default, DINOv2 small or MiniLM.
        inputs: What the inputs are. `auto` takes strings for texts, unless they are files or end as images do.
        reject: Label "" (among numbers, −1 or lower) what is less familiar than all but this share of true members.
        tune: Fine-tune the backbone, and keep that if held-out examples show that it helps.
        size: The side of an image. By default the backbone's own, but 224 for the default one.
        squash: Squash each image to a square, rather than crop it as the backbone's publisher does.
        levels: The values of black and white in images of over 8 bits. By default, the examples show them.
        run_dir: A trained run, whose preprocessing, network and method replace the backbone and the head.
        trust: Modules whose classes that run may build, beyond this package's.
        device: Where to compute.
        bfloat16: Run the backbone in bfloat16.
        seed: Fixes the chance in tuning.

    Attributes:
        classes_: The labels, sorted.
        held_out_accuracy_: The share of left-out examples that the rest label rightly, or NaN if none can be.
    """

    def __init__(
        self,
        backbone: str | None = None,
        *,
        inputs: Literal["auto", "image", "text", "features"] = "auto",
        reject: float | None = None,
        tune: bool = False,
        size: int | None = None,
        squash: bool = False,
        levels: Sequence[float] | None = None,
        run_dir: str | Path | None = None,
        trust: Collection[str] = (),
        device: str = "cpu",
        bfloat16: bool = False,
        seed: int = 0,
    ) -> None:
        self.backbone, self.inputs, self.reject, self.tune = backbone, inputs, reject, tune
        self.size, self.squash, self.run_dir, self.trust = size, squash, run_dir, trust
        self.levels, self.device, self.bfloat16, self.seed = levels, device, bfloat16, seed

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.three_d_array = True
        return tags

    def fit(self, X: Any, y: Any, *, names: Sequence[str] | None = None, skip: Skip | None = None) -> Self:
        """Learn from paths, PIL images, image arrays, texts or a matrix.

        Args:
            names: What to call each example in messages and reports. By default, its path, text or position.
            skip: Is called with the position and the error of an input that cannot be read, which is then left out.
        """
        require_one_of(("auto", "image", "text", "features"), inputs=self.inputs)
        _require_share(self.reject)
        X, y = listed(X), validate_data(self, y=y)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # That there are few of each class.
            check_classification_targets(y)
        classes, numbers = np.unique(y, return_inverse=True)
        kind = kind_of(X) if self.inputs == "auto" else self.inputs
        require_kind(X, kind)
        if kind == "features":
            X = validate_data(self, X, dtype=np.float64, ensure_all_finite="allow-nan")
        if len(X) != len(y) or len(classes) < 2:
            raise InputError(
                f"Each input needs a label, and there must be two classes or more. There are {len(X)} inputs, "
                f"{len(y)} labels and {len(classes)} class(es)."
            )
        require_at_most(MOST_TUNED_ON if self.tune else MOST_EXAMPLES, examples=len(y))
        require_at_most(MOST_CLASSES, classes=len(classes))
        with torch.no_grad(), exact_kernels(usable_device(self.device)):
            self.fitted_ = self._fit(self._encoder(kind), X, numbers, classes, names, skip)
        self.classes_ = classes
        self.least_familiarity()
        return self

    def _encoder(self, kind: str) -> Encoder:
        takes = {
            "image": ("backbone", "tune", "size", "squash", "levels", "bfloat16"),
            "text": ("backbone", "tune", "bfloat16"),
        }
        for name in set(takes["image"]).difference(() if self.run_dir else takes.get(kind, ())):
            if getattr(self, name):
                raise InputError(f"{name} has no effect with {'a run_dir' if self.run_dir else kind}. Leave it out.")
        device = usable_device(self.device)
        encoder: Encoder
        if self.run_dir:
            from fewshot.serving.adapted import RunEncoder  # Lightning is slow to import.

            encoder = RunEncoder(Path(self.run_dir), [self.trust] if isinstance(self.trust, str) else self.trust)
            encoder.require_classifier_of(kind, getattr(self, "n_features_in_", 0))
        elif kind == "image":
            encoder = ImageEncoder.published(self.backbone or DEFAULT_BACKBONE, self.size, self.squash, self.levels)
        else:
            encoder = TextEncoder(self.backbone or DEFAULT_TEXT_BACKBONE) if kind == "text" else RowEncoder()
        encoder.network.to(device)
        encoder.bfloat16 = self.bfloat16
        return encoder

    def _fit(
        self,
        encoder: Encoder,
        X: Sequence[Any],
        numbers: Any,
        classes: Any,
        called: Sequence[str] | None,
        skip: Skip | None,
    ) -> Fitted:
        encoder.measure(X)
        positions, identities, items, parts = list[int](), list[object](), list[Any](), []
        for where, chunk in read_in_chunks(encoder, X, len(X), encoder.chunk, "Support", skip):
            positions += where
            identities += map(encoder.identity, chunk)
            items += chunk if self.tune else []
            parts.append(encoder.embed(chunk))
        names = [called[i] if called else name_of(X[i], i) for i in positions]
        kept = distinct(identities, numbers[positions].tolist(), names)
        for name in np.delete(classes, numbers[positions][kept])[:1].tolist():
            raise InputError(f"No example of the class {name!r} can be read, or stands in that class alone.")
        names, x = [names[i] for i in kept], torch.cat(parts)[kept]
        y = torch.from_numpy(numbers[positions][kept]).to(require_finite(x, names.__getitem__).device)
        items = [items[i] for i in kept] if self.tune else []
        verdict, trial = tune(encoder, items, x, y, self.seed) if self.tune else (None, None)
        if trial:
            x = encoder.embed(items)
            head = encoder.head(x, y, trial.weights)
            return Fitted(encoder, head, x, y, names, trial.held_out, trial.familiarity, verdict)
        head, rows = encoder.head(x, y), shuffled_within_classes(y.cpu())
        space, rows = head.space(x), rows[:: 1 + len(rows) // _MOST_MEMBERS]
        return Fitted(encoder, head, x, y, names, head.held_out, familiarity(space[rows], space, rows), verdict)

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
                logits, familiar = fitted.answer(fitted.encoder.embed(items))
            probabilities = logits.double().softmax(1)
            require_finite(probabilities + familiar[:, None], partial(_numbered, positions))
            yield Answers(positions, probabilities.numpy(), familiar.double().numpy(), familiar.numpy() < least)

    def _all(self, X: Any, field: str) -> NDArray[Any]:
        check_is_fitted(self, "classes_")
        require_kind(X := listed(X), self.fitted_.encoder.kind)
        if self.fitted_.encoder.kind == "features":
            X = validate_data(self, X, dtype=np.float64, ensure_all_finite="allow-nan", reset=False)
        if not len(X):
            raise InputError("There are no inputs.")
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

    def save(self, path: str | Path) -> None:
        """Write one file, which `load` reads without running any code from it."""
        check_is_fitted(self, "classes_")
        options = self.get_params() | {"run_dir": self.run_dir and str(self.run_dir)}
        options = {name: x.item() if isinstance(x, np.generic) else x for name, x in options.items()}
        del options["trust"], options["device"]
        learned = {name: np.asarray(vars(self)[name]) for name in _LEARNED if name in vars(self)}
        about = {"options": options, **{name: [x.tolist(), x.dtype.str] for name, x in learned.items()}}
        with atomic_write(Path(path)) as file:
            file.write(self.fitted_.as_bytes(about))

    @classmethod
    def load(cls, path: str | Path, *, device: str = "cpu", trust: Collection[str] = ()) -> Self:
        """What `save` wrote. A published backbone comes from its hub or its cache again."""
        fitted, about = Fitted.from_bytes(Path(path).read_bytes(), path, trust, usable_device(device))
        classifier = cls(**about.pop("options"), device=device, trust=trust)
        for name in about.keys() & _LEARNED:
            setattr(classifier, name, np.array(*about[name])[()])
        classifier.fitted_, fitted.encoder.bfloat16 = fitted, classifier.bfloat16
        return classifier


def _require_share(reject: float | None) -> None:
    if reject is not None and not 0 <= reject < 1:
        raise InputError(f"reject is a share between 0 and 1, such as 0.05, but is {reject}.")


def _numbered(positions: list[int], row: int) -> str:
    return f"query {positions[row] + 1}"
