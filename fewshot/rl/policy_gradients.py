"""Objectives whose derivatives estimate those of the expected return. Each gives a value for each task."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from fewshot.rl.rollouts import Rollouts

Estimator = Literal["lvc", "dice"]
_RIDGE, _SUMMARY = 1e-5, 8


def discounted(values: Tensor, factor: float) -> Tensor:
    """At each step, the sum of that and the later values, each `factor` times the one before."""
    total, reach = values, 1
    while reach < values.shape[-1]:  # Each pass doubles how far ahead the sums reach.
        total, reach = total + factor**reach * F.pad(total[..., reach:], (0, reach)), 2 * reach
    return total


def advantages(
    rewards: Tensor, values: Tensor, next_values: Tensor, alive: Tensor, discount: float, gae_lambda: float
) -> Tensor:
    """Generalised advantage estimation (Schulman et al., 2016), with λ = `gae_lambda`."""
    return discounted((rewards + discount * next_values - values) * alive, discount * gae_lambda)


def linear_advantages(rollouts: Rollouts, horizon: int, discount: float, gae_lambda: float, summarise: bool) -> Tensor:
    """Against each task's own least-squares baseline, in the observation, its square and the time (Duan et al., 2016).

    It is fitted to the returns within the episodes, so it comes to about zero where a time limit ends them.
    With `summarise`, a few means stand for an observation, whose many numbers would fit the returns exactly.
    """
    time = torch.arange(rollouts.rewards.shape[2] + 1).to(rollouts.rewards)[:, None] / horizon
    powers = torch.cat([time**0, time, time**2, time**3], 1)

    def features(observations: Tensor, times: Tensor) -> Tensor:
        if summarise:
            observations = F.adaptive_avg_pool1d(observations.flatten(1, 2), _SUMMARY).view(*observations.shape[:3], -1)
        parts = [observations, observations.square(), times.expand(*observations.shape[:3], 4)]
        return torch.cat(parts, 3).flatten(1, 2)

    x, after = features(rollouts.observations, powers[:-1]).double(), features(rollouts.after, powers[1:]).double()
    weighted, targets = (x * rollouts.weights.flatten(1)[..., None]).mT, discounted(rollouts.rewards, discount)
    gram = weighted @ x + _RIDGE * torch.eye(x.shape[2]).to(x)
    fit = torch.linalg.solve_ex(gram, weighted @ targets.flatten(1)[..., None].double()).result
    values, next_values = ((part @ fit).view_as(targets).to(targets) for part in (x, after))
    alive = rollouts.weights > 0
    return advantages(rollouts.rewards, values, next_values * ~rollouts.terminated, alive, discount, gae_lambda)


def in_unit_rewards(rollouts: Rollouts) -> Rollouts:
    """With each task's largest reward brought near 1 by a power of two, which rounds nothing."""
    exponent = torch.frexp(rollouts.rewards.abs().amax((1, 2), keepdim=True)).exponent - 1
    return rollouts._replace(rewards=(rollouts.rewards.double() * 0.5 ** exponent.double()).to(rollouts.rewards))


def standardised(values: Tensor, weights: Tensor) -> Tensor:
    """Within each task, so that none depends on which others share its batch."""
    share = weights / weights.sum((1, 2), keepdim=True)
    centred = values - (share * values).sum((1, 2), keepdim=True)
    return centred / ((share * centred.square()).sum((1, 2), keepdim=True).sqrt() + 1e-6)


def surrogate(log_ratios: Tensor, advantages: Tensor, estimator: Estimator) -> Tensor:
    """Each step's term of an objective that may be differentiated twice, with ρ = π(a) / π_then(a).

    The usual log π(a)·A has the right gradient, but its Hessian lacks ∇log π·∇log πᵀ·A, which credits the policy for
    the rollouts that it adapts on. ρ·A has that term for each step (LVC: Rothfuss et al., 2019). Products of ρ along
    the episode add those between steps, which makes every derivative exact, and noisier (DiCE: Foerster et al., 2018).
    """
    if estimator == "lvc":
        return log_ratios.exp() * advantages
    so_far = log_ratios.cumsum(2)
    return (so_far.exp() - (so_far - log_ratios).exp()) * advantages


def clipped(log_ratios: Tensor, advantages: Tensor, clip: float) -> Tensor:
    """Each step's term of PPO's objective (Schulman et al., 2017)."""
    ratios = log_ratios.exp()
    return torch.minimum(ratios * advantages, ratios.clamp(1 - clip, 1 + clip) * advantages)
