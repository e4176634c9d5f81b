"""The contract of a method that learns from rewards."""

from collections.abc import Callable
from contextlib import closing
from typing import Any, ClassVar

from torch import Tensor, nn

from datamodules import Environments, InputError, Spaces, Split, TaskFamily
from datamodules.errors import require_at_least, require_at_most
from datamodules.sampling.gymnasium_play import GymnasiumTasks
from fewshot.adaptation.normalisation import norm_layers
from fewshot.adaptation.objectives import Direction
from fewshot.adaptation.rollouts import Moment, Rollouts
from fewshot.adaptation.task import Outcome
from fewshot.learners.agent import Agent
from fewshot.learners.learner import Learner
from fewshot.training.evaluation import no_graph
from fewshot.training.fitting import Fit
from fewshot.training.policies import PolicyEvaluator, PolicyFit
from fewshot.training.scores import STANDARD

_ROLLOUTS = 20


class PolicyLearner(Learner):
    """A meta-reinforcement-learning method. Its tensors have a leading dimension of tasks, which never mix.

    Args:
        network: The policy. It gives a logit for each action, or the means and then the log deviations of one.
        discount: γ, for learning. Reported returns are not discounted.
        trace: The λ of generalised advantage estimation.
        clip: How far PPO lets an action's chance move from that at which it was played, as a share.
    """

    takes, needs_head = TaskFamily, True
    #: What its `return` is.
    return_definition: ClassVar[str] = STANDARD

    def __init__(
        self, network: nn.Module, *, discount: float = 0.99, trace: float = 1.0, clip: float = 0.2, **kwargs: Any
    ) -> None:
        super().__init__(network, **kwargs)
        require_at_least(0, discount=discount, trace=trace, clip=clip)
        require_at_most(1, discount=discount, trace=trace)
        if norm_layers(network):
            raise InputError("Batch norm would make an action depend on other rollouts. Use layer norm, or none.")
        self.discount, self.trace, self.clip = discount, trace, clip
        #: The weights that played the rollouts of the present step.
        self.behaviour: dict[str, Tensor] = {}

    # What a method writes.

    def collect(self, tasks: Environments, rollouts: int) -> Any:
        """Play the tasks, and return the experience that `meta_loss` needs."""
        raise NotImplementedError

    def meta_loss(self, experience: Any) -> Outcome:
        """Each task's loss, and its `return` among the metrics. The weights may have moved since it was played."""
        raise NotImplementedError

    def returns(self, tasks: Environments, rollouts: int) -> dict[int, Tensor]:
        """Each task's return, by the step of adaptation."""
        raise NotImplementedError

    def before_and_after(self, tasks: Environments, rollouts: int) -> tuple[Rollouts, Rollouts]:
        """Episodes to draw."""
        raise NotImplementedError

    def adapted(self, task: Environments, rollouts: int) -> Callable[[Moment], Tensor]:
        """The policy that this one task leads to."""
        raise NotImplementedError

    def check_network(self, spaces: Spaces) -> None:
        """Run the network once, and raise `RuntimeError` unless it suits the spaces."""
        raise NotImplementedError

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
            seed: Fixes a Gymnasium environment's chance, and the policy's.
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
            raise InputError("Ratios of chances need float32. Leave --trainer.precision unset.")
        self._require_fit(data.spaces)

    def new_fit(self) -> PolicyFit:
        return PolicyFit(self)

    def new_evaluator(self, fit: Fit | None) -> PolicyEvaluator:
        return PolicyEvaluator(self)

    def ranking(self, data: TaskFamily) -> tuple[str, dict[str, Direction]]:
        return "return", {"loss": "min", "return": "max"}

    def definitions(self, data: TaskFamily, split: Split) -> tuple[str, dict[str, str]]:
        return "reinforcement", dict.fromkeys(("loss", "return"), self.return_definition)

    def trial_loss(self, data: TaskFamily) -> float:
        return -self.observe(data, "train")[-1].item()

    def observe(self, data: TaskFamily, split: Split) -> list[Tensor]:
        with closing(data.task(split, 0).to(*self.placement)) as task, no_graph():
            after = self.before_and_after(task, data.rollouts)[1]
        return [after.log_chances, after.returns]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["behaviour"] = {name: weight.detach() for name, weight in self.behaviour.items()}

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.behaviour = checkpoint.get("behaviour", {})
