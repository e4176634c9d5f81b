"""Few-shot regression as a scikit-learn estimator."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.stats import rankdata
from sklearn.base import RegressorMixin, TransformerMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from datamodules.errors import InputError, require_at_most
from fewshot.adaptation.precision import exact_kernels, usable_device
from fewshot.serving.estimator import MOST_EXAMPLES, Estimator
from fewshot.serving.fitted import FittedValues, embed_support
from fewshot.serving.held_out import leave_out
from fewshot.serving.inputs import Skip, require_finite
from fewshot.serving.kernel_head import KernelHead

_BINS, _MOST_REFITTED, _FOLDS = 3, 200, 10


class Regressor(RegressorMixin, TransformerMixin, Estimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Predicts a number, with an interval, for a table's rows, texts or images, from a few examples.

    Examples:
        >>> regressor = fewshot.Regressor().fit([[0.5], [1.2], [2.1], [3.6], [4.4]], [1.0, 2.4, 4.2, 7.2, 8.8])
        >>> regressor.predict([[2.5]]).round().tolist()
        [5.0]

    Its arguments are those of `Classifier`.

    Attributes:
        held_out_r2_: The R² of the examples, when each is predicted by the rest, or with up to 200 by nine tenths.
    """

    def __init__(
        self,
        backbone: str | None = None,
        *,
        inputs: Literal["auto", "image", "text", "features", "embedding"] = "auto",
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
        device: str = "cpu",
        bfloat16: bool = False,
        cache: bool = True,
    ) -> None:
        self.backbone, self.inputs, self.size, self.squash, self.levels = backbone, inputs, size, squash, levels
        self.prompt, self.text, self.decimal, self.day_first = prompt, text, decimal, day_first
        self.features, self.categories, self.ignore, self.keep = features, categories, ignore, keep
        self.device, self.bfloat16, self.cache = device, bfloat16, cache

    def fit(
        self, X: Any, y: Any, *, names: Sequence[str] | None = None, skip: Skip | None = None, queries: Any = None
    ) -> Self:
        """Learn from a frame, a matrix, texts or images, and a number for each. The rest is as in `Classifier.fit`."""
        X, kind = self._inputs_and_kind(X, getattr(y, "name", None))
        y = validate_data(self, y=y, y_numeric=True).astype(np.float64)
        if len(X) != len(y) or len(y) < 2:
            raise InputError(
                f"Each input needs a target, and there must be two or more. There are {len(X)} input(s) and "
                f"{len(y)} target(s): 1 sample shows no trend."
            )
        require_at_most(MOST_EXAMPLES, examples=len(y))
        # Low, middle and high targets stand in for classes, where encodings are compared.
        bins = np.unique((rankdata(y) - 1) * _BINS // len(y), return_inverse=True)[1]
        with torch.no_grad(), exact_kernels(usable_device(self.device)):
            encoder, X = self._new_encoder(X, kind, torch.from_numpy(bins), None, queries, y)
            support = embed_support(encoder, X, y.tolist(), names, skip)
            if len(support.rows) < 2:
                raise InputError("There must be two or more examples that can be read, and are not copies.")
            self.fitted_ = FittedValues(encoder, support.x, torch.from_numpy(y[support.rows]), support.names)
        return self

    @property
    def held_out_r2_(self) -> float:
        """R² on examples that were left out of the fit."""
        x, y, head = self.fitted_.x, self.fitted_.y, self.fitted_.head
        rows, predictions = head.held_out
        if 2 < len(y) <= _MOST_REFITTED:  # With few examples, the kernel's settings would remember those left out.

            def refitted(kept: Tensor, out: Tensor) -> Tensor:
                return KernelHead(x[kept], y[kept], self.fitted_.encoder.has_columns)(x[out])[:, 0]

            with torch.no_grad():
                rows, predictions = leave_out(torch.zeros(len(y), dtype=torch.long), refitted, len(y), _FOLDS)
        return float(r2_score(y[rows].tolist(), predictions.tolist()))

    def answers(
        self, inputs: Iterable[Any], count: int, skip: Skip | None = None
    ) -> Iterator[tuple[list[int], NDArray[np.float64]]]:
        """Positions, with a prediction and a standard deviation for each, as `count` inputs come."""
        check_is_fitted(self)
        encoder = self.fitted_.encoder
        for positions, features in self._embedded(encoder, inputs, count, encoder.chunk, skip):
            outputs = self.fitted_.head(features).cpu()
            yield positions, require_finite(outputs, lambda row: f"query {positions[row] + 1}").numpy()  # noqa: B023

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Each input's prediction and, with `return_std`, the standard deviation of its error."""
        X = self._queries(X)
        mean, std = np.concatenate([outputs for _, outputs in self.answers(X, len(X))]).T
        return (mean, std) if return_std else mean

    def predict_interval(self, X: Any, coverage: float = 0.9) -> NDArray[np.float64]:
        """(inputs, 2): the lower and the upper end of an interval that holds this share of the targets."""
        if not 0 < coverage < 1:
            raise InputError(f"coverage is a share between 0 and 1, such as 0.9, but is {coverage}.")
        mean, std = self.predict(X, return_std=True)
        return mean[:, None] + self.fitted_.head.reach_of(coverage) * std[:, None] * [-1, 1]
