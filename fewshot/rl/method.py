"""What a method that learns from rewards writes."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from datamodules import Environments, Spaces
from fewshot.adaptation.task import Outcome
from fewshot.interfaces.trainable import Trainable
from fewshot.rl.rollouts import Rollouts, Timestep


class PolicyMethod(Trainable):
    """The algorithm's side of a `PolicyLearner`.

    Attributes:
        behaviour: The weights that played the rollouts of the present step.
    """

    behaviour: dict[str, Tensor]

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

    def adapted(self, task: Environments, rollouts: int) -> Callable[[Timestep], Tensor]:
        """The policy that this one task leads to."""
        raise NotImplementedError

    def check_network(self, spaces: Spaces) -> None:
        """Run the network once, and raise `RuntimeError` unless it suits the spaces."""
        raise NotImplementedError
