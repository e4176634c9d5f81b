"""The head of `Classifier`. `scripts/choose_head.py` sets it beside logistic regression."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from torch import Tensor

from fewshot.serving.copies import Copies
from fewshot.serving.held_out import HeldOut, leave_out

# These were fitted on the validation domains of scripts/own_data/domains.py.
_USUAL_WEIGHTS, _GROWTH_WITH_CLASSES = torch.tensor([0.5, 1.45, 0.1, 0.5]), 0.39
_SPREAD_OF_WEIGHTS = 1.0
# The usual scale of the logits and its spread. Tables differ more in how well their columns tell classes apart.
_SCALE_OF_EMBEDDINGS, _SCALE_OF_TABLES = (1.0, 0.3), (0.3, 1.0)
_STRAIGHT_RIDGES, _CURVED_RIDGES, _DISTANCE_RIDGE, _BETWEEN_CLASSES = (0.1, 0.4, 3.0), (0.12,), 0.1, 0.25
# By scripts/one_shot_confidence.py. On images, such weights did no better than a fixed scale.
ONE_SHOT = {"text": [1.081, -0.231, 0.126, -0.097], "features": [-1.485, 0.591, -0.334, -0.53]}

_ONE_AT_A_TIME, _FOLDS, _ROWS_IN_ALL_FOLDS, _MOST_HELD_OUT = 100, 20, 20_000, 2000
_NOISE_FROM, _LANDMARKS, _JITTER, _FEW_FEATURES = 256, 1536, 1e-4, 32


def _centre_and_scale(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and the deviation, with every class weighted alike."""
    share = (1 / y.bincount()[y] / (y.max() + 1)).to(x)
    centre = share @ x
    return centre, (share @ (x - centre).square().sum(1)).sqrt().clamp_min(1e-12)


