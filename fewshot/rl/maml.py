"""MAML for policies."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from datamodules import Environments, Spaces
from datamodules.errors import require_at_least, require_at_most, require_one_of
from fewshot.adaptation.optimisers import Adam, InnerOptimiser, Stateless
from fewshot.adaptation.task import Outcome, Weights, last
from fewshot.methods.maml import MAX_STEPS, Step, inner_loop
from fewshot.rl.actions import Actions, actions_of
from fewshot.rl.learner import PolicyLearner
from fewshot.rl.per_task import PerTask
from fewshot.rl.policy_gradients import (
    Estimator,
    clipped,
    in_unit_rewards,
    linear_advantages,
    standardised,
    surrogate,
)
from fewshot.rl.rollouts import Rollouts, Timestep, roll_out

_MOST_BASELINE_INPUTS = 1024


class StepRollouts(NamedTuple):
    """The rollouts of one policy of the inner loop, with each step's advantage times its share of a mean."""

    rollouts: Rollouts
    weighted_advantages: Tensor
    share: Tensor
    actions: Actions


@dataclass
class _Acting:
    policy: PerTask

    @property
    def weights(self) -> Weights:
        return {name: weight[0] for name, weight in self.policy.weights.items()}

    def __call__(self, now: Timestep) -> Tensor:
        return self.policy(now.observation)


