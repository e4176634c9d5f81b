"""The width of a prediction interval, as a function of what is known about the query."""

import math
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import gammaln, stdtrit
from torch import Tensor

#: Each of these sizes of support set has terms of its own, and those between them are interpolated.
SIZES = 0, 1, 2, 3, 5, 10, 30
_NEAREST_OF = 2000


class Term(NamedTuple):
    """The (mean, deviation) of a weight's prior, for a method with a variance and one without, and its bounds."""

    with_variance: tuple[float, float]
    without: tuple[float, float]
    bounds: tuple[float, float] = (-20, 20)


# One for each column of `evidence`, and last for the log of the degrees of freedom. A method's own standard deviation
# is trusted until the errors say otherwise, and a width never narrows away from the support set.
_TERMS = [
    Term((0.07, 0.12), (-1.2, 2.0)),
    Term((1.0, 0.1), (0.0, 1e-3), (0, 2)),
    Term((0.0, 0.05), (0.3, 0.3), (0.02, 2)),
    Term((0.0, 0.1), (0.3, 0.4), (0, 2)),
    *(Term((0.0, 0.08 if size else 0.5), (0.7 / (1 + size), 0.7)) for size in SIZES),
    *(Term((0.0, 0.1), (0.0, 0.7)) for _ in SIZES),
    Term((2.0, 0.5), (1.8, 0.5), (0.7, 5)),
]


def evidence(support: Tensor, queries: Tensor, std: Tensor | None) -> Tensor:
    """For each query: 1, the log of the method's own `std`, two measures of its distance, and terms of the support set.

    The distances are its leverage under a line through the support set, and how far the nearest example lies. The
    terms are the support set's size, alone and times how one-sided the set is, as a forecast's is.
    """
    support, queries = support.flatten(1).double(), queries.flatten(1).double()
    ones, width = torch.ones_like(queries[:, 0]), queries.shape[1] ** 0.5
    leverage, nearest, one_sided = queries.square().sum(1) / width**2, ones, 0.0
    if len(support):
        centred, away = (support - support.mean(0)) / width, (queries - support.mean(0)) / width
        _, singular, directions = torch.linalg.svd(centred.nan_to_num(0, 0, 0), full_matrices=False)
        explained = (away @ directions.T).square() @ (singular**2 / (1 + singular**2))
        leverage = (away.square().sum(1) - explained).clamp(min=0)
        nearest = torch.cdist(queries, support[:: 1 + len(support) // _NEAREST_OF]).amin(1) / width
        one_sided = (support.mean(0).norm() / width).square().tanh().item()
    log_std = torch.zeros_like(ones) if std is None else std.double().log()
    sizes = [np.interp(math.log1p(len(support)), np.log1p(SIZES), row) for row in np.eye(len(SIZES))]
    own = torch.stack([ones, log_std, leverage.log1p(), nearest.log1p()], 1).cpu()
    return torch.cat([own, own.new_tensor([*sizes, *(one_sided * x for x in sizes)]).expand(len(own), -1)], 1)


class Widths(NamedTuple):
    """Errors follow Student's t, with the scale exp(`evidence` · `weights`)."""

    weights: list[float]
    freedom: float

    @classmethod
    def fit(cls, evidence: Tensor, errors: Tensor, counts: Tensor, has_variance: bool) -> Self:
        """The most probable, given held-out errors that each stand for `counts` independent ones."""
        centre, spread = np.array([term.with_variance if has_variance else term.without for term in _TERMS]).T
        x, squares, counted = evidence.numpy(), errors.double().square().numpy(), counts.double().numpy()

        def loss(point: np.ndarray) -> float:
            log_scales, freedom = x @ point[:-1], math.exp(point[-1])
            tails = (freedom + 1) / 2 * np.log1p(squares * np.exp(-2 * log_scales.clip(-50, 50)) / freedom)
            constant = gammaln(freedom / 2) - gammaln((freedom + 1) / 2) + math.log(freedom) / 2
            return counted @ (log_scales + tails + constant) + np.square((point - centre) / spread).sum() / 2

        *weights, log_freedom = minimize(
            loss, centre, method="L-BFGS-B", bounds=[term.bounds for term in _TERMS]
        ).x.tolist()
        return cls(weights, math.exp(log_freedom))

    def stretched(self, factor: float) -> Self:
        return self._replace(weights=[self.weights[0] + math.log(factor), *self.weights[1:]])

    def scales(self, evidence: Tensor) -> Tensor:
        return (evidence @ evidence.new_tensor(self.weights)).exp()

    def quantile(self, coverage: float) -> float:
        """How many scales from the prediction an interval of this coverage reaches."""
        return float(stdtrit(self.freedom, (1 + coverage) / 2))
