"""The width of a prediction interval, as a function of what is known about the query."""

import math
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import gammaln, stdtrit
from torch import Tensor

# The mean and the deviation of the prior on each weight of `evidence`, and last on the log of the degrees of freedom.
# A method's own standard deviation is trusted until the errors say otherwise.
_PRIOR_WITH_VARIANCE = [0.07, 1.0, 0.0, 0.0, 0.0, 0.0, 2.0], [0.12, 0.1, 0.05, 0.1, 0.1, 0.1, 0.5]
_PRIOR_WITHOUT = [-1.2, 0.0, 0.3, 0.3, 0.5, 0.7, 1.8], [2.0, 1e-3, 0.3, 0.4, 0.7, 0.7, 0.5]
# A width never narrows away from the support set.
_BOUNDS = [(-20, 20), (0, 2), (0.02, 2), (0, 2), (0, 3), (-2, 5), (0.7, 5)]
_NEAREST_OF = 2000


def evidence(support: Tensor, queries: Tensor, std: Tensor | None) -> Tensor:
    """For each query: 1, the log of the method's own `std`, three measures of its distance, and the support's scarcity.

    The distances are its leverage under a line through the support set, how far the nearest example lies, and how far
    the nearest lies times how one-sided the support set is, as a forecast's is.
    """
    support, queries = support.flatten(1).double(), queries.flatten(1).double()
    ones, width = torch.ones_like(queries[:, 0]), queries.shape[1] ** 0.5
    leverage, nearest, one_sided = queries.square().sum(1) / width**2, ones, 0 * ones
    if len(support):
        centred, away = (support - support.mean(0)) / width, (queries - support.mean(0)) / width
        _, singular, directions = torch.linalg.svd(centred, full_matrices=False)
        explained = (away @ directions.T).square() @ (singular**2 / (1 + singular**2))
        leverage = (away.square().sum(1) - explained).clamp(min=0)
        nearest = torch.cdist(queries, support[:: 1 + len(support) // _NEAREST_OF]).amin(1) / width
        one_sided = nearest * support.mean(0).norm() / width
    log_std = torch.zeros_like(ones) if std is None else std.double().log()
    distances = (distance.log1p() for distance in (leverage, nearest, one_sided))
    return torch.stack([ones, log_std, *distances, ones / (1 + len(support))], 1).cpu()


class Widths(NamedTuple):
    """Errors follow Student's t, with the scale exp(`evidence` · `weights`)."""

    weights: list[float]
    freedom: float

    @classmethod
    def fit(cls, evidence: Tensor, errors: Tensor, counts: Tensor, has_variance: bool) -> Self:
        """The most probable, given held-out errors that each stand for `counts` independent ones."""
        centre, spread = map(np.array, _PRIOR_WITH_VARIANCE if has_variance else _PRIOR_WITHOUT)
        x, squares, counted = evidence.numpy(), errors.double().square().numpy(), counts.double().numpy()

        def loss(point: np.ndarray) -> float:
            log_scales, freedom = x @ point[:-1], math.exp(point[-1])
            tails = (freedom + 1) / 2 * np.log1p(squares * np.exp(-2 * log_scales.clip(-50, 50)) / freedom)
            constant = gammaln(freedom / 2) - gammaln((freedom + 1) / 2) + math.log(freedom) / 2
            return counted @ (log_scales + tails + constant) + np.square((point - centre) / spread).sum() / 2

        *weights, log_freedom = minimize(loss, centre, method="L-BFGS-B", bounds=_BOUNDS).x.tolist()
        return cls(weights, math.exp(log_freedom))

    def scales(self, evidence: Tensor) -> Tensor:
        return (evidence @ evidence.new_tensor(self.weights)).exp()

    def quantile(self, coverage: float) -> float:
        """How many scales from the prediction an interval of this coverage reaches."""
        return float(stdtrit(self.freedom, (1 + coverage) / 2))
