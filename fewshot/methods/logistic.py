"""A logistic-regression head, fitted to convergence."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from datamodules.errors import require_at_least
from fewshot.adaptation.solvers import Operator, minimise, solve_constant
from fewshot.adaptation.task import Predictor, one_hot
from fewshot.learners.embedding import EmbeddingLearner


class Logistic(EmbeddingLearner):
    """Fits a multinomial logistic regression to each support set, and learns λ through the optimum.

        (W, b) = argmin  mean cross-entropy(X·W + b, y) + (λ/2)·‖W‖²
        d(W, b) = −H⁻¹·d(∇objective)        at the optimum, by the implicit function theorem

    The solver is Newton's method in float64. λ is stored as its logarithm, so it stays positive.
    With no network, λ is the only meta-parameter.

    After LR-D2 in Bertinetto, Henriques, Torr and Vedaldi, 2019, which unrolls a few steps instead.

    Examples:
        >>> learner = fewshot.Logistic()
        >>> x, y, queries, _ = datamodules.Subspace().episode("val", 0)
        >>> learner.adapt(x, y)(queries).shape
        torch.Size([75, 5])

    Args:
        network: A module that maps inputs to features, or null for the raw inputs.
        regulariser: The first value of λ.
    """

    regresses = False

    def __init__(self, network: nn.Module | None = None, *, regulariser: float = 0.1, **kwargs: Any) -> None:
        super().__init__(nn.Identity() if network is None else network, **kwargs)
        require_at_least(1e-12, regulariser=regulariser)
        self.log_regulariser = nn.Parameter(torch.tensor(math.log(regulariser)))

    def adapt_embedded(self, support: Tensor, support_y: Tensor) -> Predictor:
        centre = support.mean(0).detach()  # The bias absorbs this shift, and the solver converges sooner.
        # The solver looks at hundreds of values to see if it is done, and a GPU would wait for each.
        x = F.pad((support - centre).cpu().double(), (0, 1), value=1.0)
        problem = _Problem(x, one_hot(support_y.cpu(), x.dtype), self.log_regulariser.cpu().double().exp())
        with torch.no_grad():
            optimum = minimise(problem, x.new_zeros(x.shape[1], problem.y.shape[1]))
            hessian = problem.hessian(optimum)
        # One more Newton step moves nothing, but has the optimum's derivative.
        theta = (optimum - solve_constant(hessian, problem.gradient(optimum))).to(support)
        return lambda queries: (queries - centre) @ theta[:-1] + theta[-1]


class _Problem:
    """The objective over θ = [W; b], for inputs that end in a column of ones."""

    def __init__(self, x: Tensor, y: Tensor, regulariser: Tensor) -> None:
        self.x, self.y = x, y
        self.penalty = regulariser * F.pad(x.new_ones(x.shape[1] - 1, 1), (0, 0, 0, 1))

    def value(self, theta: Tensor) -> Tensor:
        return F.cross_entropy(self.x @ theta, self.y) + (self.penalty * theta.square()).sum() / 2

    def gradient(self, theta: Tensor) -> Tensor:
        return self.x.T @ ((self.x @ theta).softmax(1) - self.y) / len(self.x) + self.penalty * theta

    def hessian(self, theta: Tensor) -> Operator:
        x, penalty = self.x.detach(), self.penalty.detach()
        p = (x @ theta).softmax(1)

        def product(v: Tensor) -> Tensor:
            weighted = p * (x @ v)
            curvature = x.T @ (weighted - p * weighted.sum(1, keepdim=True)) / len(x)
            # Adding one number to every bias changes nothing; the last term makes that direction invertible.
            return curvature + penalty * v + penalty[0] * v.mean(1, keepdim=True)

        return product
