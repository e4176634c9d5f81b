"""The contract of a method that learns from rewards."""

from contextlib import closing
from typing import Any, ClassVar

from torch import Tensor, nn

from datamodules import Environments, InputError, Spaces, Split, TaskFamily
from datamodules.errors import require_at_least, require_at_most
from datamodules.sampling.gymnasium_play import GymnasiumTasks
from fewshot.adaptation.normalisation import norm_layers
from fewshot.adaptation.objectives import Direction
from fewshot.adaptation.task import no_graph
from fewshot.checks.trials import definitions, observe, trial_loss
from fewshot.interfaces.metrics import STANDARD
from fewshot.learners.learner import Learner
from fewshot.rl.agent import Agent
from fewshot.rl.method import PolicyMethod
from fewshot.rl.training import PolicyEvaluator, PolicyFit
from fewshot.training.step import Fit

_ROLLOUTS = 20


class PolicyLearner(PolicyMethod, Learner):
    """A meta-reinforcement-learning method. Its tensors have a leading dimension of tasks, which never mix.

    Examples:
        >>> learner = fewshot.PolicyMAML(fewshot.Policy(*datamodules.Navigation().dimensions()), gae_lambda=0.9)
        >>> isinstance(learner, fewshot.PolicyLearner)
        True

    Args:
        network: The policy. It gives a logit for each action, or the means and then the log deviations of one.
        discount: γ, for learning. Reported returns are not discounted.
        gae_lambda: The λ of generalised advantage estimation.
        clip: How far PPO lets an action's probability move from that at which it was played, as a share.
    """

    takes, needs_head = TaskFamily, True
    #: What its `return` is.
    return_definition: ClassVar[str] = STANDARD

    def __init__(
        self, network: nn.Module, *, discount: float = 0.99, gae_lambda: float = 1.0, clip: float = 0.2, **kwargs: Any
    ) -> None:
        super().__init__(network, **kwargs)
        require_at_least(0, discount=discount, gae_lambda=gae_lambda, clip=clip)
        require_at_most(1, discount=discount, gae_lambda=gae_lambda)
        if norm_layers(network):
            raise InputError("Batch norm would make an action depend on other rollouts. Use layer norm, or none.")
        self.discount, self.gae_lambda, self.clip = discount, gae_lambda, clip
        self.behaviour = {}

    # What users call.

    def adapt(
        self, environment: Any, *, rollouts: int | None = None, horizon: int | None = None, seed: int = 0
    ) -> Agent:
        """Learn one task by playing it, and return a policy for it.

        Args:
            environment: A Gymnasium environment, which is reset and played, a function that makes one, or a
                family's `task`.
            rollouts: The episodes to learn from. By default, as many as in training.
            horizon: The most steps of an episode, for a Gymnasium environment. By default, its own limit.
            seed: Fixes a Gymnasium environment's randomness, and the policy's.
        """
        require_at_least(0, rollouts=rollouts)
        record, task = self.preprocessing or {}, environment
        if not isinstance(task, Environments):
            task = GymnasiumTasks.of_one(environment, horizon, seed, images=not record or bool(record.get("image")))
        if len(task) != 1:
            raise InputError(f"adapt takes one task, and was given {len(task)}.")
        rollouts = record.get("rollouts", _ROLLOUTS) if rollouts is None else rollouts
        with closing(task), no_graph():
            self._require_fit(task.spaces)
            return Agent(task.to(*self.placement), self.adapted(task, rollouts), seed)

    # What the outer loop and a run ask.

    def _require_fit(self, spaces: Spaces) -> None:
        record = self.preprocessing
        trained = Spaces(record["observations"], record["actions"], record["bounds"]) if record else spaces
        if (trained[:2], trained.discrete) != (spaces[:2], spaces.discrete):
            raise InputError(f"The policy was trained for {trained}, but this environment has {spaces}.")
        try:
            with no_graph():
                self.check_network(spaces)
        except (RuntimeError, TypeError) as error:
            raise InputError(f"The network does not suit an environment with {spaces}: {error}") from error

    def check(self, data: TaskFamily, stage: str) -> None:
        if self._trainer and self.trainer.precision == "bf16-mixed":
            raise InputError("Ratios of probabilities need float32. Leave --trainer.precision unset.")
        self._require_fit(data.spaces)

    def new_fit(self) -> PolicyFit:
        return PolicyFit(self, self.outer_loop)

    def new_evaluator(self, fit: Fit | None) -> PolicyEvaluator:
        return PolicyEvaluator(self)

    def ranking(self, data: TaskFamily) -> tuple[str, dict[str, Direction]]:
        return "return", {"loss": "min", "return": "max"}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["behaviour"] = {name: weight.detach() for name, weight in self.behaviour.items()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.behaviour = checkpoint.get("behaviour", {})


@definitions.register
def _definitions(learner: PolicyLearner, data: TaskFamily, split: Split) -> tuple[str, dict[str, str]]:
    return "reinforcement", dict.fromkeys(("loss", "return"), learner.return_definition)


@trial_loss.register
def _trial_loss(learner: PolicyLearner, data: TaskFamily) -> float:
    return -observe(learner, data, "train")[-1].item()


@observe.register
def _observe(learner: PolicyLearner, data: TaskFamily, split: Split) -> list[Tensor]:
    with closing(data.task(split, 0).to(*learner.placement)) as task, no_graph():
        after = learner.before_and_after(task, data.rollouts)[1]
    return [after.log_probs, after.returns]
