"""First-order MAML."""

from typing import Any, Literal

from torch import nn

from datamodules import Episode
from datamodules.errors import require_one_of
from fewshot.adaptation.task import Outcome, last
from fewshot.methods.maml import MAML


class FOMAML(MAML):
    """MAML with the inner gradients taken as constants.

        θ′ = θ − α·∇L_support(θ)
        θ  ← θ − β·(∇L_tail)(θ′)

    Finn, Abbeel and Levine, 2017. The two tails are from Nichol, Achiam and Schulman, "On First-Order
    Meta-Learning Algorithms", 2018.

    Examples:
        >>> learner = fewshot.FOMAML(fewshot.MLP(1, 1))
        >>> x, y, queries, _ = datamodules.Sinusoid().episode("val", 0)
        >>> learner.adapt(x, y)(queries).shape
        torch.Size([10, 1])

    Args:
        network: A module with one output per way, or per regression target.
        tail: The last gradient comes from the queries (`separate`), or from the next mini-batch of the
            support set (`shared`), which the inner loop may already have fitted.
    """

    second_order = False

    def __init__(self, network: nn.Module, *, tail: Literal["separate", "shared"] = "separate", **kwargs: Any) -> None:
        super().__init__(network, **kwargs)
        require_one_of(("separate", "shared"), tail=tail)
        self.tail = tail

    def meta_loss(self, episode: Episode) -> Outcome:
        if self.tail == "separate":
            return super().meta_loss(episode)
        support = episode.support_x, episode.support_y
        x, y = self.batch(*support, self.steps)
        return self.query_outcome(self.predictor(x, last(self.descend(*support)).weights).support_output, y)