class Discriminants:
    """A linear score of each class for each ridge λ, in which no class gains by having more examples.

    With S the scatter within classes, the metric (S + λ·I)⁻¹ plays down whatever varies within a class. A score is
    the distance to the class's mean under it, or else the cosine. A mean of n examples lies v / n too far from
    everything, where v is the squared distance of a new example from its class, and that is given back.
    """

    def __init__(self, x: Tensor, y: Tensor, ridges: Sequence[float]) -> None:
        dtype, (centre, scale) = x.dtype, _centre_and_scale(x := x.double(), y)
        x, counts, basis = (x - centre) / scale, y.bincount().double(), None
        if len(x) < x.shape[1]:  # Every direction lies in the examples' span, so cost grows only with the width.
            basis, coordinates = torch.linalg.qr(x.T)
            x = coordinates.T
        means = x.new_zeros(len(counts), x.shape[1]).index_add(0, y, x) / counts[:, None]
        residuals = x - means[y]
        within, between, identity = residuals.T @ residuals, means.T @ means, torch.eye(x.shape[1]).to(x)
        unbiased = (residuals * (counts / (counts - 1)).sqrt()[y, None])[counts[y] > 1]
        unbiased = unbiased[:: 1 + len(unbiased) // _NOISE_FROM]
        directions, biases = [], []
        for ridge in ridges:
            as_distance = ridge == _DISTANCE_RIDGE
            mixed = 0 if as_distance else _BETWEEN_CLASSES
            root = torch.linalg.cholesky(within + mixed * between + ridge * identity)
            direction = torch.cholesky_solve(means.T, root)
            squares = (means.T * direction).sum(0).clamp_min(1e-12)
            # By Sherman and Morrison, an example with leverage h would lie at h / (1 − h) had it been left out.
            leverage = torch.linalg.solve_triangular(root, unbiased.T, upper=False).square().sum(0)
            noise = (leverage / (1 - leverage)).mean().nan_to_num() / counts
            noise *= 1 - mixed * squares * len(counts) / (len(counts) - 1)  # A mean that is in S plays itself down.
            stretch = 1 if as_distance else squares.sqrt().mean() / squares.sqrt()
            directions.append(direction * stretch / squares.mean() / scale)
            biases.append(((noise - squares) / 2 if as_distance else noise / len(counts)) / squares.mean())
        stacked = torch.stack(directions, 2).flatten(1)
        self.directions = (stacked if basis is None else basis @ stacked).to(dtype)
        self.biases = torch.stack(biases, 1).to(dtype)
        self.centre = centre.to(dtype)

    def __call__(self, queries: Tensor) -> Tensor:
        """(queries, classes, ridges)."""
        return ((queries - self.centre) @ self.directions).unflatten(1, self.biases.shape) + self.biases


class NystromFeatures:
    """Coordinates whose products give a Gaussian kernel as wide as the support set, by Nyström's method."""

    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.centre, self.scale = _centre_and_scale(x, y)
        spread = y.argsort(stable=True)[torch.linspace(0, len(y) - 1, min(len(y), _LANDMARKS)).round().long()]
        self.landmarks = (x[spread] - self.centre) / self.scale
        identity = torch.eye(len(spread), dtype=torch.float64, device=x.device)
        root = torch.linalg.cholesky(self._kernel(x[spread].double()) + _JITTER * identity)
        self.whitening = torch.linalg.solve_triangular(root, identity, upper=False).to(x.dtype)

    def squared_distances(self, x: Tensor) -> Tensor:
        """To each landmark, in units of the support set's deviation."""
        x, landmarks = (x - self.centre) / self.scale, self.landmarks.to(x.dtype)
        return x.square().sum(1, keepdim=True) + landmarks.square().sum(1) - 2 * x @ landmarks.T

    def _kernel(self, x: Tensor) -> Tensor:
        return (self.squared_distances(x) / -2).exp()

    def __call__(self, x: Tensor) -> Tensor:
        return F.linear(self._kernel(x), self.whitening)


class DiscriminantEnsemble:
    """Four scores of each class: three on the features, and one on their `NystromFeatures`, for curved classes."""

    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.kernel_features = NystromFeatures(x, y)
        self.straight, self.curved = (
            Discriminants(x, y, _STRAIGHT_RIDGES),
            Discriminants(self.kernel_features(x), y, _CURVED_RIDGES),
        )

    def __call__(self, queries: Tensor) -> Tensor:
        return torch.cat([self.straight(queries), self.curved(self.kernel_features(queries))], 2)

    def held_out(self, x: Tensor, y: Tensor, copies: Copies | None = None, fixed: int = 0) -> HeldOut:
        """The scores of its own examples but the last `fixed`, each time without them. The kernel's width is kept."""
        # Fewer examples than features span a smaller space, in which each turn is cheaper.
        spanned = torch.linalg.qr((x - x.mean(0)).T.double(), "r").R.T.to(x.dtype) if len(x) < x.shape[1] else x
        views = (spanned, _STRAIGHT_RIDGES), (self.kernel_features(x), _CURVED_RIDGES)

        def scores(kept: Tensor, out: Tensor) -> Tensor:
            kept = F.pad(kept, (0, fixed), value=True)
            return torch.cat([Discriminants(z[kept], every_y[kept], ridges)(z[out]) for z, ridges in views], 2)

        every_y, y = y, y[: len(y) - fixed]
        if x.shape[1] <= _FEW_FEATURES and y.bincount().max() <= _FOLDS:
            # With few features the allowance for a smaller class is rough, and would show which class lost an example.
            return leave_out(y, scores, len(y), None, copies)
        if len(y) <= _ONE_AT_A_TIME:
            return leave_out(y, scores, len(y), len(y), copies)
        folds = max(2, min(_FOLDS, _ROWS_IN_ALL_FOLDS // len(y)))
        return leave_out(y, scores, min(_MOST_HELD_OUT, folds * len(y) // _FOLDS + folds), folds, copies)


class Calibration(NamedTuple):
    """The weight of each score and, where no example can be left out, those of `one_shot_evidence`.

    A `NamedHead` adds the weights of the scores that have the names as examples, and the `mixture` of its logits.
    """

    weights: Tensor
    one_shot: Tensor | None = None
    named_weights: Tensor | None = None
    mixture: Tensor | None = None


class Head:
    """A classifier whose logits are a weighted sum of scores. Held-out examples set the weights.

    Args:
        calibration: What an earlier fit found.
        copies: The examples that are left out together.
        kind: That of the inputs, which says what confidence to expect.
    """

    transductive = False

    def __init__(
        self,
        x: Tensor,
        y: Tensor,
        calibration: Calibration | None = None,
        copies: Copies | None = None,
        kind: str | None = None,
    ) -> None:
        self.ensemble = DiscriminantEnsemble(x, y)
        if calibration is None:
            rows, scores = self.ensemble.held_out(x, y, copies)
            weights = fit_weights(scores, y.cpu()[rows], kind == "features")
            self.held_out = HeldOut(rows, scores @ weights.to(scores) if len(rows) else scores)
            one_shot = torch.tensor(ONE_SHOT[kind]) if kind in ONE_SHOT and not len(rows) else None
            calibration = Calibration(weights, one_shot)
        weights, one_shot, *_ = calibration
        self.calibration = Calibration(weights.to(x), None if one_shot is None else one_shot.to(x))

    def __call__(self, queries: Tensor) -> Tensor:
        weights, one_shot, *_ = self.calibration
        logits = self.ensemble(queries) @ weights
        if one_shot is None:
            return logits
        return logits * (self.one_shot_evidence(queries, logits) @ one_shot).exp()[:, None]

    def one_shot_evidence(self, queries: Tensor, logits: Tensor) -> Tensor:
        """For each query: 1, and the logs of the number of classes, its nearest distance and its logits' spread."""
        ways = logits.shape[1]
        closest = self.ensemble.kernel_features.squared_distances(queries).amin(1) * (ways - 1) / (2 * ways)
        ones = torch.ones_like(closest)
        return torch.stack([ones, ones * math.log(ways), (closest + 0.02).log(), (logits.std(1) + 1e-3).log()], 1)


def fit_weights(scores: Tensor, y: Tensor, of_table: bool = False) -> Tensor:
    """The most probable weights, given the class-balanced loss of these held-out scores and a log-normal prior."""
    usual = _USUAL_WEIGHTS * scores.shape[1] ** _GROWTH_WITH_CLASSES
    if not len(y):
        return usual
    scale, spread = _SCALE_OF_TABLES if of_table else _SCALE_OF_EMBEDDINGS
    return most_probable(scores, y, lambda z: usual * scale * (spread * z[0] + _SPREAD_OF_WEIGHTS * z[1:]).exp(), 5)


def most_probable(scores: Tensor, y: Tensor, weights_of: Callable[[Tensor], Tensor], size: int) -> Tensor:
    """`weights_of(z)` for the z that best explains the class-balanced labels, under a standard normal prior."""
    scores, share = scores.double(), 1 / y.bincount()[y].double()
    share *= share.sum() / share.square().sum()  # They sum to the effective number of examples.

    def loss(z: Tensor) -> Tensor:
        return F.cross_entropy(scores @ weights_of(z), y, reduction="none") @ share + z @ z / 2

    return weights_of(minimised(loss, size)).float()


def minimised(loss: Callable[[Tensor], Tensor], size: int, steps: int = 15_000) -> Tensor:
    """Where a function of a float64 vector is least, within 8 of zero, by L-BFGS."""

    def loss_and_gradient(point: object) -> tuple[float, object]:
        with torch.enable_grad():
            value = loss(z := torch.tensor(point, requires_grad=True))
            return value.item(), torch.autograd.grad(value, z)[0].numpy()

    options = {"jac": True, "method": "L-BFGS-B", "bounds": [(-8, 8)] * size, "options": {"maxiter": steps}}
    return torch.from_numpy(minimize(loss_and_gradient, [0.0] * size, **options).x)
