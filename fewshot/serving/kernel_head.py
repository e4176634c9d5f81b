"""The head of `Regressor`: a Gaussian process with a linear part and a Matérn part."""

import torch
from scipy.special import stdtrit
from torch import Tensor

from fewshot.serving.head import minimised
from fewshot.serving.held_out import HeldOut

# The centre and the spread of the priors on the logs of the linear scale, the Matérn scale, the noise and the inverse
# length, in units of the target's and the inputs' deviations. See scripts/regressor.py.
_CENTRES, _SPREADS, _SPREAD_OF_RELEVANCE = [-0.5, -0.4, -0.8, -0.7], [1.0, 1.0, 1.0, 0.6], 0.5
_MOST_WEIGHED, _ROWS_FOR_SETTINGS, _LANDMARKS, _ROWS_AT_ONCE = 100, 300, 1024, 4096
_JITTER, _LEAST_NOISE = 1e-6, 1e-3
# Leave-one-out errors flatter settings that were fitted to them, by about this many examples' worth.
_OPTIMISM, _FREEDOM = 7.0, 8.0


def _matern(squared_distances: Tensor) -> Tensor:
    """Of order 3/2."""
    reach = (3 * squared_distances.clamp_min(0) + 1e-12).sqrt()
    return (1 + reach) * (-reach).exp()


