"""A linear mixed-effects model with learned features."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from datamodules import ClassTasks, Episode, EpisodicDataModule, InputError
from datamodules.errors import require_at_least
from datamodules.sampling.nested import concatenate
from fewshot.adaptation.objectives import Objective, ObjectiveName
from fewshot.adaptation.task import Outcome, Predictive
from fewshot.learners.gaussian import GaussianLearner, normal

# Standardised inputs lie within this reach, and all of them together get at most this many knots.
_REACH, _MOST_KNOTS = 2.4, 96
_FIRST_STEP, _FIRST_FREEDOM, _LEAST_LOG_NOISE = -3.0, 2.0, -7.0


class Posterior(NamedTuple):
    """u's mean, the root of its precision, and the support set's squared Mahalanobis distance from the prior."""

    mean: Tensor
    root: Tensor
    distance: Tensor


class MixedEffects(GaussianLearner):
    """Each task departs from a shared curve by coefficients of its own, which have a learned Gaussian prior.

        z = (1, x, f(x), b(x)),    y = z·β + τ·(z·L·u + σ(x)·ε),    with u and ε standard normal

    Adapting is the posterior of u. Training maximises the likelihood of each task's rows. The network f starts
    with no say, so it begins as the classical model with random intercepts and slopes, and needs few tasks.

    b holds smooth steps along each standardised input. Their coefficients let a task wander from its own line, so a
    forecast grows less certain with distance. τ² is inverse gamma, so each task has its own amount of noise.

    Laird and Ware, "Random-Effects Models for Longitudinal Data", 1982. With f, it is a deep-kernel Gaussian process.

    Examples:
        >>> learner = fewshot.MixedEffects(fewshot.MLP(1, 4), input_shape=[1], effects=4)
        >>> x, y, queries, _ = datamodules.Sinusoid().episode("val", 0)
        >>> learner.predictive(x, y)(queries).stddev.shape
        torch.Size([10, 1])

    Args:
        network: f, which maps inputs to `effects` further features.
        input_shape: The shape of one input. The command line takes it from the data.
        effects: The number of the network's outputs.
        knots: Steps along each input. A wide table gets fewer.
        varying_noise: Let σ depend on x, and τ on the task. Otherwise σ is one number, and τ is 1.
        shrinkage: The weight of a prior that holds the model near the classical one. More tasks outweigh it.
        objective: By default the data's, under which `adapt` predicts the mean alone.
    """

    def __init__(
        self,
        network: nn.Module,
        *,
        input_shape: list[int] | None = None,
        effects: int = 4,
        knots: int = 20,
        varying_noise: bool = True,
        shrinkage: float = 1.0,
        objective: ObjectiveName | Objective | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, objective=objective, **kwargs)
        inputs = math.prod(input_shape or [0])
        require_at_least(1, input_shape=inputs, effects=effects)
        require_at_least(0, knots=knots, shrinkage=shrinkage)
        self.effects, self.varying_noise, self.shrinkage = effects, varying_noise, shrinkage
        self._training_tasks = math.inf
        self.shared = nn.Parameter(torch.zeros(1 + inputs + effects, 1))
        self.spread = nn.Parameter(torch.tensor([0.5] + [0.3 / inputs**0.5] * inputs + [0.02] * effects).diag())
        self.log_noise = nn.Parameter(torch.tensor(-1.0))
        knots = min(knots, _MOST_KNOTS // inputs)
        self.register_buffer("places", torch.linspace(-_REACH, _REACH, knots if knots > 2 else 0), persistent=False)
        self.places: Tensor
        if len(self.places):
            self.shared_steps = nn.Parameter(torch.zeros(inputs * knots, 1))
            #: For each input: the log of a step's spread at 0, and its slope along that input.
            self.step_spread = nn.Parameter(torch.zeros(2, inputs, 1))
        if varying_noise:
            self.noise_slopes = nn.Parameter(torch.zeros(inputs, 1))
            self.log_freedom = nn.Parameter(torch.tensor(_FIRST_FREEDOM))

    def prepare(self, data: EpisodicDataModule | None, stage: str) -> None:
        super().prepare(data, stage)
        if stage == "fit" and data and isinstance(tasks := data.tasks("train"), ClassTasks):
            self._training_tasks = tasks.class_count

    def posterior(self, support_x: Tensor, support_y: Tensor) -> Predictive:
        network = self.conditioned(support_x)
        own, root, distance = self._infer(*self._terms(support_x, network.support_output), support_y)
        inverse_root = torch.linalg.solve_triangular(root, torch.eye(len(root)).to(root), upper=False)
        own, inverse_root = own.to(support_y.dtype), inverse_root.to(support_y.dtype)
        tau = torch.ones_like(distance)
        if self.varying_noise:
            tau = ((self._freedom + distance) / (self._freedom + len(support_y) - 2)).sqrt()

        def predictive(x: Tensor) -> Normal:
            curve, basis, noise = self._terms(x, network(x))
            variance = (basis @ inverse_root.T).square().sum(1, keepdim=True) + noise.square()
            return normal(curve + basis @ own, tau.to(variance.dtype) * variance.sqrt())

        return predictive

    def meta_loss(self, episode: Episode) -> Outcome:
        """Minus the log likelihood of all the task's rows, and its share of the prior, for each row."""
        x, y = concatenate([episode[:2], episode[2:]])
        curve, basis, noise = self._terms(x, self.conditioned(x).support_output)
        _, root, distance = self._infer(curve, basis, noise, y)
        loss = root.diagonal().log().sum() + noise.log().sum()
        if self.varying_noise:  # The rows then follow a multivariate t distribution.
            half, more = self._freedom / 2, (self._freedom + len(y)) / 2
            loss = loss + more * (distance / self._freedom).log1p() + len(y) / 2 * half.log()
            loss = loss + half.lgamma() - more.lgamma()
        else:
            loss = loss + distance / 2
        loss = loss + self.shrinkage * self._penalty() / self._training_tasks
        return Outcome((loss / len(y)).to(y.dtype))

    @property
    def _freedom(self) -> Tensor:
        """τ's degrees of freedom, which are enough for a variance."""
        return 3 + self.log_freedom.exp()

    def _terms(self, x: Tensor, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """At each input: the shared curve z·β, the basis z·L, and σ."""
        x = x.flatten(1)
        z = torch.cat([torch.ones_like(features[:, :1]), x, features], 1)
        if z.shape[1] != len(self.shared):
            raise InputError("MixedEffects needs inputs of its `input_shape`, and a network with `effects` outputs.")
        curve, basis, log_noise = z @ self.shared, z @ self.spread, self.log_noise.expand(x.shape[0], 1)
        if len(self.places):
            steps = ((x[:, :, None] - self.places) * (len(self.places) / _REACH)).sigmoid() - 0.5
            spreads = (_FIRST_STEP + self.step_spread[0] + self.step_spread[1] * self.places).exp() / x.shape[1] ** 0.5
            curve = curve + 0.2 * steps.flatten(1) @ self.shared_steps
            basis = torch.cat([basis, (steps * spreads).flatten(1)], 1)
        if self.varying_noise:
            log_noise = log_noise + x.clamp(-_REACH, _REACH) @ self.noise_slopes
        return curve, basis, log_noise.clamp(min=_LEAST_LOG_NOISE).exp()

    def _infer(self, curve: Tensor, basis: Tensor, noise: Tensor, y: Tensor) -> Posterior:
        """In float64, since a task with little noise has an ill-conditioned precision."""
        if y.shape[1:] != (1,) or not y.is_floating_point():
            raise InputError("MixedEffects predicts one number. For a label in each group, use MixedLogistic.")
        basis, residuals = (basis / noise).double(), ((y - curve) / noise).double()
        root = torch.linalg.cholesky_ex(basis.T @ basis + torch.eye(basis.shape[1]).to(basis)).L
        own = torch.cholesky_solve(basis.T @ residuals, root)
        return Posterior(own, root, (residuals - basis @ own).square().sum() + own.square().sum())

    def _penalty(self) -> Tensor:
        """Minus the log of a Gaussian prior, on all that the classical model lacks, and weakly on its covariances."""
        linear = len(self.shared) - self.effects
        scaled = [self.shared[linear:] / 0.3, self.spread[linear:] / 0.1, self.spread[:linear] / 0.5]
        if len(self.places):
            scaled += [self.shared_steps / 0.7, self.step_spread[0] / 1.5, self.step_spread[1] / 0.4]
        if self.varying_noise:
            scaled += [self.noise_slopes / 0.3, self.log_freedom[None] - _FIRST_FREEDOM]
        return torch.cat([part.flatten() for part in scaled]).square().sum() / 2