class PolicyMAML(PolicyLearner):
    """Learns a policy from which a few policy-gradient steps master a new task.

        θₖ₊₁ = θₖ + αₖ·∇Ĵ(θₖ; τₖ)          the inner step, on rollouts τₖ of θₖ, with Ĵ by LVC or DiCE
        θ ← θ + β·∇_θ meanₖ PPO(θₖ; τₖ)     the outer step, over k ≥ 1 and through the inner gradients

    Finn, Abbeel and Levine, 2017, with the outer step of Rothfuss et al., "ProMP: Proximal Meta-Policy Search", 2019.

    Examples:
        >>> learner = fewshot.PolicyMAML(fewshot.Policy(2, 2, discrete=False))
        >>> policy = learner.adapt(datamodules.Navigation().task("val", 0))
        >>> policy([0.0, 0.0]).shape
        (2,)

    Args:
        network: The policy, such as `Policy`.
        inner_steps: Adaptation steps in training.
        eval_inner_steps: Adaptation steps in evaluation, if they differ.
        inner_lr: The size of the first step.
        inner_decay: Each later step is this share of the one before.
        learn_rates: Meta-learn a factor on each step's size for each weight tensor, as MAML++ does.
        inner_optimizer: The rule of an inner step.
        estimator: `dice` has an exact second derivative. `lvc` drops its terms between steps, and is less noisy.
        standardise: Bring each task's advantages to mean 0 and variance 1, so that the rewards' scale does not matter.
        proximity: The penalty on the first policy's KL divergence from the one that played, in later epochs.
    """

    #: Whether inner gradients stay in the graph, so that the meta-gradient flows through them.
    second_order: ClassVar[bool] = True

    def __init__(
        self,
        network: nn.Module,
        *,
        inner_steps: int = 1,
        eval_inner_steps: int | None = None,
        inner_lr: float = 0.1,
        inner_decay: float = 1.0,
        learn_rates: bool = False,
        inner_optimizer: Literal["adam", "sgd"] = "sgd",
        estimator: Estimator = "lvc",
        standardise: bool = True,
        proximity: float = 0.001,
        **kwargs: Any,
    ) -> None:
        super().__init__(network, **kwargs)
        require_at_least(1, inner_steps=inner_steps)
        require_at_least(
            0, eval_inner_steps=eval_inner_steps, inner_lr=inner_lr, inner_decay=inner_decay, proximity=proximity
        )
        require_at_most(MAX_STEPS, inner_steps=inner_steps, eval_inner_steps=eval_inner_steps)
        require_one_of(("lvc", "dice"), estimator=estimator)
        require_one_of(("adam", "sgd"), inner_optimizer=inner_optimizer)
        self.inner_steps, self.eval_inner_steps, self.inner_optimizer = inner_steps, eval_inner_steps, inner_optimizer
        self.inner_lr, self.inner_decay = inner_lr, inner_decay
        names = [name for name, weight in network.named_parameters() if weight.requires_grad]
        self._columns = {name: column for column, name in enumerate(names)}
        self.log_factors = nn.Parameter(torch.zeros(inner_steps, len(names))) if learn_rates else None
        self.estimator, self.standardise, self.proximity = estimator, standardise, proximity

    def descend(
        self, tasks: int, steps: int, stage_of: Callable[[int, Weights], StepRollouts]
    ) -> Iterator[tuple[Weights, StepRollouts, Any]]:
        """The inner loop: θ and each θₖ, copied for each task, with its rollouts and, in learning, their log ratios."""
        start = {name: w.expand(tasks, *w.shape) for name, w in self.network.named_parameters() if w.requires_grad}
        optimiser, learning = self.inner_optimiser(), torch.is_grad_enabled()

        def gradients_at(weights: Weights, step: int) -> tuple[Weights, Tensor]:
            """The policy gradient on the rollouts that have just been yielded."""
            with torch.enable_grad():
                loss = -surrogate(log_ratios, stage.weighted_advantages, self.estimator).sum((1, 2))
                # Tasks share no weight here, so the gradient of their sum holds each one's own.
                create_graph = learning and self.second_order
                found = torch.autograd.grad(
                    loss.sum(), [*at.values()], None, learning, create_graph, materialize_grads=True
                )
            return dict(zip(weights, found, strict=True)), loss

        for step, (weights, _) in enumerate(
            inner_loop(Step(start, optimiser.init(start)), optimiser, gradients_at, steps)
        ):
            stage: StepRollouts = stage_of(step, weights)
            with torch.enable_grad():
                at: Weights = (
                    weights if learning else {name: w.detach().requires_grad_() for name, w in weights.items()}
                )
                log_ratios: Any = self.log_ratios(at, stage) if learning or step < steps else None
            yield weights, stage, log_ratios

    def inner_optimiser(self) -> InnerOptimiser:
        """What turns gradients into steps."""
        return Adam(self.update) if self.inner_optimizer == "adam" else Stateless(self.update)

    def update(self, weights: Weights, gradients: Weights, step: int) -> Weights:
        """The inner step: θ − α·g."""
        rate = self.inner_lr * self.inner_decay**step
        if self.log_factors is None:
            return {name: weights[name].add(g, alpha=-rate) for name, g in gradients.items()}
        rates = rate * self.log_factors[min(step, len(self.log_factors) - 1)].exp()
        return {name: weights[name] - rates[self._columns[name]] * g for name, g in gradients.items()}

    def collect(self, tasks: Environments, rollouts: int) -> list[StepRollouts]:
        return [stage for _, stage, _ in self.play(tasks, rollouts, self.inner_steps)]

    def meta_loss(self, experience: Sequence[StepRollouts]) -> Outcome:
        """The inner loop again, at the present θ and on the rollouts that were played."""
        steps = self.descend(
            len(experience[0].weighted_advantages), len(experience) - 1, lambda step, _: experience[step]
        )
        (_, first, moved), *later = steps
        gains = [
            clipped(log_ratios, stage.weighted_advantages, self.clip).sum((1, 2)) for _, stage, log_ratios in later
        ]
        divergence = ((moved.exp() - 1 - moved) * first.share).sum((1, 2))
        scores = {"return": experience[-1].rollouts.returns, "return_before": first.rollouts.returns}
        return Outcome(self.proximity * divergence - torch.stack(gains).mean(0), scores)

    def play(
        self, tasks: Environments, rollouts: int, steps: int | None = None
    ) -> Iterator[tuple[Weights, StepRollouts, Any]]:
        """`descend`, on fresh rollouts of each policy."""

        def stage_of(step: int, weights: Weights) -> StepRollouts:
            played = roll_out(tasks, self.acting(weights), rollouts, tasks.draws.fork(step))
            return self.stage(played, tasks)

        usual = self.inner_steps if self.eval_inner_steps is None else self.eval_inner_steps
        return self.descend(len(tasks), usual if steps is None else steps, stage_of)

    def stage(self, played: Rollouts, tasks: Environments) -> StepRollouts:
        """One step's rollouts, with their advantages."""
        scaled = in_unit_rewards(played) if self.standardise else played
        wide = bool(tasks.spaces.image) or tasks.spaces.observations > _MOST_BASELINE_INPUTS
        advantages = linear_advantages(scaled, tasks.horizon, self.discount, self.gae_lambda, summarise=wide)
        if self.standardise:
            advantages = standardised(advantages, played.weights)
        # Without it, the objective is the return itself, divided by the horizon.
        steps = (
            played.weights.sum((1, 2), keepdim=True) if self.standardise else played.weights.shape[1] * tasks.horizon
        )
        share = played.weights / steps
        return StepRollouts(played, advantages * share, share, actions_of(tasks.spaces))

    def acting(self, weights: Weights) -> Callable[[Timestep], Tensor]:
        """The policy at each task's own weights."""
        return _Acting(PerTask(self.network, weights))

    def log_ratios(self, weights: Weights, stage: StepRollouts) -> Tensor:
        """log π(a) − log π_then(a), at each step of each rollout."""
        played = stage.rollouts
        outputs = PerTask(self.network, weights)(played.observations.flatten(1, 2)).unflatten(
            1, played.rewards.shape[1:]
        )
        return (stage.actions.log_prob(outputs, played.actions) - played.log_probs) * (played.weights > 0)

    def returns(self, tasks: Environments, rollouts: int) -> dict[int, Tensor]:
        return {step: stage.rollouts.returns for step, (_, stage, _) in enumerate(self.play(tasks, rollouts))}

    def before_and_after(self, tasks: Environments, rollouts: int) -> tuple[Rollouts, Rollouts]:
        played = [stage.rollouts for _, stage, _ in self.play(tasks, rollouts)]
        return played[0], played[-1]

    def adapted(self, task: Environments, rollouts: int) -> Callable[[Timestep], Tensor]:
        require_at_least(1, rollouts=rollouts)
        return self.acting(last(self.play(task, rollouts))[0])

    def check_network(self, spaces: Spaces) -> None:
        weights = {name: w.expand(2, *w.shape) for name, w in self.network.named_parameters()}
        outputs = PerTask(self.network, weights)(
            self.progress.new_zeros(2, 3, spaces.observations, dtype=self.placement[1])
        )
        if outputs.shape[2:] != (needed := (actions_of(spaces).outputs,)):
            raise RuntimeError(
                f"it must give {needed[0]} outputs for an observation, and gives {tuple(outputs.shape[2:])}."
            )
