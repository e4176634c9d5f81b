"""The policy methods that take no gradient through a gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from datamodules import Environments
from fewshot.adaptation.task import Outcome, Weights, last
from fewshot.rl.maml import PolicyMAML, StepRollouts
from fewshot.rl.policy_gradients import clipped
from fewshot.training.optimisation import Choice


class PolicyFOMAML(PolicyMAML):
    """`PolicyMAML` with the inner gradients held constant, so that θ moves along the adapted policies' gradients.

    It takes `PolicyMAML`'s arguments.

    Examples:
        >>> learner = fewshot.PolicyFOMAML(fewshot.Policy(1, 5, discrete=True))
        >>> policy = learner.adapt(datamodules.Bandits().task("val", 0))
        >>> int(policy([1.0])) in range(5)
        True
    """

    second_order = False

    def idle_options(self) -> dict[str, str]:
        return super().idle_options() | {"estimator": "the estimators differ only in second derivatives"}


class PolicyReptile(PolicyFOMAML):
    """Moves θ towards the policy φ that each task's inner steps lead to: SGD on ½‖θ − φ‖² (Nichol et al., 2018).

    Examples:
        >>> learner = fewshot.PolicyReptile(fewshot.Policy(1, 5, discrete=True))
        >>> policy = learner.adapt(datamodules.Bandits().task("val", 0))
        >>> int(policy([1.0])) in range(5)
        True

    Args:
        network: The policy.
        inner_steps: Adaptation steps in training.
        optimizer: The outer optimiser.
        lr: The outer step.
    """

    def __init__(
        self, network: nn.Module, *, inner_steps: int = 3, optimizer: Choice = "sgd", lr: float = 1.0, **kwargs: Any
    ) -> None:
        super().__init__(network, inner_steps=inner_steps, optimizer=optimizer, lr=lr, **kwargs)

    def idle_options(self) -> dict[str, str]:
        return super().idle_options() | dict.fromkeys(("clip", "proximity"), "Reptile's outer step is not PPO's")

    def collect(self, tasks: Environments, rollouts: int) -> tuple[Weights, Tensor]:  # type: ignore[override]
        adapted, stage, _ = last(self.play(tasks, rollouts, self.inner_steps))
        return adapted, stage.rollouts.returns

    def meta_loss(self, experience: Any) -> Outcome:
        adapted, returns = experience
        gaps = [(self.network.get_parameter(name) - phi).reshape(len(phi), -1) for name, phi in adapted.items()]
        return Outcome(torch.cat(gaps, 1).square().sum(1) / 2, {"return": returns})


class PolicyJoint(PolicyFOMAML):
    """The baseline: PPO trains one policy on all tasks at once, and only evaluation takes inner steps.

    It takes `PolicyMAML`'s arguments.

    Examples:
        >>> learner = fewshot.PolicyJoint(fewshot.Policy(1, 5, discrete=True))
        >>> policy = learner.adapt(datamodules.Bandits().task("val", 0))
        >>> int(policy([1.0])) in range(5)
        True
    """

    def idle_options(self) -> dict[str, str]:
        return super().idle_options() | {"proximity": "clipping keeps its one policy near"}

    def collect(self, tasks: Environments, rollouts: int) -> list[StepRollouts]:
        return [last(self.play(tasks, rollouts, 0))[1]]

    def meta_loss(self, experience: Sequence[StepRollouts]) -> Outcome:
        [(_, stage, log_ratios)] = self.descend(len(experience[0].weighted_advantages), 0, lambda *_: experience[0])
        return Outcome(
            -clipped(log_ratios, stage.weighted_advantages, self.clip).sum((1, 2)), {"return": stage.rollouts.returns}
        )