class KernelHead:
    """Predicts a number and the standard deviation of its error. The marginal likelihood chooses the settings.

    Args:
        y: (examples,).
        weighs_columns: Whether each feature has a relevance of its own, as a table's column may.
        settings: What an earlier fit found.
    """

    transductive = False

    def __init__(self, x: Tensor, y: Tensor, weighs_columns: bool, settings: Tensor | None = None) -> None:
        x, y = x.double(), y.double()
        self.centre, self.offset, self.unit = x.mean(0), y.mean(), y.std()
        self.scale, self.bound = x.var(0).sum().sqrt().clamp_min(1e-12), 3 * x.std(0).max().clamp_min(1e-12)
        self.lowest, self.highest = x.amin(0), x.amax(0)
        y = (y - self.offset) / self.unit.clamp_min(1e-300)
        weighs_columns = weighs_columns and x.shape[1] <= _MOST_WEIGHED
        self.settings = self._fit_settings(x, y, weighs_columns) if settings is None else settings.to(x)
        self.linear, self.curved, self.noise, self.reach, self.relevance = self._unpacked(self.settings)
        self.landmarks = self._softened(x[_evenly(len(x), _LANDMARKS)])
        identity = torch.eye(len(self.landmarks)).to(x)
        root = torch.linalg.cholesky(self._kernel(x[_evenly(len(x), _LANDMARKS)]) + _JITTER * identity)
        self.whitening = torch.linalg.solve_triangular(root, identity, upper=False)
        self._fit_weights(x, y)

    def _fit_settings(self, x: Tensor, y: Tensor, weighs_columns: bool) -> Tensor:
        x, y = x[rows := _evenly(len(x), _ROWS_FOR_SETTINGS)], y[rows]
        straight, soft = (x - self.centre) / self.scale, self._softened(x)

        def loss(settings: Tensor) -> Tensor:
            linear, curved, noise, reach, relevance = self._unpacked(settings.to(x))
            a, b = straight * relevance, soft * relevance * reach
            squares = b.square().sum(1)
            kernel = 1 + linear**2 * a @ a.T + curved**2 * _matern(squares[:, None] + squares - 2 * b @ b.T)
            root = torch.linalg.cholesky(kernel + noise**2 * torch.eye(len(y)).to(x))
            distance = torch.linalg.solve_triangular(root, y[:, None], upper=False).square().sum()
            return (distance / 2 + root.diagonal().log().sum()).cpu() + settings @ settings / 2

        return minimised(loss, len(_CENTRES) + x.shape[1] * weighs_columns, steps=30).to(x)

    def _unpacked(self, settings: Tensor) -> tuple[Tensor, ...]:
        first = settings[: len(_CENTRES)]
        linear, curved, noise, reach = (settings.new_tensor(_CENTRES) + settings.new_tensor(_SPREADS) * first).exp()
        relevance = (_SPREAD_OF_RELEVANCE * settings[len(first) :]).exp()
        relevance = relevance / relevance.square().mean().sqrt() if len(relevance) else torch.ones_like(linear)
        return linear, curved, noise + _LEAST_NOISE, reach, relevance

    def _softened(self, x: Tensor) -> Tensor:
        """Centred and scaled, with outliers drawn in, so that one vast value is not far from everything."""
        z = (x - self.centre) / self.bound
        return self.bound * z / (1 + z.square()).pow(0.25) / self.scale

    def _kernel(self, x: Tensor) -> Tensor:
        a, b = (points * self.relevance * self.reach for points in (self._softened(x), self.landmarks))
        return _matern(a.square().sum(1, keepdim=True) + b.square().sum(1) - 2 * a @ b.T)

    def _features(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Coordinates whose products give the kernel, and the variance that they leave out, with the noise."""
        curved = self._kernel(x) @ self.whitening.T
        straight = self.linear * self.relevance * (x - self.centre) / self.scale
        rest = self.curved**2 * (1 - curved.square().sum(1)).clamp_min(0) + self.noise**2
        return torch.cat([torch.ones_like(straight[:, :1]), straight, self.curved * curved], 1), rest

    def _fit_weights(self, x: Tensor, y: Tensor) -> None:
        """Bayesian linear regression on `_features`, and its errors when each example is left out."""
        size = 1 + x.shape[1] + len(self.landmarks)
        precision, moments = torch.eye(size).to(x), x.new_zeros(size)
        for part, targets in zip(x.split(_ROWS_AT_ONCE), y.split(_ROWS_AT_ONCE), strict=True):
            features, rest = self._features(part)
            precision += features.T @ (features / rest[:, None])
            moments += features.T @ (targets / rest)
        root = torch.linalg.cholesky(precision)
        self.weights = torch.cholesky_solve(moments[:, None], root)[:, 0]
        self.inverse_root = torch.linalg.solve_triangular(root, torch.eye(size).to(x), upper=False)
        features, rest = self._features(x[rows := _evenly(len(x), _ROWS_AT_ONCE)])
        kept = (1 - (features @ self.inverse_root.T).square().sum(1) / rest).clamp_min(1e-9)
        errors = (y[rows] - features @ self.weights) / kept
        self.held_out = HeldOut(rows, ((y[rows] - errors) * self.unit + self.offset).cpu())
        # The model's own deviations count for two examples.
        squares = (errors.square() * kept / rest).sum()
        self.stretch = ((squares + 2) / (len(rows) + 2) * (1 + _OPTIMISM / len(y))).sqrt()
        self.freedom = 1 / (1 / _FREEDOM + 1 / len(y))

    def __call__(self, queries: Tensor) -> Tensor:
        """(queries, 2), in float64 and the target's units."""
        features, rest = self._features(x := queries.double())
        # A trend is not followed far past the examples, and what that leaves out counts as doubt.
        span = (self.highest - self.lowest).clamp_min(1e-12) / 2
        beyond = x - x.clamp(self.lowest, self.highest)
        dropped = beyond - span * beyond.sign() * (beyond.abs() / span).log1p()
        slopes = self.weights[1 : 1 + len(span)] * self.linear * self.relevance / self.scale
        mean, excess = features @ self.weights - dropped @ slopes, dropped @ slopes
        variance = ((features @ self.inverse_root.T).square().sum(1) + rest) * self.stretch**2 + excess.square() / 2
        return torch.stack([mean * self.unit + self.offset, variance.sqrt() * self.unit], 1)

    def reach_of(self, coverage: float) -> float:
        """How many standard deviations from the prediction an interval of this coverage reaches, under Student's t."""
        return float(stdtrit(self.freedom, (1 + coverage) / 2)) * (1 - 2 / _FREEDOM) ** 0.5


def _evenly(count: int, most: int) -> Tensor:
    return torch.linspace(0, count - 1, min(count, most), dtype=torch.float64).round().long()
