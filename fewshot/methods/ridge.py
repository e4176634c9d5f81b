"""R2-D2: a ridge-regression head in closed form."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from datamodules.errors import require_at_least
from fewshot.adaptation.task import Predictor
from fewshot.learners.embedding import EmbeddingLearner


class Ridge(EmbeddingLearner):
    """Fits a linear map from features X to targets Y, or to one-hot labels, and learns through the solution.

        W = (XᵀX + λ·I)⁻¹·XᵀY = Xᵀ·(XXᵀ + λ·I)⁻¹·Y

    The smaller of the two systems is solved. X and Y are centred, which gives an unpenalised bias.
    λ is learned, and so is a scale that turns the outputs into logits.

    Bertinetto, Henriques, Torr and Vedaldi, "Meta-learning with Differentiable Closed-form Solvers", 2019.

    Examples:
        >>> learner = fewshot.Ridge(fewshot.MLP(1))
        >>> x, y, queries, _ = datamodules.Sinusoid().episode("val", 0)
        >>> learner.adapt(x, y)(queries).shape
        torch.Size([10, 1])

    Args:
        network: A module that maps inputs to features.
        regulariser: The first value of λ.
        scale: The first value of the logits' scale.
    """

    def __init__(self, network: nn.Module, *, regulariser: float = 1.0, scale: float = 10.0, **kwargs: Any) -> None:
        super().__init__(network, **kwargs)
        require_at_least(1e-12, regulariser=regulariser, scale=scale)
        self.log_regulariser = nn.Parameter(torch.tensor(math.log(regulariser)))
        self.log_scale = nn.Parameter(torch.tensor(math.log(scale)))

    def idle_options(self) -> dict[str, str]:
        regresses = (self.objective.name if self.objective else self.history.objective) == "regression"
        return super().idle_options() | ({"scale": "regression has no logits"} if regresses else {})

    def adapt_embedded(self, support: Tensor, support_y: Tensor) -> Predictor:
        objective = self.objective_for(support_y)
        outputs = objective.as_outputs(support_y, support.dtype)
        targets = outputs.reshape(len(support), -1)
        if objective.gives_logits:
            targets = self.log_scale.exp() * targets
        centre, bias = support.mean(0), targets.mean(0)
        x, y = support - centre, targets - bias
        ridge = self.log_regulariser.exp() * torch.eye(min(x.shape), dtype=x.dtype, device=x.device)
        # solve_ex, unlike solve, does not make a GPU wait for the host.
        if x.shape[0] < x.shape[1]:
            weight = x.T @ torch.linalg.solve_ex(x @ x.T + ridge, y).result
        else:
            weight = torch.linalg.solve_ex(x.T @ x + ridge, x.T @ y).result
        return lambda queries: ((queries - centre) @ weight + bias).view(queries.shape[0], *outputs.shape[1:])
