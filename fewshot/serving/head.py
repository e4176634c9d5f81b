"""The head of `Classifier`. `scripts/choose_head.py` sets it beside logistic regression."""

import torch
import torch.nn.functional as F
from scipy.optimize import minimize
from torch import Tensor

from fewshot.serving.held_out import HeldOut, leave_out

# These were fitted on the validation domains of scripts/own_data/domains.py.
_USUAL_WEIGHTS, _GROWTH_WITH_CLASSES = torch.tensor([0.3, 1.9, 0.14, 0.19]), 0.39
_SPREAD_OF_SCALE, _SPREAD_OF_WEIGHTS = 0.3, 1.0
_RIDGES, _BETWEEN_CLASSES, _SHARPNESS = (0.1, 0.4, 3.0), 0.25, 8.0

_ONE_AT_A_TIME, _FOLDS, _MOST_HELD_OUT = 100, 20, 2000
_NOISE_FROM = 256


class Opinions:
    """Four scores of each class, in none of which a class gains by having more examples.

    Features are centred on the mean of the class means m, and brought to unit variance. With S the scatter
    within classes, each of three ridges λ gives a metric M = (S + λ·I)⁻¹, which plays down whatever varies within
    a class. The first score is a distance under M, and two are cosines. A mean of n examples lies v / n too far
    from everything, where v is the squared distance of a new example from its class, and that is given back.
    The last score is a soft mean of the similarities to the class's examples, for classes of several parts.
    """

    def __init__(self, x: Tensor, y: Tensor) -> None:
        x, counts = x.double(), y.bincount().double()
        means = x.new_zeros(len(counts), x.shape[1]).index_add(0, y, x) / counts[:, None]
        centre = means.mean(0)
        scale = ((x - centre).square().sum(1) / counts[y]).sum().div(len(counts)).sqrt().clamp_min(1e-12)
        x, means = (x - centre) / scale, (means - centre) / scale
        residuals = x - means[y]
        within, between, identity = residuals.T @ residuals, means.T @ means, torch.eye(x.shape[1]).to(x)
        unbiased = (residuals * (counts / (counts - 1)).sqrt()[y, None])[counts[y] > 1]
        unbiased = unbiased[:: 1 + len(unbiased) // _NOISE_FROM]
        directions, biases = [], []
        for ridge in _RIDGES:
            as_distance = ridge == _RIDGES[0]
            root = torch.linalg.cholesky(within + (not as_distance) * _BETWEEN_CLASSES * between + ridge * identity)
            direction = torch.cholesky_solve(means.T, root)
            squares = (means.T * direction).sum(0).clamp_min(1e-12)
            # By Sherman and Morrison, an example with leverage h would lie at h / (1 − h) had it been left out.
            leverage = torch.linalg.solve_triangular(root, unbiased.T, upper=False).square().sum(0)
            noise = (leverage / (1 - leverage)).mean().nan_to_num() / counts
            stretch = 1 if as_distance else squares.sqrt().mean() / squares.sqrt()
            directions.append(direction * stretch / squares.mean())
            biases.append(((noise - squares) / 2 if as_distance else noise / len(counts)) / squares.mean())
        self.directions, self.biases = torch.stack(directions, 2).flatten(1).float(), torch.stack(biases, 1).float()
        self.centre, self.scale, self.x, self.y, self.counts = (
            centre.float(),
            scale.float(),
            x.float(),
            y,
            counts.float(),
        )

    def __call__(self, queries: Tensor) -> Tensor:
        """(queries, classes, 4)."""
        queries = (queries - self.centre) / self.scale
        linear = (queries @ self.directions).unflatten(1, self.biases.shape) + self.biases
        near = F.linear(queries, self.x, -self.x.square().sum(1) / 2)
        votes = (_SHARPNESS * (near - near.amax(1, keepdim=True))).exp()
        totals = torch.zeros_like(linear[..., 0]).scatter_add(1, self.y.expand_as(votes), votes)
        return torch.cat([linear, (totals / self.counts + 1e-30).log()[..., None] / _SHARPNESS], 2)


class Head:
    """Logits are a weighted sum of `Opinions`. Examples that are left out set the weights, and so the confidence."""

    transductive = False

    def __init__(self, x: Tensor, y: Tensor, weights: Tensor | None = None) -> None:
        self.opinions = Opinions(x, y)
        self.held_out = HeldOut(torch.empty(0, dtype=torch.long), torch.empty(0))
        if weights is None:
            # Fewer examples than features span a smaller space, in which each turn is cheaper.
            few = len(x) < x.shape[1]
            z = torch.linalg.qr((x - x.mean(0)).T.double(), "r").R.T.float() if few else x
            folds = len(y) if len(y) <= _ONE_AT_A_TIME else _FOLDS
            rows, scores = leave_out(y, lambda kept, out: Opinions(z[kept], y[kept])(z[out]), _MOST_HELD_OUT, folds)
            weights = fit_weights(scores, y.cpu()[rows])
            self.held_out = HeldOut(rows, scores @ weights if len(rows) else scores)
        self.weights = weights.to(x.device)

    def __call__(self, queries: Tensor) -> Tensor:
        return self.opinions(queries) @ self.weights

    def space(self, features: Tensor) -> Tensor:
        """Where familiarity is measured."""
        return features


def fit_weights(scores: Tensor, y: Tensor) -> Tensor:
    """The most probable weights, given the class-balanced loss of these held-out `Opinions` and a log-normal prior."""
    usual = _USUAL_WEIGHTS * scores.shape[1] ** _GROWTH_WITH_CLASSES
    if not len(y):
        return usual
    scores, share = scores.double(), 1 / y.bincount()[y].double()
    share *= share.sum() / share.square().sum()  # They sum to the effective number of examples.

    def weights(z: Tensor) -> Tensor:
        return usual * (_SPREAD_OF_SCALE * z[0] + _SPREAD_OF_WEIGHTS * z[1:]).exp()

    def loss_and_gradient(point: object) -> tuple[float, object]:
        with torch.enable_grad():
            z = torch.tensor(point, requires_grad=True)
            loss = F.cross_entropy(scores @ weights(z), y, reduction="none") @ share + z @ z / 2
            return loss.item(), torch.autograd.grad(loss, z)[0].numpy()

    best = minimize(loss_and_gradient, [0.0] * 5, jac=True, method="L-BFGS-B", bounds=[(-8, 8)] * 5)
    return weights(torch.from_numpy(best.x)).float()
