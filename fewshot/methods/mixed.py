"""A linear mixed-effects model with learned features."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from datamodules import Episode, InputError
from datamodules.errors import require_at_least
from datamodules.sampling.nested import concatenate
from fewshot.adaptation.task import Outcome, Predictor, check_support
from fewshot.learners.base import MetaLearner


class MixedEffects(MetaLearner):
    """Each task departs from a shared curve by coefficients of its own, which have a learned Gaussian prior.

        z = (1, x, f(x)),    y = z·(β + L·u) + σ·ε,    with u and ε standard normal

    Adapting is the posterior mean of u. Training maximises the likelihood of each task's rows. The network f starts
    with no say, so it begins as the classical model with random intercepts and slopes, and needs few tasks.

    Laird and Ware, "Random-Effects Models for Longitudinal Data", 1982. With f, it is a deep-kernel Gaussian process.

    Example:
        >>> learner = fewshot.MixedEffects(fewshot.MLP(1, 4), input_shape=[1], effects=4)
        >>> x, y, queries, _ = datamodules.Sinusoid().episode("val", 0)
        >>> learner.adapt(x, y)(queries).shape
        torch.Size([10, 1])

    Args:
        network: f, which maps inputs to `effects` further features.
        input_shape: The shape of one input. The command line takes it from the data.
        effects: The number of the network's outputs.
    """

    def __init__(
        self, network: nn.Module, *, input_shape: list[int] | None = None, effects: int = 4, **kwargs: Any
    ) -> None:
        super().__init__(network, **kwargs)
        inputs = math.prod(input_shape or [0])
        require_at_least(1, input_shape=inputs, effects=effects)
        self.shared = nn.Parameter(torch.zeros(1 + inputs + effects, 1))
        self.spread = nn.Parameter(torch.tensor([0.5] + [0.3 / inputs**0.5] * inputs + [0.02] * effects).diag())
        self.log_noise = nn.Parameter(torch.tensor(-1.0))

    def _design(self, x: Tensor, features: Tensor) -> Tensor:
        return torch.cat([torch.ones_like(features[:, :1]), x.flatten(1), features], 1)

    def _posterior(self, z: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """u's mean, the root of its precision, and the residuals in units of σ."""
        if not y.is_floating_point() or y.shape[1:] != (1,) or z.shape[1] != len(self.shared):
            raise InputError("MixedEffects predicts one number, from a network that has `effects` outputs.")
        basis, residuals = (part / self.log_noise.exp() for part in (z @ self.spread, y - z @ self.shared))
        root = torch.linalg.cholesky_ex(basis.T @ basis + torch.eye(len(self.spread)).to(z)).L
        own = torch.cholesky_solve(basis.T @ residuals, root)
        return own, root, residuals - basis @ own

    def adapt(self, support_x: Tensor, support_y: Tensor) -> Predictor:
        check_support(support_x, support_y)
        network = self.conditioned(support_x)
        own, *_ = self._posterior(self._design(support_x, network.support_output), support_y)
        return lambda x: self._design(x, network(x)) @ (self.shared + self.spread @ own)

    def meta_loss(self, episode: Episode) -> Outcome:
        """Minus the log likelihood of all the task's rows, per row."""
        x, y = concatenate([episode[:2], episode[2:]])
        own, root, residuals = self._posterior(self._design(x, self.conditioned(x).support_output), y)
        loss = ((residuals.square().sum() + own.square().sum()) / 2 + root.diagonal().log().sum()) / len(
            y
        ) + self.log_noise
        with torch.no_grad():
            return Outcome(loss, super().meta_loss(episode).metrics)
